//! One step's forward and backward passes over a node's samples, and the gradient that they give.
//!
//! A node whose activations are too large to keep at once goes through in *groups* of shards.
//!
//! A group's *passes* are numbered: each layer forward, and then each backward. The first group's
//! passes through the trunk may be done early, and the last group's late, to overlap with transfers.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::optimizer::{Update, update_tiles};
use super::plan::Plan;
use super::tree::{Node, Reducer, add_losses};
use crate::data::distortion::Distorter;
use crate::data::shards::ShuffledShards;
use crate::kernels::{Kernels, MASK_BITS};
use crate::layers::block::{BLOCKS_TOGETHER, Block};
use crate::layers::layer::Layer;
use crate::layers::packing::{Tile, split_lines};
use crate::random::{Purpose, Random};
use crate::tensor::Line;

/// Shuffled samples come from anywhere in memory, so each is prefetched this many samples early.
const SAMPLES_AHEAD: usize = 2;

/// The parameters, and what [`crate::Network::prepare`] derives from them.
type Weights<'a> = [&'a [Line]; 2];

pub struct Backprop {
    pub plan: Plan,
    pub kernels: Kernels,
    pub shards: ShuffledShards,
    distorter: Option<Distorter>,
    /// What it has derived from this step's parameters, unless that came with them.
    prepared: Vec<Line>,
    /// The current group's samples are in the first `blocks_in_use`, shard after shard.
    blocks: Vec<Block>,
    blocks_in_use: usize,
    blocks_per_shard: usize,
    /// For each tile, the gradients of the groups before the current one.
    earlier_groups: Vec<Reducer<Line>>,
    /// The step and the node whose first group has been through the trunk already.
    begun: Option<(u64, Node)>,
}

impl Backprop {
    pub fn new(plan: Plan, kernels: Kernels) -> Self {
        let Plan { recipe, shape, network, .. } = &plan;
        Self {
            kernels,
            shards: ShuffledShards::default(),
            distorter: Distorter::new(recipe.distortion(), *shape, network.functions.pixel_map()),
            prepared: Vec::new(),
            blocks: Vec::new(),
            blocks_in_use: 0,
            blocks_per_shard: plan.blocks_per_shard(),
            earlier_groups: vec![Reducer::default(); network.tiles.len()],
            begun: None,
            plan,
        }
    }

    /// Runs both passes over a node's samples in a step, and returns their loss. The gradient can
    /// then be taken by [`Backprop::write_gradient`] or [`Backprop::apply_gradient`].
    pub fn propagate(&mut self, parameters: &[Line], step: u64, node: Node) -> f64 {
        self.propagate_until(parameters, step, node, self.passes())
    }

    /// The same, given what [`crate::Network::prepare`] derives from the parameters.
    pub fn propagate_prepared(
        &mut self,
        parameters: &[Line],
        prepared: &[Line],
        step: u64,
        node: Node,
    ) -> f64 {
        self.propagate_groups([parameters, prepared], step, node, self.passes())
    }

    /// Does what it can of a node's step with only the trunk's parameters. The next call to propagate
    /// goes on from there, if it is for the same step and node.
    pub fn begin(&mut self, trunk: &[Line], step: u64, node: Node) {
        let group = self.make_groups(step, node).next().expect("a node has shards");
        self.propagate_group([trunk, &[]], step, group, 0..self.plan.network.trunk_layers());
        self.begun = Some((step, node));
    }

    /// As [`Backprop::propagate`], but the trunk's gradient must wait for [`Backprop::finish_trunk`].
    pub fn propagate_but_trunk(&mut self, parameters: &[Line], step: u64, node: Node) -> f64 {
        self.propagate_until(
            parameters,
            step,
            node,
            self.passes() - self.plan.network.trunk_layers(),
        )
    }

    pub fn finish_trunk(&mut self, parameters: &[Line], step: u64, node: Node) {
        let group = self.make_groups(step, node).last().expect("a node has shards");
        let (prepared, end) = (std::mem::take(&mut self.prepared), self.passes());
        let passes = end - self.plan.network.trunk_layers()..end;
        self.propagate_group([parameters, &prepared], step, group, passes);
        self.prepared = prepared;
    }

    /// Writes some whole tiles of the gradient, summed over the samples.
    pub fn write_gradient(&self, lines: Range<usize>, out: &mut [Line]) {
        let (network, first) = (&self.plan.network, lines.start);
        let indices = network.tiles_in(&lines);
        let ranges = network.tiles[indices.clone()].iter().map(Tile::lines);
        let tiles: Vec<_> =
            split_lines(out, ranges.map(|tile| tile.start - first..tile.end - first)).collect();
        indices.into_par_iter().zip_eq(tiles).for_each(|(index, out)| self.write_tile(index, out));
    }

