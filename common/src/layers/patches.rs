//! A convolution's inputs as a matrix: a row for each output position, with the patch under it.
//!
//! The matrix need not be written. Its values are read from a padded copy of a few samples, at the
//! place of the patch's corner plus that of the value within a patch.

use std::ops::Range;

use fearless_simd::{SimdBase, SimdMask, dispatch, f32x8};

use super::block::Matrix;
use super::window::Window;
use crate::data::image::Shape;
use crate::kernels::{Kernels, Layout, MASK_BITS, Sparse, load};
use crate::tensor::{Line, floats, floats_mut};

/// Small maps are taken several at a time, until they have about this many positions.
const POSITIONS_TOGETHER: usize = 256;

/// A load of 8 bytes holds at least this many bits from any bit on.
const LOADED_BITS: usize = 56;

/// Finding the zeros in one row of a patch takes about as long as multiplying this many lines.
const MASK_COST: usize = 32;

/// Where everything lies. A *position* is a row of the matrix, and a *tap* a column.
#[derive(Clone, Debug, PartialEq)]
pub struct Patches {
    /// The samples that are copied at a time.
    pub samples: usize,
    input: Shape,
    /// Floats from one position of the layer's inputs to the next.
    pitch: usize,
    window: Window,
    /// The copy has its channels without gaps.
    padded: Shape,
    corners: Vec<u32>,
    taps: Vec<u32>,
    /// The taps, in stretches that lie side by side in the copy and belong to one mask. There
    /// are none if skipping zeros would not pay.
    stretches: Vec<Range<usize>>,
}

/// The copy of some samples, with what is derived from it.
#[derive(Default)]
pub struct Padded {
    values: Vec<Line>,
    /// For each line, a bit for each value that is not zero.
    bits: Vec<u16>,
    /// For each 64 taps, a mask for each of up to 64 positions, or the reverse.
    masks: Vec<[u64; MASK_BITS]>,
}

impl Patches {
    /// `output` is the map of the window's places.
    pub fn new(input: Shape, pitch: usize, window: Window, output: Shape) -> Self {
        let (padded, [kernel_height, kernel_width]) = (window.padded(input), window.kernel);
        let (row, patch_row) = (padded.width * input.channels, kernel_width * input.channels);
        let samples = (POSITIONS_TOGETHER / output.positions()).clamp(1, 16);
        let corner = |index: usize| {
            let (sample, position) = (index / output.positions(), index % output.positions());
            let top = position / output.width * window.stride[0];
            let left = position % output.width * window.stride[1];
            (sample * padded.pixels() + top * row + left * input.channels) as u32
        };
        let corners = (0..samples * output.positions()).map(corner).collect();
        let count = kernel_height * patch_row;
        let taps = (0..count).map(|tap| (tap / patch_row * row + tap % patch_row) as u32).collect();
        let (mut stretches, mut first) = (Vec::new(), 0);
        let skips_zeros = patch_row * Line::count(output.channels) >= MASK_COST;
        while skips_zeros && first < count {
            let ends = [patch_row, MASK_BITS].map(|size| (first + 1).next_multiple_of(size));
            let end = ends[0].min(ends[1]).min(first + LOADED_BITS);
            stretches.push(std::mem::replace(&mut first, end)..end);
        }
        Self { samples, input, pitch, window, padded, corners, taps, stretches }
    }

    /// Copies some samples of the layer's inputs.
    pub fn load(&self, inputs: &Matrix, samples: Range<usize>, to: &mut Padded) {
        self.clear(samples.len(), &mut to.values);
        let (from, values) = (floats(&inputs.lines), floats_mut(&mut to.values));
        self.for_each_stretch(inputs.stride, samples, |outside, inside| {
            values[inside].copy_from_slice(&from[outside]);
        });
    }

    /// Finds the zeros of the copy, which the masks are made of.
    pub fn find_zeros(&self, kernels: Kernels, padded: &mut Padded) {
        if self.stretches.is_empty() {
            return;
        }
        // With room for a whole load at the last value.
        padded.bits.resize(padded.values.len() + 4, 0);
        dispatch!(kernels.0, simd => for (bits, line) in padded.bits.iter_mut().zip(&padded.values) {
            *bits = load(simd, line).simd_ne(0.0).to_bitmask() as u16;
        });
    }

    /// Makes `values` the zeros of a copy of so many samples.
    pub fn clear(&self, samples: usize, values: &mut Vec<Line>) {
        values.clear();
        values.resize(Line::count(samples * self.padded.pixels()), Line::ZERO);
    }

    /// The reverse of [`Patches::load`], for deltas. Those of the padding are dropped.
    pub fn store(&self, values: &[Line], samples: Range<usize>, deltas: &mut Matrix) {
        let (stride, to) = (deltas.stride, floats_mut(&mut deltas.lines));
        self.for_each_stretch(stride, samples, |outside, inside| {
            to[outside].copy_from_slice(&floats(values)[inside]);
        });
    }

