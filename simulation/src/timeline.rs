//! The simulated clock, and what is going to happen when.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_common::{Purpose, Random, Tensor};
use lockstep_coordinator::core::{Checkpoint, Event, RunId, Time, WorkerId};
use lockstep_proto::wire;

pub struct Timeline {
    pub now: Time,
    pub random: Random,
    /// By time, and then in the order in which they were added.
    queue: BTreeMap<(Time, u64), Happening>,
    added: u64,
}

/// A `usize` is a process's index. A `Time` names a coordinator by when it started, so that a later
/// one does not get its answers.
pub enum Happening {
    Start,
    Connect(usize),
    Thaw(usize),
    Report(WorkerId, wire::Report),
    Broken(WorkerId),
    Answer(Time, Event),
    Write(Time, RunId, Checkpoint),
    /// For a process, if it still has this connection.
    Wake(usize, WorkerId, Wake),
    /// A process, on this connection to the coordinator, tries to reach a peer.
    Dial(usize, WorkerId, wire::Reached),
    /// A part has left a process for a peer.
    Post(usize, WorkerId, wire::Part, Tensor),
}

pub enum Wake {
    Order(wire::Order),
    Closed,
    /// The fetch of this job's shard is over.
    Fetched(String, u32),
    Computed,
    Parcel(wire::Part, Tensor),
    Reached(wire::Reached),
    /// Its queue of reports has room again.
    Unblocked,
    Terminate,
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl Timeline {
    pub fn new(seed: u64) -> Self {
        let random = Random::new(seed, Purpose::Testing, 1, 0);
        Self { now: Time::ZERO, random, queue: BTreeMap::new(), added: 0 }
    }

    pub fn at(&mut self, time: Time, happening: Happening) {
        self.added += 1;
        self.queue.insert((time, self.added), happening);
    }

    pub fn after(&mut self, delay: Duration, happening: Happening) {
        self.at(self.now + delay, happening);
    }

    /// A random duration.
    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.random.below(most.as_nanos() as u64 + 1))
    }

    pub fn next_time(&self) -> Option<Time> {
        self.queue.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn take_next(&mut self) -> Happening {
        self.queue.pop_first().unwrap().1
    }
}
