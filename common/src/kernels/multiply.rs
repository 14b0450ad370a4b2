//! The one matrix product behind the forward pass, the deltas and the gradients.
//!
//! For each row of the left operand it *walks* the mask of non-zeros: it multiplies each marked
//! value by one row of the right operand, which is small enough for the first-level cache.
//!
//! A few rows can walk the union of their masks together. That multiplies some zeros, which changes
//! no bit, but it shares the loads and gives the processor more independent sums. It pays for
//! narrow outputs, for dense operands, and for neighbouring pixels, whose masks tend to be alike.

#![allow(unsafe_code)]

use std::ops::Range;

use fearless_simd::{Simd, SimdBase, SimdFloat, dispatch, f32x16};

use super::masks::MASK_BITS;
use super::simd::{Kernels, load, prefetch, store};
use crate::tensor::Line;

/// The widest output of one product: what fits in AVX2's registers beside the broadcast value.
pub const PANEL_LINES: usize = 7;

/// Starting and ending a walk costs about as much as this many steps of it. Mostly that is the
/// loop's exit, which cannot be predicted.
const WALK_COST: usize = 8;

/// `out = start + left x right + addends[0] + addends[1] + ...`, added in this order.
pub struct Product<'a> {
    /// (rows, depth)
    pub left: Sparse<'a>,
    /// (depth, width), with rows `right_stride` lines apart.
    pub right: &'a [Line],
    pub right_stride: usize,
    /// The next product's `right`, to be prefetched. Empty if the operands fit in the cache.
    pub next_right: &'a [Line],
    /// In lines, at most [`PANEL_LINES`].
    pub width: usize,
    pub start: Start<'a>,
    /// Any number of contiguous (rows, width) matrices, one after another.
    pub addends: &'a [Line],
    /// (rows, width), with rows `out_stride` lines apart.
    pub out: &'a mut [Line],
    pub out_stride: usize,
}

/// A matrix of up to 64 columns. If bit `k` of `masks[r]` is clear, its value in row `r` and column
/// `k` is zero.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    pub masks: &'a [u64],
    pub depth: usize,
    pub values: &'a [f32],
    pub layout: Layout<'a>,
}

/// Where the value in row `r` and column `k` lies.
#[derive(Clone, Copy)]
pub enum Layout<'a> {
    /// At `r * stride + k`.
    Rows { stride: usize },
    /// At `k * stride + r`.
    Columns { stride: usize },
    /// At `rows[r] + columns[k]`. This reads a convolution's overlapping patches where they lie.
    Offsets { rows: &'a [u32], columns: &'a [u32] },
}

/// The value from which each chain of multiply-adds starts.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    Zero,
    /// The same row for every row of the output.
    Row(&'a [Line]),
    /// What the output already holds. This continues a sum over more than 64 columns.
    Out,
}

impl Kernels {
    pub(crate) fn multiply(self, mut product: Product) {
        // Enough rows walk together to keep the multiply-add units busy. That takes 8 lines of sums
        // where one register holds a whole line, and 4 lines elsewhere.
        match product.width {
            1 => self.multiply_lines::<1, 8, 4>(&mut product),
            2 => self.multiply_lines::<2, 4, 2>(&mut product),
            3 => self.multiply_lines::<3, 3, 2>(&mut product),
            4 => self.multiply_lines::<4, 2, 1>(&mut product),
            5 => self.multiply_lines::<5, 2, 1>(&mut product),
            6 => self.multiply_lines::<6, 2, 1>(&mut product),
            7 => self.multiply_lines::<7, 2, 1>(&mut product),
            width => unreachable!("a panel of {width} lines"),
        }
    }

    fn multiply_lines<const WIDTH: usize, const AVX512_ROWS: usize, const OTHER_ROWS: usize>(
        self,
        product: &mut Product,
    ) {
        let grouped = dispatch!(self.0, simd => match register_holds_a_line(simd) {
            true => walk_together::<_, WIDTH, AVX512_ROWS>(simd, product, 8),
            false => walk_together::<_, WIDTH, OTHER_ROWS>(simd, product, 4),
        });
        let rest = grouped..product.left.masks.len();
        if !rest.is_empty() {
            dispatch!(self.0, simd => walk::<_, WIDTH, 1>(simd, product, rest));
        }
    }
}

