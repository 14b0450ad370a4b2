//! A round that is split over workers: the orders for its sums, their arrival, and its end.
//!
//! A shard's sum has arrived, or is expected from one worker, or is open. Before a shard goes to
//! another worker, the round stops expecting it from the first. So no shard is ever counted twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_common::{Diverged, Job, Line, Node, Plan, State, Sum, Tensor, add_losses};
use lockstep_proto::{Transport, wire};

use super::meter::Advance;
use super::orders::{MIN_TIMEOUT, assignment, order_sums, samples};
use super::parts::Parts;
use super::route::Route;
use crate::messages::{Action, Update, Updated};
use crate::placement::roster::Roster;
use crate::placement::routing::RoutePlan;
use crate::placement::speed::{self, Timing};
use crate::placement::worker::WorkerId;
use crate::time::Time;

/// A route is given up after this share of its members' timeout. Those that only waited for another
/// then answer in time, and the one that is at fault does not.
const ROUTE_TIMEOUT_SHARE: f64 = 0.75;

/// Without a route, a sum comes in parts of about this size, and in no more than so many.
const PART_LINES: usize = (1 << 20) / Line::BYTES;
const MAX_PARTS: usize = 8;

pub(super) struct Round {
    /// The nodes that each worker has yet to compute.
    expected: BTreeMap<WorkerId, Vec<Node>>,
    losses: BTreeMap<Node, f64>,
    /// The shards that are neither expected nor computed.
    open: BTreeSet<u32>,
    parts: Parts,
    /// Into how many parts a worker outside the route cuts its sums.
    direct_parts: usize,
    route: Option<Route>,
    /// Whether a worker on this host reads the state.
    publishes: bool,
    began_at: Time,
    /// When the last report came, and the timing of the last worker to finish computing.
    heard_at: Time,
    last_timing: (Time, Timing),
    longest_routed_compute: Duration,
    traffic: Advance,
}

impl Round {
    /// `None` until the owners that might share a route are all free, since a route has one start.
    pub fn start(
        now: Time,
        job: &Job,
        state: &State,
        owners: &[WorkerId],
        roster: &mut Roster,
    ) -> Option<(Self, Vec<Action>)> {
        let (plan, team) = (&job.plan, BTreeSet::from_iter(owners.iter().copied()));
        let workers = || team.iter().map(|id| &roster.workers()[id]);
        if workers().any(|worker| worker.has_peers && worker.assignment.is_some()) {
            return None;
        }
        let local = workers().filter(|worker| worker.transport == Transport::SharedMemory).count();
        // Updating a part while the next is on its way pays for a copy of the state only on a network.
        let most_parts = if local == team.len() { 1 } else { MAX_PARTS };
        let direct_parts = (plan.network.lines() / PART_LINES).clamp(1, most_parts);
        let mut round = Self {
            expected: BTreeMap::new(),
            losses: BTreeMap::new(),
            open: (0..plan.shards()).collect(),
            parts: Parts::new(plan.network.cut(direct_parts), plan.shards()),
            direct_parts,
            route: None,
            publishes: local > 0,
            began_at: now,
            heard_at: now,
            last_timing: (now, Timing::default()),
            longest_routed_compute: Duration::ZERO,
            traffic: Advance::default(),
        };
        let mut orders = Vec::new();
        if let Some(route) = roster.plan_route(now, &team) {
            orders = round.start_route(job, state, owners, roster, route);
        }
        orders.extend(round.order_open_shards(now, job, state, owners, roster));
        Some((round, orders))
    }

    fn start_route(
        &mut self,
        job: &Job,
        state: &State,
        owners: &[WorkerId],
        roster: &mut Roster,
        route: RoutePlan,
    ) -> Vec<Action> {
        let (plan, now, ids) = (&job.plan, self.began_at, &route.group.members);
        let shares: Vec<_> = ids.iter().map(|&id| (id, self.expect(plan, owners, id))).collect();
        let compute = |(id, nodes): &(WorkerId, Vec<Node>)| {
            roster.workers()[id].speed.seconds(samples(plan, state, nodes) as f64, 0)
        };
        let transfer = route.seconds_per_tensor * route.group.tensors() as f64;
        let seconds = shares.iter().map(compute).fold(0.0, f64::max) + transfer;
        let timeout = speed::timeout(seconds, MIN_TIMEOUT);
        let member = |(peer, nodes): (WorkerId, Vec<Node>)| {
            let wire_nodes = nodes.iter().map(|&node| node.into()).collect();
            let kind = assignment(plan, state, nodes, true);
            let assignment = roster.worker(peer).assign(now, state.step, timeout, kind);
            wire::Member { peer, assignment, nodes: wire_nodes }
        };
        let members = shares.into_iter().map(member).collect();
        let deadline = now + timeout.mul_f64(ROUTE_TIMEOUT_SHARE);
        let route = Route::new(plan, route, members, state.parameters(plan), deadline);
        (self.parts, self.direct_parts) = (Parts::new(route.cut(), plan.shards()), 1);
        self.traffic.bytes_sent += plan.network.bytes() as u64;
        self.route.insert(route).start(&job.id, state.step)
    }

    /// Asks each owner for its open shards, unless it still owes an earlier answer.
    pub fn order_open_shards(
        &mut self,
        now: Time,
        job: &Job,
        state: &State,
        owners: &[WorkerId],
        roster: &mut Roster,
    ) -> Vec<Action> {
        let is_free = |id: &WorkerId| roster.workers()[id].assignment.is_none();
        let free = self.open.iter().map(|&shard| owners[shard as usize]).filter(is_free);
        let free = BTreeSet::from_iter(free);
        let mut is_published = false;
        let order = |id| {
            let nodes = self.expect(&job.plan, owners, id);
            let is_local = roster.workers()[&id].transport == Transport::SharedMemory;
            let is_copied = !is_local || !std::mem::replace(&mut is_published, true);
            self.traffic.bytes_sent += job.plan.network.bytes() as u64 * u64::from(is_copied);
            order_sums(now, job, state, roster, id, nodes, self.direct_parts)
        };
        free.into_iter().map(order).collect()
    }

