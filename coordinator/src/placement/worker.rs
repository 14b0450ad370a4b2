//! What the coordinator knows of one worker: its shards, its speed and the answer that it owes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lockstep_common::{Node, Plan};
use lockstep_proto::{Transport, WorkerState, wire};

use super::speed::{Speed, Timing};
use crate::time::Time;

/// Names a connection. A worker that connects again counts as a new one.
pub type WorkerId = u64;

pub(crate) type Workers = BTreeMap<WorkerId, Worker>;

/// A worker that loads is late if a shard takes this long, plus its size at the slowest rate.
const LOADING_TIMEOUT: Duration = Duration::from_secs(2);
const SLOWEST_BYTES_PER_SECOND: f64 = 1e6;

/// What a worker has said of itself.
pub struct Profile {
    /// Safe to print.
    pub name: String,
    pub threads: u32,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
}

pub(crate) struct Worker {
    pub profile: Profile,
    pub transport: Transport,
    pub speed: Speed,
    /// How many samples it has contributed since it joined.
    pub samples: u64,
    /// It is past its deadline, and gets nothing new until it has answered.
    pub is_late: bool,
    /// It is to leave its job, once it owes no answer and the others have its shards.
    pub is_recalled: bool,
    /// It has been told that there is no job for it.
    pub is_resting: bool,
    /// The shards that it was last told to hold, and those of them that it is known to have.
    pub wanted: Vec<u32>,
    pub held: BTreeSet<u32>,
    pub assignment: Option<Assignment>,
    /// These two count on from job to job, so that no report is taken for one about another job.
    next_assignment: u64,
    hold_version: u64,
    /// When it last reported or was told to load. A shard's deadline counts from here.
    heard_at: Time,
    /// The version of its last `Held` report, and the number of shards in that.
    last_held: Option<(u64, usize)>,
    /// From its fastest fetch of a shard.
    seconds_per_byte: Option<f64>,
}

/// What a worker has been asked for. It owes the answer even if the job no longer waits for it.
pub(crate) struct Assignment {
    pub id: u64,
    /// The step to compute, or the step that a lease has reached.
    pub step: u64,
    /// When it was sent, or when a lease last reported.
    pub since: Time,
    pub deadline: Time,
    pub task: Task,
}

pub(crate) enum Task {
    Sums { unanswered: Vec<Node>, timing: Timing },
    Lease,
}

