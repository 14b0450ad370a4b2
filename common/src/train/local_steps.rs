//! Local steps: each shard trains its own copy of the parameters, and the copies are averaged.
//!
//! A copy starts from the published parameters and moments of zero. So a round is a function of the
//! state and the shard, and any worker may compute it, as with a gradient.

use fearless_simd::dispatch;

use super::backprop::Backprop;
use super::optimizer::Update;
use super::plan::Plan;
use super::tree::{Node, Reducer, add_losses};
use crate::kernels::{Kernels, flush, load, store};
use crate::tensor::Line;

#[derive(Default)]
pub struct LocalSteps {
    /// The parameters and moments of the shard that is being trained.
    pub copy: Vec<Line>,
    earlier_copies: Reducer<Line>,
}

impl LocalSteps {
    /// Trains a copy of `start` for each of a node's shards through a round. Returns their loss,
    /// and leaves the sum of their parameters at the front of `self.copy`.
    pub fn train(&mut self, backprop: &mut Backprop, start: &[Line], step: u64, node: Node) -> f64 {
        self.earlier_copies.clear();
        add_losses(node.split(1).map(|shard| {
            start.clone_into(&mut self.copy);
            self.copy.resize(backprop.plan.optimizer_lines(), Line::ZERO);
            let mut loss = 0.0;
            for (count, step) in (1..).zip(backprop.plan.round(step)) {
                let plan = &backprop.plan;
                // An epoch's last step may have no sample for this shard.
                if let samples @ 1.. = plan.items(step, shard.first()).len() {
                    let warmup = (count as f64 / (plan.recipe.sync_warmup + 1) as f64).min(1.0);
                    let rate = plan.learning_rate(step) * warmup;
                    let update = Update::new(plan, step, rate, count, samples);
                    loss += backprop.propagate(&self.copy, step, shard);
                    // A value that is not finite stays in the copy, so averaging will notice it.
                    backprop.apply_gradient(update, &mut self.copy);
                }
            }
            let (trained, kernels) = (&mut self.copy[..start.len()], backprop.kernels);
            match shard.shards().end == node.shards().end {
                true => self.earlier_copies.finish_into(trained, |a, b| kernels.add(a, b)),
                false => self.earlier_copies.push(shard, trained, |a, b| kernels.add(a, b)),
            }
            (shard, loss)
        }))
    }
}

/// Writes the mean of all shards' copies, given their sum. False if a parameter is not finite.
pub fn average_copies(plan: &Plan, kernels: Kernels, sum: &[Line], mean: &mut [Line]) -> bool {
    let share = 1.0 / plan.shards() as f32;
    dispatch!(kernels.0, simd => for (mean, sum) in mean.iter_mut().zip(sum) {
        *mean = store(flush(simd, load(simd, sum) * share));
    });
    mean.iter().all(Line::is_finite)
}
