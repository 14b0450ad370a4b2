//! The fully connected layer: outputs = inputs x weights + biases.

use std::cell::RefCell;

use super::block::{Block, pair};
use super::linear::{CACHE_LINES, Linear, ones};
use super::packing::{Packing, Role, Tile};
use crate::kernels::{Kernels, Product, Start};
use crate::tensor::{Line, floats};

/// A matrix that is never stored, given as `(factors, row)`. Its row `i` is `factors[i] * row`.
pub type OuterProduct<'a> = (&'a [f32], &'a [Line]);

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    /// It reads a block's `activations[matrix]`, whose masks must be current, and writes the next.
    matrix: usize,
    pub(super) linear: Linear,
}

impl Dense {
    /// Its parameters start at line `offset` of a packed buffer.
    pub(crate) fn new(matrix: usize, inputs: usize, outputs: usize, offset: usize) -> Self {
        Self { matrix, linear: Linear::new(inputs, outputs, 1, offset) }
    }

    pub(super) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let Packing { inputs, outputs, .. } = self.linear.packing;
        vec![("weight", vec![outputs, inputs]), ("bias", vec![outputs])]
    }

    /// outputs (samples, outputs) = inputs (samples, inputs) x weights + biases
    pub(super) fn forward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        for mut strip in self.linear.strips(parameters) {
            for block in blocks.iter_mut() {
                let (inputs, outputs) = pair(&mut block.activations, self.matrix);
                let left = inputs.columns_from(strip.first);
                strip.multiply(kernels, left, &mut outputs.lines, outputs.stride);
            }
        }
    }

    /// input deltas (samples, inputs) = output deltas (samples, outputs) x transposed weights
    pub(super) fn backward(&self, kernels: Kernels, transposed: &[Line], blocks: &mut [Block]) {
        // The gradient will walk the inputs by column.
        for block in blocks.iter_mut() {
            kernels.transpose_masks(&mut block.activations[self.matrix].masks);
        }
        if self.linear.is_first {
            return;
        }
        for mut strip in self.linear.transposed_strips(transposed) {
            for block in blocks.iter_mut() {
                let (inputs, outputs) = pair(&mut block.deltas, self.matrix);
                let left = outputs.columns_from(strip.first);
                strip.multiply(kernels, left, &mut inputs.lines, inputs.stride);
            }
        }
    }

    /// gradient (tile.rows, tile.panel.width) = transposed inputs x output deltas
    ///
    /// Within a shard each element is one chain of multiply-adds over the samples. The shards are
    /// added along the tree of sums by the product itself, as it stores each chain.
    pub(crate) fn write_gradient(
        &self,
        kernels: Kernels,
        tile: &Tile,
        blocks: &[Block],
        blocks_per_shard: usize,
        gradient: &mut [Line],
    ) {
        // One partial sum for each level below the root. Reusing them keeps them in the cache.
        thread_local!(static LEVELS: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
        let len = tile.lines().len();
        let height = (blocks.len() / blocks_per_shard).ilog2() as usize;
        let prefetches = blocks.len() * blocks[0].lines() > CACHE_LINES;
        LEVELS.with_borrow_mut(|levels| {
            levels.resize(levels.len().max(height * len), Line::ZERO);
            let all_deltas = blocks.iter().map(|block| &block.deltas[self.matrix + 1]);
            let mut rights = all_deltas.map(|deltas| &deltas.lines[tile.panel.column..]).peekable();
            for (shard, blocks) in blocks.chunks(blocks_per_shard).enumerate() {
                let level = shard.trailing_ones() as usize;
                let (left_siblings, above) = levels.split_at_mut(level * len);
                let out = if level == height { &mut *gradient } else { above };
                for (index, block) in blocks.iter().enumerate() {
                    let inputs = &block.activations[self.matrix];
                    let deltas = &block.deltas[self.matrix + 1];
                    let right = rights.next().unwrap_or_default();
                    let next_right = rights.peek().copied().unwrap_or(&deltas.lines);
                    kernels.multiply(Product {
                        left: match tile.role == Role::Biases {
                            true => ones(inputs.rows),
                            false => inputs.transposed(tile.rows.clone()),
                        },
                        right,
                        next_right: if prefetches { next_right } else { &[] },
                        right_stride: deltas.stride,
                        width: tile.panel.width,
                        start: if index == 0 { Start::Zero } else { Start::Out },
                        addends: if index + 1 == blocks_per_shard { left_siblings } else { &[] },
                        out,
                        out_stride: tile.panel.width,
                    });
                }
            }
        })
    }

    /// A tile's gradient for a block of one sample: that sample's inputs times its deltas.
    pub(crate) fn outer_product<'a>(&self, tile: &Tile, block: &'a Block) -> OuterProduct<'a> {
        let inputs = floats(block.activations[self.matrix].row(0));
        let deltas = &block.deltas[self.matrix + 1].row(0)[tile.panel.column..][..tile.panel.width];
        (if tile.role == Role::Biases { &[1.0] } else { &inputs[tile.rows.clone()] }, deltas)
    }
}

#[cfg(test)]
mod reference {
    use ndarray::{ArrayView1, ArrayView2, Axis};

    use super::*;
    use crate::layers::reference::{Backward, Values};

    impl Dense {
        pub(crate) fn reference<'a>(
            &self,
            parameters: &'a [f64],
            inputs: Values,
        ) -> (Values, Backward<'a>) {
            let shape = (self.linear.packing.outputs, self.linear.packing.inputs);
            let (weights, biases) = parameters.split_at(shape.0 * shape.1);
            let weights = ArrayView2::from_shape(shape, weights).unwrap();
            let outputs = inputs.dot(&weights.t()) + ArrayView1::from(biases);
            let backward = move |deltas: Values| {
                let (by_weights, by_biases) = (deltas.t().dot(&inputs), deltas.sum_axis(Axis(0)));
                (deltas.dot(&weights), by_weights.iter().chain(&by_biases).copied().collect())
            };
            (outputs, Box::new(backward))
        }
    }
}
