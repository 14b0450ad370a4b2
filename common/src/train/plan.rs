//! A recipe applied to the sizes of a data set: which samples each step takes, and at what rate.
//!
//! An *item* is a sample's index in its shard, and a *position* its index in the whole epoch.
//! With `S` shards, batch size `B` and `N` samples, position `p` of an epoch is item `p / S` of
//! shard `p % S`. Step `t` takes positions `t * B..min((t + 1) * B, N)`: each sample counts once.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::recipe::{Optimizer, Recipe, Schedule};
use super::tree::Node;
use crate::data::image::Shape;
use crate::layers::batch_norm::BatchNorm;
use crate::layers::layer::Layer;
use crate::layers::packing::{Role, Tile};
use crate::limits;
use crate::model::network::{Functions, Network};
use crate::tensor::Line;

/// Shards go through the network in *groups*. A group is no larger than this, unless one shard is.
const GROUP_BYTES: usize = 16 << 20;
/// With maps a group may grow to this size, so that each thread has a block.
const THREADS_GROUP_BYTES: usize = 256 << 20;

/// All that a worker must know of a job, besides its shards.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub recipe: Recipe,
    pub shape: Shape,
    pub classes: usize,
    /// The size of the training set, without the samples held out for validation.
    pub samples: usize,
    pub network: Network,
    shards: u32,
}

impl Plan {
    pub fn new(recipe: Recipe, shape: Shape, classes: usize, samples: usize) -> Result<Self> {
        shape.check(samples)?;
        let recipe = recipe.resolve()?;
        let shards = recipe.shards.expect("a resolved recipe has its number of shards");
        let network = Network::new(shape, &recipe.layer_specs(), classes, Functions::of(&recipe))?;
        let plan = Self { recipe, shape, classes, samples, network, shards };
        let (samples, mib) = (plan.shard_batch_size(), limits::ACTIVATION_BYTES >> 20);
        let times_too_large = plan.activation_bytes().div_ceil(limits::ACTIVATION_BYTES);
        ensure!(
            times_too_large == 1,
            "one shard's {samples} samples in a step need more than the limit of {mib} MiB of \
             activations; raise `shards` to {}, or keep it at {shards} and lower `batch_size`",
            (shards as usize * times_too_large).next_power_of_two()
        );
        let needs_more = |layer: &Layer| match layer {
            Layer::BatchNorm(layer) => layer.positions() * samples < 2,
            _ => false,
        };
        ensure!(
            !plan.network.layers().iter().any(needs_more),
            "`batch_norm` needs more than one value in each channel, and a shard has only one \
             sample in a step; raise `batch_size` or lower `shards`"
        );
        Ok(plan)
    }

