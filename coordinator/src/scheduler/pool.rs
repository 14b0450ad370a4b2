//! Where each connected worker is, and the latest comings and goings.

use std::collections::{BTreeMap, VecDeque};

use lockstep_proto::{WorkerChange, wire};
use tracing::{info, warn};

use crate::messages::RunId;
use crate::placement::worker::{Worker, WorkerId, Workers};
use crate::time::Time;

/// How many workers that are gone, and how many events, the status still shows.
const DEPARTED_SHOWN: usize = 16;
const EVENTS_SHOWN: usize = 64;

/// A worker is either free and kept here, or lent and kept by that run.
#[derive(Default)]
pub(super) struct WorkerPool {
    free: Workers,
    lent: BTreeMap<WorkerId, RunId>,
    departed: VecDeque<wire::WorkerStatus>,
    events: VecDeque<(Time, wire::WorkerEvent)>,
}

impl WorkerPool {
    pub fn free(&self) -> &Workers {
        &self.free
    }

    pub fn free_mut(&mut self) -> impl Iterator<Item = (WorkerId, &mut Worker)> {
        self.free.iter_mut().map(|(&id, worker)| (id, worker))
    }

    pub fn run_of(&self, id: WorkerId) -> Option<RunId> {
        self.lent.get(&id).copied()
    }

    pub fn contains(&self, id: WorkerId) -> bool {
        self.lent.contains_key(&id) || self.free.contains_key(&id)
    }

    /// Takes a worker that has joined, or that a run gives back.
    pub fn put(&mut self, id: WorkerId, worker: Worker) {
        self.lent.remove(&id);
        self.free.insert(id, worker);
    }

    /// Takes a free worker out, to lend it to a run or because it is gone.
    pub fn take(&mut self, id: WorkerId, for_run: Option<RunId>) -> Worker {
        self.lent.extend(for_run.map(|run| (id, run)));
        self.free.remove(&id).expect("the worker is free")
    }

    pub fn departed(&self) -> impl Iterator<Item = &wire::WorkerStatus> {
        self.departed.iter()
    }

    pub fn add_departed(&mut self, worker: wire::WorkerStatus) {
        push_bounded(&mut self.departed, worker, DEPARTED_SHOWN);
    }

    pub fn forget_departed(&mut self, name: &str) {
        self.departed.retain(|departed| departed.name != name);
    }

    pub fn events(&self, now: Time) -> impl Iterator<Item = wire::WorkerEvent> {
        self.events.iter().map(move |(time, event)| wire::WorkerEvent {
            seconds_ago: (now - *time).as_secs_f64(),
            ..event.clone()
        })
    }

    /// The same sentence goes to the log, the status and the dashboard.
    pub fn add_event(&mut self, now: Time, change: WorkerChange, event: wire::WorkerEvent) {
        let event = wire::WorkerEvent { kind: change.to_string(), ..event };
        match change {
            WorkerChange::Lost => warn!("{event}"),
            _ => info!("{event}"),
        }
        push_bounded(&mut self.events, (now, event), EVENTS_SHOWN);
    }
}

fn push_bounded<T>(list: &mut VecDeque<T>, item: T, most: usize) {
    if list.len() == most {
        list.pop_front();
    }
    list.push_back(item);
}
