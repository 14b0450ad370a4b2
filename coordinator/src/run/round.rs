//! A round that is split over workers: the orders for its sums, their arrival, and the update.
//!
//! A shard's sum has arrived, or is expected from one worker, or is open. Before a shard goes to
//! another worker, the round stops expecting it from the first. So no shard is ever counted twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Diverged, Job, Node, Plan, State, Sum};
use lockstep_proto::wire::{self, order};

use super::meter::Advance;
use crate::messages::{Action, Update, Updated};
use crate::placement::roster::Roster;
use crate::placement::speed::Timing;
use crate::placement::worker::{AssignmentKind, Worker, WorkerId};
use crate::time::Time;

const MIN_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Round {
    expected: BTreeMap<WorkerId, Vec<Node>>,
    sums: Vec<Sum>,
    /// Once every sum is in: when that was, and the timing of the worker that answered last.
    completed: Option<(Time, Timing)>,
}

impl Round {
    /// Asks each owner for its open shards, unless it still owes an earlier answer.
    pub fn order_open_shards(
        &mut self,
        now: Time,
        job: &Job,
        state: &State,
        owners: &[WorkerId],
        roster: &mut Roster,
    ) -> Vec<Action> {
        let mut open: Vec<Option<WorkerId>> = owners.iter().copied().map(Some).collect();
        for node in self.expected.values().flatten().chain(self.sums.iter().map(|sum| &sum.node)) {
            node.shards().for_each(|shard| open[shard as usize] = None);
        }
        let is_free = |id: &WorkerId| roster.workers()[id].assignment.is_none();
        let free: BTreeSet<_> = open.iter().flatten().copied().filter(is_free).collect();
        let order = |id| {
            let root = Node::root(job.plan.shards());
            let nodes = root.cover(&|shard| open[shard as usize] == Some(id));
            self.expected.insert(id, nodes.clone());
            order_sums(now, job, state, roster.worker(id), nodes)
        };
        free.into_iter().map(order).collect()
    }

    pub fn expects_sums(&self) -> bool {
        self.expected.values().any(|nodes| !nodes.is_empty())
    }

    /// Opens a worker's shards for others. Its answers will be ignored.
    pub fn withdraw(&mut self, worker: WorkerId) {
        self.expected.remove(&worker);
    }

    /// Keeps a sum if it is expected from this worker, and returns whether it was.
    pub fn add(&mut self, worker: WorkerId, sum: Sum) -> bool {
        let Some(nodes) = self.expected.get_mut(&worker) else { return false };
        let is_expected = nodes.extract_if(.., |node| *node == sum.node).count() > 0;
        self.sums.extend(is_expected.then_some(sum));
        is_expected
    }

    /// Once every shard's sum is in, hands the state's values to the update, which changes them in
    /// place. `timing` is that of the last sum.
    pub fn start_update(
        &mut self,
        now: Time,
        job: &Arc<Job>,
        state: &mut State,
        timing: Timing,
    ) -> Option<Update> {
        if self.sums.iter().map(|sum| sum.node.count()).sum::<u32>() < job.plan.shards() {
            return None;
        }
        self.completed = Some((now, timing));
        self.sums.sort_by_key(|sum| sum.node);
        Some(Update {
            job: job.clone(),
            state: State { values: std::mem::take(&mut state.values), ..*state },
            sums: self.sums.clone(),
            tiles: 0..job.plan.network.tile_count(),
        })
    }

    pub fn is_updating(&self) -> bool {
        self.completed.is_some()
    }

    /// Takes the updated values back, and moves the state to the end of the round.
    pub fn finish(
        self,
        now: Time,
        plan: &Plan,
        state: &mut State,
        Updated { values, is_finite }: Updated,
    ) -> Result<Advance, Diverged> {
        let (completed_at, timing) = self.completed.expect("an update starts before it ends");
        let Timing { compute, transfer, .. } = timing;
        let first_step = state.step;
        state.values = values;
        state.end_round(plan, &self.sums, is_finite)?;
        let advance = Advance::between(plan, first_step, state.step);
        let (workers, bytes) = (self.expected.len() as u32, plan.network.bytes() as u64);
        let (bytes_sent, bytes_received) = (workers as u64 * bytes, self.sums.len() as u64 * bytes);
        let update = now - completed_at;
        Ok(Advance { compute, transfer, update, workers, bytes_sent, bytes_received, ..advance })
    }
}

/// Has the standby compute a sum that no round expects, only to measure its speed.
pub(super) fn order_sum_to_measure(
    now: Time,
    job: &Job,
    state: &State,
    standby: &mut Worker,
) -> Option<Action> {
    let nodes = Node::root(job.plan.shards()).cover(&|shard| standby.held.contains(&shard));
    let largest = nodes.into_iter().max_by_key(|node| node.count())?;
    Some(order_sums(now, job, state, standby, vec![largest]))
}

fn order_sums(now: Time, job: &Job, state: &State, to: &mut Worker, nodes: Vec<Node>) -> Action {
    let step = state.step;
    let samples: usize = nodes.iter().map(|&node| job.plan.round_samples(step, node)).sum();
    // The parameters go out, and a sum for each node comes back.
    let tensors = 1 + nodes.len();
    let timeout = to.speed.timeout(samples, tensors, MIN_TIMEOUT);
    let timing = Timing { samples: samples as u64, tensors: tensors as u64, ..Timing::default() };
    let wire_nodes = nodes.iter().map(|&node| node.into()).collect();
    let kind = AssignmentKind::Sums { unanswered: nodes, timing };
    let assignment = to.assign(now, step, timeout, kind);
    let compute = wire::Compute { assignment, job: job.id.clone(), step, nodes: wire_nodes };
    Action::Send(to.id, order::Kind::Compute(compute), state.parameters(&job.plan))
}
