//! The processor as a device. It computes on the current rayon pool, and never fails.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::backend::{Backend, Device, Shards, Stepped};
use super::backprop::Backprop;
use super::optimizer::Update;
use super::plan::Plan;
use super::tree::Node;
use crate::data::dataset::Dataset;
use crate::kernels::Kernels;
use crate::model::prediction::evaluate;
use crate::tensor::Line;

struct Processor {
    backprop: Backprop,
    /// The parameters and the moments.
    values: Vec<Line>,
    evaluation_sets: Vec<Arc<Dataset>>,
}

impl Device for Kernels {
    fn name(&self) -> String {
        format!("{} kernels", Kernels::name(*self))
    }

    fn kernels(&self) -> Kernels {
        *self
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn open(&self, plan: &Plan, evaluation_sets: &[Arc<Dataset>]) -> Result<Box<dyn Backend>> {
        let backprop = Backprop::new(plan.clone(), *self);
        let evaluation_sets = evaluation_sets.to_vec();
        Ok(Box::new(Processor { backprop, values: Vec::new(), evaluation_sets }))
    }
}

impl Backend for Processor {
    fn hold(&mut self, shards: Shards) -> Result<()> {
        self.backprop.shards.hold(shards);
        Ok(())
    }

    fn propagate(&mut self, published: &[Line], step: u64, node: Node) -> Result<f64> {
        let plan = &self.backprop.plan;
        let parameters = &published[..plan.network.lines()];
        self.values = Vec::new();
        Ok(match published.get(plan.state_lines()..).filter(|lines| !lines.is_empty()) {
            Some(prepared) => self.backprop.propagate_prepared(parameters, prepared, step, node),
            None => self.backprop.propagate(parameters, step, node),
        })
    }

    fn write_gradient(&self, lines: Range<usize>, out: &mut [Line]) -> Result<()> {
        self.backprop.write_gradient(lines, out);
        Ok(())
    }

    fn load(&mut self, values: &[Line]) -> Result<()> {
        values.clone_into(&mut self.values);
        self.values.resize(self.backprop.plan.optimizer_lines(), Line::ZERO);
        Ok(())
    }

    fn take_steps(
        &mut self,
        node: Node,
        steps: Range<u64>,
        update: &dyn Fn(u64) -> Update,
    ) -> Result<Vec<Stepped>> {
        let loss = self.backprop.propagate(&self.values, steps.start, node);
        let is_finite = self.backprop.apply_gradient(update(steps.start), &mut self.values);
        Ok(vec![Stepped { loss, is_finite }])
    }

    fn write_values(&self, out: &mut [Line]) -> Result<()> {
        out.copy_from_slice(&self.values[..out.len()]);
        Ok(())
    }

    fn count_correct(&mut self) -> Result<Vec<u64>> {
        let Backprop { kernels, plan, .. } = &self.backprop;
        let correct =
            |set: &Dataset| evaluate(*kernels, &plan.network, &self.values, set).correct();
        Ok(self.evaluation_sets.iter().map(|set| correct(set)).collect())
    }
}