    pub fn shards(&self) -> u32 {
        self.shards
    }

    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.recipe.batch_size) as u64
    }

    /// The number of steps in the whole job.
    pub fn steps(&self) -> u64 {
        self.recipe.steps.unwrap_or(self.recipe.epochs.unwrap_or(1) * self.steps_per_epoch())
    }

    /// The number of epochs that have begun once `steps` steps are done.
    pub fn epochs_in(&self, steps: u64) -> u64 {
        steps.div_ceil(self.steps_per_epoch())
    }

    /// Given the steps done, how many will be done when the next epoch, or the job, ends.
    pub fn next_epoch_end(&self, steps: u64) -> u64 {
        self.steps().min(self.epochs_in(steps + 1) * self.steps_per_epoch())
    }

    /// Whether an epoch, or the job, ends once `steps` steps are done.
    pub fn is_epoch_end(&self, steps: u64) -> bool {
        steps > 0 && self.next_epoch_end(steps - 1) == steps
    }

    /// Whether each shard takes steps on a copy of its own, rather than adding to one gradient.
    pub fn has_local_steps(&self) -> bool {
        self.recipe.sync_every > 1
    }

    /// The steps of the round that `step` is in. Without local steps, a round is a single step.
    pub fn round(&self, step: u64) -> Range<u64> {
        let first = step - step % self.steps_per_epoch() % self.recipe.sync_every;
        first..self.next_epoch_end(first).min(first + self.recipe.sync_every)
    }

    /// How many samples the round that `step` is in takes from a node's shards.
    pub fn round_samples(&self, step: u64, node: Node) -> usize {
        let Range { start, end } = self.round(step);
        let count = |shard| self.items(end - 1, shard).end - self.items(start, shard).start;
        node.shards().map(count).sum()
    }

    /// The number of samples in a full round.
    pub fn most_round_samples(&self) -> usize {
        self.positions(self.round(0).end - 1).end
    }

    /// The positions in its epoch that a step takes.
    pub fn positions(&self, step: u64) -> Range<usize> {
        let first = (step % self.steps_per_epoch()) as usize * self.recipe.batch_size;
        first..self.samples.min(first + self.recipe.batch_size)
    }

    /// The samples in the first `steps` steps.
    pub fn samples_in(&self, steps: u64) -> u64 {
        steps / self.steps_per_epoch() * self.samples as u64 + self.positions(steps).start as u64
    }

    /// The items that a step takes from a shard, in that epoch's order.
    pub fn items(&self, step: u64, shard: u32) -> Range<usize> {
        let positions = self.positions(step);
        self.items_before(positions.start, shard)..self.items_before(positions.end, shard)
    }

    /// A sample's number across all shards. It seeds the sample's distortion and dropout.
    pub(crate) fn sample_number(&self, shard: u32, item: u32) -> u64 {
        u64::from(item) * u64::from(self.shards) + u64::from(shard)
    }

    pub fn shard_samples(&self, shard: u32) -> usize {
        self.items_before(self.samples, shard)
    }

    /// The size of a shard as [`crate::Dataset::to_bytes`] writes it.
    pub fn shard_bytes(&self, shard: u32) -> usize {
        self.shard_samples(shard) * (self.shape.pixels() + size_of::<u16>())
    }

    /// The length of the parameters and the optimizer's moments together.
    pub fn optimizer_lines(&self) -> usize {
        let moments = match self.recipe.optimizer {
            Optimizer::Sgd => usize::from(self.recipe.momentum != 0.0),
            Optimizer::Adam | Optimizer::AdamW => 2,
        };
        self.network.lines() * (1 + moments)
    }

    /// The length of [`crate::State::values`]. With local steps no moment outlives its round.
    pub fn state_lines(&self) -> usize {
        if self.has_local_steps() { self.network.lines() } else { self.optimizer_lines() }
    }

    /// How many buffers as large as the model the state holds: the parameters and any moments.
    pub fn state_tensors(&self) -> usize {
        self.state_lines() / self.network.lines()
    }

    /// The length of the state and, after it, of what every worker would derive from it. With local
    /// steps that is nothing, since each copy soon has parameters of its own.
    pub fn published_lines(&self) -> usize {
        self.state_lines() + if self.has_local_steps() { 0 } else { self.network.prepared_lines() }
    }

    /// As [`Network::trunk_lines`]. With local steps nothing can overlap, so there is no trunk.
    pub fn trunk_lines(&self) -> usize {
        if self.has_local_steps() { 0 } else { self.network.trunk_lines() }
    }

    /// Whether a tile keeps its first values.
    pub(crate) fn is_frozen(&self, tile: &Tile) -> bool {
        tile.role == Role::Biases && !self.recipe.biases
    }

    /// The most samples that a step takes from one shard.
    pub(crate) fn shard_batch_size(&self) -> usize {
        self.positions(0).len().div_ceil(self.shards as usize)
    }

    pub(crate) fn blocks_per_shard(&self) -> usize {
        self.shard_batch_size().div_ceil(self.network.block_rows())
    }

    /// The size of the blocks of one shard in one step.
    pub fn activation_bytes(&self) -> usize {
        let gradients = self.blocks_per_shard() * self.network.block_gradient_lines();
        (self.shard_batch_size() * self.network.sample_lines() + gradients) * Line::BYTES
    }

    /// How many shards so many threads take through the network at a time. It changes no bit.
    pub fn group_shards(&self, threads: usize) -> u32 {
        let within = |bytes: usize| 1 << (bytes / self.activation_bytes()).max(1).ilog2();
        let for_threads = threads.div_ceil(self.blocks_per_shard()).next_power_of_two();
        let most = within(if self.network.has_maps() { THREADS_GROUP_BYTES } else { GROUP_BYTES });
        self.shards.min(for_threads.clamp(within(GROUP_BYTES), most) as u32)
    }

    /// How far a step moves the running statistics towards its own. Early steps move them further,
    /// so that their first values leave no trace, and a short step counts for less.
    pub(crate) fn statistics_share(&self, step: u64) -> f64 {
        let size = self.positions(step).len() as f64 / self.positions(0).len() as f64;
        let seen = 1.0 - libm::pow(1.0 - BatchNorm::MOMENTUM, (step + 1) as f64);
        (BatchNorm::MOMENTUM * size / seen).min(1.0)
    }

    pub(crate) fn learning_rate(&self, step: u64) -> f64 {
        let (step, steps) = (step as f64, self.steps() as f64);
        let warmup_steps = libm::round(self.recipe.warmup * steps);
        let progress = (step - warmup_steps) / (steps - warmup_steps);
        let factor = match self.recipe.schedule {
            _ if step < warmup_steps => (step + 1.0) / warmup_steps,
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => (1.0 + libm::cos(std::f64::consts::PI * progress)) / 2.0,
        };
        self.recipe.learning_rate * factor
    }

    /// How many of a shard's items come before a position of the epoch.
    fn items_before(&self, position: usize, shard: u32) -> usize {
        position.saturating_sub(shard as usize).div_ceil(self.shards as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(recipe: &str, samples: usize) -> Plan {
        let shape = Shape::grey(2, 2);
        Plan::new(Recipe::parse(recipe, &[]).unwrap(), shape, 2, samples).unwrap()
    }

    #[test]
    fn every_sample_counts_once_per_epoch() {
        for (samples, batch, shards) in [(100, 10, 2), (101, 7, 4), (3, 8, 8), (1000, 999, 16)] {
            let plan = plan(&format!("batch_size = {batch}\nshards = {shards}"), samples);
            let epoch = plan.steps_per_epoch()..2 * plan.steps_per_epoch();
            for shard in 0..shards {
                let items = epoch.clone().flat_map(|step| plan.items(step, shard));
                assert!(items.eq(0..plan.shard_samples(shard)));
            }
            for step in epoch {
                let rows = (0..shards).map(|shard| plan.items(step, shard).len());
                assert_eq!(rows.clone().sum::<usize>(), plan.positions(step).len());
                assert!(rows.max().unwrap() <= plan.shard_batch_size());
            }
            assert_eq!(plan.samples_in(plan.steps()), 10 * samples as u64);
        }
    }

    #[test]
    fn a_job_of_steps_ends_inside_an_epoch() {
        let plan = plan("batch_size = 10\nsteps = 7", 30);
        let ends: Vec<u64> = (0..=7).filter(|&steps| plan.is_epoch_end(steps)).collect();
        assert_eq!(ends, [3, 6, 7]);
    }

    #[test]
    fn rounds_end_at_epoch_ends_and_take_every_sample_once() {
        let plan = plan("batch_size = 10\nshards = 2\nsteps = 12\nsync_every = 3", 61);
        let rounds = [0..3, 3..6, 6..7, 7..10, 10..12];
        for round in rounds.clone() {
            assert!(round.clone().all(|step| plan.round(step) == round), "{round:?}");
        }
        let samples = rounds.map(|round| plan.round_samples(round.start, Node::root(2)));
        assert_eq!(samples, [30, 30, 1, 30, 20]);
        assert_eq!([0, 1].map(|shard| plan.items(6, shard).len()), [1, 0]);
    }

    #[test]
    fn the_rate_warms_up_and_decays() {
        for (schedule, expected) in [
            ("constant", [1.0, 2.0, 2.0, 2.0, 2.0]),
            ("linear", [1.0, 2.0, 2.0, 4.0 / 3.0, 2.0 / 3.0]),
            ("cosine", [1.0, 2.0, 2.0, 1.5, 0.5]),
        ] {
            let recipe =
                format!("steps = 5\nwarmup = 0.4\nlearning_rate = 2\nschedule = '{schedule}'");
            let plan = plan(&recipe, 9);
            for (step, expected) in (0..).zip(expected) {
                assert!((plan.learning_rate(step) - expected).abs() < 1e-12, "{schedule} {step}");
            }
        }
    }
}
