//! A round's way through adders: their orders, the parameters that they pass on, and their totals.
//!
//! A route is never mended. If a member or a link fails, the round starts again from the same state.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};
use lockstep_common::{Node, Plan, Tensor};
use lockstep_proto::EvenCut;
use lockstep_proto::wire::{self, order};

use crate::messages::Action;
use crate::placement::routing::RoutePlan;
use crate::placement::worker::WorkerId;
use crate::time::Time;

/// With fewer parts on their way a link would stand idle, and more would fill a worker's queue.
const MIN_WINDOW: usize = 2;
const MAX_WINDOW: usize = 32;

pub(super) struct Route {
    /// Each member's `place` is still to be filled in.
    order: wire::Route,
    places: BTreeMap<WorkerId, usize>,
    cut: EvenCut,
    parameters: Tensor,
    /// For each adder, the next part of the parameters to send it.
    next_parts: Vec<usize>,
    /// The fewest nodes that the members' nodes add up to, and the parts of them that have come.
    totals: Vec<Node>,
    received: BTreeSet<(usize, Node)>,
    deadline: Time,
    is_broken: bool,
}

impl Route {
    /// `members` are those of `plan.group`, in the same order.
    pub fn new(
        plan: &Plan,
        RoutePlan { group, seconds_per_tensor, round_trip }: RoutePlan,
        members: Vec<wire::Member>,
        parameters: Tensor,
        deadline: Time,
    ) -> Self {
        let cut = EvenCut::for_adders(parameters.len(), group.adders);
        // The window must last for a round trip, with some to spare.
        let parts_per_second = (cut.parts() / group.adders) as f64 / seconds_per_tensor;
        let window = (2.0 * round_trip.as_secs_f64() * parts_per_second + 1.0).ceil() as usize;
        let window = window.clamp(MIN_WINDOW, MAX_WINDOW) as u32;
        let nodes = members.iter().flat_map(|member| &member.nodes);
        let nodes: Vec<_> = nodes.filter_map(|node| node.check(plan)).collect();
        let totals = Node::merge(&nodes, plan.shards());
        Self {
            order: wire::Route { members, adders: group.adders as u32, place: 0, window },
            places: group.members.into_iter().zip(0..).collect(),
            next_parts: (0..group.adders).collect(),
            received: BTreeSet::new(),
            is_broken: false,
            cut,
            parameters,
            totals,
            deadline,
        }
    }

    pub fn cut(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let cut = self.cut;
        (0..cut.parts()).map(move |part| cut.lines_of(part))
    }

    /// Each member's order, and then the first parts of the parameters. The rest follow as the
    /// adders take them, so that all adders get theirs at the same pace, and pass them on meanwhile.
    pub fn start(&mut self, job: &str, step: u64) -> Vec<Action> {
        let compute = |(member, place): (&wire::Member, u32)| {
            let compute = wire::Compute {
                assignment: member.assignment,
                job: job.to_owned(),
                step,
                nodes: member.nodes.clone(),
                parts: self.cut.parts() as u32,
                route: Some(wire::Route { place, ..self.order.clone() }),
            };
            Action::order(member.peer, order::Kind::Compute(compute))
        };
        let mut orders: Vec<_> = self.order.members.iter().zip(0..).map(compute).collect();
        // The answer to the order fills the window.
        for _ in 1..self.order.window {
            orders.extend((0..self.next_parts.len()).filter_map(|adder| self.next_part(adder)));
        }
        orders
    }

    pub fn has(&self, worker: WorkerId) -> bool {
        self.places.contains_key(&worker)
    }

    pub fn receive_ready(&mut self, adder: WorkerId) -> Option<Action> {
        self.next_part(*self.places.get(&adder)?)
    }

    /// Checks a member's part, and counts it.
    pub fn receive_total(
        &mut self,
        from: WorkerId,
        node: Node,
        first: u64,
        lines: usize,
    ) -> Result<()> {
        let is_its = |part: &usize| part % self.next_parts.len() == self.places[&from];
        let part =
            self.cut.find(first, lines).filter(is_its).filter(|_| self.totals.contains(&node));
        ensure!(
            part.is_some_and(|part| self.received.insert((part, node))),
            "expected a gradient's total for one of its parts, found {lines} lines from line {first}"
        );
        Ok(())
    }

    pub fn expects_totals(&self) -> bool {
        self.received.len() < self.totals.len() * self.cut.parts()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.expects_totals().then_some(self.deadline)
    }

    pub fn lose_member(&mut self, worker: WorkerId) {
        self.is_broken |= self.has(worker);
    }

    pub fn lose_link(&mut self, member: WorkerId, peer: WorkerId) {
        let is_adder = self.places.get(&peer).is_some_and(|&place| place < self.next_parts.len());
        self.is_broken |= is_adder && self.has(member) && self.expects_totals();
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Frees the members that are waiting for each other.
    pub fn abandon(&self) -> impl Iterator<Item = Action> {
        self.order.members.iter().map(|&wire::Member { peer, assignment, .. }| {
            Action::order(peer, order::Kind::Abandon(wire::Abandon { assignment }))
        })
    }

    fn next_part(&mut self, adder: usize) -> Option<Action> {
        let adders = self.next_parts.len();
        let next = self.next_parts.get_mut(adder).filter(|next| **next < self.cut.parts())?;
        let lines = self.cut.lines_of(std::mem::replace(next, *next + adders));
        let wire::Member { peer, assignment, .. } = self.order.members[adder];
        let part = wire::Part { assignment, node: None, first_line: lines.start as u64 };
        Some(Action::Send(peer, order::Kind::Part(part), self.parameters.slice(lines)))
    }
}