impl Worker {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            transport: Transport::Grpc,
            speed: Speed::default(),
            samples: 0,
            is_late: false,
            is_recalled: false,
            is_resting: false,
            wanted: Vec::new(),
            held: BTreeSet::new(),
            assignment: None,
            next_assignment: 0,
            hold_version: 0,
            heard_at: Time::ZERO,
            last_held: None,
            seconds_per_byte: None,
        }
    }

    /// Forgets what was true only of its last job.
    pub fn start_job(&mut self, now: Time, plan: &Plan, speed: Speed) {
        (self.speed, self.heard_at, self.last_held) = (speed, now, None);
        (self.is_late, self.is_recalled, self.is_resting) = (false, false, false);
        self.wanted.clear();
        self.held.clear();
        self.guess_link(plan);
    }

    pub fn is_usable(&self) -> bool {
        !self.is_late && !self.is_recalled
    }

    pub fn can_compute(&self, shard: u32) -> bool {
        !self.is_late && self.held.contains(&shard)
    }

    pub fn is_loading(&self) -> bool {
        self.held.len() < self.wanted.len()
    }

    pub fn deadline(&self, plan: &Plan) -> Option<Time> {
        match &self.assignment {
            Some(assignment) => Some(assignment.deadline),
            None => self.is_loading().then(|| {
                let transfer = plan.shard_bytes(0) as f64 / SLOWEST_BYTES_PER_SECOND;
                self.heard_at + LOADING_TIMEOUT + Duration::from_secs_f64(transfer)
            }),
        }
    }

    /// The time to move one tensor of the model's size over its network link, if that is known. It
    /// is 0 for a worker that shares memory with the coordinator.
    pub fn link_seconds(&self) -> Option<f64> {
        let guess = self.seconds_per_byte.map(|_| self.speed.seconds(0.0, 1));
        match self.transport {
            Transport::Grpc => self.speed.seconds_per_tensor.measured().or(guess),
            Transport::SharedMemory => Some(0.0),
        }
    }

    /// The order to hold these shards, unless it would change nothing.
    pub fn hold(&mut self, now: Time, shards: Vec<u32>) -> Option<wire::Hold> {
        let kept: BTreeSet<u32> = shards.iter().copied().collect();
        if shards == self.wanted || (kept == self.held && !self.is_loading()) {
            return None;
        }
        self.held.retain(|shard| kept.contains(shard));
        (self.wanted, self.heard_at) = (shards.clone(), now);
        self.hold_version += 1;
        Some(wire::Hold { plan: None, version: self.hold_version, shards })
    }

    /// The order to free its memory, unless it has had that.
    pub fn rest(&mut self) -> Option<wire::Hold> {
        let hold = wire::Hold { version: self.hold_version, ..wire::Hold::default() };
        (!std::mem::replace(&mut self.is_resting, true)).then_some(hold)
    }

    /// Returns the assignment's id.
    pub fn assign(&mut self, now: Time, step: u64, timeout: Duration, task: Task) -> u64 {
        let id = self.next_assignment;
        self.next_assignment += 1;
        self.assignment = Some(Assignment { id, step, since: now, deadline: now + timeout, task });
        id
    }

    pub fn receive_held(&mut self, now: Time, held: wire::Held, plan: &Plan) {
        let took = now - std::mem::replace(&mut self.heard_at, now);
        // The time for one more shard shows how good its link is, before any step waits for it.
        let before = self.last_held.replace((held.version, held.shards.len()));
        if before.map(|(version, count)| (version, count + 1)) == self.last_held {
            // A small shard's time is mostly latency, which does not grow with a tensor's size.
            let seconds = took.as_secs_f64() / plan.shard_bytes(0).max(plan.network.bytes()) as f64;
            self.seconds_per_byte = Some(self.seconds_per_byte.unwrap_or(seconds).min(seconds));
            self.guess_link(plan);
        }
        if held.version == self.hold_version {
            self.held =
                held.shards.into_iter().filter(|shard| self.wanted.contains(shard)).collect();
        }
    }

    /// Checks that a sum was asked for. Returns its node, and the assignment's timing so far.
    pub fn receive_sum(&mut self, now: Time, sum: &wire::Sum) -> Result<(Node, Timing)> {
        let unasked = "a sum came that was not asked for";
        let is_answered =
            |open: &&mut Assignment| (open.id, open.step) == (sum.assignment, sum.step);
        let Some(Assignment { since, task: Task::Sums { unanswered, timing }, .. }) =
            self.assignment.as_mut().filter(is_answered)
        else {
            bail!(unasked)
        };
        let index = unanswered.iter().position(|&node| Some(node.into()) == sum.node);
        let node = unanswered.swap_remove(index.context(unasked)?);
        let elapsed = now - *since;
        timing.compute = elapsed.min(timing.compute + Duration::from_nanos(sum.compute_nanos));
        timing.transfer = elapsed - timing.compute;
        let timing = *timing;
        if unanswered.is_empty() {
            self.finish_assignment(now);
        }
        Ok((node, timing))
    }

    /// Checks that a lease of this id was given to it.
    pub fn lease(&mut self, id: u64) -> Result<&mut Assignment> {
        let is_meant = |open: &&mut Assignment| matches!(open.task, Task::Lease) && open.id == id;
        self.assignment
            .as_mut()
            .filter(is_meant)
            .context("a report came of a lease that was not given")
    }

    pub fn finish_assignment(&mut self, now: Time) {
        (self.assignment, self.heard_at) = (None, now);
    }

    pub fn status(&self, state: WorkerState, reason: &str, shards: Vec<u32>) -> wire::WorkerStatus {
        let seconds = self.speed.seconds_per_sample.measured().filter(|&seconds| seconds > 0.0);
        wire::WorkerStatus {
            name: self.profile.name.clone(),
            state: state.to_string(),
            reason: reason.to_owned(),
            samples: self.samples,
            samples_per_second: seconds.filter(|_| !shards.is_empty()).map(f64::recip),
            shards,
            threads: self.profile.threads,
            transport: self.transport.to_string(),
            job: String::new(),
        }
    }

    fn guess_link(&mut self, plan: &Plan) {
        if let Some(seconds) = self.seconds_per_byte.filter(|_| self.transport == Transport::Grpc) {
            self.speed.seconds_per_tensor.improve_guess(seconds * plan.network.bytes() as f64);
        }
    }
}
