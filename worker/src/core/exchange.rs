//! One member's side of a route: it collects the parameters and sends its sums to the adders. If it
//! is an adder, it also passes on its parts of the parameters, and adds its parts of the sums.
//!
//! Parameters travel from the first part to the last, and sums from the last to the first: the orders
//! in which the passes need and make them. So a network's trunk is computed while the rest travels.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lockstep_common::{Kernels, Line, Node, Sum, Tensor, add_sums};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{EvenCut, Payload};

use super::task::{HeadStart, Report, Task};

pub(super) struct Exchange {
    route: wire::Route,
    cut: EvenCut,
    kernels: Kernels,
    /// Until the parameters are whole.
    waiting_task: Option<Box<Task>>,
    parameters: Vec<Line>,
    has_parameters: Vec<bool>,
    parameters_missing: usize,
    /// The size of the trunk, and how many of the parts that it lies in have yet to come.
    trunk_lines: usize,
    trunk_missing: usize,
    /// Its own sums that have parts left.
    own_sums: Vec<OwnSum>,
    /// Its own nodes that the task has yet to report.
    nodes_left: Vec<Node>,
    /// Every member's nodes, and the fewest nodes that they add up to. Both are in ascending order.
    nodes: Vec<Node>,
    totals: Vec<Node>,
    /// The sums that have come of the parts that it has yet to add.
    to_add: BTreeMap<usize, BTreeMap<Node, Tensor>>,
    is_abandoned: bool,
    /// What it has to send, or to compute.
    pub output: Vec<Output>,
}

struct OwnSum {
    node: Node,
    /// What has been computed of it: the lines from `first_line` to the end.
    first_line: usize,
    values: Tensor,
    /// The parts before this one are still to be sent.
    unsent: usize,
}

pub(super) enum Output {
    Peer(u64, wire::Part, Tensor),
    Coordinator(Report),
    Begin(HeadStart),
    Compute(Box<Task>),
}

impl OwnSum {
    fn slice(&self, lines: Range<usize>) -> Tensor {
        self.values.slice(lines.start - self.first_line..lines.end - self.first_line)
    }
}

impl Exchange {
    pub fn new(
        route: wire::Route,
        parts: usize,
        task: Box<Task>,
        kernels: Kernels,
    ) -> Result<Self> {
        let plan = &task.job.plan;
        let cut = EvenCut::new(plan.network.lines(), parts).context("a route has a wrong cut")?;
        let (members, adders, place) = (route.members.len(), route.adders as usize, route.place);
        let is_sound = (1..=members).contains(&adders) && (place as usize) < members;
        ensure!(is_sound && route.window > 0, "a route has no adder, no window or no such place");
        let nodes = route.members.iter().flat_map(|member| &member.nodes);
        let nodes: Option<Vec<_>> = nodes.map(|node| node.check(plan)).collect();
        let mut nodes = nodes.context("a route names no subtree")?;
        nodes.sort();
        let are_disjoint = nodes.is_sorted_by(|a, b| a.shards().end <= b.first());
        ensure!(are_disjoint, "a route names a shard twice");
        let own_parts = (place as usize..parts).step_by(adders).filter(|_| place < route.adders);
        let trunk_lines = plan.trunk_lines();
        Ok(Self {
            to_add: own_parts.map(|part| (part, BTreeMap::new())).collect(),
            totals: Node::merge(&nodes, plan.shards()),
            parameters: vec![Line::ZERO; plan.network.lines()],
            has_parameters: vec![false; parts],
            parameters_missing: parts,
            trunk_lines,
            trunk_missing: (0..parts)
                .filter(|&part| cut.lines_of(part).start < trunk_lines)
                .count(),
            own_sums: Vec::new(),
            nodes_left: task.nodes(),
            waiting_task: Some(task),
            is_abandoned: false,
            output: Vec::new(),
            route,
            cut,
            kernels,
            nodes,
        })
    }

    pub fn assignment(&self) -> u64 {
        self.route.members[self.place()].assignment
    }

    /// Takes a part from the coordinator or a peer. One that does not fit the route is dropped, and
    /// then the route misses its deadline.
    pub fn receive(&mut self, part: wire::Part, values: Tensor) {
        let index = self.cut.find(part.first_line, values.len());
        let Some(index) = index.filter(|_| !self.is_abandoned) else { return };
        let Some(named) = part.node else { return self.receive_parameters(index, values) };
        if let Ok(found) = self.nodes.binary_search_by_key(&named.first, |node| node.first()) {
            self.add(index, self.nodes[found], values);
            self.send_sums();
        }
    }