    /// Finds the non-zeros in the patches of up to 64 positions.
    pub fn find_masks(&self, kernels: Kernels, positions: Range<usize>, padded: &mut Padded) {
        let (corners, bytes) = (&self.corners[positions], bytemuck::cast_slice(&padded.bits));
        padded.masks.clear();
        let unknown = if self.stretches.is_empty() { u64::MAX } else { 0 };
        padded.masks.resize(self.taps.len().div_ceil(MASK_BITS), [unknown; MASK_BITS]);
        dispatch!(kernels.0, _ => for taps in &self.stretches {
            let (first, wanted) = (self.taps[taps.start], u64::MAX >> (MASK_BITS - taps.len()));
            for (mask, corner) in padded.masks[taps.start / MASK_BITS].iter_mut().zip(corners) {
                let bit = (corner + first) as usize;
                let word = u64::from_le_bytes(bytes[bit / 8..bit / 8 + 8].try_into().unwrap());
                *mask |= (word >> (bit % 8) & wanted) << (taps.start % MASK_BITS);
            }
        });
    }

    /// Up to 64 taps from `first` on, at the positions whose masks were found last.
    pub fn columns_from<'a>(
        &'a self,
        first: usize,
        positions: Range<usize>,
        padded: &'a Padded,
    ) -> Sparse<'a> {
        Sparse {
            masks: &padded.masks[first / MASK_BITS][..positions.len()],
            depth: MASK_BITS.min(self.taps.len() - first),
            values: floats(&padded.values),
            layout: Layout::Offsets {
                rows: &self.corners[positions],
                columns: &self.taps[first..],
            },
        }
    }

    /// The patches of up to 64 positions, with a row for each tap.
    pub fn transposed<'a>(
        &'a self,
        kernels: Kernels,
        positions: Range<usize>,
        padded: &'a mut Padded,
    ) -> Sparse<'a> {
        self.find_masks(kernels, positions.clone(), padded);
        if !self.stretches.is_empty() {
            kernels.transpose_masks(&mut padded.masks);
        }
        Sparse {
            masks: &padded.masks.as_flattened()[..self.taps.len()],
            depth: positions.len(),
            values: floats(&padded.values),
            layout: Layout::Offsets { rows: &self.taps, columns: &self.corners[positions] },
        }
    }

    /// Writes out the patches of some positions after all.
    pub fn gather(&self, positions: Range<usize>, padded: &Padded, to: &mut Matrix) {
        let (from, stride, to) = (floats(&padded.values), to.stride, floats_mut(&mut to.lines));
        self.for_each_patch_row(positions, stride, |in_matrix, in_copy| {
            to[in_matrix].copy_from_slice(&from[in_copy]);
        });
    }

    /// Adds the deltas of some positions' patches to those of the copy, position after position.
    pub fn scatter(
        &self,
        kernels: Kernels,
        positions: Range<usize>,
        from: &Matrix,
        to: &mut [Line],
    ) {
        let (deltas, to) = (floats(&from.lines), floats_mut(to));
        dispatch!(kernels.0, simd => self.for_each_patch_row(positions, from.stride, #[inline(always)] |in_matrix, in_copy| {
            let ((sums, last_sums), (deltas, last_deltas)) = (to[in_copy].as_chunks_mut(), deltas[in_matrix].as_chunks());
            for (sum, delta) in sums.iter_mut().zip(deltas) {
                *sum = (f32x8::load_array_ref(simd, sum) + f32x8::load_array_ref(simd, delta)).to_array();
            }
            last_sums.iter_mut().zip(last_deltas).for_each(|(sum, delta)| *sum += delta);
        }));
    }

    /// Calls `visit` with the floats of each row of each patch, in a matrix with this stride and in
    /// the copy.
    #[inline(always)]
    fn for_each_patch_row(
        &self,
        positions: Range<usize>,
        stride: usize,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let [row, patch_row] =
            [self.padded.width, self.window.kernel[1]].map(|width| width * self.input.channels);
        for (index, &corner) in self.corners[positions].iter().enumerate() {
            for down in 0..self.window.kernel[0] {
                let in_matrix = index * stride * Line::FLOATS + down * patch_row;
                let in_copy = corner as usize + down * row;
                visit(in_matrix..in_matrix + patch_row, in_copy..in_copy + patch_row);
            }
        }
    }

    /// Calls `visit` with the floats of each stretch that has no gaps, in a matrix with this stride
    /// and in the copy.
    fn for_each_stretch(
        &self,
        stride: usize,
        samples: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let (Shape { height, width, channels }, [above, beside]) =
            (self.input, self.window.padding);
        let together = if self.pitch == channels { width } else { 1 };
        for (index, sample) in samples.enumerate() {
            for row in 0..height {
                let padded_row = index * self.padded.height + above + row;
                for column in (0..width).step_by(together) {
                    let outside =
                        sample * stride * Line::FLOATS + (row * width + column) * self.pitch;
                    let inside = (padded_row * self.padded.width + beside + column) * channels;
                    let count = together * channels;
                    visit(outside..outside + count, inside..inside + count);
                }
            }
        }
    }
}
