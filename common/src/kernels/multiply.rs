//! The one matrix product behind the forward pass, the deltas and the gradients.
//!
//! For each row of the left operand it walks a mask of non-zeros, broadcasts the value, and
//! multiply-adds one row of the right operand, which is small enough for the first-level cache.

#![allow(unsafe_code)]

use fearless_simd::{Simd, SimdBase, SimdFloat, dispatch, f32x16};

use super::{Kernels, MASK_BITS, PANEL_LINES, load, store};
use crate::tensor::Line;

/// `out = start + left x right + addends[0] + addends[1] + ...`, added in this order.
pub struct Product<'a> {
    /// (rows, depth)
    pub left: Sparse<'a>,
    /// (depth, width), with rows `right_stride` lines apart.
    pub right: &'a [Line],
    pub right_stride: usize,
    /// In lines, at most [`PANEL_LINES`].
    pub width: usize,
    pub start: Start<'a>,
    /// Any number of (rows, width) matrices without gaps.
    pub addends: &'a [Line],
    /// (rows, width), with rows `out_stride` lines apart.
    pub out: &'a mut [Line],
    pub out_stride: usize,
}

/// A matrix of up to 64 columns. Bit `k` of `masks[r]` says that the value at
/// `r * row_stride + k * column_stride` is not zero.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    pub masks: &'a [u64],
    pub depth: usize,
    pub values: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

/// The value from which each chain of multiply-adds starts.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// The same row for every row of the output.
    Row(&'a [Line]),
    /// What the output holds, to carry on a chain longer than one mask.
    Out,
}

impl Kernels {
    pub(crate) fn multiply(self, product: Product) {
        match product.width {
            1 => self.multiply_lines::<1>(product),
            2 => self.multiply_lines::<2>(product),
            3 => self.multiply_lines::<3>(product),
            4 => self.multiply_lines::<4>(product),
            5 => self.multiply_lines::<5>(product),
            6 => self.multiply_lines::<6>(product),
            7 => self.multiply_lines::<7>(product),
            width => unreachable!("a panel of {width} lines"),
        }
    }

    fn multiply_lines<const WIDTH: usize>(self, product: Product) {
        dispatch!(self.0, simd => multiply::<_, WIDTH>(simd, product));
    }
}

#[inline(always)]
fn multiply<S: Simd, const WIDTH: usize>(simd: S, product: Product) {
    let Product { left, right, right_stride, start, addends, out, out_stride, .. } = product;
    let rows = left.masks.len();
    assert!(left.depth <= MASK_BITS);
    if rows > 0 && left.depth > 0 {
        let last = left.depth - 1;
        assert!((rows - 1) * left.row_stride + last * left.column_stride < left.values.len());
        assert!(last * right_stride + WIDTH <= right.len());
    }
    let in_depth = u64::MAX.unbounded_shr((MASK_BITS - left.depth) as u32);

    for (row, &mask) in left.masks.iter().enumerate() {
        let out = &mut out[row * out_stride..][..WIDTH];
        let first = match start {
            Start::Zero => &[Line::ZERO; PANEL_LINES][..WIDTH],
            Start::Row(lines) => &lines[..WIDTH],
            Start::Out => out,
        };
        let mut sums = [f32x16::splat(simd, 0.0); WIDTH];
        for line in 0..WIDTH {
            sums[line] = load(simd, &first[line]);
        }

        let values = left.values.as_ptr().wrapping_add(row * left.row_stride);
        let mut mask = mask & in_depth;
        while mask != 0 {
            let k = mask.trailing_zeros() as usize;
            mask &= mask - 1;
            // SAFETY: `row < rows` and `k < depth`, for which the assertions above checked both.
            let (value, lines) = unsafe {
                let lines = right.as_ptr().add(k * right_stride).cast::<[Line; WIDTH]>();
                (*values.add(k * left.column_stride), &*lines)
            };
            let value = f32x16::splat(simd, value);
            for line in 0..WIDTH {
                sums[line] = value.mul_add_precise(load(simd, &lines[line]), sums[line]);
            }
        }

        let mut offset = row * WIDTH;
        while let Some(addend) = addends.get(offset..offset + WIDTH) {
            for line in 0..WIDTH {
                sums[line] += load(simd, &addend[line]);
            }
            offset += rows * WIDTH;
        }
        for line in 0..WIDTH {
            out[line] = store(sums[line]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, Random};
    use crate::tensor::floats;

    #[test]
    fn every_instruction_set_matches_a_chain_of_fused_multiply_adds() {
        let mut random = Random::new(0, Purpose::Testing, 0, 0);
        let mut lines = |count: usize| -> Vec<Line> {
            (0..count).map(|_| Line(std::array::from_fn(|_| random.symmetric(1.0)))).collect()
        };
        for (rows, depth) in [(1, 0), (1, 1), (3, 63), (65, 64)] {
            for width in 1..=PANEL_LINES {
                let left: Vec<f32> = floats(&lines(rows * 4)).iter().map(|v| v.max(0.0)).collect();
                let masks: Vec<u64> = (left.chunks(64))
                    .map(|row| (0..64).map(|k| u64::from(row[k] != 0.0) << k).sum())
                    .collect();
                let (right, bias, addends) = (lines(64 * 9), lines(width), lines(2 * rows * width));
                let columns = width * Line::FLOATS;
                let expected = |row: usize, column: usize| {
                    let chain = (0..depth).fold(floats(&bias)[column], |sum, k| {
                        left[row * 64 + k].mul_add(floats(&right)[k * 9 * 16 + column], sum)
                    });
                    let addend = |index| floats(&addends)[(index * rows + row) * columns + column];
                    chain + addend(0) + addend(1)
                };
                for kernels in Kernels::available() {
                    let mut out = vec![Line([f32::NAN; 16]); rows * (width + 1)];
                    kernels.multiply(Product {
                        left: Sparse {
                            masks: &masks,
                            depth,
                            values: &left,
                            row_stride: 64,
                            column_stride: 1,
                        },
                        right: &right,
                        right_stride: 9,
                        width,
                        start: Start::Row(&bias),
                        addends: &addends,
                        out: &mut out,
                        out_stride: width + 1,
                    });
                    for (row, out) in out.chunks(width + 1).enumerate() {
                        let (inside, outside) = floats(out).split_at(columns);
                        let expected: Vec<f32> = (0..columns).map(|c| expected(row, c)).collect();
                        assert_eq!(inside, expected, "{kernels:?} {rows}x{depth}x{width}");
                        assert!(outside.iter().all(|value| value.is_nan()));
                    }
                }
            }
        }
    }
}
