//! What a worker computes: a node's part of a round, or a whole round on its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::backprop::Backprop;
use super::local_steps::LocalSteps;
use super::optimizer::Update;
use super::plan::Plan;
use super::state::{Diverged, State, update_parts};
use super::tree::{Node, Sum};
use crate::data::dataset::Dataset;
use crate::kernels::Kernels;
use crate::tensor::Line;

/// Computes on the shards that it holds, on the current rayon pool.
pub struct Trainer {
    backprop: Backprop,
    local_steps: Option<LocalSteps>,
}

impl Trainer {
    pub fn new(plan: Plan, kernels: Kernels) -> Self {
        let local_steps = plan.has_local_steps().then(LocalSteps::default);
        Self { backprop: Backprop::new(plan, kernels), local_steps }
    }

    pub fn plan(&self) -> &Plan {
        &self.backprop.plan
    }

    /// Replaces the shards that it holds. Each must be complete. Computing on any other panics.
    pub fn hold(&mut self, shards: BTreeMap<u32, Arc<Dataset>>) {
        assert!(shards.iter().all(|(&shard, data)| data.len() == self.plan().shard_samples(shard)));
        self.backprop.shards.hold(shards);
    }

    /// Computes a node's sum for the round from `step` on, and returns its loss. `published` is the
    /// parameters, or all of [`Plan::published_lines`].
    pub fn compute_sum(&mut self, published: &[Line], step: u64, node: Node) -> f64 {
        let plan = &self.backprop.plan;
        let parameters = &published[..plan.network.lines()];
        let prepared = published.get(plan.state_lines()..).filter(|lines| !lines.is_empty());
        match (&mut self.local_steps, prepared) {
            (Some(local), _) => local.train(&mut self.backprop, parameters, step, node),
            (None, Some(prepared)) => {
                self.backprop.propagate_prepared(parameters, prepared, step, node)
            }
            (None, None) => self.backprop.propagate(parameters, step, node),
        }
    }

    /// Gets ahead with a node's sum, given only the first [`Plan::trunk_lines`] of the parameters.
    /// This and the next two are for a plan that has a trunk.
    pub fn begin_sum(&mut self, trunk: &[Line], step: u64, node: Node) {
        self.backprop.begin(trunk, step, node);
    }

    /// As [`Trainer::compute_sum`], but only the lines after the trunk's can then be written.
    pub fn compute_sum_but_trunk(&mut self, parameters: &[Line], step: u64, node: Node) -> f64 {
        self.backprop.propagate_but_trunk(parameters, step, node)
    }

    /// Computes what that has left out.
    pub fn finish_sum(&mut self, parameters: &[Line], step: u64, node: Node) {
        self.backprop.finish_trunk(parameters, step, node);
    }

    /// Writes some whole tiles of the sum that was computed last, such as a range of
    /// [`crate::Network::cut`].
    pub fn write_sum(&self, lines: Range<usize>, out: &mut [Line]) {
        match &self.local_steps {
            Some(local_steps) => out.copy_from_slice(&local_steps.copy[lines]),
            None => self.backprop.write_gradient(lines, out),
        }
    }

    /// A node's whole sum, and its loss.
    pub fn sum(&mut self, published: &[Line], step: u64, node: Node) -> (Sum, f64) {
        let loss = self.compute_sum(published, step, node);
        let mut values = vec![Line::ZERO; self.plan().network.lines()];
        self.write_sum(0..values.len(), &mut values);
        (Sum { node, values: values.into() }, loss)
    }

    /// Takes one whole round, with the same bits as [`update_parts`] on the sums of any nodes.
    pub fn step(&mut self, state: &mut State) -> Result<(), Diverged> {
        let (step, node) = (state.step, Node::root(self.plan().shards()));
        if self.local_steps.is_some() {
            let (sum, loss) = self.sum(&state.values, step, node);
            let (plan, kernels, parts) = (self.plan(), self.backprop.kernels, [(0, vec![sum])]);
            let is_finite = update_parts(plan, kernels, step, &parts, state.values.make_mut());
            return state.advance(self.plan(), loss, is_finite);
        }
        let loss = self.backprop.propagate(&state.values, step, node);
        let update = Update::of_step(self.plan(), step);
        let is_finite = self.backprop.apply_gradient(update, state.values.make_mut());
        state.advance(self.plan(), loss, is_finite)
    }
}
