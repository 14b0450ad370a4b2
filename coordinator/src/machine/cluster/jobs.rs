//! A job's way from the queue to its end.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lockstep_common::Job;

use super::{Cluster, RunId};
use crate::machine::{
    Action, Checkpoint, Chore, DesiredState, Epoch, Machine, Notice, Outcome, Progress, Record,
    Submission, Ticket, Time, check_fits,
};

/// How many jobs may be open beyond one per worker: those that are being saved, that have lost
/// their workers, and the next in line.
const SPARE_RUNS: usize = 8;

impl Cluster {
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn record(&self, id: &str) -> Option<&Record> {
        self.records.get(id)
    }

    pub fn submissions(&self) -> &[Submission] {
        &self.submissions
    }

    pub fn forget_submission(&mut self, id: &str) {
        self.submissions.retain(|submission| submission.id != id);
    }

    /// Refuses a job that is too large for every worker, if there are any.
    pub fn check_workers_fit(&self, ticket: &Ticket) -> anyhow::Result<()> {
        let largest = self.seats.values().map(|seat| seat.memory_bytes).max();
        check_fits(ticket.memory.worker, largest.unwrap_or(u64::MAX), "at the largest worker")
    }

    pub fn is_open(&self, id: &str) -> bool {
        self.open.contains_key(id)
    }

    pub fn is_opening(&self) -> bool {
        self.open.values().any(|run| !self.machines.contains_key(run))
    }

    /// An open job, and its epochs so far.
    pub fn job(&self, id: &str) -> Option<(&Arc<Job>, &VecDeque<Epoch>)> {
        self.machine_of(id).map(|machine| (&machine.job, machine.ledger.history()))
    }

    /// Does nothing to a job that is open.
    pub fn forget(&mut self, id: &str) {
        if !self.is_open(id) {
            self.records.remove(id);
            self.line_up();
        }
    }

    pub(super) fn machine_of(&self, id: &str) -> Option<&Machine> {
        self.machines.get(self.open.get(id)?)
    }

    pub(super) fn file(&mut self, record: Record) {
        let id = record.ticket.id.clone();
        match self.records.get_mut(&id) {
            // The job may have got further, or have ended, since that record was read.
            Some(known)
                if self.open.contains_key(&id) || record.ticket.desired != DesiredState::Run =>
            {
                known.ticket = record.ticket
            }
            _ => drop(self.records.insert(id, record)),
        }
        self.line_up();
    }

    pub(super) fn line_up(&mut self) {
        let is_waiting = |record: &&Record| record.is_due() && !self.is_open(&record.ticket.id);
        let mut waiting: Vec<_> = self.records().filter(is_waiting).map(|r| &r.ticket).collect();
        waiting.sort_by_key(|ticket| (ticket.submission, ticket.place));
        self.queue = waiting.into_iter().map(|ticket| ticket.id.clone()).collect();
    }

    /// Keeps one job ready beyond those that have workers, so that no worker waits for the disk.
    pub(super) fn open_next(&mut self) {
        while !self.is_stopping && !self.queue.is_empty() {
            // A job that no worker can take must not hold up those behind it.
            let can_run = |id: &String| self.check_workers_fit(&self.records[id].ticket).is_ok();
            let is_wanting = |&(id, run): &(&String, &RunId)| {
                self.machines.get(run).is_none_or(Machine::is_hiring) && can_run(id)
            };
            let workers = self.seats.len();
            if self.open.iter().filter(is_wanting).count() > workers
                || self.open.len() >= workers + SPARE_RUNS
            {
                return;
            }
            let next = self.queue.iter().position(can_run);
            let Some(next) = next.filter(|&next| self.has_memory_for(&self.queue[next])) else {
                return;
            };
            let id = self.queue.remove(next).expect("it was found there");
            let open = Chore::Open(self.records[&id].ticket.clone().into());
            self.actions.push(Action::Chore(self.next_run, open));
            self.open.insert(id, self.next_run);
            self.next_run += 1;
        }
    }

    /// A job that does not even fit alone is let through, to fail with that reason when it is opened.
    fn has_memory_for(&self, next: &String) -> bool {
        let tickets = || self.open.keys().chain([next]).map(|id| &self.records[id].ticket);
        let data: BTreeMap<_, _> = tickets().map(|job| (&job.data, job.memory.data)).collect();
        let needed = tickets().map(|job| job.memory.coordinator).chain(data.into_values());
        self.open.is_empty() || needed.sum::<u64>() <= self.memory_bytes
    }

    pub(super) fn opened(
        &mut self,
        now: Time,
        run: RunId,
        result: Result<(Arc<Job>, Checkpoint), String>,
    ) {
        let id = self.job_of(run).expect("each answer has its question");
        match result {
            Ok((job, from)) => {
                let machine = Machine::new(now, job, &self.records[&id].ticket, self.kernels, from);
                self.machines.insert(run, machine);
            }
            Err(reason) => self.pass_on(
                run,
                Chore::Announce(Notice::Ended(crate::machine::Ending::Failed(reason))),
            ),
        }
    }

    pub(super) fn stop_unwanted(&mut self, now: Time) {
        for (id, &run) in &self.open {
            if self.is_stopping || self.records[id].ticket.desired != DesiredState::Run {
                self.machines.entry(run).and_modify(|machine| machine.stop(now));
            }
        }
    }

    /// Has a run's chore done, and closes the run after its last notice.
    pub(super) fn pass_on(&mut self, run: RunId, chore: Chore) {
        let Some(id) = self.job_of(run) else { return };
        let ending = match &chore {
            Chore::Announce(Notice::Ended(crate::machine::Ending::Done {
                fingerprint, ..
            })) => Some((Some(Outcome::Done { fingerprint: fingerprint.clone() }), None)),
            Chore::Announce(Notice::Ended(crate::machine::Ending::Failed(reason))) => {
                Some((Some(Outcome::Failed { reason: reason.clone() }), None))
            }
            Chore::Announce(Notice::Ended(crate::machine::Ending::Stopped { saved_steps })) => {
                Some((None, Some(*saved_steps)))
            }
            _ => None,
        };
        self.actions.push(Action::Chore(run, chore));
        let Some((outcome, saved_steps)) = ending else { return };

        let record = self.records.get_mut(&id).expect("an open job is not forgotten");
        record.outcome = outcome.clone();
        // A job that could not even be opened is not stored as failed, so a restart tries again.
        let progress = self.machines.get(&run).map(|Machine { ledger, .. }| {
            record.step = saved_steps.unwrap_or(ledger.state().step);
            record.last_epoch = ledger.last_epoch().cloned();
            Progress { outcome, step: record.step, history: ledger.history().clone() }
        });
        let failure = progress.filter(|_| matches!(record.outcome, Some(Outcome::Failed { .. })));
        self.actions.push(Action::Chore(run, Chore::Close(failure)));
        self.open.remove(&id);

        self.line_up();
    }

    fn job_of(&self, run: RunId) -> Option<String> {
        self.open.iter().find(|(_, open)| **open == run).map(|(id, _)| id.clone())
    }
}