fn register_holds_a_line<S: Simd>(_: S) -> bool {
    size_of::<S::f32s>() == Line::BYTES
}

/// Walks whole groups of `ROWS` rows, unless single rows are cheaper. Returns how many rows it did.
#[inline(always)]
fn walk_together<S: Simd, const WIDTH: usize, const ROWS: usize>(
    simd: S,
    product: &mut Product,
    lines_in_flight: usize,
) -> usize {
    let (groups, _) = product.left.masks.as_chunks::<ROWS>();
    let depth_mask = product.left.depth_mask();
    let steps = |mask: u64| (mask & depth_mask).count_ones() as usize;
    let is_cheaper = || {
        let alone: usize = groups.as_flattened().iter().map(|&mask| steps(mask) + WALK_COST).sum();
        let together: usize = groups.iter().map(|masks| steps(union(masks))).sum();
        together * ROWS * WIDTH < (alone - groups.len() * WALK_COST) * lines_in_flight
    };
    if ROWS * WIDTH > lines_in_flight && (ROWS == 1 || !is_cheaper()) {
        return 0;
    }
    walk::<S, WIDTH, ROWS>(simd, product, 0..groups.len() * ROWS);
    groups.len() * ROWS
}

#[inline(always)]
fn walk<S: Simd, const WIDTH: usize, const ROWS: usize>(
    simd: S,
    product: &mut Product,
    rows: Range<usize>,
) {
    // A copy for each layout, so that each has the simplest addresses. The last argument is the
    // farthest place of all these rows.
    let (last_row, last) = (rows.end.saturating_sub(1), product.left.depth.saturating_sub(1));
    match product.left.layout {
        Layout::Rows { stride } => {
            let places = (|row| row * stride, |k| k, last_row * stride + last);
            walk_places::<S, WIDTH, ROWS, false>(simd, product, rows, places)
        }
        Layout::Columns { stride } => {
            let places = (|row| row, |k| k * stride, last_row + last * stride);
            walk_places::<S, WIDTH, ROWS, true>(simd, product, rows, places)
        }
        Layout::Offsets { rows: starts, columns } => {
            let columns = &columns[..product.left.depth];
            let farthest = largest(&starts[rows.clone()]) + largest(columns);
            // SAFETY: `walk_places` asks only for columns below the depth.
            let column = |k| unsafe { *columns.as_ptr().add(k) } as usize;
            let places = (|row| starts[row] as usize, column, farthest);
            walk_places::<S, WIDTH, ROWS, false>(simd, product, rows, places)
        }
    }
}

#[inline(always)]
fn largest(offsets: &[u32]) -> usize {
    offsets.iter().fold(0, |most, &offset| offset.max(most)) as usize
}

