//! The workers that no job has, and the latest joins and losses.

use std::collections::VecDeque;

use lockstep_proto::{WorkerChange, wire};
use tracing::{info, warn};

use crate::placement::worker::Workers;
use crate::time::Time;

/// How many workers that are gone, and how many events, the status still shows.
const DEPARTED_SHOWN: usize = 16;
const EVENTS_SHOWN: usize = 64;

#[derive(Default)]
pub(super) struct WorkerPool {
    /// A worker that is lent to a job moves from here to that job's roster.
    pub free: Workers,
    pub departed: VecDeque<wire::WorkerStatus>,
    events: VecDeque<(Time, wire::WorkerEvent)>,
}

impl WorkerPool {
    pub fn add_departed(&mut self, worker: wire::WorkerStatus) {
        push_bounded(&mut self.departed, worker, DEPARTED_SHOWN);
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

fn push_bounded<T>(list: &mut VecDeque<T>, item: T, capacity: usize) {
    if list.len() == capacity {
        list.pop_front();
    }
    list.push_back(item);
}
