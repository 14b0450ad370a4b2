//! Masks of non-zeros, and the activations that make the zeros.

use fearless_simd::{Select, Simd, SimdBase, SimdMask, dispatch, f32x16};

use super::loss::{exp, sigmoid};
use super::{Kernels, MASK_BITS, flush, load, store};
use crate::recipe::Activation;
use crate::tensor::Line;

const LINES_PER_MASK: usize = MASK_BITS / Line::FLOATS;

/// Each function takes one row, and writes its masks to `masks[0][row]`, `masks[1][row]` and so on.
impl Kernels {
    pub(crate) fn mark(self, lines: &mut [Line], masks: &mut [[u64; MASK_BITS]], row: usize) {
        dispatch!(self.0, simd => map(simd, lines, masks, row, #[inline(always)] |_, value| value));
    }

    /// NaN stays NaN.
    pub(crate) fn activate(
        self,
        activation: Activation,
        lines: &mut [Line],
        masks: &mut [[u64; MASK_BITS]],
        row: usize,
    ) {
        dispatch!(self.0, simd => {
            let (zero, one) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
            match activation {
                // Compare-and-select, since `max` differs between instruction sets.
                Activation::Relu => map(simd, lines, masks, row, #[inline(always)] |_, x| {
                    x.simd_le(0.0).select(zero, x)
                }),
                Activation::Sigmoid => map(simd, lines, masks, row, #[inline(always)] |_, x| {
                    sigmoid(simd, x)
                }),
                Activation::Tanh => map(simd, lines, masks, row, #[inline(always)] |_, x| {
                    let small = exp(simd, x.abs() * -2.0);
                    x.simd_lt(0.0).select(small - one, one - small) / (one + small)
                }),
            }
        });
    }

    pub(crate) fn scale(
        self,
        factors: &[Line],
        lines: &mut [Line],
        masks: &mut [[u64; MASK_BITS]],
        row: usize,
    ) {
        dispatch!(self.0, simd => map(simd, lines, masks, row, #[inline(always)] |index, value| {
            value * load(simd, &factors[index])
        }));
    }

    /// Multiplies the deltas by the activation's slope. That follows from its results, which are
    /// `outputs` times `kept`, since dropout has divided them by the share that it keeps.
    pub(crate) fn activate_backward(
        self,
        activation: Activation,
        (outputs, kept): (&[Line], f32),
        deltas: &mut [Line],
        masks: &mut [[u64; MASK_BITS]],
        row: usize,
    ) {
        dispatch!(self.0, simd => {
            let (zero, one) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
            match activation {
                Activation::Relu => map(simd, deltas, masks, row, #[inline(always)] |index, delta| {
                    load(simd, &outputs[index]).simd_eq(0.0).select(zero, delta)
                }),
                Activation::Sigmoid => map(simd, deltas, masks, row, #[inline(always)] |index, delta| {
                    let y = load(simd, &outputs[index]) * kept;
                    flush(simd, delta * (y * (one - y)))
                }),
                Activation::Tanh => map(simd, deltas, masks, row, #[inline(always)] |index, delta| {
                    let y = load(simd, &outputs[index]) * kept;
                    flush(simd, delta * (one - y * y))
                }),
            }
        });
    }
}

#[inline(always)]
fn map<S: Simd>(
    simd: S,
    lines: &mut [Line],
    masks: &mut [[u64; MASK_BITS]],
    row: usize,
    function: impl Fn(usize, f32x16<S>) -> f32x16<S>,
) {
    for (group, (lines, masks)) in lines.chunks_mut(LINES_PER_MASK).zip(masks).enumerate() {
        let mut mask = 0;
        for (index, line) in lines.iter_mut().enumerate() {
            let value = function(group * LINES_PER_MASK + index, load(simd, line));
            mask |= value.simd_ne(0.0).to_bitmask() << (index * Line::FLOATS);
            *line = store(value);
        }
        masks[row] = mask;
    }
}

impl Kernels {
    /// Turns each 64 masks of rows into 64 masks of columns.
    pub(crate) fn transpose_masks(self, squares: &mut [[u64; MASK_BITS]]) {
        dispatch!(self.0, _ => for masks in squares {
            transpose_bits(masks);
        });
    }
}

/// Swaps ever smaller squares.
#[inline(always)]
fn transpose_bits(masks: &mut [u64; MASK_BITS]) {
    #[inline(always)]
    fn swap_squares<const SIDE: usize>(masks: &mut [u64; MASK_BITS]) {
        let low_halves = u64::MAX / ((1 << SIDE) + 1);
        for rows in masks.chunks_exact_mut(2 * SIDE) {
            let (upper, lower) = rows.split_at_mut(SIDE);
            for (upper, lower) in upper.iter_mut().zip(lower) {
                let difference = (*upper >> SIDE ^ *lower) & low_halves;
                *upper ^= difference << SIDE;
                *lower ^= difference;
            }
        }
    }
    swap_squares::<32>(masks);
    swap_squares::<16>(masks);
    swap_squares::<8>(masks);
    swap_squares::<4>(masks);
    swap_squares::<2>(masks);
    swap_squares::<1>(masks);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relu_gives_positive_zeros_and_keeps_nan() {
        for kernels in Kernels::available() {
            let mut lines = [Line::ZERO; 5];
            lines[4].0[..4].copy_from_slice(&[-1.0, -0.0, 2.0, f32::NAN]);
            let mut masks = [[u64::MAX; MASK_BITS]; 2];
            kernels.activate(Activation::Relu, &mut lines, &mut masks, 7);
            assert_eq!(lines[4].0[..3].iter().map(|v| v.to_bits()).sum::<u32>(), 2f32.to_bits());
            assert_eq!((masks[0][7], masks[1][7]), (0, 0b1100), "{kernels:?}");
        }
    }

    #[test]
    fn bits_are_transposed() {
        let rows: [u64; 64] =
            std::array::from_fn(|row| (row as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut columns = rows;
        transpose_bits(&mut columns);
        for (row, column) in (0..64).flat_map(|row| (0..64).map(move |column| (row, column))) {
            assert_eq!(rows[row] >> column & 1, columns[column] >> row & 1);
        }
    }
}