    /// Updates the parameters and moments in `values` with each tile of the gradient while it is in
    /// the cache. False if a parameter is not finite.
    pub fn apply_gradient(&self, update: Update, values: &mut [Line]) -> bool {
        let (network, batch_size) = (&self.plan.network, self.plan.recipe.batch_size);
        let ranges = network.tiles.iter().map(Tile::lines);
        update_tiles(&self.plan, values, ranges, batch_size, |index, state| {
            let (kernels, tile) = (self.kernels, &network.tiles[index]);
            match &network.layers()[tile.layer] {
                _ if self.plan.is_frozen(tile) => true,
                Layer::Dense(dense) if batch_size == 1 => {
                    update.apply_product(kernels, state, dense.outer_product(tile, &self.blocks[0]))
                }
                _ => with_scratch(tile, |gradient| {
                    self.write_tile(index, gradient);
                    update.for_role(tile.role).apply(kernels, state, (gradient, None))
                }),
            }
        })
    }

    fn passes(&self) -> usize {
        2 * self.plan.network.layers().len()
    }

    /// Shuffles a node's shards for a step, and makes the blocks for one of its groups.
    fn make_groups(&mut self, step: u64, node: Node) -> impl Iterator<Item = Node> + use<> {
        let (plan, network) = (&self.plan, &self.plan.network);
        if plan.recipe.shuffle {
            self.shards.shuffle(node.shards(), plan.recipe.seed, step / plan.steps_per_epoch());
        }
        let group_shards = node.count().min(plan.group_shards(rayon::current_num_threads()));
        self.blocks_in_use = group_shards as usize * self.blocks_per_shard;
        let capacity = plan.shard_batch_size().min(network.block_rows());
        while self.blocks.len() < self.blocks_in_use {
            self.blocks.push(network.training_block(capacity));
        }
        node.split(group_shards)
    }

    fn propagate_until(&mut self, parameters: &[Line], step: u64, node: Node, end: usize) -> f64 {
        let mut prepared = std::mem::take(&mut self.prepared);
        prepared.resize(self.plan.network.prepared_lines(), Line::ZERO);
        self.plan.network.prepare(self.kernels, parameters, &mut prepared);
        let loss = self.propagate_groups([parameters, &prepared], step, node, end);
        self.prepared = prepared;
        loss
    }

    /// The last group stops before the pass `end`.
    fn propagate_groups(&mut self, weights: Weights, step: u64, node: Node, end: usize) -> f64 {
        let has_begun = self.begun.take() == Some((step, node));
        let mut first = if has_begun { self.plan.network.trunk_layers() } else { 0 };
        self.earlier_groups.iter_mut().for_each(Reducer::clear);
        let mut losses = Vec::with_capacity(node.count() as usize);
        for group in self.make_groups(step, node) {
            let is_last = group.shards().end == node.shards().end;
            let passes = std::mem::take(&mut first)..if is_last { end } else { self.passes() };
            self.propagate_group(weights, step, group, passes);
            for (shard, blocks) in group.split(1).zip(self.blocks.chunks(self.blocks_per_shard)) {
                let samples = blocks.iter().flat_map(|block| &block.losses);
                losses.push((shard, samples.map(|&loss| f64::from(loss)).sum()));
            }
            if !is_last {
                self.store_gradient(group);
            }
        }
        add_losses(losses)
    }

    /// Each thread takes a few blocks at a time through these passes, while they are in its cache.
    /// Layers on maps let idle threads take some of those blocks.
    fn propagate_group(
        &mut self,
        [parameters, prepared]: Weights,
        step: u64,
        group: Node,
        passes: Range<usize>,
    ) {
        let mut blocks = std::mem::take(&mut self.blocks);
        let (kernels, layers) = (self.kernels, self.plan.network.layers());
        let (criterion, block_rows) =
            (self.plan.recipe.criterion(), self.plan.network.block_rows());
        // Nothing needs the deltas before the first layer that has parameters.
        let first_trained = self.plan.network.tiles[0].layer;
        let max_blocks = BLOCKS_TOGETHER * MASK_BITS / self.plan.shard_batch_size().min(MASK_BITS);
        let is_normalized = layers.iter().any(|layer| matches!(layer, Layer::BatchNorm(_)));
        let together = match is_normalized || self.plan.network.has_maps() {
            true => self.blocks_per_shard,
            false => self.blocks_in_use.div_ceil(rayon::current_num_threads()).min(max_blocks),
        };
        let chunks = blocks[..self.blocks_in_use].par_chunks_mut(together);
        chunks.enumerate().for_each(|(chunk, blocks)| {
            for (index, block) in
                (chunk * together..).zip(blocks.iter_mut()).filter(|_| passes.start == 0)
            {
                let shard = group.first() + (index / self.blocks_per_shard) as u32;
                self.load_samples(step, shard, index % self.blocks_per_shard * block_rows, block);
            }
            for (_, layer) in (0..).zip(layers).filter(|(pass, _)| passes.contains(pass)) {
                layer.forward(kernels, parameters, blocks);
            }
            if passes.contains(&layers.len()) {
                blocks.iter_mut().for_each(|block| criterion.backward(kernels, block));
            }
            let mut rest = prepared;
            for (pass, layer) in
                (layers.len()..passes.end).zip(layers[first_trained..].iter().rev())
            {
                let own;
                (rest, own) = rest.split_at(rest.len() - layer.prepared_lines());
                if passes.contains(&pass) {
                    layer.backward(kernels, parameters, own, blocks);
                }
            }
        });
        self.blocks = blocks;
    }

