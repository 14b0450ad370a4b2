//! The forward and backward passes, on blocks of up to 64 samples.
//!
//! Blocks go through a layer together, so that each piece of a panel is brought into the
//! first-level cache once for all of them.

mod block;
mod gradient;

use rayon::prelude::*;

pub(crate) use block::{Block, Matrix};
pub(crate) use gradient::{lone_gradient, with_tile_gradient};

use crate::kernels::{Kernels, MASK_BITS, Product, Start};
use crate::network::{Layer, Network};
use crate::recipe::Recipe;
use crate::tensor::{Line, PARALLEL_LINES};

/// How many blocks go through a layer together.
pub(crate) const BLOCKS_TOGETHER: usize = 2;

/// About what a second-level cache holds. Prefetching pays only for more than this.
const NEAR_LINES: usize = (1 << 20) / Line::BYTES;

/// Fills every block's activations from its inputs. The last ones are the logits.
pub(crate) fn forward(
    kernels: Kernels,
    network: &Network,
    parameters: &[Line],
    blocks: &mut [Block],
) {
    for (index, layer) in network.layers.iter().enumerate() {
        apply(kernels, layer, parameters, blocks, |block| {
            let (before, after) = block.activations.split_at_mut(index + 1);
            (&before[index], &mut after[0])
        });
        if index + 1 < network.layers.len() {
            for Block { activations, dropout, .. } in blocks.iter_mut() {
                activations[index + 1].for_each_row(|lines, masks, row| {
                    kernels.activate(network.functions.activation, lines, masks, row);
                    if let Some(factors) = dropout.get(index) {
                        kernels.scale(factors.row(row), lines, masks, row);
                    }
                });
            }
        }
    }
}

/// Fills every block's losses and deltas from its activations and labels.
pub(crate) fn backward(
    kernels: Kernels,
    transposed: &[Transposed],
    recipe: &Recipe,
    blocks: &mut [Block],
) {
    for Block { activations, deltas, labels, losses, .. } in blocks.iter_mut() {
        let (logits, deltas) = (&activations[transposed.len() + 1], &mut deltas[transposed.len()]);
        losses.clear();
        deltas.for_each_row(|lines, masks, row| {
            let label = (logits.columns, usize::from(labels[row]));
            losses.push(kernels.loss(recipe, logits.row(row), label, lines));
            kernels.mark(lines, masks, row);
        });
    }
    for (index, Transposed { layer, weights }) in transposed.iter().enumerate().rev() {
        apply(kernels, layer, weights, blocks, |block| {
            let (before, after) = block.deltas.split_at_mut(index + 1);
            (&after[0], &mut before[index])
        });
        for Block { activations, deltas, dropout, .. } in blocks.iter_mut() {
            deltas[index].for_each_row(|lines, masks, row| {
                if let Some(factors) = dropout.get(index) {
                    kernels.scale(factors.row(row), lines, masks, row);
                }
                let outputs = (activations[index + 1].row(row), (1.0 - recipe.dropout) as f32);
                kernels.activate_backward(recipe.activation, outputs, lines, masks, row);
            });
        }
    }
    for block in blocks {
        block.activations[..=transposed.len()]
            .iter_mut()
            .for_each(|matrix| matrix.transpose_masks(kernels));
    }
}

/// A layer run backwards: its weights transposed, and biases of zero.
pub(crate) struct Transposed {
    layer: Layer,
    weights: Vec<Line>,
}

impl Transposed {
    pub fn new(forward: &Layer) -> Self {
        let layer = Layer::new(forward.outputs, forward.inputs, 0);
        Self { weights: vec![Line::ZERO; layer.lines()], layer }
    }

    pub fn refresh(&mut self, kernels: Kernels, forward: &Layer, parameters: &[Line]) {
        let mut rest = &mut self.weights[..];
        let panels: Vec<_> = (self.layer.panels.iter())
            .map_while(|to| Some((to, rest.split_off_mut(..to.width * (forward.outputs + 1))?)))
            .collect();
        let per_thread = if self.layer.lines() > PARALLEL_LINES / 4 { 1 } else { usize::MAX };
        panels.into_par_iter().with_min_len(per_thread).for_each(|(to, weights)| {
            for from in &forward.panels {
                for to_line in 0..to.width {
                    let input = (to.column + to_line) * Line::FLOATS;
                    for from_line in 0..from.width {
                        let output = (from.column + from_line) * Line::FLOATS;
                        let source = &parameters[from.row(input) + from_line..];
                        let target = &mut weights[output * to.width + to_line..];
                        kernels.transpose(
                            (source, from.width, forward.inputs - input),
                            (target, to.width, forward.outputs - output),
                        );
                    }
                }
            }
        });
    }
}

/// outputs (samples, layer.outputs) = biases + inputs (samples, layer.inputs) x weights
fn apply(
    kernels: Kernels,
    layer: &Layer,
    parameters: &[Line],
    blocks: &mut [Block],
    inputs_and_outputs: impl Fn(&mut Block) -> (&Matrix, &mut Matrix),
) {
    let is_far = parameters.len() > NEAR_LINES;
    for panel in &layer.panels {
        let biases = &parameters[panel.row(layer.inputs)..];
        for first in (0..layer.inputs).step_by(MASK_BITS) {
            let next = panel.row(layer.inputs.min(first + MASK_BITS));
            let mut next_right = if is_far { &parameters[next..] } else { &[] };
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
