//! Which job has which workers.
//!
//! Jobs get one worker each, in the order of the queue. The other workers are shared out evenly,
//! first among the jobs whose steps can be split. No job loses its last worker to another.

use lockstep_common::Tensor;
use lockstep_proto::wire::{self, order};

use super::{Cluster, RunId};
use crate::machine::{Action, Machine, Time, WorkerId};

/// The shared memory of a worker without a job. It still shows whether any can be shared.
const RESTING_LINES: usize = 1;

/// How much one more worker would do for a job. The least is the most pressing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    First,
    /// It has this many already.
    Faster(usize),
    Standby(usize),
}

impl Cluster {
    /// Returns whether it has changed anything.
    pub(super) fn lend(&mut self, now: Time) -> bool {
        let free: Vec<_> = self.free.keys().copied().collect();
        free.iter().for_each(|&id| self.lend_one(now, id));
        self.free.len() < free.len() || self.recall()
    }

    /// Gives a free worker to the job with the best claim, if there is one.
    pub(super) fn lend_one(&mut self, now: Time, id: WorkerId) {
        // A job that is being opened is about to have a better claim.
        let is_pressing = |&(claim, _): &(Claim, _)| claim == Claim::First || !self.is_opening();
        if let Some((_, run)) = self.best_claim(id).filter(is_pressing) {
            let worker = self.free.remove(&id).expect("it is free");
            self.machines.entry(run).and_modify(|machine| machine.admit(now, id, worker));
            let seat = self.seats.get_mut(&id).expect("a worker has a seat");
            (seat.run, seat.is_resting) = (Some(run), false);
        }
    }

    /// Lets the workers free their memory, unless the next job may have use for their shards.
    pub(super) fn rest_free_workers(&mut self) {
        if self.free.is_empty() || self.is_opening() {
            return;
        }
        for (&id, worker) in &self.free {
            let seat = self.seats.get_mut(&id).expect("a worker has a seat");
            if !std::mem::replace(&mut seat.is_resting, true) {
                let hold = wire::Hold { version: worker.hold.version, ..wire::Hold::default() };
                self.actions.push(Action::Send(id, order::Kind::Hold(hold), Tensor::default()));
                self.actions.push(Action::Fit(id, RESTING_LINES));
            }
        }
    }

    /// Calls a worker back from the job that misses it least, if another has a better claim to it.
    /// It is one at a time, so that two are never called for one place.
    fn recall(&mut self) -> bool {
        let is_on_its_way = |machine: &Machine| {
            machine.workers.values().any(|worker| worker.is_recalled && !worker.is_lost)
        };
        if self.machines.len() < 2 || self.is_opening() || self.machines.values().any(is_on_its_way)
        {
            return false;
        }
        let spare = |(run, machine): (RunId, &Machine)| {
            let id = machine.team.last(&machine.workers)?;
            Some((claim(machine, machine.hands() - 1), run, id))
        };
        let is_wanted_more = |&(own, _, id): &(Claim, RunId, WorkerId)| {
            self.best_claim(id).is_some_and(|(other, _)| other < own.min(Claim::Standby(0)))
        };
        let least_missed = self.hiring().filter_map(spare).filter(is_wanted_more).max();
        let Some((_, run, _)) = least_missed else { return false };
        self.machines.entry(run).and_modify(Machine::recall_one);
        true
    }

    /// Among the jobs for which both this worker and the coordinator have the memory.
    fn best_claim(&self, id: WorkerId) -> Option<(Claim, RunId)> {
        let fits = |(_, Machine { memory, workers, .. }): &(RunId, &Machine)| {
            memory.worker <= self.seats[&id].memory_bytes
                && memory.at_coordinator(workers.len() + 1) <= self.memory_bytes
        };
        let fitting = self.hiring().filter(fits);
        fitting.map(|(run, machine)| (claim(machine, machine.hands()), run)).min()
    }

    fn hiring(&self) -> impl Iterator<Item = (RunId, &Machine)> {
        let all = self.machines.iter().map(|(&run, machine)| (run, machine));
        all.filter(|(_, machine)| machine.is_hiring())
    }
}

fn claim(machine: &Machine, hands: usize) -> Claim {
    match hands {
        0 => Claim::First,
        _ if hands < machine.appetite() => Claim::Faster(hands),
        _ => Claim::Standby(hands),
    }
}