    /// Fills a block with a shard's samples in a step, after skipping those of its earlier blocks.
    fn load_samples(&self, step: u64, shard: u32, skipped: usize, block: &mut Block) {
        let (plan, kernels, (data, order)) = (&self.plan, self.kernels, self.shards.get(shard));
        let (items, epoch) = (plan.items(step, shard), step / plan.steps_per_epoch());
        let order = &order[items.end.min(items.start + skipped)..];
        let samples = &order[..plan.network.block_rows().min(items.len().saturating_sub(skipped))];
        let random = |purpose, item| {
            Random::new(plan.recipe.seed, purpose, epoch, plan.sample_number(shard, item))
        };
        block.fill(kernels, samples.len(), |row, inputs| {
            if let Some(&next) = order.get(row + SAMPLES_AHEAD) {
                data.prefetch(next as usize);
            }
            let (item, image) = (samples[row], data.image(samples[row] as usize));
            match &self.distorter {
                None => plan.network.functions.pixel_map().write_inputs(kernels, image, inputs),
                Some(distorter) => {
                    distorter.distort(kernels, image, random(Purpose::Distortion, item), inputs)
                }
            }
        });
        block.labels.clear();
        block.labels.extend(samples.iter().map(|&item| data.labels()[item as usize]));
        if plan.network.has_dropout() {
            block.dropout_streams.clear();
            let streams = samples.iter().map(|&item| random(Purpose::Dropout, item));
            block.dropout_streams.extend(streams);
        }
    }

    /// Adds the current group's gradient to the earlier ones, which frees the blocks for the next.
    fn store_gradient(&mut self, group: Node) {
        let (kernels, mut earlier_groups) =
            (self.kernels, std::mem::take(&mut self.earlier_groups));
        earlier_groups.par_iter_mut().zip(&self.plan.network.tiles).for_each(|(earlier, tile)| {
            with_scratch(tile, |gradient| {
                self.write_group_tile(tile, gradient);
                earlier.push(group, gradient, |a, b| kernels.add(a, b));
            })
        });
        self.earlier_groups = earlier_groups;
    }

    /// Writes one tile of the whole node's gradient.
    fn write_tile(&self, index: usize, gradient: &mut [Line]) {
        self.write_group_tile(&self.plan.network.tiles[index], gradient);
        self.earlier_groups[index].finish_into(gradient, |a, b| self.kernels.add(a, b));
    }

    /// Writes one tile of the current group's gradient.
    fn write_group_tile(&self, tile: &Tile, gradient: &mut [Line]) {
        let (kernels, blocks) = (self.kernels, &self.blocks[..self.blocks_in_use]);
        let layer = &self.plan.network.layers()[tile.layer];
        if let Layer::Dense(dense) = layer {
            return dense.write_gradient(kernels, tile, blocks, self.blocks_per_shard, gradient);
        }
        // Any other layer has left a sum in each block. A shard's are added in their order.
        let first = tile.lines().start - layer.packing().expect("it has tiles").lines().start;
        let (mut earlier, add) =
            (Reducer::default(), |a: &mut [Line], b: &[Line]| kernels.add(a, b));
        let group = Node::root((blocks.len() / self.blocks_per_shard) as u32);
        for (shard, blocks) in group.split(1).zip(blocks.chunks(self.blocks_per_shard)) {
            gradient.fill(Line::ZERO);
            blocks.iter().for_each(|block| add(gradient, &block.gradients[tile.layer][first..]));
            match shard.shards().end == group.count() {
                true => earlier.finish_into(gradient, add),
                false => earlier.push(shard, gradient, add),
            }
        }
    }
}

/// Lends memory for one tile. It is reused for every tile, so it stays in the cache.
fn with_scratch<T>(tile: &Tile, work: impl FnOnce(&mut [Line]) -> T) -> T {
    thread_local!(static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        let lines = tile.lines().len();
        scratch.resize(scratch.len().max(lines), Line::ZERO);
        work(&mut scratch[..lines])
    })
}
