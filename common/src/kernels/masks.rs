//! Bit masks that record which values of a matrix are not zero, so that products can skip the rest.

use fearless_simd::{Simd, SimdBase, SimdMask, dispatch, f32x16};

use super::simd::{Kernels, load, store};
use crate::tensor::Line;

/// The number of values that one mask covers.
pub const MASK_BITS: usize = u64::BITS as usize;
const LINES_PER_MASK: usize = MASK_BITS / Line::FLOATS;

/// Replaces each line of one row with `function(index, line)`, counting from `first_index`. Records
/// the result's non-zeros in `masks[0][row]`, `masks[1][row]` and so on.
#[inline(always)]
pub fn map_row<S: Simd>(
    simd: S,
    lines: &mut [Line],
    first_index: usize,
    masks: &mut [[u64; MASK_BITS]],
    row: usize,
    function: impl Fn(usize, f32x16<S>) -> f32x16<S>,
) {
    for (group, (lines, masks)) in lines.chunks_mut(LINES_PER_MASK).zip(masks).enumerate() {
        let mut mask = 0;
        for (index, line) in lines.iter_mut().enumerate() {
            let value = function(first_index + group * LINES_PER_MASK + index, load(simd, line));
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
            swap_squares::<32>(masks);
            swap_squares::<16>(masks);
            swap_squares::<8>(masks);
            swap_squares::<4>(masks);
            swap_squares::<2>(masks);
            swap_squares::<1>(masks);
        });
    }
}

/// In each square of `2 * SIDE` bits, swaps the two quarters that are off its diagonal.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_transposed() {
        let rows: [u64; 64] =
            std::array::from_fn(|row| (row as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut columns = rows;
        Kernels::vector().transpose_masks(std::slice::from_mut(&mut columns));
        for (row, column) in (0..64).flat_map(|row| (0..64).map(move |column| (row, column))) {
            assert_eq!(rows[row] >> column & 1, columns[column] >> row & 1);
        }
    }
}
