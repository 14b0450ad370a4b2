//! A job's whole state, and the round that moves it on.

use std::cell::RefCell;

use anyhow::ensure;

use crate::kernels::Kernels;
use crate::network::Tile;
use crate::optimizer::{Update, change_tiles};
use crate::plan::Plan;
use crate::rounds;
use crate::tensor::{Line, Tensor};
use crate::tree::{self, Node};

/// Enough to carry on from any round's end.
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

/// The loss and its gradient in one step, summed over the samples of one node's shards. With local
/// steps, `gradient` is instead the sum of those shards' parameters at the end of the round.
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
        let is_between_rounds = self.step == 0 || plan.round(self.step - 1).end == self.step;
        ensure!(is_between_rounds, "step {} lies inside a round", self.step);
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

    /// Takes one round, from the sums of disjoint nodes that cover every shard, in ascending order.
    pub fn apply(&mut self, plan: &Plan, kernels: Kernels, sums: &[Sum]) -> Result<(), Diverged> {
        let update = Update::new(plan, self.step, Node::root(plan.shards()));
        let finite = change_tiles(plan, self.values.make_mut(), sums.len(), |tile, part| {
            with_total(kernels, sums, tile, |total| match plan.has_local_steps() {
                true => rounds::average(kernels, total, plan.shards(), part.parameters),
                false => update.apply(kernels, part, total.into()),
            })
        });
        self.count_round(plan, tree::add_up(sums.iter().map(|sum| (sum.node, sum.loss))), finite)
    }

    /// Moves the totals past a round that had this loss, and left the parameters `finite` or not.
    pub(crate) fn count_round(
        &mut self,
        plan: &Plan,
        loss: f64,
        finite: bool,
    ) -> Result<(), Diverged> {
        if plan.positions(self.step).start == 0 {
            self.epoch_loss = 0.0;
        }
        self.step = plan.round(self.step).end;
        self.epoch_loss += loss;
        self.epoch_samples = plan.positions(self.step - 1).end as u64;
        if finite && loss.is_finite() { Ok(()) } else { Err(Diverged { step: self.step }) }
    }
}

/// Adds one tile of the sums along the tree, and passes it on while it is still in the cache.
fn with_total<T>(
    kernels: Kernels,
    sums: &[Sum],
    tile: &Tile,
    take: impl FnOnce(&[Line]) -> T,
) -> T {
    thread_local! {
        static PARTIAL_SUMS: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
    }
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
        take(stack)
    })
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
