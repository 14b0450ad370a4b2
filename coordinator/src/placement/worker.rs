//! What the coordinator knows of one worker: its shards, its speed and the answer that it owes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Node, Plan, Tensor};
use lockstep_proto::wire::{self, order};
use lockstep_proto::{Transport, WorkerState};

use super::speed::{Speed, Timing};
use crate::time::Time;

/// Names a connection. A worker that connects again counts as a new one.
pub type WorkerId = u64;

pub(crate) type Workers = BTreeMap<WorkerId, Worker>;

/// A worker is late if fetching a shard takes this long, plus the time for its bytes at this rate.
const LOADING_TIMEOUT: Duration = Duration::from_secs(2);
const SLOWEST_BYTES_PER_SECOND: f64 = 1e6;

/// What a worker has said of itself in its `Hello`.
#[derive(Default)]
pub struct Profile {
    /// Safe to print.
    pub name: String,
    pub threads: u32,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
    pub machine: Option<Box<wire::Machine>>,
}

#[derive(Default)]
pub(crate) struct Worker {
    pub id: WorkerId,
    pub profile: Profile,
    pub transport: Transport,
    pub speed: Speed,
    /// How many samples it has contributed since it joined.
    pub samples: u64,
    /// It is past its deadline, and gets nothing new until it answers. The status calls it lost.
    pub is_late: bool,
    /// It is to leave its job, once it owes no answer and the others have its shards.
    pub is_recalled: bool,
    pub assignment: Option<Assignment>,
    /// The shards that it was last told to hold, and those of them that it is known to have.
    to_hold: Vec<u32>,
    pub held: BTreeSet<u32>,
    /// It has been told that there is no job for it.
    has_freed_memory: bool,
    /// These two are never reset, so that a report about one job is not taken for the next job's.
    next_assignment: u64,
    hold_version: u64,
    /// When it last reported or was told to load. A shard's deadline counts from here.
    heard_at: Time,
    /// The version of its last `Held` report, and the number of shards in that.
    last_held: Option<(u64, usize)>,
    /// The speed of its link, from its fastest fetch of a shard.
    seconds_per_byte: Option<f64>,
    /// The version of the oldest `Hold` that it has yet to answer, and when that was sent.
    unanswered_hold: Option<(u64, Time)>,
    /// The soonest that it has answered an order.
    pub round_trip: Option<Duration>,
    /// How its peers reach it, if it has opened a port.
    pub contact: Option<wire::Contact>,
    /// Whether it has been told of peers, and the version of that order, which is never reset.
    pub has_peers: bool,
    pub peers_version: u64,
}

/// What a worker has been asked for. It owes the answer even if the job no longer waits for it.
pub(crate) struct Assignment {
    pub id: u64,
    /// The step to compute, or the step that a lease has reached.
    pub step: u64,
    /// When it was sent, or when a lease last reported.
    pub since: Time,
    pub deadline: Time,
    pub kind: AssignmentKind,
}

pub(crate) enum AssignmentKind {
    Sums {
        unanswered: Vec<Node>,
        timing: Timing,
        has_route: bool,
        /// While this is kept, the shared memory that the worker may be reading is not written.
        _parameters: Tensor,
    },
    Lease,
}

impl Worker {
    pub fn new(id: WorkerId, profile: Profile) -> Self {
        Self { id, profile, ..Self::default() }
    }

    /// Forgets what was true only of its last job.
    pub fn start_job(&mut self, now: Time, plan: &Plan, speed: Speed) {
        (self.speed, self.heard_at, self.last_held) = (speed, now, None);
        (self.is_late, self.is_recalled, self.has_freed_memory) = (false, false, false);
        self.to_hold.clear();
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
        self.held.len() < self.to_hold.len()
    }

