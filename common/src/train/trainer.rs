//! What a worker computes, on any device: a node's part of a round, or whole rounds on its own.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::backend::{Backend, Device, Shards, Stepped};
use super::local_steps::LocalSteps;
use super::optimizer::Update;
use super::plan::Plan;
use super::state::{State, update_parts};
use super::tree::{Node, Sum};
use crate::data::dataset::Dataset;
use crate::kernels::Kernels;
use crate::tensor::{Line, Tensor};

/// Computes on the shards that it holds. Its errors are those of its [`Device`].
pub struct Trainer {
    plan: Plan,
    backend: Box<dyn Backend>,
    /// With local steps, the copies are added and averaged on the processor.
    kernels: Kernels,
    local_steps: Option<LocalSteps>,
    /// With local steps, the parameters of the state that it has resumed.
    mean: Tensor,
    evaluates: bool,
}

impl Trainer {
    pub fn new(plan: &Plan, device: &dyn Device, evaluation_sets: &[Arc<Dataset>]) -> Result<Self> {
        let kernels = device.kernels();
        Ok(Self {
            plan: plan.clone(),
            backend: device.open(plan, evaluation_sets)?,
            kernels,
            local_steps: plan.has_local_steps().then(|| LocalSteps::new(kernels)),
            mean: Tensor::default(),
            evaluates: !evaluation_sets.is_empty(),
        })
    }

    /// Replaces the shards that it holds. Each must be complete. Computing on any other panics.
    pub fn hold(&mut self, shards: Shards) -> Result<()> {
        assert!(shards.iter().all(|(&shard, data)| data.len() == self.plan.shard_samples(shard)));
        self.backend.hold(shards)
    }

    /// Computes a node's sum for the round from `step` on, and returns its loss. `published` is the
    /// parameters, or all of [`Plan::published_lines`].
    pub fn compute_sum(&mut self, published: &[Line], step: u64, node: Node) -> Result<f64> {
        match &mut self.local_steps {
            Some(local) => local.train(&self.plan, &mut *self.backend, published, step, node),
            None => self.backend.propagate(published, step, node),
        }
    }

    /// Writes one of the ranges of [`crate::Network::cut`], of the sum that was computed last.
    pub fn write_sum(&self, lines: Range<usize>, out: &mut [Line]) -> Result<()> {
        match &self.local_steps {
            Some(local_steps) => out.copy_from_slice(&local_steps.sum[lines]),
            None => self.backend.write_gradient(lines, out)?,
        }
        Ok(())
    }

    /// A node's whole sum, and its loss.
    pub fn sum(&mut self, published: &[Line], step: u64, node: Node) -> Result<(Sum, f64)> {
        let loss = self.compute_sum(published, step, node)?;
        let mut values = vec![Line::ZERO; self.plan.network.lines()];
        self.write_sum(0..values.len(), &mut values)?;
        Ok((Sum { node, values: values.into() }, loss))
    }

    /// Takes the values out of the state that [`Trainer::advance`] is to go on from. They stay on
    /// the device, and [`Trainer::write_values`] fetches them.
    pub fn resume(&mut self, state: &mut State) -> Result<()> {
        let values = std::mem::take(&mut state.values);
        match self.local_steps {
            Some(_) => self.mean = values,
            None => self.backend.load(&values)?,
        }
        Ok(())
    }

    /// Takes at least one round, and stops at an epoch's end or at `until_step` at the latest. The
    /// bits are those of [`update_parts`] on the sums of any nodes. It may fail with
    /// [`crate::Diverged`].
    pub fn advance(&mut self, state: &mut State, until_step: u64) -> Result<()> {
        let (step, node) = (state.step, Node::root(self.plan.shards()));
        if self.local_steps.is_some() {
            let (sum, loss) = self.sum(&self.mean.clone(), step, node)?;
            let (parts, mean) = ([(0, vec![sum])], self.mean.make_mut());
            let is_finite = update_parts(&self.plan, self.kernels, step, &parts, mean);
            return Ok(state.advance(&self.plan, loss, is_finite)?);
        }
        let update = |step| Update::of_step(&self.plan, step);
        for Stepped { loss, is_finite } in
            self.backend.take_steps(node, step..until_step, &update)?
        {
            state.advance(&self.plan, loss, is_finite)?;
        }
        Ok(())
    }

    /// Writes the values of the state that it has reached.
    pub fn write_values(&self, out: &mut [Line]) -> Result<()> {
        match self.local_steps {
            Some(_) => out.copy_from_slice(&self.mean),
            None => self.backend.write_values(out)?,
        }
        Ok(())
    }

    /// At an epoch's end, how many samples of each evaluation set are classified rightly.
    pub fn count_correct(&mut self) -> Result<Vec<u64>> {
        if self.evaluates && self.local_steps.is_some() {
            self.backend.load(&self.mean)?;
        }
        self.backend.count_correct()
    }
}
