//! What a worker computes: a node's part of a round, or a whole round on its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backprop::Backprop;
use super::local_steps::LocalSteps;
use super::optimizer::Update;
use super::plan::Plan;
use super::state::{Diverged, State, Sum};
use super::tree::Node;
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

    /// Writes the values of a node's [`Sum`] for the round from `step` on, and returns its loss.
    pub fn sum(&mut self, parameters: &[Line], step: u64, node: Node, values: &mut [Line]) -> f64 {
        if let Some(local_steps) = &mut self.local_steps {
            let loss = local_steps.train(&mut self.backprop, parameters, step, node);
            values.copy_from_slice(&local_steps.copy[..parameters.len()]);
            return loss;
        }
        let loss = self.backprop.propagate(parameters, step, node);
        self.backprop.write_gradient(values);
        loss
    }

    /// Takes one whole round, with the same bits as [`State::apply`] on the sums of any nodes.
    pub fn step(&mut self, state: &mut State) -> Result<(), Diverged> {
        let (step, node) = (state.step, Node::root(self.plan().shards()));
        if self.local_steps.is_some() {
            let mut values = vec![Line::ZERO; state.values.len()];
            let loss = self.sum(&state.values, step, node, &mut values);
            let sum = Sum { node, loss, values: values.into() };
            return state.apply(self.plan(), self.backprop.kernels, &[sum]);
        }
        let loss = self.backprop.propagate(&state.values, step, node);
        let update = Update::of_step(self.plan(), step);
        let is_finite = self.backprop.apply_gradient(update, state.values.make_mut());
        state.advance(self.plan(), loss, is_finite)
    }
}
