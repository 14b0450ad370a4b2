//! The choice of instruction set, and the small operations that all vector code shares.

use std::ptr::from_ref;

use fearless_simd::{Level, Select, Simd, SimdBase, f32x16};

use crate::tensor::Line;

/// The instruction set that the kernels run on.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(pub(crate) Level);

impl Kernels {
    /// The best that this processor has.
    pub fn vector() -> Self {
        Self(Level::new())
    }

    /// Scalar code that runs anywhere, with the fused multiply-add done in software.
    pub fn portable() -> Self {
        Self(Level::fallback())
    }

    /// The instruction set's name, such as `avx2`.
    pub fn name(self) -> String {
        let debug = format!("{:?}", self.0);
        debug.split('(').next().unwrap_or_default().to_lowercase().replace("fallback", "portable")
    }

    /// `sums += values`
    pub(crate) fn add(self, sums: &mut [Line], values: &[Line]) {
        fearless_simd::dispatch!(self.0, simd => {
            for (sum, value) in sums.iter_mut().zip(values) {
                *sum = store(load(simd, sum) + load(simd, value));
            }
        });
    }

    /// Appends `left + right`.
    pub(crate) fn append_sum(self, out: &mut Vec<Line>, left: &[Line], right: &[Line]) {
        fearless_simd::dispatch!(self.0, simd => {
            out.reserve(left.len());
            for (left, right) in left.iter().zip(right) {
                // These come from memory, and the hardware prefetcher stops at each page's end.
                [left, right].into_iter().for_each(|line| prefetch(from_ref(line).wrapping_add(48)));
                out.push(store(load(simd, left) + load(simd, right)));
            }
        });
    }

    /// Every instruction set that this processor can run.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut, reason = "only x86-64 has several")]
        let mut levels = vec![Level::fallback(), Level::new()];
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(Level::new().as_sse4_2().map(Level::Sse4_2));
            levels.extend(Level::new().as_avx2().map(Level::Avx2));
        }
        levels.into_iter().map(Self).collect()
    }
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, line: &Line) -> f32x16<S> {
    f32x16::load_array_ref(simd, &line.0)
}

#[inline(always)]
pub fn store<S: Simd>(vector: f32x16<S>) -> Line {
    Line(vector.to_array())
}

/// Turns tiny values and -0 into +0. Decaying values would otherwise become subnormal, which is
/// slow, and the sign of a zero depends on which zeros a kernel skipped.
#[inline(always)]
pub fn flush<S: Simd>(simd: S, value: f32x16<S>) -> f32x16<S> {
    value.abs().simd_lt(1e-30).select(f32x16::splat(simd, 0.0), value)
}

/// Asks for the cache line at `address`, which may be any address at all.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch neither reads nor faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
