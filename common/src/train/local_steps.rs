//! Local steps: each shard trains its own copy of the parameters, and the copies are averaged.
//!
//! A copy starts from the published parameters and moments of zero. So a round is a function of the
//! state and the shard, and any worker may compute it, as with a gradient.

use anyhow::Result;
use fearless_simd::dispatch;

use super::backend::Backend;
use super::optimizer::Update;
use super::plan::Plan;
use super::tree::{Node, Reducer, add_losses};
use crate::kernels::{Kernels, flush, load, store};
use crate::tensor::Line;

pub struct LocalSteps {
    /// Of the trained copies of the last node's shards.
    pub sum: Vec<Line>,
    earlier_copies: Reducer<Line>,
    kernels: Kernels,
}

impl LocalSteps {
    pub fn new(kernels: Kernels) -> Self {
        Self { sum: Vec::new(), earlier_copies: Reducer::default(), kernels }
    }

    /// Trains a copy of `start` for each of a node's shards through a round. Returns their loss.
    pub fn train(
        &mut self,
        plan: &Plan,
        backend: &mut dyn Backend,
        start: &[Line],
        step: u64,
        node: Node,
    ) -> Result<f64> {
        let (mut losses, add) = (Vec::new(), |a: &mut [Line], b: &[Line]| self.kernels.add(a, b));
        self.earlier_copies.clear();
        self.sum.resize(start.len(), Line::ZERO);
        for shard in node.split(1) {
            backend.load(start)?;
            losses.push((shard, train_copy(plan, backend, step, shard)?));
            backend.write_values(&mut self.sum)?;
            match shard.shards().end == node.shards().end {
                true => self.earlier_copies.finish_into(&mut self.sum, add),
                false => self.earlier_copies.push(shard, &self.sum, add),
            }
        }
        Ok(add_losses(losses))
    }
}

/// Takes one shard's steps of the round from `first` on, and returns their loss.
fn train_copy(plan: &Plan, backend: &mut dyn Backend, first: u64, shard: Node) -> Result<f64> {
    let samples = |step| plan.items(step, shard.first()).len();
    let update = |step| {
        let count = step - first + 1;
        let warmup = (count as f64 / (plan.recipe.sync_warmup + 1) as f64).min(1.0);
        Update::new(plan, step, plan.learning_rate(step) * warmup, count, samples(step))
    };
    let (mut steps, mut loss) = (plan.round(first), 0.0);
    // An epoch's last step may have no sample for this shard.
    steps.end -= u64::from(samples(steps.end - 1) == 0);
    while !steps.is_empty() {
        // A value that is not finite stays in the copy, so averaging will notice it.
        for stepped in backend.take_steps(shard, steps.clone(), &update)? {
            (steps.start, loss) = (steps.start + 1, loss + stepped.loss);
        }
    }
    Ok(loss)
}

/// Writes the mean of all shards' copies, given their sum. False if a parameter is not finite.
pub fn average_copies(plan: &Plan, kernels: Kernels, sum: &[Line], mean: &mut [Line]) -> bool {
    let share = 1.0 / plan.shards() as f32;
    dispatch!(kernels.0, simd => for (mean, sum) in mean.iter_mut().zip(sum) {
        *mean = store(flush(simd, load(simd, sum) * share));
    });
    mean.iter().all(Line::is_finite)
}
