//! A job's whole state, and the round that moves it on.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{bail, ensure};

use super::local_steps::average_copies;
use super::optimizer::{Update, update_tiles};
use super::plan::Plan;
use super::tree::{Node, Reducer, add_losses};
use crate::kernels::Kernels;
use crate::tensor::{Line, Tensor};

/// All that training needs to carry on from the end of a round.
#[derive(Clone, Debug)]
pub struct State {
    /// The number of steps done.
    pub step: u64,
    /// The loss of the current epoch so far, summed over its `epoch_samples` samples.
    pub epoch_loss: f64,
    pub epoch_samples: u64,
    /// The packed parameters, then each of the optimizer's moments.
    pub values: Tensor,
}

/// What one node's shards contribute to a round.
#[derive(Clone, Debug)]
pub struct Sum {
    pub node: Node,
    pub loss: f64,
    /// Their summed gradient or, with local steps, the sum of their copies of the parameters.
    pub values: Tensor,
}

/// The loss or a parameter stopped being finite. The state is then of no use.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "training diverged at step {step}: the loss or a parameter is no longer finite; \
     try a lower `learning_rate`"
)]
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
        let is_between_rounds = self.step == 0 || plan.round(self.step - 1).end == self.step;
        ensure!(is_between_rounds, "step {} lies inside a round", self.step);
        let expected = self.step.checked_sub(1).map_or(0, |last| plan.positions(last).end as u64);
        let (step, found) = (self.step, self.epoch_samples);
        if found != expected {
            bail!("expected {expected} samples in the epoch after step {step}, found {found}");
        }
        Ok(())
    }

    pub fn parameters(&self, plan: &Plan) -> Tensor {
        self.values.prefix(plan.network.lines())
    }

    /// Takes one round: [`State::update`] on every tile, then [`State::end_round`].
    pub fn apply(&mut self, plan: &Plan, kernels: Kernels, sums: &[Sum]) -> Result<(), Diverged> {
        let is_finite = self.update(plan, kernels, sums, 0..plan.network.tile_count());
        self.end_round(plan, sums, is_finite)
    }

    /// Updates a range of tiles, and returns whether their parameters are still finite. The sums
    /// must be those of disjoint nodes that cover every shard, in ascending order.
    pub fn update(
        &mut self,
        plan: &Plan,
        kernels: Kernels,
        sums: &[Sum],
        tiles: Range<usize>,
    ) -> bool {
        // Reused for every tile, so that the total is still in the cache when it is applied.
        thread_local!(static REDUCER: RefCell<Reducer<Line>> = RefCell::default());
        let (tiles, update) = (&plan.network.tiles[tiles], Update::of_step(plan, self.step));
        update_tiles(plan, self.values.make_mut(), tiles, sums.len(), |index, state| {
            REDUCER.with_borrow_mut(|reducer| {
                reducer.clear();
                for Sum { node, values, .. } in sums {
                    reducer.push(*node, &values[tiles[index].lines()], |a, b| kernels.add(a, b));
                }
                match plan.has_local_steps() {
                    true => average_copies(plan, kernels, reducer.total(), state.parameters),
                    false => update.apply(kernels, state, reducer.total()),
                }
            })
        })
    }

    /// Ends a round once every tile is updated. `finite` is whether every update returned true.
    pub fn end_round(&mut self, plan: &Plan, sums: &[Sum], finite: bool) -> Result<(), Diverged> {
        self.advance(plan, add_losses(sums.iter().map(|sum| (sum.node, sum.loss))), finite)
    }

    /// Moves the step and the epoch's totals past a round that had this loss.
    pub(super) fn advance(&mut self, plan: &Plan, loss: f64, finite: bool) -> Result<(), Diverged> {
        if plan.positions(self.step).start == 0 {
            self.epoch_loss = 0.0;
        }
        self.step = plan.round(self.step).end;
        self.epoch_loss += loss;
        self.epoch_samples = plan.positions(self.step - 1).end as u64;
        if finite && loss.is_finite() { Ok(()) } else { Err(Diverged { step: self.step }) }
    }
}
