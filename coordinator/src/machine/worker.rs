//! What the coordinator knows of one connected worker.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_common::{Node, Plan};
use lockstep_proto::wire;

use super::Time;
use super::speed::Speed;

/// Of a connection. A worker that comes back on another is a new one.
pub type WorkerId = u64;

/// A worker that loads is late if a shard takes this long, plus its size at the slowest rate.
const LOADING_PATIENCE: Duration = Duration::from_secs(2);
const SLOWEST_BYTES_PER_SECOND: f64 = 1e6;

/// The transport of a worker that shares no memory with the coordinator.
pub const OVER_GRPC: &str = "grpc";

pub struct Profile {
    /// Safe to print.
    pub name: String,
    pub threads: u32,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
    pub transport: &'static str,
}

pub(super) struct Worker {
    pub profile: Profile,
    pub speed: Speed,
    pub samples: u64,
    /// It is past its deadline, and gets nothing new until it has answered.
    pub is_lost: bool,
    /// Another job is to have it.
    pub is_recalled: bool,
    pub assignment: Option<Assignment>,
    pub next_assignment: u64,
    /// The last `Hold` that it was sent.
    pub hold: wire::Hold,
    /// Those shards of `hold` that it is known to have.
    pub held: BTreeSet<u32>,
    /// When it last got further with loading, or was asked to.
    pub loaded_at: Time,
    /// The version of its last `Held`, and the number of shards in that.
    shards_reported: Option<(u64, usize)>,
    /// The best that it has done in fetching a shard.
    seconds_per_byte: Option<f64>,
}

pub(super) struct Assignment {
    pub id: u64,
    /// The step to compute, or the step that a lease has reached.
    pub step: u64,
    /// When it was sent, or when a lease last reported.
    pub since: Time,
    pub deadline: Time,
    /// Its work has gone to another, so its answers are ignored.
    pub is_void: bool,
    pub work: Work,
}

pub(super) enum Work {
    Sums { unanswered: Vec<Node>, nodes: usize, samples: usize, compute: Duration },
    Lease { until_step: u64 },
}

impl Worker {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            speed: Speed::default(),
            samples: 0,
            is_lost: false,
            is_recalled: false,
            assignment: None,
            next_assignment: 0,
            hold: wire::Hold::default(),
            held: BTreeSet::new(),
            loaded_at: Time::ZERO,
            shards_reported: None,
            seconds_per_byte: None,
        }
    }

    /// The counters go on, so that no report about the last job is taken for one about this.
    pub fn for_another_job(self, plan: &Plan, speed: Speed, now: Time) -> Self {
        let Self { profile, samples, next_assignment, seconds_per_byte, .. } = self;
        let hold = wire::Hold { version: self.hold.version, ..wire::Hold::default() };
        let mut worker = Self {
            speed,
            samples,
            next_assignment,
            hold,
            loaded_at: now,
            seconds_per_byte,
            ..Self::new(profile)
        };
        worker.expect_link(plan);
        worker
    }

    pub fn is_usable(&self) -> bool {
        !self.is_lost && !self.is_recalled
    }

    pub fn deadline(&self, plan: &Plan) -> Option<Time> {
        match &self.assignment {
            Some(assignment) => Some(assignment.deadline),
            None => (self.held.len() < self.hold.shards.len()).then(|| {
                let transfer = plan.shard_bytes(0) as f64 / SLOWEST_BYTES_PER_SECOND;
                self.loaded_at + LOADING_PATIENCE + Duration::from_secs_f64(transfer)
            }),
        }
    }

    pub fn has_loaded(&mut self, now: Time, held: wire::Held, plan: &Plan) {
        let took = now - std::mem::replace(&mut self.loaded_at, now);
        // The time for one more shard shows how good its link is, before any step waits for it.
        let before = self.shards_reported.replace((held.version, held.shards.len()));
        if before.is_some_and(|(version, count)| {
            (version, count + 1) == (held.version, held.shards.len())
        }) {
            // A small shard's time is mostly delay, which a larger tensor would not multiply.
            let seconds = took.as_secs_f64() / plan.shard_bytes(0).max(plan.network.bytes()) as f64;
            self.seconds_per_byte = Some(self.seconds_per_byte.unwrap_or(seconds).min(seconds));
            self.expect_link(plan);
        }
        if held.version == self.hold.version {
            self.held =
                held.shards.into_iter().filter(|shard| self.hold.shards.contains(shard)).collect();
        }
    }

    /// To move one tensor of the model's size over a network. 0 if it is on this host.
    pub fn link_seconds(&self) -> Option<f64> {
        let guess = self.seconds_per_byte.map(|_| self.speed.seconds(0.0, 1));
        match self.profile.transport {
            OVER_GRPC => self.speed.seconds_per_tensor.measured().or(guess),
            _ => Some(0.0),
        }
    }

    fn expect_link(&mut self, plan: &Plan) {
        if let Some(seconds) = self.seconds_per_byte.filter(|_| self.profile.transport == OVER_GRPC)
        {
            self.speed.seconds_per_tensor.expect(seconds * plan.network.bytes() as f64);
        }
    }

    pub fn can_compute(&self, shard: u32) -> bool {
        !self.is_lost && self.held.contains(&shard)
    }

    /// Its assignment, if the answers still count.
    pub fn valid(&self) -> Option<&Assignment> {
        self.assignment.as_ref().filter(|assignment| !assignment.is_void)
    }

    pub fn lease(&self) -> Option<&Assignment> {
        self.valid().filter(|assignment| matches!(assignment.work, Work::Lease { .. }))
    }

    /// Returns the order to send, unless it would change nothing.
    pub fn hold(&mut self, now: Time, shards: Vec<u32>) -> Option<wire::Hold> {
        let kept: BTreeSet<u32> = shards.iter().copied().collect();
        if shards == self.hold.shards || (kept == self.held && kept.len() == self.hold.shards.len())
        {
            return None;
        }
        self.held.retain(|shard| kept.contains(shard));
        self.loaded_at = now;
        self.hold = wire::Hold { plan: None, version: self.hold.version + 1, shards };
        Some(self.hold.clone())
    }

    pub fn status(&self, state: &str, reason: String, shards: Vec<u32>) -> wire::WorkerStatus {
        let pace = self.speed.seconds_per_sample.measured().filter(|&seconds| seconds > 0.0);
        wire::WorkerStatus {
            name: self.profile.name.clone(),
            state: state.to_owned(),
            reason,
            samples: self.samples,
            samples_per_second: pace.filter(|_| !shards.is_empty()).map(f64::recip),
            shards,
            threads: self.profile.threads,
            transport: self.profile.transport.to_owned(),
            job: String::new(),
        }
    }
}