    pub fn deadline(&self, plan: &Plan) -> Option<Time> {
        if let Some(assignment) = &self.assignment {
            return Some(assignment.deadline);
        }
        let transfer = || plan.shard_bytes(0) as f64 / SLOWEST_BYTES_PER_SECOND;
        let timeout = || LOADING_TIMEOUT + Duration::from_secs_f64(transfer());
        self.is_loading().then(|| self.heard_at + timeout())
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

    /// The same for its link alone: a measured transfer may have shared the coordinator's.
    pub fn own_link_seconds(&self, plan: &Plan) -> Option<f64> {
        let fetch = self.seconds_per_byte.map(|seconds| seconds * plan.network.bytes() as f64);
        self.link_seconds().map(|link| fetch.map_or(link, |fetch| fetch.min(link)))
    }

    /// Whether it is known to be on the other side of a network.
    pub fn is_remote(&self) -> bool {
        self.link_seconds() > Some(0.0)
    }

    /// The order to hold these shards, unless it would change nothing.
    pub fn hold(&mut self, now: Time, plan: &wire::Plan, shards: Vec<u32>) -> Option<order::Kind> {
        let kept: BTreeSet<u32> = shards.iter().copied().collect();
        if shards == self.to_hold || (kept == self.held && !self.is_loading()) {
            return None;
        }
        self.held.retain(|shard| kept.contains(shard));
        (self.to_hold, self.heard_at) = (shards.clone(), now);
        self.hold_version += 1;
        self.unanswered_hold.get_or_insert((self.hold_version, now));
        let hold = wire::Hold { plan: Some(plan.clone()), version: self.hold_version, shards };
        Some(order::Kind::Hold(hold))
    }

    /// The order to drop its shards and its working memory, unless it has been told already.
    pub fn free_memory(&mut self) -> Option<order::Kind> {
        let hold = wire::Hold { version: self.hold_version, ..wire::Hold::default() };
        (!std::mem::replace(&mut self.has_freed_memory, true)).then_some(order::Kind::Hold(hold))
    }

    /// The start of an order after which it has only the peers that are added to that.
    pub fn start_peers(&mut self) -> wire::Peers {
        (self.has_peers, self.peers_version) = (true, self.peers_version + 1);
        wire::Peers { version: self.peers_version, ..wire::Peers::default() }
    }

    /// The order to hang up on all its peers, if it has any.
    pub fn forget_peers(&mut self) -> Option<order::Kind> {
        let peers = self.has_peers.then(|| self.start_peers());
        self.has_peers = false;
        peers.map(order::Kind::Peers)
    }

    /// Returns the assignment's id.
    pub fn assign(&mut self, now: Time, step: u64, timeout: Duration, kind: AssignmentKind) -> u64 {
        let id = self.next_assignment;
        self.next_assignment += 1;
        self.assignment = Some(Assignment { id, step, since: now, deadline: now + timeout, kind });
        id
    }

    pub fn receive_held(&mut self, now: Time, held: wire::Held, plan: &Plan) {
        let took = now - std::mem::replace(&mut self.heard_at, now);
        let before = self.last_held.replace((held.version, held.shards.len()));
        // If it has one shard more than in its last report, the time between the two is that of a
        // fetch. This measures its link before any step has to wait for it.
        if before.map(|(version, count)| (version, count + 1)) == self.last_held {
            // A small shard's time is mostly latency, which does not grow with a tensor's size.
            let seconds = took.as_secs_f64() / plan.shard_bytes(0).max(plan.network.bytes()) as f64;
            self.seconds_per_byte = Some(self.seconds_per_byte.unwrap_or(seconds).min(seconds));
            self.guess_link(plan);
        }
        if let Some((_, sent_at)) = self.unanswered_hold.take_if(|hold| hold.0 <= held.version) {
            self.note_round_trip(now - sent_at);
        }
        if held.version == self.hold_version {
            self.held = held.shards.into_iter().filter(|s| self.to_hold.contains(s)).collect();
        }
    }

    /// Checks that a sum was asked for. Returns its node and, if it is the last, their timing.
    pub fn receive_sum(&mut self, now: Time, sum: &wire::Sum) -> Result<(Node, Option<Timing>)> {
        let unasked = "a sum came that was not asked for";
        let Assignment { id, step, since, kind, .. } = self.assignment.as_mut().context(unasked)?;
        ensure!((*id, *step) == (sum.assignment, sum.step), unasked);
        let AssignmentKind::Sums { unanswered, timing, has_route, .. } = kind else {
            bail!(unasked)
        };
        let index = unanswered.iter().position(|&node| Some(node.into()) == sum.node);
        let node = unanswered.swap_remove(index.context(unasked)?);
        let elapsed = now - *since;
        timing.compute = elapsed.min(timing.compute + Duration::from_nanos(sum.compute_nanos));
        timing.transfer = elapsed - timing.compute;
        timing.queued += Duration::from_nanos(sum.queued_nanos);
        timing.preempted += Duration::from_nanos(sum.preempted_nanos);
        let timing = unanswered.is_empty().then_some(*timing);
        if unanswered.is_empty() && !*has_route {
            self.finish_assignment(now);
        }
        Ok((node, timing))
    }

    pub fn receive_ready(&mut self, now: Time, ready: wire::Ready) -> Result<()> {
        self.check_sums(ready.assignment)?;
        let sent_at = self.assignment.as_ref().map(|open| open.since);
        sent_at.into_iter().for_each(|sent_at| self.note_round_trip(now - sent_at));
        Ok(())
    }

    /// Checks that a report belongs to its assignment, and returns whether that has a route.
    pub fn check_sums(&self, id: u64) -> Result<bool> {
        match self.assignment.as_ref().filter(|open| open.id == id).map(|open| &open.kind) {
            Some(AssignmentKind::Sums { has_route, .. }) => Ok(*has_route),
            _ => bail!("a report came of sums that were not asked for"),
        }
    }

    /// Checks that a lease of this id was given to it.
    pub fn lease(&mut self, id: u64) -> Result<&mut Assignment> {
        let open = self.assignment.as_mut().filter(|open| open.id == id);
        let lease = open.filter(|open| matches!(open.kind, AssignmentKind::Lease));
        lease.context("a report came of a lease that was not given")
    }

    pub fn finish_assignment(&mut self, now: Time) {
        (self.assignment, self.heard_at) = (None, now);
    }

    pub fn status(&self, state: WorkerState, reason: &str) -> wire::WorkerStatus {
        wire::WorkerStatus {
            name: self.profile.name.clone(),
            state: state.to_string(),
            reason: reason.to_owned(),
            samples: self.samples,
            threads: self.profile.threads,
            transport: self.transport.to_string(),
            ..wire::WorkerStatus::default()
        }
    }

    fn note_round_trip(&mut self, time: Duration) {
        self.round_trip = Some(self.round_trip.unwrap_or(time).min(time));
    }

    /// Estimates its time per tensor from its fetches, until a real transfer has been timed.
    fn guess_link(&mut self, plan: &Plan) {
        if let Some(seconds) = self.seconds_per_byte.filter(|_| self.transport == Transport::Grpc) {
            self.speed.seconds_per_tensor.improve_guess(seconds * plan.network.bytes() as f64);
        }
    }
}
