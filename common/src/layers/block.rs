//! The working memory of the passes, for a block of up to 64 samples: as many as one mask covers.

use std::ops::Range;

use fearless_simd::{Simd, dispatch, f32x16};

use crate::kernels::{Kernels, MASK_BITS, Sparse, map_row};
use crate::random::Random;
use crate::tensor::{Line, floats};

/// This many full blocks go through a layer together, and share its weights while they are cached.
pub const BLOCKS_TOGETHER: usize = 2;

#[derive(Default)]
pub struct Block {
    /// The network's inputs, then the outputs of each layer that does not work in place.
    pub activations: Vec<Matrix>,
    /// The loss's derivative by each of `activations`. The inputs need none, so the first is empty.
    pub deltas: Vec<Matrix>,
    /// Each sample's random numbers for dropout. Empty outside training, which turns dropout off.
    pub dropout_streams: Vec<Random>,
    /// What dropout multiplied each of `activations` by, laid out like that matrix.
    pub dropout_factors: Vec<Vec<Line>>,
    pub labels: Vec<u16>,
    pub losses: Vec<f32>,
}

/// One row per sample, with masks of its non-zeros.
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Lines from row to row. It is odd, so that the rows spread over all sets of the cache.
    pub stride: usize,
    pub lines: Vec<Line>,
    /// For each 64 columns, a mask per row. The backward pass turns them into a mask per column.
    pub masks: Vec<[u64; MASK_BITS]>,
}

impl Block {
    pub fn new(widths: &[usize], capacity: usize) -> Self {
        let matrix = |&width| Matrix::new(capacity, width);
        Self {
            activations: widths.iter().map(matrix).collect(),
            deltas: [Matrix::new(0, 0)].into_iter().chain(widths[1..].iter().map(matrix)).collect(),
            dropout_factors: vec![Vec::new(); widths.len()],
            ..Self::default()
        }
    }

    pub fn lines(&self) -> usize {
        self.activations.iter().chain(&self.deltas).map(|matrix| matrix.lines.len()).sum()
    }

    /// Takes `rows` new samples. `write` fills in a row's inputs.
    pub fn fill(&mut self, kernels: Kernels, rows: usize, write: impl FnMut(usize, &mut [Line])) {
        self.activations.iter_mut().chain(&mut self.deltas).for_each(|matrix| matrix.rows = rows);
        self.activations[0].write_rows(kernels, write);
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

    /// Lets `write` fill in each row, and records the row's masks while it is in the cache.
    pub fn write_rows(&mut self, kernels: Kernels, mut write: impl FnMut(usize, &mut [Line])) {
        for (row, lines) in self.lines.chunks_mut(self.stride).take(self.rows).enumerate() {
            let (lines, masks) = (&mut lines[..Line::count(self.columns)], &mut self.masks[..]);
            write(row, lines);
            dispatch!(kernels.0, simd => map_row(simd, lines, 0, masks, row, #[inline(always)] |_, x| x));
        }
    }

    /// Replaces each line with `f(its index in self.lines, line)`, and records the masks.
    #[inline(always)]
    pub fn map<S: Simd>(&mut self, simd: S, f: impl Fn(usize, f32x16<S>) -> f32x16<S> + Copy) {
        let (stride, width, masks) = (self.stride, Line::count(self.columns), &mut self.masks[..]);
        for (row, lines) in self.lines.chunks_mut(stride).take(self.rows).enumerate() {
            map_row(simd, &mut lines[..width], row * stride, masks, row, f);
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
