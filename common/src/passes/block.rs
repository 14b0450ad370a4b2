//! The working memory of up to 64 samples: as many as one mask covers.

use std::ops::Range;

use crate::kernels::{Kernels, MASK_BITS, Sparse};
use crate::network::Network;
use crate::random::Random;
use crate::tensor::{Line, floats, floats_mut};

pub(crate) struct Block {
    /// The inputs, then each layer's outputs.
    pub activations: Vec<Matrix>,
    /// The loss's derivative by each layer's outputs, before the activation.
    pub deltas: Vec<Matrix>,
    /// What dropout multiplies each hidden layer's outputs by. Empty without dropout.
    pub dropout: Vec<Matrix>,
    pub labels: Vec<u16>,
    pub losses: Vec<f32>,
}

/// One row per sample, with masks of its non-zeros.
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Lines from row to row. It is odd, so that the rows spread over all sets of the cache.
    pub stride: usize,
    pub lines: Vec<Line>,
    /// For each 64 columns, a mask per row; after `transpose_masks`, a mask per column.
    masks: Vec<[u64; MASK_BITS]>,
}

impl Block {
    pub fn new(network: &Network, capacity: usize) -> Self {
        let widths = network.widths();
        let matrices =
            |widths: &[usize]| widths.iter().map(|&w| Matrix::new(capacity, w)).collect();
        Self {
            activations: matrices(&widths),
            deltas: matrices(&widths[1..]),
            dropout: Vec::new(),
            labels: Vec::with_capacity(capacity),
            losses: Vec::with_capacity(capacity),
        }
    }

    pub fn lines(&self) -> usize {
        self.activations.iter().chain(&self.deltas).map(|matrix| matrix.lines.len()).sum()
    }

    /// Takes `rows` new samples. `write` fills in a row's inputs and returns its label.
    pub fn fill(
        &mut self,
        kernels: Kernels,
        rows: usize,
        mut write: impl FnMut(usize, &mut [Line]) -> u16,
    ) {
        self.activations.iter_mut().chain(&mut self.deltas).for_each(|matrix| matrix.rows = rows);
        self.labels.clear();
        self.activations[0].for_each_row(|lines, masks, row| {
            self.labels.push(write(row, lines));
            kernels.mark(lines, masks, row);
        });
    }

    /// Chooses the units to drop, for each row from its own stream.
    pub fn draw_dropout(&mut self, rate: f64, random: impl Fn(usize) -> Random) {
        let hidden = &self.activations[1..self.activations.len() - 1];
        if self.dropout.is_empty() {
            let like =
                |matrix: &Matrix| Matrix::new(matrix.lines.len() / matrix.stride, matrix.columns);
            self.dropout = hidden.iter().map(like).collect();
        }
        let (threshold, factor) = ((rate * 65_536.0) as u16, (1.0 / (1.0 - rate)) as f32);
        let mut draws = [0; 4 * Line::FLOATS];
        for row in 0..self.labels.len() {
            let mut random = random(row);
            for Matrix { lines, stride, columns, .. } in &mut self.dropout {
                for factors in
                    floats_mut(&mut lines[row * *stride..])[..*columns].chunks_mut(draws.len())
                {
                    random.fill(&mut draws);
                    for (place, &draw) in factors.iter_mut().zip(&draws) {
                        *place = if draw < threshold { 0.0 } else { factor };
                    }
                }
            }
        }
    }
}

impl Matrix {
    fn new(capacity: usize, columns: usize) -> Self {
        let stride = Line::count(columns) | 1;
        let masks = vec![[0; MASK_BITS]; columns.div_ceil(MASK_BITS)];
        Self { rows: 0, columns, stride, lines: vec![Line::ZERO; capacity * stride], masks }
    }

    pub fn row(&self, row: usize) -> &[Line] {
        &self.lines[row * self.stride..][..Line::count(self.columns)]
    }

    /// Calls `visit` with each row's lines, all the masks, and the row's index.
    pub fn for_each_row(
        &mut self,
        mut visit: impl FnMut(&mut [Line], &mut [[u64; MASK_BITS]], usize),
    ) {
        for (row, lines) in self.lines.chunks_mut(self.stride).take(self.rows).enumerate() {
            visit(&mut lines[..Line::count(self.columns)], &mut self.masks, row);
        }
    }

    /// Up to 64 columns from `first` on, which is a multiple of 64.
    pub fn columns_from(&self, first: usize) -> Sparse<'_> {
        Sparse {
            masks: &self.masks[first / MASK_BITS][..self.rows],
            depth: MASK_BITS.min(self.columns - first),
            values: &floats(&self.lines)[first..],
            stride: self.stride * Line::FLOATS,
            is_transposed: false,
        }
    }

    pub fn transpose_masks(&mut self, kernels: Kernels) {
        kernels.transpose_masks(&mut self.masks);
    }

    /// These columns as rows. The masks must have been transposed.
    pub fn transposed(&self, columns: Range<usize>) -> Sparse<'_> {
        Sparse {
            values: &floats(&self.lines)[columns.start..],
            masks: &self.masks.as_flattened()[columns],
            depth: self.rows,
            stride: self.stride * Line::FLOATS,
            is_transposed: true,
        }
    }
}
