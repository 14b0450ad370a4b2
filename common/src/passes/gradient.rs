//! One tile of the gradient, summed over shards along the tree.

use std::cell::RefCell;

use super::{Block, NEAR_LINES};
use crate::kernels::{Kernels, Product, Sparse, Start};
use crate::network::Tile;
use crate::optimizer::Gradient;
use crate::tensor::{Line, floats};

thread_local! {
    /// One partial sum for each level of the tree. Reusing it for every tile keeps it in the cache.
    static PARTIAL_SUMS: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

/// Calls `finish` with gradient (tile.rows, tile.panel.width) = inputs^T x deltas.
///
/// `blocks` holds a power of two of shards, with `blocks_per_shard` blocks each. Within a shard
/// each element is one chain over the samples; between shards the tree's additions happen as the
/// chain is stored.
pub(crate) fn with_tile_gradient<T>(
    kernels: Kernels,
    tile: &Tile,
    blocks: &[Block],
    blocks_per_shard: usize,
    finish: impl FnOnce(&mut [Line]) -> T,
) -> T {
    let len = tile.lines().len();
    let height = (blocks.len() / blocks_per_shard).ilog2() as usize;
    let is_far = blocks.len() * blocks[0].lines() > NEAR_LINES;
    PARTIAL_SUMS.with_borrow_mut(|levels| {
        levels.resize(levels.len().max((height + 1) * len), Line::ZERO);
        let mut rights = blocks
            .iter()
            .map(|block| &block.deltas[tile.layer].lines[tile.panel.column..])
            .peekable();
        for (shard, blocks) in blocks.chunks(blocks_per_shard).enumerate() {
            let (left_siblings, out) = levels.split_at_mut(shard.trailing_ones() as usize * len);
            for (index, block) in blocks.iter().enumerate() {
                let (inputs, deltas) = (&block.activations[tile.layer], &block.deltas[tile.layer]);
                let is_biases = tile.rows.start == inputs.columns;
                kernels.multiply(Product {
                    left: match is_biases {
                        true => ones(inputs.rows),
                        false => inputs.transposed(tile.rows.clone()),
                    },
                    right: rights.next().unwrap_or_default(),
                    next_right: rights
                        .peek()
                        .copied()
                        .or(Some(&deltas.lines))
                        .filter(|_| is_far)
                        .unwrap_or_default(),
                    right_stride: deltas.stride,
                    width: tile.panel.width,
                    start: if index == 0 { Start::Zero } else { Start::Out },
                    addends: if index + 1 == blocks_per_shard { left_siblings } else { &[] },
                    out,
                    out_stride: tile.panel.width,
                });
            }
        }
        finish(&mut levels[height * len..][..len])
    })
}

/// The gradient of a block's only sample, which need not be written out.
pub(crate) fn lone_gradient<'a>(tile: &Tile, block: &'a Block) -> Gradient<'a> {
    let inputs = &block.activations[tile.layer];
    let is_biases = tile.rows.start == inputs.columns;
    Gradient {
        factors: if is_biases { &[1.0] } else { &floats(inputs.row(0))[tile.rows.clone()] },
        lines: &block.deltas[tile.layer].row(0)[tile.panel.column..][..tile.panel.width],
    }
}

/// A bias is a weight whose input is always 1.
fn ones(samples: usize) -> Sparse<'static> {
    Sparse { masks: &[u64::MAX], depth: samples, values: &[1.0], stride: 0, is_transposed: true }
}
