//! An exponential that gives the same bits on every processor, and the functions built on it.

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, f32x16, i32x16};

#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    let (small, one) = (exp(simd, x.abs() * -2.0), f32x16::splat(simd, 1.0));
    x.simd_lt(0.0).select(small - one, one - small) / (one + small)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    let (small, one) = (exp(simd, -x.abs()), f32x16::splat(simd, 1.0));
    x.simd_lt(0.0).select(small, one) / (one + small)
}

/// e^x for x <= 0. Below -40 it is 0, which keeps slow subnormal numbers out of the gradients.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    // ln 2 in two parts: the first has so few bits that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // e^x = 2^n * e^rest, where `rest` is small enough for a short Taylor series.
    let n = (x * std::f32::consts::LOG2_E).round_ties_even();
    let rest = x - n * LN_2_HIGH - n * LN_2_LOW;
    let mut series = f32x16::splat(simd, 1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let exponent = (n.to_int::<i32x16<S>>() + 127) << 23;
    let power = f32x16::from_bits(fearless_simd::Bytes::bitcast(exponent));
    x.simd_lt(-40.0).select(f32x16::splat(simd, 0.0), series * power)
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;

    use super::*;
    use crate::kernels::simd::{Kernels, load, store};
    use crate::tensor::Line;

    #[test]
    fn exp_is_accurate_and_the_same_everywhere() {
        for step in 0..3000 {
            let x = Line(std::array::from_fn(|lane| (step * 16 + lane) as f32 * -0.001));
            let results: Vec<Line> = (Kernels::available().into_iter())
                .map(|kernels| dispatch!(kernels.0, simd => store(exp(simd, load(simd, &x)))))
                .collect();
            assert!(results.iter().all(|result| *result == results[0]));
            for (x, result) in x.0.into_iter().zip(results[0].0) {
                let expected = if x < -40.0 { 0.0 } else { f64::from(x).exp() };
                assert!((f64::from(result) - expected).abs() <= 2e-7 * expected, "e^{x}");
            }
        }
    }
}
