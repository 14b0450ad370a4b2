//! Computes a job's gradients and steps from the shards that it holds, on the current rayon pool.

use std::collections::BTreeMap;

use std::sync::Arc;

use rayon::prelude::*;

use crate::augment::Augmenter;
use crate::data::Dataset;
use crate::kernels::{Kernels, MASK_BITS};
use crate::network::Tile;
use crate::optimizer::{Update, change_tiles};
use crate::passes::{self, BLOCKS_TOGETHER, Block, Transposed};
use crate::plan::Plan;
use crate::random::{Purpose, Random};
use crate::rounds::sum_copies;
use crate::shards::Shards;
use crate::state::{Diverged, State, Sum};
use crate::tensor::Line;
use crate::tree::{self, Node};

/// The activations kept at once. A larger node is computed in groups of shards of this size.
const GROUP_BYTES: usize = 16 << 20;

/// Shuffled samples come from anywhere in memory, so each is asked for this much earlier.
const SAMPLES_AHEAD: usize = 2;

pub struct Trainer {
    plan: Plan,
    kernels: Kernels,
    augmenter: Option<Augmenter>,
    shards: Shards,
    transposed: Vec<Transposed>,
    /// The current group's samples.
    blocks: Vec<Block>,
    blocks_per_shard: usize,
    /// The gradients of the groups before the current one, one for each level of the tree.
    earlier: Vec<Vec<Line>>,
    /// With local steps, the parameters and moments of the shard whose turn it is.
    copy: Vec<Line>,
}

/// A node whose last group is in the blocks, ready for its gradient to be taken tile by tile.
struct Pending {
    loss: f64,
    blocks: usize,
    levels: usize,
}

