//! The working memory of the passes, for a block of up to 64 samples: as many as one mask covers.

use std::ops::Range;

use fearless_simd::{Simd, dispatch, f32x16};

use crate::data::image::Shape;
use crate::kernels::{Kernels, Layout, MASK_BITS, Sparse, load, map_row, store};
use crate::random::Random;
use crate::tensor::{Line, floats};

/// This many full blocks go through a layer together, and share its weights while they are cached.
pub const BLOCKS_TOGETHER: usize = 2;

#[derive(Default)]
pub struct Block {
    /// The network's inputs, then the outputs of each layer that does not work in place.
    pub activations: Vec<Matrix>,
    /// The loss's derivative by each of `activations`. The inputs need none, so the first is empty.
    /// Outside training there are no deltas at all.
    pub deltas: Vec<Matrix>,
    /// Each sample's random numbers for dropout.
    pub dropout_streams: Vec<Random>,
    /// For each layer, what its forward pass has left for its backward pass.
    pub saved: Vec<Vec<Line>>,
    /// For each layer that sums its gradient block by block, this block's sum.
    pub gradients: Vec<Vec<Line>>,
    pub labels: Vec<u16>,
    pub losses: Vec<f32>,
}

/// What a matrix holds for each sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// So many values.
    Flat(usize),
    /// Position after position, row by row, each with its channels in whole lines.
    Map(Shape),
}

/// Where in a block a layer works.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// Its index in `saved` and `gradients`.
    pub layer: usize,
    /// The index of its inputs in `activations` and `deltas`. Its outputs have the next, unless it
    /// works in place.
    pub matrix: usize,
}

/// One row per sample, with masks of its non-zeros if it is flat.
#[derive(Default)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Lines from row to row.
    pub stride: usize,
    pub lines: Vec<Line>,
    /// For each 64 columns, a mask per row. The backward pass turns them into a mask per column.
    pub masks: Vec<[u64; MASK_BITS]>,
}

impl Form {
    /// A flat form is one position with a channel for each value.
    pub fn shape(self) -> Shape {
        match self {
            Self::Flat(channels) => Shape { height: 1, width: 1, channels },
            Self::Map(shape) => shape,
        }
    }

    /// The size of one sample.
    pub fn lines(self) -> usize {
        self.shape().positions().saturating_mul(Line::count(self.shape().channels))
    }
}

/// In PyTorch's order: the channels come first.
impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Flat(values) => write!(f, "{values}"),
            Self::Map(Shape { height, width, channels }) => {
                write!(f, "{channels} x {height} x {width}")
            }
        }
    }
}

impl Block {
    /// For a network with these matrices and so many layers, and for up to `capacity` samples.
    pub fn for_evaluation(forms: &[Form], layers: usize, capacity: usize) -> Self {
        Self {
            activations: forms.iter().map(|&form| Matrix::new(capacity, form)).collect(),
            saved: vec![Vec::new(); layers],
            gradients: vec![Vec::new(); layers],
            ..Self::default()
        }
    }

    pub fn for_training(forms: &[Form], layers: usize, capacity: usize) -> Self {
        let deltas = forms[1..].iter().map(|&form| Matrix::new(capacity, form));
        let deltas = [Matrix::default()].into_iter().chain(deltas).collect();
        Self { deltas, ..Self::for_evaluation(forms, layers, capacity) }
    }

    pub fn is_training(&self) -> bool {
        !self.deltas.is_empty()
    }

    pub fn has_maps(&self) -> bool {
        self.activations.iter().any(|matrix| matrix.masks.is_empty())
    }

    pub fn rows(&self) -> usize {
        self.activations[0].rows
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

/// The matrix at `index`, and the next.
pub fn pair(matrices: &mut [Matrix], index: usize) -> (&mut Matrix, &mut Matrix) {
    let (before, after) = matrices.split_at_mut(index + 1);
    (&mut before[index], &mut after[0])
}

impl Matrix {
    pub fn new(capacity: usize, form: Form) -> Self {
        let (columns, stride, masks) = match form {
            // An odd stride spreads the rows over all sets of the cache.
            Form::Flat(columns) => (columns, form.lines() | 1, columns.div_ceil(MASK_BITS)),
            // Without gaps, the positions of several samples are the rows of one product.
            Form::Map(_) => (form.lines() * Line::FLOATS, form.lines(), 0),
        };
        let (lines, masks) = (vec![Line::ZERO; capacity * stride], vec![[0; MASK_BITS]; masks]);
        Self { rows: 0, columns, stride, lines, masks }
    }

    /// The lines of these rows.
    pub fn rows_mut(&mut self, rows: Range<usize>) -> &mut [Line] {
        &mut self.lines[rows.start * self.stride..rows.end * self.stride]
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

    /// Takes its rows from lines that have no gaps between rows, and records the masks.
    pub fn copy_rows(&mut self, kernels: Kernels, source: &[Line]) {
        let (width, masks) = (Line::count(self.columns), &mut self.masks[..]);
        self.rows = source.len() / width;
        let rows = self.lines.chunks_mut(self.stride).zip(source.chunks(width)).enumerate();
        dispatch!(kernels.0, simd => for (row, (lines, source)) in rows {
            map_row(simd, &mut lines[..width], 0, masks, row, #[inline(always)] |index, _| {
                load(simd, &source[index])
            });
        });
    }

    pub fn record_masks(&mut self, kernels: Kernels) {
        if !self.masks.is_empty() {
            self.write_rows(kernels, |_, _| {});
        }
    }

    /// Replaces each line with `f(its index in self.lines, line)`, and records the masks.
    #[inline(always)]
    pub fn map<S: Simd>(&mut self, simd: S, f: impl Fn(usize, f32x16<S>) -> f32x16<S> + Copy) {
        let (stride, width, masks) = (self.stride, Line::count(self.columns), &mut self.masks[..]);
        if masks.is_empty() {
            for (index, line) in self.lines[..self.rows * stride].iter_mut().enumerate() {
                *line = store(f(index, load(simd, line)));
            }
            return;
        }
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
            layout: Layout::Rows { stride: self.stride * Line::FLOATS },
        }
    }

    /// These columns as rows. The masks must have been transposed.
    pub fn transposed(&self, columns: Range<usize>) -> Sparse<'_> {
        Sparse {
            values: &floats(&self.lines)[columns.start..],
            masks: &self.masks.as_flattened()[columns],
            depth: self.rows,
            layout: Layout::Columns { stride: self.stride * Line::FLOATS },
        }
    }
}