/// The value in a row and a column lies at the sum of their places, which is at most `farthest`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]
fn walk_places<S: Simd, const WIDTH: usize, const ROWS: usize, const TRANSPOSED: bool>(
    simd: S,
    product: &mut Product,
    rows: Range<usize>,
    (row_place, column_place, farthest): (impl Fn(usize) -> usize, impl Fn(usize) -> usize, usize),
) {
    let Product { left, right, right_stride, next_right, start, addends, out_stride, .. } =
        *product;
    let (out, depth_mask) = (&mut *product.out, left.depth_mask());
    if !rows.is_empty() && left.depth > 0 {
        assert!(farthest < left.values.len());
        assert!((left.depth - 1) * right_stride + WIDTH <= right.len());
    }

    for (top, masks) in rows.clone().step_by(ROWS).zip(left.masks[rows].as_chunks::<ROWS>().0) {
        let mut sums = [[f32x16::splat(simd, 0.0); WIDTH]; ROWS];
        for row in 0..ROWS {
            let first = match start {
                Start::Zero => break,
                Start::Row(lines) => &lines[..WIDTH],
                Start::Out => &out[(top + row) * out_stride..][..WIDTH],
            };
            for line in 0..WIDTH {
                sums[row][line] = load(simd, &first[line]);
            }
        }

        // The rows that we read depend on the mask, so the hardware prefetcher misses them.
        if !next_right.is_empty() {
            for row in top..top + ROWS {
                if TRANSPOSED {
                    // Each row prefetches 4 of the 64 lines that hold the next 16 rows.
                    let next = left.values.as_ptr().wrapping_add(row + Line::FLOATS);
                    let columns = row % Line::FLOATS * 4..;
                    columns.take(4).for_each(|k| prefetch(next.wrapping_add(column_place(k))));
                }
                if row < MASK_BITS {
                    let next = next_right.as_ptr().wrapping_add(row * right_stride);
                    (0..WIDTH).for_each(|line| prefetch(next.wrapping_add(line)));
                }
            }
        }

        let mut starts = [left.values.as_ptr(); ROWS];
        for row in 0..ROWS {
            starts[row] = starts[row].wrapping_add(row_place(top + row));
        }
        let mut mask = union(masks) & depth_mask;
        while mask != 0 {
            let k = mask.trailing_zeros() as usize;
            mask &= mask - 1;
            // SAFETY: `k < depth`, for which the second assertion above has checked the lines.
            let lines = unsafe { &*right.as_ptr().add(k * right_stride).cast::<[Line; WIDTH]>() };
            let column = column_place(k);
            for row in 0..ROWS {
                // SAFETY: likewise, by the first assertion, since `top + row < rows.end`.
                let value = unsafe { *starts[row].add(column) };
                let value = f32x16::splat(simd, value);
                for line in 0..WIDTH {
                    sums[row][line] =
                        value.mul_add_precise(load(simd, &lines[line]), sums[row][line]);
                }
            }
        }

        let mut offset = top * WIDTH;
        while let Some(addend) = addends.get(offset..offset + ROWS * WIDTH) {
            for row in 0..ROWS {
                for line in 0..WIDTH {
                    sums[row][line] += load(simd, &addend[row * WIDTH + line]);
                }
            }
            offset += left.masks.len() * WIDTH;
        }
        for row in 0..ROWS {
            let out = &mut out[(top + row) * out_stride..][..WIDTH];
            for line in 0..WIDTH {
                out[line] = store(sums[row][line]);
            }
        }
    }
}

impl Sparse<'_> {
    #[inline(always)]
    fn depth_mask(&self) -> u64 {
        assert!(self.depth <= MASK_BITS);
        u64::MAX.unbounded_shr((MASK_BITS - self.depth) as u32)
    }
}

#[inline(always)]
fn union(masks: &[u64]) -> u64 {
    masks.iter().fold(0, |all, mask| all | mask)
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
        // Rows walk alone where few values are above the floor, and else together.
        for (rows, depth, floor) in
            [(1, 0, 0.0), (1, 1, -1.0), (3, 63, 0.0), (65, 64, 0.7), (23, 64, -1.0)]
        {
            for width in 1..=PANEL_LINES {
                let left: Vec<f32> = floats(&lines(rows * 4))
                    .iter()
                    .map(|&v| if v > floor { v } else { 0.0 })
                    .collect();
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
                let transposed: Vec<f32> =
                    (0..64 * rows).map(|index| left[index % rows * 64 + index / rows]).collect();
                let starts: Vec<u32> = (0..rows as u32).collect();
                let offsets: Vec<u32> = (0..64).map(|k| k * rows as u32).collect();
                let layouts = [
                    ("rows", &left, Layout::Rows { stride: 64 }),
                    ("columns", &transposed, Layout::Columns { stride: rows }),
                    ("offsets", &transposed, Layout::Offsets { rows: &starts, columns: &offsets }),
                ];
                let cases = Kernels::available().into_iter().flat_map(|k| layouts.map(|l| (k, l)));
                for (kernels, (name, values, layout)) in cases {
                    let mut out = vec![Line([f32::NAN; 16]); rows * (width + 1)];
                    kernels.multiply(Product {
                        left: Sparse { masks: &masks, depth, values, layout },
                        right: &right,
                        right_stride: 9,
                        next_right: &right,
                        width,
                        start: Start::Row(&bias),
                        addends: &addends,
                        out: &mut out,
                        out_stride: width + 1,
                    });
                    for (row, out) in out.chunks(width + 1).enumerate() {
                        let (inside, outside) = floats(out).split_at(columns);
                        let expected: Vec<f32> = (0..columns).map(|c| expected(row, c)).collect();
                        let case = format!("{rows}x{depth}x{width}, by {name}");
                        assert_eq!(inside, expected, "{kernels:?} {case}");
                        assert!(outside.iter().all(|value| value.is_nan()));
                    }
                }
            }
        }
    }
}