impl Trainer {
    pub fn new(plan: Plan, kernels: Kernels) -> Self {
        Self {
            kernels,
            augmenter: Augmenter::new(&plan.recipe, plan.shape, plan.network.functions.pixel_map()),
            shards: Shards::default(),
            transposed: plan.network.layers[1..].iter().map(Transposed::new).collect(),
            blocks: Vec::new(),
            blocks_per_shard: plan.shard_rows().div_ceil(MASK_BITS),
            earlier: Vec::new(),
            copy: Vec::new(),
            plan,
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Takes the whole shards to compute on from now on. Computing on any other is a bug.
    pub fn hold(&mut self, shards: BTreeMap<u32, Arc<Dataset>>) {
        self.shards.hold(&self.plan, shards);
    }

    /// Writes a node's part of the round that begins at `step`, and returns its loss. Both are as in
    /// [`crate::Sum`].
    pub fn sum(&mut self, parameters: &[Line], step: u64, node: Node, sum: &mut [Line]) -> f64 {
        if self.plan.has_local_steps() {
            return sum_copies(self.kernels, node, sum, &mut |shard, trained| {
                self.train_copy(parameters, step, shard, trained)
            });
        }
        let pending = self.propagate(parameters, step, node);
        self.write_gradient(&pending, sum);
        pending.loss
    }

    /// Takes one whole round, with the same bits as [`State::apply`] on any cover of sums.
    pub fn step(&mut self, state: &mut State) -> Result<(), Diverged> {
        if self.plan.has_local_steps() {
            let (node, mut sum) =
                (Node::root(self.plan.shards()), vec![Line::ZERO; state.values.len()]);
            let loss = self.sum(&state.values, state.step, node, &mut sum);
            return state.apply(
                &self.plan,
                self.kernels,
                &[Sum { node, loss, gradient: sum.into() }],
            );
        }
        let (loss, finite) =
            self.descend(state.values.make_mut(), state.step, Node::root(self.plan.shards()));
        state.count_round(&self.plan, loss, finite)
    }

    /// A copy that diverges stays so, and is noticed when the copies are averaged.
    fn train_copy(
        &mut self,
        parameters: &[Line],
        step: u64,
        shard: Node,
        trained: &mut [Line],
    ) -> f64 {
        let mut copy = std::mem::take(&mut self.copy);
        parameters.clone_into(&mut copy);
        copy.resize(self.plan.optimizer_lines(), Line::ZERO);
        let steps = self.plan.local_steps(step, shard.first());
        let loss = steps.fold(0.0, |loss, step| loss + self.descend(&mut copy, step, shard).0);
        trained.copy_from_slice(&copy[..parameters.len()]);
        self.copy = copy;
        loss
    }

    /// Takes a step on a node's samples. Returns their loss, and whether the parameters are finite.
    fn descend(&mut self, values: &mut [Line], step: u64, node: Node) -> (f64, bool) {
        let pending = self.propagate(values, step, node);
        let (update, batch_size) =
            (Update::new(&self.plan, step, node), self.plan.recipe.batch_size);
        // Each tile of the gradient is applied while it is still in the cache.
        let finite = change_tiles(&self.plan, values, batch_size, |tile, part| match batch_size {
            1 => update.apply(self.kernels, part, passes::lone_gradient(tile, &self.blocks[0])),
            _ => self.with_gradient(&pending, tile, |sums| {
                update.apply(self.kernels, part, sums.into())
            }),
        });
        (pending.loss, finite)
    }

    fn propagate(&mut self, parameters: &[Line], step: u64, node: Node) -> Pending {
        for (transposed, layer) in self.transposed.iter_mut().zip(&self.plan.network.layers[1..]) {
            transposed.refresh(self.kernels, layer, parameters);
        }
        let fitting = GROUP_BYTES / self.plan.activation_bytes();
        let group_shards = node.count().min(1 << fitting.max(1).ilog2());
        let blocks = group_shards as usize * self.blocks_per_shard;
        while self.blocks.len() < blocks {
            self.blocks.push(Block::new(&self.plan.network, self.plan.shard_rows().min(MASK_BITS)));
        }

        let mut losses = Vec::new();
        let mut pending = Pending { loss: 0.0, blocks, levels: 0 };
        for (index, group) in node.split(group_shards).enumerate() {
            if index > 0 {
                self.set_aside(&pending);
            }
            self.propagate_group(parameters, step, group);
            pending.levels = index.trailing_ones() as usize;
            let shards = self.blocks[..blocks].chunks(self.blocks_per_shard);
            let shards = shards.map(|blocks| blocks.iter().flat_map(|block| &block.losses));
            losses.push((group, group.add_losses(shards)));
        }
        Pending { loss: tree::add_up(losses.into_iter()), ..pending }
    }

    fn propagate_group(&mut self, parameters: &[Line], step: u64, group: Node) {
        let Self { plan, kernels, augmenter, shards, transposed, blocks, .. } = self;
        let (recipe, epoch) = (&plan.recipe, step / plan.steps_per_epoch());
        shards.shuffle(plan, epoch, group);

        let blocks_per_shard = self.blocks_per_shard;
        let fill = |index: usize, block: &mut Block| {
            let number = group.first() + (index / blocks_per_shard) as u32;
            let (data, order) = shards.get(number);
            let items = plan.items(step, number);
            let first = items.end.min(items.start + index % blocks_per_shard * MASK_BITS);
            let random = |purpose, row: usize| {
                let sample = plan.sample_number(number, order[first + row]);
                Random::new(recipe.seed, purpose, epoch, sample)
            };
            block.fill(*kernels, MASK_BITS.min(items.end - first), |row, inputs| {
                let item = order[first + row] as usize;
                if let Some(&next) = order.get(first + row + SAMPLES_AHEAD) {
                    data.prefetch(next as usize);
                }
                match &augmenter {
                    None => data.write_inputs(
                        *kernels,
                        plan.network.functions.pixel_map(),
                        item,
                        inputs,
                    ),
                    Some(augmenter) => {
                        let random = random(Purpose::Augment, row);
                        augmenter.write_inputs(*kernels, data.image(item), random, inputs);
                    }
                }
                data.labels()[item]
            });
            if recipe.dropout > 0.0 {
                block.draw_dropout(recipe.dropout, |row| random(Purpose::Dropout, row));
            }
        };
        let blocks = &mut blocks[..group.count() as usize * blocks_per_shard];
        let most = BLOCKS_TOGETHER * MASK_BITS / plan.shard_rows().min(MASK_BITS);
        let together = blocks.len().div_ceil(rayon::current_num_threads()).min(most);
        blocks.par_chunks_mut(together).enumerate().for_each(|(chunk, blocks)| {
            (chunk * together..).zip(blocks.iter_mut()).for_each(|(i, block)| fill(i, block));
            passes::forward(*kernels, &plan.network, parameters, blocks);
            passes::backward(*kernels, transposed, recipe, blocks);
        });
    }

    /// Stores the gradient so far, which frees the blocks for the next group.
    fn set_aside(&mut self, pending: &Pending) {
        if self.earlier.len() == pending.levels {
            self.earlier.push(vec![Line::ZERO; self.plan.network.lines()]);
        }
        let mut gradient = std::mem::take(&mut self.earlier[pending.levels]);
        self.write_gradient(pending, &mut gradient);
        self.earlier[pending.levels] = gradient;
    }

    fn write_gradient(&self, pending: &Pending, gradient: &mut [Line]) {
        let network = &self.plan.network;
        assert_eq!(gradient.len(), network.lines());
        let parts: Vec<_> = network.split(gradient).collect();
        parts.into_par_iter().zip(&network.tiles).for_each(|(part, tile)| {
            self.with_gradient(pending, tile, |sums| part.copy_from_slice(sums));
        });
    }

    fn with_gradient<T>(
        &self,
        pending: &Pending,
        tile: &Tile,
        take: impl FnOnce(&[Line]) -> T,
    ) -> T {
        let blocks = &self.blocks[..pending.blocks];
        passes::with_tile_gradient(self.kernels, tile, blocks, self.blocks_per_shard, |sums| {
            for left_sibling in &self.earlier[..pending.levels] {
                self.kernels.add(sums, &left_sibling[tile.lines()]);
            }
            take(sums)
        })
    }
}
