//! Workers as they come, report and go.

use anyhow::anyhow;
use lockstep_common::Tensor;
use lockstep_proto::wire::{self, report::Kind};
use tracing::{info, warn};

use super::{Cluster, Seat};
use crate::machine::worker::Worker;
use crate::machine::{Action, Machine, Profile, Time, WorkerId};

/// How many workers that are gone, and how many events, the status still shows.
const DEPARTED_SHOWN: usize = 16;
const EVENTS_SHOWN: usize = 64;

impl Cluster {
    pub(super) fn seat(&mut self, now: Time, id: WorkerId, profile: Profile) {
        self.departed.retain(|departed| departed.name != profile.name);
        let threads = format!("it has {} thread(s)", profile.threads);
        self.seats.insert(id, Seat { memory_bytes: profile.memory_bytes, ..Seat::default() });
        self.free.insert(id, Worker::new(profile));
        // First, so that the event is marked on the job that it joins.
        self.lend_one(now, id);
        self.note(now, id, "joined", &threads);
    }

    pub(super) fn worker(&mut self, id: WorkerId) -> Option<&mut Worker> {
        match self.seats.get(&id)?.run {
            Some(run) => self.machines.get_mut(&run)?.workers.get_mut(&id),
            None => self.free.get_mut(&id),
        }
    }

    pub(super) fn receive(&mut self, now: Time, id: WorkerId, report: Kind, tensor: Tensor) {
        // Reports may still be on their way when a worker is dismissed.
        let Some(&Seat { run, .. }) = self.seats.get(&id) else { return };
        let result = match (report, run.and_then(|run| self.machines.get_mut(&run))) {
            (Kind::Leave(_), _) => {
                self.note(now, id, "left", "it has handed over");
                self.unseat(id);
                return self.actions.push(Action::Dismiss(id, None));
            }

            (report, Some(machine)) => machine.receive(now, id, report, tensor),
            (Kind::Held(_), None) => Ok(()),
            (_, None) => Err(anyhow!("a report came from a worker that has no job")),
        };
        if let Err(error) = result {
            self.lose(now, id, format!("refused: {error}"));
            self.actions.push(Action::Dismiss(id, Some(error.to_string())));
        }
    }

    pub(super) fn lose(&mut self, now: Time, id: WorkerId, reason: String) {
        self.note(now, id, "lost", &reason);
        if let Some(worker) = self.unseat(id) {
            if self.departed.len() == DEPARTED_SHOWN {
                self.departed.pop_front();
            }
            self.departed.push_back(worker.status("lost", reason, Vec::new()));
        }
    }

    pub(super) fn notice_silence(&mut self, now: Time) {
        let changed = self.machines.values_mut().flat_map(|machine| machine.notice_silence(now));
        for id in changed.collect::<Vec<_>>() {
            match self.worker(id).is_some_and(|worker| worker.is_lost) {
                true => self.note(now, id, "lost", "it has missed its deadline"),
                false => self.note(now, id, "returned", ""),
            }
        }
    }

    fn unseat(&mut self, id: WorkerId) -> Option<Worker> {
        match self.seats.remove(&id)?.run {
            Some(run) => self.machines.get_mut(&run)?.remove(id),
            None => self.free.remove(&id),
        }
    }

    /// One sentence serves the log, the status and the dashboard.
    fn note(&mut self, now: Time, id: WorkerId, kind: &str, reason: &str) {
        let Some(worker) = self.worker(id).map(|worker| worker.profile.name.clone()) else {
            return;
        };
        let machine = self.seats[&id].run.map(|run| &self.machines[&run]);
        let event = wire::WorkerEvent {
            worker,
            kind: kind.to_owned(),
            reason: reason.to_owned(),
            seconds_ago: 0.0,
            job: machine.map(|machine| machine.job.id.clone()).unwrap_or_default(),
            step: machine.map_or(0, Machine::step),
        };
        match kind {
            "lost" => warn!("{event}"),
            _ => info!("{event}"),
        }
        if self.events.len() == EVENTS_SHOWN {
            self.events.pop_front();
        }
        self.events.push_back((now, event));
    }
}