    /// Takes a worker's open shards, as the fewest nodes.
    fn expect(&mut self, plan: &Plan, owners: &[WorkerId], id: WorkerId) -> Vec<Node> {
        let is_its = |shard| owners[shard as usize] == id && self.open.contains(&shard);
        let nodes = Node::root(plan.shards()).cover(&is_its);
        nodes.iter().flat_map(|node| node.shards()).for_each(|shard| _ = self.open.remove(&shard));
        self.expected.insert(id, nodes.clone());
        nodes
    }

    pub fn expects_sums(&self) -> bool {
        self.expected.values().any(|nodes| !nodes.is_empty())
            || self.route.as_ref().is_some_and(Route::expects_totals)
    }

    pub fn expects_of(&self, worker: WorkerId) -> bool {
        self.expected.get(&worker).is_some_and(|nodes| !nodes.is_empty())
    }

    pub fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }

    pub fn route_mut(&mut self) -> Option<&mut Route> {
        self.route.as_mut()
    }

    /// Whether its route has failed, so that it must start again. If so, the roster is told.
    pub fn has_failed(&self, now: Time, roster: &mut Roster) -> bool {
        let Some(route) = &self.route else { return false };
        let has_timed_out = route.deadline().is_some_and(|deadline| deadline <= now);
        if has_timed_out || route.is_broken() {
            roster.record_failed_route(now, now - self.began_at, has_timed_out);
        }
        has_timed_out || route.is_broken()
    }

    /// Opens a worker's shards for others. Its answers will be ignored.
    pub fn withdraw(&mut self, worker: WorkerId) {
        self.route.iter_mut().for_each(|route| route.lose_member(worker));
        for node in self.expected.remove(&worker).into_iter().flatten() {
            self.parts.remove(node);
            self.open.extend(node.shards());
        }
    }

    /// Keeps a part if it is expected from this worker. `has_route` is true of its assignment.
    pub fn add_part(
        &mut self,
        now: Time,
        plan: &Plan,
        (worker, has_route): (WorkerId, bool),
        part: wire::Part,
        values: Tensor,
    ) -> Result<()> {
        let node =
            part.node.and_then(|node| node.check(plan)).context("a part names no subtree")?;
        let is_expected = !has_route && self.is_expected(worker, node);
        match &mut self.route {
            Some(route) if has_route && route.has(worker) => {
                route.receive_total(worker, node, part.first_line, values.len())?
            }
            _ if is_expected => {}
            _ => return Ok(()),
        }
        self.heard_at = now;
        self.traffic.bytes_received += size_of_val(&values[..]) as u64;
        self.parts.add(part.first_line, Sum { node, values })
    }

    /// Notes that a node has been computed, and returns whether that was expected of this worker.
    /// `timing` comes with its last node.
    pub fn add_loss(
        &mut self,
        now: Time,
        (worker, has_route): (WorkerId, bool),
        node: Node,
        loss: f64,
        timing: Option<Timing>,
    ) -> Result<bool> {
        if !self.is_expected(worker, node) {
            return Ok(false);
        }
        ensure!(has_route || self.parts.has_all_of(node), "expected a gradient before its loss");
        self.expected.entry(worker).or_default().retain(|&other| other != node);
        self.losses.insert(node, loss);
        self.heard_at = now;
        if let Some(timing) = timing {
            self.last_timing = (now, timing);
            if has_route {
                self.longest_routed_compute = self.longest_routed_compute.max(timing.compute);
            }
        }
        Ok(true)
    }

    fn is_expected(&self, worker: WorkerId, node: Node) -> bool {
        self.expected.get(&worker).is_some_and(|nodes| nodes.contains(&node))
    }

    pub fn start_update(&mut self, job: &Arc<Job>, state: &mut State) -> Option<Update> {
        let has_all_sums = self.open.is_empty() && !self.expects_sums();
        self.parts.start_update(job, state, has_all_sums, self.publishes)
    }

    pub fn is_updating(&self) -> bool {
        self.parts.is_updating()
    }

    pub fn receive_update(&mut self, updated: Updated) {
        self.parts.receive_update(updated);
    }

    /// Once every part is updated, moves the state to the end of the round.
    pub fn commit(
        &mut self,
        now: Time,
        plan: &Plan,
        state: &mut State,
        roster: &mut Roster,
    ) -> Option<Result<Advance, Diverged>> {
        let ((values, is_finite), first_step) = (self.parts.finish()?, state.step);
        state.values = values;
        let outcome = state.advance(plan, add_losses(std::mem::take(&mut self.losses)), is_finite);
        if self.route.is_some() {
            let took = self.heard_at - self.began_at;
            roster.record_route(took.saturating_sub(self.longest_routed_compute));
        }
        let (computed_at, Timing { compute, transfer, queued, preempted, .. }) = self.last_timing;
        let Advance { steps, samples, .. } = Advance::between(plan, first_step, state.step);
        Some(outcome.map(|()| Advance {
            steps,
            samples,
            workers: self.expected.len() as u32,
            compute: compute.saturating_sub(preempted),
            transfer: transfer.saturating_sub(queued) + (self.heard_at - computed_at),
            update: now - self.heard_at,
            ..self.traffic
        }))
    }
}
