//! One tile of the gradient, summed over shards along the tree.

use std::cell::RefCell;

use super::Block;
use crate::kernels::{Kernels, Product, Sparse, Start};
use crate::network::Tile;
use crate::tensor::Line;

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
    PARTIAL_SUMS.with_borrow_mut(|levels| {
        levels.resize(levels.len().max((height + 1) * len), Line::ZERO);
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
                    right: &deltas.lines[tile.panel.column..],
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

/// A bias is a weight whose input is always 1.
fn ones(samples: usize) -> Sparse<'static> {
    Sparse { masks: &[u64::MAX], depth: samples, values: &[1.0], row_stride: 0, column_stride: 0 }
}
