//! The fully connected layer: outputs = inputs x weights + biases.

use std::cell::RefCell;

use rayon::prelude::*;

use super::block::{Block, Matrix};
use super::packing::{Packing, Tile};
use crate::kernels::{Kernels, MASK_BITS, Product, Sparse, Start};
use crate::tensor::{Line, PARALLEL_LINES, floats};

/// About what a second-level cache holds. Prefetching pays only for operands larger than this.
const CACHE_LINES: usize = (1 << 20) / Line::BYTES;

/// A matrix that is never stored, given as `(factors, row)`. Its row `i` is `factors[i] * row`.
pub type OuterProduct<'a> = (&'a [f32], &'a [Line]);

#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    /// It reads a block's `activations[matrix]`, whose masks must be current, and writes the next.
    matrix: usize,
    pub packing: Packing,
    /// The layout of the transposed weights that the backward pass multiplies by.
    transposed: Packing,
}

impl Dense {
    /// Its parameters start at line `offset` of a packed buffer.
    pub(crate) fn new(matrix: usize, inputs: usize, outputs: usize, offset: usize) -> Self {
        let packing = Packing::new(inputs, outputs, offset);
        Self { matrix, packing, transposed: Packing::new(outputs, inputs, 0) }
    }

    pub(super) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let Packing { inputs, outputs, .. } = self.packing;
        vec![("weight", vec![outputs, inputs]), ("bias", vec![outputs])]
    }

    /// outputs (samples, outputs) = inputs (samples, inputs) x weights + biases
    pub(super) fn forward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        multiply(kernels, &self.packing, parameters, blocks, |block| {
            let (before, after) = block.activations.split_at_mut(self.matrix + 1);
            (&before[self.matrix], &mut after[0])
        });
    }

    /// The size of the transposed weights. The first layer needs none.
    pub(super) fn transposed_lines(&self) -> usize {
        let Packing { inputs, outputs, .. } = self.packing;
        if self.matrix == 0 { 0 } else { (outputs + 1) * Line::count(inputs) }
    }

    /// Writes the transposed weights. Their biases must be zero, and stay so.
    pub(super) fn transpose(&self, kernels: Kernels, parameters: &[Line], out: &mut [Line]) {
        let Packing { inputs, outputs, .. } = self.packing;
        let min_chunk = if out.len() > PARALLEL_LINES / 4 { 1 } else { usize::MAX };
        let mut rest = out;
        let panels: Vec<_> = (self.transposed.panels.iter())
            .map_while(|to| Some((to, rest.split_off_mut(..to.width * (outputs + 1))?)))
            .collect();
        panels.into_par_iter().with_min_len(min_chunk).for_each(|(to, weights)| {
            for from in &self.packing.panels {
                for to_line in 0..to.width {
                    let input = (to.column + to_line) * Line::FLOATS;
                    for from_line in 0..from.width {
                        let output = (from.column + from_line) * Line::FLOATS;
                        let source = &parameters[from.row(input) + from_line..];
                        let target = &mut weights[output * to.width + to_line..];
                        kernels.transpose(
                            (source, from.width, inputs - input),
                            (target, to.width, outputs - output),
                        );
                    }
                }
            }
        });
    }

    /// input deltas (samples, inputs) = output deltas (samples, outputs) x transposed weights
    pub(super) fn backward(&self, kernels: Kernels, transposed: &[Line], blocks: &mut [Block]) {
        // The gradient will walk the inputs by column.
        for block in blocks.iter_mut() {
            kernels.transpose_masks(&mut block.activations[self.matrix].masks);
        }
        if self.matrix > 0 {
            multiply(kernels, &self.transposed, transposed, blocks, |block| {
                let (before, after) = block.deltas.split_at_mut(self.matrix + 1);
                (&after[0], &mut before[self.matrix])
            });
        }
    }

    /// gradient (tile.rows, tile.panel.width) = transposed inputs x output deltas
    ///
    /// Within a shard each element is one chain of multiply-adds over the samples. The shards are
    /// added along the tree of sums by the product itself, as it stores each chain.
    pub(super) fn write_gradient(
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
                        left: match tile.is_biases {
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
        (if tile.is_biases { &[1.0] } else { &inputs[tile.rows.clone()] }, deltas)
    }
}

/// A bias is a weight whose input is always 1.
fn ones(samples: usize) -> Sparse<'static> {
    Sparse { masks: &[u64::MAX], depth: samples, values: &[1.0], stride: 0, is_transposed: true }
}

/// outputs = inputs x weights + biases, with each 64 rows of a panel used for all blocks in turn.
fn multiply(
    kernels: Kernels,
    packing: &Packing,
    parameters: &[Line],
    blocks: &mut [Block],
    inputs_and_outputs: impl Fn(&mut Block) -> (&Matrix, &mut Matrix),
) {
    let prefetches = parameters.len() > CACHE_LINES;
    for panel in &packing.panels {
        let biases = &parameters[panel.row(packing.inputs)..];
        for first in (0..packing.inputs).step_by(MASK_BITS) {
            let next = panel.row(packing.inputs.min(first + MASK_BITS));
            let mut next_right = if prefetches { &parameters[next..] } else { &[] };
            for block in blocks.iter_mut() {
                let (inputs, outputs) = inputs_and_outputs(block);
                kernels.multiply(Product {
                    left: inputs.columns_from(first),
                    right: &parameters[panel.row(first)..],
                    right_stride: panel.width,
                    next_right: std::mem::take(&mut next_right),
                    width: panel.width,
                    start: if first == 0 { Start::Row(biases) } else { Start::Out },
                    addends: &[],
                    out: &mut outputs.lines[panel.column..],
                    out_stride: outputs.stride,
                });
            }
        }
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
            let shape = (self.packing.outputs, self.packing.inputs);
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
