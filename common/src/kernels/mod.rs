//! The vector code: one source, compiled for each instruction set and chosen at run time.
//!
//! Every kernel vectorizes across outputs and never along a sum, so all choices give the same bits.

mod loss;
mod masks;
mod multiply;
mod transpose;

use fearless_simd::{Level, Select, Simd, SimdBase, f32x16};

pub(crate) use multiply::{Product, Sparse, Start};

use crate::tensor::Line;

/// The widest panel: what fits AVX2's registers beside the broadcast value.
pub(crate) const PANEL_LINES: usize = 7;

/// The values that one mask of non-zeros covers.
pub(crate) const MASK_BITS: usize = u64::BITS as usize;

/// A choice of instruction set.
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
pub(crate) fn load<S: Simd>(simd: S, line: &Line) -> f32x16<S> {
    f32x16::load_array_ref(simd, &line.0)
}

#[inline(always)]
pub(crate) fn store<S: Simd>(vector: f32x16<S>) -> Line {
    Line(vector.to_array())
}

/// Makes tiny values and -0 into +0. What decays would else turn subnormal, which is slow, and the
/// sign of a zero depends on which zeros a kernel skipped.
#[inline(always)]
pub(crate) fn flush<S: Simd>(simd: S, value: f32x16<S>) -> f32x16<S> {
    value.abs().simd_lt(1e-30).select(f32x16::splat(simd, 0.0), value)
}

/// Asks for the cache line at `address`, which may be any address at all.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch neither reads nor faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