    /// Takes a report of its task: a node's sum, with any trunk's lines last, and then its loss.
    pub fn computed(&mut self, report: Report) {
        match report {
            (report::Kind::Part(_), _) if self.is_abandoned => {}
            (report::Kind::Part(part), Payload::Inline(values)) => {
                let (node, first_line) = (self.nodes_left[0], part.first_line as usize);
                let mut sum = OwnSum { node, first_line, values, unsent: self.cut.parts() };
                let new_lines = first_line..first_line + sum.values.len();
                if let Some(rest) = self.own_sums.pop_if(|last| last.node == node) {
                    sum.values = [&sum.values[..], &rest.values[..]].concat().into();
                    sum.unsent = rest.unsent;
                }
                // Its own parts need no link, so they do not wait for the window.
                for index in Vec::from_iter(self.to_add.keys().rev().copied()) {
                    let lines = self.cut.lines_of(index);
                    if new_lines.contains(&lines.start) {
                        self.add(index, node, sum.slice(lines));
                    }
                }
                self.own_sums.push(sum);
                self.send_sums();
            }
            loss => {
                self.nodes_left.remove(0);
                self.output.push(Output::Coordinator(loss));
            }
        }
    }

    /// A task that has begun runs to its end, but nothing more is sent to a peer or added.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
        self.to_add.clear();
        if self.waiting_task.take().is_some() {
            self.nodes_left.clear();
        }
    }

    /// With nothing left to add the window has no end, so every part has been sent.
    pub fn is_finished(&self) -> bool {
        self.nodes_left.is_empty() && self.to_add.is_empty()
    }

    fn receive_parameters(&mut self, index: usize, values: Tensor) {
        if std::mem::replace(&mut self.has_parameters[index], true) {
            return;
        }
        if self.adder_of(index) == self.place() {
            for place in self.other_places() {
                self.send_to(place, None, index, values.clone());
            }
        }
        self.parameters[self.cut.lines_of(index)].copy_from_slice(&values);
        self.parameters_missing -= 1;
        if let Some(mut task) = self.waiting_task.take_if(|_| self.parameters_missing == 0) {
            task.set_parameters(std::mem::take(&mut self.parameters).into());
            self.output.push(Output::Compute(task));
        }
        if self.cut.lines_of(index).start < self.trunk_lines {
            self.trunk_missing -= 1;
            if let Some(task) = self.waiting_task.as_ref().filter(|_| self.trunk_missing == 0) {
                let trunk = self.parameters[..self.trunk_lines].to_vec().into();
                self.output.push(Output::Begin(task.head_start(trunk)));
            }
        }
    }

    /// Once a part has come from every node, reports its totals.
    fn add(&mut self, index: usize, node: Node, values: Tensor) {
        let Some(sums) = self.to_add.get_mut(&index) else { return };
        sums.insert(node, values);
        if sums.len() < self.nodes.len() {
            return;
        }
        let sums = self.to_add.remove(&index).into_iter().flatten();
        let sums: Vec<_> = sums.map(|(node, values)| Sum { node, values }).collect();
        let mut rest = &sums[..];
        for &total in &self.totals {
            let inside;
            (inside, rest) =
                rest.split_at(rest.partition_point(|sum| sum.node.first() < total.shards().end));
            let part = report::Kind::Part(self.part(self.place(), Some(total), index));
            let values = Payload::Inline(add_sums(self.kernels, inside));
            self.output.push(Output::Coordinator((part, values)));
        }
    }

    /// Sends the parts that the window allows. Were they all sent at once, the totals would queue
    /// behind them, and the coordinator's link would start only when this one had finished.
    fn send_sums(&mut self) {
        let (adders, window) = (self.route.adders as usize, self.route.window as usize);
        let parts = self.cut.parts();
        let limit = |oldest: &usize| {
            parts.saturating_sub(((parts - 1 - oldest) / adders + window) * adders)
        };
        let lowest = self.to_add.keys().next_back().map_or(0, limit);
        let mut own_sums = std::mem::take(&mut self.own_sums);
        let end = own_sums.iter().map(|sum| sum.unsent).max().unwrap_or(0);
        for index in (lowest..end).rev() {
            let lines = self.cut.lines_of(index);
            let is_due =
                |sum: &&mut OwnSum| sum.unsent == index + 1 && sum.first_line <= lines.start;
            for sum in own_sums.iter_mut().filter(is_due) {
                sum.unsent = index;
                if self.adder_of(index) != self.place() {
                    self.send_to(
                        self.adder_of(index),
                        Some(sum.node),
                        index,
                        sum.slice(lines.clone()),
                    );
                }
            }
        }
        own_sums.retain(|sum| sum.unsent > 0);
        self.own_sums = own_sums;
    }

    fn send_to(&mut self, place: usize, node: Option<Node>, index: usize, values: Tensor) {
        let part = self.part(place, node, index);
        self.output.push(Output::Peer(self.route.members[place].peer, part, values));
    }

    fn part(&self, place: usize, node: Option<Node>, index: usize) -> wire::Part {
        let (assignment, lines) = (self.route.members[place].assignment, self.cut.lines_of(index));
        wire::Part { assignment, node: node.map(Into::into), first_line: lines.start as u64 }
    }

    /// Each adder starts with the member after it, so that no link gets all their parts at once.
    fn other_places(&self) -> impl Iterator<Item = usize> + use<> {
        (self.place() + 1..self.route.members.len()).chain(0..self.place())
    }

    fn adder_of(&self, index: usize) -> usize {
        index % self.route.adders as usize
    }

    fn place(&self) -> usize {
        self.route.place as usize
    }
}
