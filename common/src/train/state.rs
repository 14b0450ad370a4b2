//! A job's whole state, and the round that moves it on.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{bail, ensure};

use super::local_steps::average_copies;
use super::optimizer::{Update, update_tiles};
use super::plan::Plan;
use super::tree::{Reducer, Sum};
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

/// A range of lines of every sum of a round: its first line, and that range of the sums of disjoint
/// nodes that cover every shard, in ascending order.
pub type PartSums = (usize, Vec<Sum>);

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
        self.values.slice(0..plan.network.lines())
    }

    /// Moves the step and the epoch's totals past a round that had this loss. `finite` is whether
    /// all its parameters are.
    pub fn advance(&mut self, plan: &Plan, loss: f64, finite: bool) -> Result<(), Diverged> {
        if plan.positions(self.step).start == 0 {
            self.epoch_loss = 0.0;
        }
        self.step = plan.round(self.step).end;
        self.epoch_loss += loss;
        self.epoch_samples = plan.positions(self.step - 1).end as u64;
        if finite && loss.is_finite() { Ok(()) } else { Err(Diverged { step: self.step }) }
    }
}

/// Updates some parts of a state's `values` for the round from `step` on, and returns whether their
/// parameters are still finite. The parts must be in ascending order.
pub fn update_parts(
    plan: &Plan,
    kernels: Kernels,
    step: u64,
    parts: &[PartSums],
    values: &mut [Line],
) -> bool {
    // Reused for every tile, so that the total is still in the cache when it is applied.
    thread_local!(static REDUCERS: RefCell<[Reducer<Line>; 2]> = RefCell::default());
    let (network, update) = (&plan.network, Update::of_step(plan, step));
    // A part may begin or end inside a tile.
    let mut overlaps = Vec::new();
    for part @ (first, sums) in parts {
        let end = first + sums[0].values.len();
        let tiles = network.tiles[network.tiles_in(&(*first..end))].iter();
        for tile in tiles.filter(|tile| !plan.is_frozen(tile)) {
            let Range { start, end: tile_end } = tile.lines();
            overlaps.push((start.max(*first)..tile_end.min(end), tile.role, part));
        }
    }
    let ranges = overlaps.iter().map(|(lines, ..)| lines.clone());
    let passes = parts.first().map_or(0, |(_, sums)| sums.len());
    update_tiles(plan, values, ranges, passes, |index, state| {
        let (lines, role, (first, sums)) = &overlaps[index];
        let lines = lines.start - first..lines.end - first;
        REDUCERS.with_borrow_mut(|[for_left, for_right]| {
            if plan.has_local_steps() {
                let total = for_left.add(kernels, sums, lines);
                return average_copies(plan, kernels, total, state.parameters);
            }
            // The optimizer makes the root's addition itself, which saves a pass over the memory.
            let middle = sums.partition_point(|sum| 2 * sum.node.first() < plan.shards());
            let (left, right) = sums.split_at(middle);
            let right = (!right.is_empty()).then(|| for_right.add(kernels, right, lines.clone()));
            update.for_role(*role).apply(
                kernels,
                state,
                (for_left.add(kernels, left, lines), right),
            )
        })
    })
}
