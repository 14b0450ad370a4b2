//! The weights of a dense or a convolutional layer, as the right operand of its products.

use rayon::prelude::*;

use super::packing::{Packing, Panel};
use crate::kernels::{Kernels, Layout, MASK_BITS, Product, Sparse, Start};
use crate::tensor::{Line, PARALLEL_LINES};

/// About what a second-level cache holds. Prefetching pays only for operands larger than this.
pub const CACHE_LINES: usize = (1 << 20) / Line::BYTES;

#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub packing: Packing,
    /// The layout of the transposed weights that the backward pass multiplies by.
    pub transposed: Packing,
    /// No layer before it has parameters, so nothing needs the deltas of its inputs.
    pub is_first: bool,
}

/// Up to 64 rows of a panel, which stay in the first-level cache while they are used.
pub struct Strip<'a> {
    /// The input that its first row belongs to.
    pub first: usize,
    panel: Panel,
    weights: &'a [Line],
    next_weights: &'a [Line],
    biases: &'a [Line],
}

impl Linear {
    /// Its parameters start at line `offset` of a packed buffer.
    pub fn new(inputs: usize, outputs: usize, taps: usize, offset: usize) -> Self {
        let packing = Packing { taps, ..Packing::new(inputs, outputs, offset) };
        Self { packing, transposed: Packing::new(outputs, inputs, 0), is_first: offset == 0 }
    }

    /// Multiplying by these in turn gives inputs x weights + biases.
    pub fn strips<'a>(&'a self, parameters: &'a [Line]) -> impl Iterator<Item = Strip<'a>> {
        strips(&self.packing, parameters)
    }

    /// Multiplying by these in turn gives output deltas x transposed weights.
    pub fn transposed_strips<'a>(&'a self, lines: &'a [Line]) -> impl Iterator<Item = Strip<'a>> {
        strips(&self.transposed, lines)
    }

    /// The size of the transposed weights.
    pub fn transposed_lines(&self) -> usize {
        if self.is_first { 0 } else { self.transposed.lines().len() }
    }

    /// Writes the transposed weights, if there are any. Their biases must be zero, and stay so.
    pub fn transpose(&self, kernels: Kernels, parameters: &[Line], out: &mut [Line]) {
        let min_chunk = if out.len() > PARALLEL_LINES / 4 { 1 } else { usize::MAX };
        let parameters = &parameters[self.packing.lines()];
        let panels: Vec<_> = split_panels(&self.transposed, out).collect();
        panels.into_par_iter().with_min_len(min_chunk).for_each(|(panel, out)| {
            transpose_panel(kernels, &self.packing, parameters, panel, out);
        });
    }

    /// The reverse, for the layer's own part of a gradient. It leaves the biases as they are.
    pub fn transpose_back(&self, kernels: Kernels, transposed: &[Line], gradient: &mut [Line]) {
        for (panel, out) in split_panels(&self.packing, gradient) {
            transpose_panel(kernels, &self.transposed, transposed, panel, out);
        }
    }
}

fn split_panels<'a>(
    packing: &'a Packing,
    mut rest: &'a mut [Line],
) -> impl Iterator<Item = (&'a Panel, &'a mut [Line])> {
    let rows = packing.inputs + 1;
    packing
        .panels
        .iter()
        .map_while(move |panel| Some((panel, rest.split_off_mut(..panel.width * rows)?)))
}

/// Writes one panel of the transpose of `lines`, which are the part of a buffer that `packing` has.
fn transpose_panel(
    kernels: Kernels,
    packing: &Packing,
    lines: &[Line],
    to: &Panel,
    out: &mut [Line],
) {
    let (&Packing { inputs, outputs, .. }, first) = (packing, packing.lines().start);
    for from in &packing.panels {
        for to_line in 0..to.width {
            let input = (to.column + to_line) * Line::FLOATS;
            for from_line in 0..from.width {
                let output = (from.column + from_line) * Line::FLOATS;
                let source = &lines[from.row(input) - first + from_line..];
                let target = &mut out[output * to.width + to_line..];
                kernels.transpose(
                    (source, from.width, inputs - input),
                    (target, to.width, outputs - output),
                );
            }
        }
    }
}

impl Strip<'_> {
    /// Adds `left` x these rows to the strip's columns of `out`, or begins those with the biases.
    /// The rows of `out` are `stride` lines apart.
    pub fn multiply(&mut self, kernels: Kernels, left: Sparse, out: &mut [Line], stride: usize) {
        kernels.multiply(Product {
            left,
            right: self.weights,
            right_stride: self.panel.width,
            next_right: std::mem::take(&mut self.next_weights),
            width: self.panel.width,
            start: if self.first == 0 { Start::Row(self.biases) } else { Start::Out },
            addends: &[],
            out: &mut out[self.panel.column..],
            out_stride: stride,
        });
    }
}

/// A bias is a weight whose input is always 1. This is one row of so many such inputs.
pub fn ones(count: usize) -> Sparse<'static> {
    let layout = Layout::Columns { stride: 0 };
    Sparse { masks: &[u64::MAX], depth: count, values: &[1.0], layout }
}

fn strips<'a>(packing: &'a Packing, lines: &'a [Line]) -> impl Iterator<Item = Strip<'a>> {
    let (inputs, prefetches) = (packing.inputs, lines.len() > CACHE_LINES);
    packing.panels.iter().flat_map(move |&panel| {
        let from = move |row| &lines[panel.row(row)..];
        (0..inputs).step_by(MASK_BITS).map(move |first| Strip {
            first,
            panel,
            weights: from(first),
            next_weights: if prefetches { from(inputs.min(first + MASK_BITS)) } else { &[] },
            biases: from(inputs),
        })
    })
}
