//! Asks one worker for the sums of some nodes, and sets the deadline for its answer.

use std::time::Duration;

use lockstep_common::{Job, Node, Plan, State};
use lockstep_proto::wire::{self, order};

use crate::messages::Action;
use crate::placement::roster::Roster;
use crate::placement::speed::{self, Timing};
use crate::placement::worker::{AssignmentKind, WorkerId};
use crate::time::Time;

pub(super) const MIN_TIMEOUT: Duration = Duration::from_millis(250);

/// Has the standby compute a sum that no round expects, only to measure its speed.
pub(super) fn order_sum_to_measure(
    now: Time,
    job: &Job,
    state: &State,
    roster: &mut Roster,
    id: WorkerId,
) -> Option<Action> {
    let held = &roster.workers()[&id].held;
    let nodes = Node::root(job.plan.shards()).cover(&|shard| held.contains(&shard));
    let largest = nodes.into_iter().max_by_key(|node| node.count())?;
    Some(order_sums(now, job, state, roster, id, vec![largest], 1))
}

pub(super) fn order_sums(
    now: Time,
    job: &Job,
    state: &State,
    roster: &mut Roster,
    id: WorkerId,
    nodes: Vec<Node>,
    parts: usize,
) -> Action {
    let (plan, step) = (&job.plan, state.step);
    let seconds = roster.direct_seconds(id, samples(plan, state, &nodes), direct_tensors(&nodes));
    let wire_nodes = nodes.iter().map(|&node| node.into()).collect();
    let (timeout, kind) =
        (speed::timeout(seconds, MIN_TIMEOUT), assignment(plan, state, nodes, false));
    let assignment = roster.worker(id).assign(now, step, timeout, kind);
    let (job, parts) = (job.id.clone(), parts as u32);
    let compute = wire::Compute { assignment, job, step, nodes: wire_nodes, parts, route: None };
    Action::Send(id, order::Kind::Compute(compute), state.parameters(plan))
}

pub(super) fn assignment(
    plan: &Plan,
    state: &State,
    nodes: Vec<Node>,
    has_route: bool,
) -> AssignmentKind {
    // A route's transfers say little of any one member's link.
    let tensors = if has_route { 0 } else { direct_tensors(&nodes) as u64 };
    let timing =
        Timing { samples: samples(plan, state, &nodes) as u64, tensors, ..Timing::default() };
    let _parameters = state.parameters(plan);
    AssignmentKind::Sums { unanswered: nodes, timing, has_route, _parameters }
}

pub(super) fn samples(plan: &Plan, state: &State, nodes: &[Node]) -> usize {
    nodes.iter().map(|&node| plan.round_samples(state.step, node)).sum()
}

/// The parameters go out, and a sum for each node comes back.
fn direct_tensors(nodes: &[Node]) -> usize {
    1 + nodes.len()
}
