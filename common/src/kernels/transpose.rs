//! Transposing a square of 16 by 16 floats.

use fearless_simd::{SimdBase, dispatch, f32x4};

use super::simd::Kernels;
use crate::tensor::Line;

impl Kernels {
    /// Reads `from_rows` rows, `from_stride` lines apart, and writes `to_rows` rows, `to_stride`
    /// apart. Rows past `from_rows` count as zeros.
    pub(crate) fn transpose(
        self,
        (from, from_stride, from_rows): (&[Line], usize, usize),
        (to, to_stride, to_rows): (&mut [Line], usize, usize),
    ) {
        dispatch!(self.0, simd => {
            for top in (0..Line::FLOATS).step_by(4) {
                let mut rows = [&Line::ZERO; 4];
                for (row, line) in (top..from_rows).zip(&mut rows) {
                    *line = &from[row * from_stride];
                }
                for left in (0..Line::FLOATS).step_by(4) {
                    let a = f32x4::from_slice(simd, &rows[0].0[left..left + 4]);
                    let b = f32x4::from_slice(simd, &rows[1].0[left..left + 4]);
                    let c = f32x4::from_slice(simd, &rows[2].0[left..left + 4]);
                    let d = f32x4::from_slice(simd, &rows[3].0[left..left + 4]);
                    let ((ac_low, ac_high), (bd_low, bd_high)) = (a.interleave(c), b.interleave(d));
                    let ((w, x), (y, z)) = (ac_low.interleave(bd_low), ac_high.interleave(bd_high));
                    for (row, column) in (left..).zip([w, x, y, z]) {
                        if row < to_rows {
                            column.store_slice(&mut to[row * to_stride].0[top..top + 4]);
                        }
                    }
                }
            }
        });
    }
}
