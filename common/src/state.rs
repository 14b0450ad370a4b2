//! A job's whole state, and the step that moves it on.

use std::cell::RefCell;

use anyhow::ensure;
use rayon::prelude::*;

use crate::kernels::Kernels;
use crate::network::Tile;
use crate::optimizer::{Gradient, Part, Update};
use crate::plan::Plan;
use crate::tensor::{Line, PARALLEL_LINES, Tensor};
use crate::tree::{self, Node};

/// Enough to carry on from any step.
#[derive(Clone, Debug)]
pub struct State {
    /// The number of steps done.
    pub step: u64,
    /// The loss summed over the samples so far in the epoch of the last step.
    pub epoch_loss: f64,
    pub epoch_samples: u64,
    /// The packed parameters, then each of the optimizer's moments.
    pub values: Tensor,
}

/// The loss and its gradient in one step, summed over the samples of one node's shards.
#[derive(Clone, Debug)]
pub struct Sum {
    pub node: Node,
    pub loss: f64,
    pub gradient: Tensor,
}

/// The loss or a parameter stopped being finite. The state is then of no use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Diverged {
    /// Counted from 1.
    pub step: u64,
}

impl State {
    /// Checks a state that comes from a file or from another process.
    pub fn check(&self, plan: &Plan) -> anyhow::Result<()> {
        let (expected, found) = (plan.state_lines(), self.values.len());
        ensure!(found == expected, "expected a state of {expected} lines, found {found}");
        ensure!(self.step <= plan.steps(), "step {} is past the job's end", self.step);
        let expected = self.step.checked_sub(1).map_or(0, |last| plan.positions(last).end as u64);
        ensure!(
            self.epoch_samples == expected,
            "expected {expected} samples in the epoch after step {}, found {}",
            self.step,
            self.epoch_samples
        );
        Ok(())
    }

    pub fn parameters(&self, plan: &Plan) -> Tensor {
        self.values.prefix(plan.network.lines())
    }

    /// Takes one step, from the sums of disjoint nodes that cover every shard, in ascending order.
    pub fn apply(&mut self, plan: &Plan, kernels: Kernels, sums: &[Sum]) -> Result<(), Diverged> {
        thread_local! {
            static PARTIAL_SUMS: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
        }
        let loss = tree::add_up(sums.iter().map(|sum| (sum.node, sum.loss)));
        self.advance(plan, kernels, loss, sums.len(), |tile, update| {
            PARTIAL_SUMS.with_borrow_mut(|stack| {
                let len = tile.lines().len();
                stack.clear();
                for sum in sums {
                    let (gradient, merges) = (&sum.gradient[tile.lines()], sum.node.merges());
                    match stack.len().checked_sub(len).filter(|_| merges > 0) {
                        Some(top) => kernels.add(&mut stack[top..], gradient),
                        None => stack.extend_from_slice(gradient),
                    }
                    for _ in 1..merges {
                        let top = stack.len() - len;
                        let (below, right) = stack.split_at_mut(top);
                        kernels.add(&mut below[top - len..], right);
                        stack.truncate(top);
                    }
                }
                update(stack[..].into())
            })
        })
    }

    /// Takes one step, tile by tile in parallel. `with_gradient` passes a tile's gradient to the
    /// function that it is given, so that the update finds it still in the cache. It costs about
    /// as much as so many `passes` over the tile.
    pub(crate) fn advance(
        &mut self,
        plan: &Plan,
        kernels: Kernels,
        loss: f64,
        passes: usize,
        with_gradient: impl Fn(&Tile, &mut dyn FnMut(Gradient) -> bool) -> bool + Sync,
    ) -> Result<(), Diverged> {
        let (network, update) = (&plan.network, Update::new(plan, self.step));
        let parts = Part::of_each_tile(network, self.values.make_mut());
        let per_thread = if network.lines() * passes > PARALLEL_LINES { 1 } else { usize::MAX };
        let finite = parts.into_par_iter().zip(&network.tiles).with_min_len(per_thread).all(
            |(mut part, tile)| {
                let is_frozen = !plan.recipe.biases && network.is_biases(tile);
                is_frozen
                    || with_gradient(tile, &mut |gradient| {
                        update.apply(kernels, &mut part, gradient)
                    })
            },
        );
        self.count_step(plan, loss, finite)
    }

    /// Moves the totals past a step that had this loss, and left the parameters `finite` or not.
    pub fn count_step(&mut self, plan: &Plan, loss: f64, finite: bool) -> Result<(), Diverged> {
        let positions = plan.positions(self.step);
        if positions.start == 0 {
            (self.epoch_loss, self.epoch_samples) = (0.0, 0);
        }
        self.epoch_loss += loss;
        self.epoch_samples += positions.len() as u64;
        self.step += 1;
        if finite && loss.is_finite() { Ok(()) } else { Err(Diverged { step: self.step }) }
    }
}

impl std::fmt::Display for Diverged {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "training diverged at step {}: the loss or a parameter is no longer finite; \
             try a lower `learning_rate`",
            self.step
        )
    }
}

impl std::error::Error for Diverged {}
