//! The output functions and the losses, on an exponential of our own that is the same everywhere.

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, dispatch, f32x16, i32x16};

use super::{Kernels, load, store};
use crate::recipe::{Loss, Output, Recipe};
use crate::tensor::{Line, floats, floats_mut};

impl Kernels {
    /// Returns one sample's loss and writes its derivative by the logits, with zeros as padding.
    pub(crate) fn loss(
        self,
        recipe: &Recipe,
        logits: &[Line],
        (classes, label): (usize, usize),
        deltas: &mut [Line],
    ) -> f32 {
        let (top, total) = self.output(recipe.output, logits, classes, deltas);
        let (scores, outputs) = (&floats(logits)[..classes], &mut floats_mut(deltas)[..classes]);
        let (smoothing, [low, high]) =
            (recipe.label_smoothing as f32, recipe.targets.map(|t| t as f32));
        let on_each = low + (high - low) * smoothing / classes as f32;
        let on_label = (high - low) * (1.0 - smoothing);
        if recipe.loss == Loss::CrossEntropy {
            outputs.iter_mut().for_each(|output| *output -= on_each);
            outputs[label] -= on_label;
            // From the logits, because an output may have been flushed to zero.
            return match recipe.output {
                Output::Softmax => {
                    let all_gaps: f32 = scores.iter().map(|score| top - score).sum();
                    libm::logf(total) + on_label * (top - scores[label]) + on_each * all_gaps
                }
                Output::Sigmoid => {
                    let softplus =
                        |x: f32| (x + x.abs()) / 2.0 + libm::log1pf(libm::expf(-x.abs()));
                    let each = scores.iter().map(|&score| softplus(score) - on_each * score);
                    each.sum::<f32>() - on_label * scores[label]
                }
            };
        }

        let error =
            |class, output: f32| output - on_each - if class == label { on_label } else { 0.0 };
        let errors = || outputs.iter().enumerate().map(|(class, &output)| error(class, output));
        let loss = errors().map(|error| error * error).sum::<f32>() / 2.0;
        let mean_error: f32 =
            errors().zip(outputs.iter()).map(|(error, output)| error * output).sum();
        for (class, output) in outputs.iter_mut().enumerate() {
            *output *= match recipe.output {
                Output::Softmax => error(class, *output) - mean_error,
                Output::Sigmoid => error(class, *output) * (1.0 - *output),
            };
        }
        loss
    }

    /// Writes the outputs, with zeros as padding. For softmax it returns the highest logit, and the
    /// sum of the exponentials relative to that.
    pub(crate) fn output(
        self,
        function: Output,
        logits: &[Line],
        classes: usize,
        outputs: &mut [Line],
    ) -> (f32, f32) {
        let scores = &floats(logits)[..classes];
        let top =
            scores.iter().fold(scores[0], |top, &score| if score > top { score } else { top });
        dispatch!(self.0, simd => {
            for (output, logit) in outputs.iter_mut().zip(logits) {
                *output = store(match function {
                    Output::Softmax => exp(simd, load(simd, logit) - top),
                    Output::Sigmoid => sigmoid(simd, load(simd, logit)),
                });
            }
        });
        let (outputs, padding) = floats_mut(outputs).split_at_mut(classes);
        padding.fill(0.0);
        let total: f32 = outputs.iter().sum();
        if function == Output::Softmax {
            outputs.iter_mut().for_each(|output| *output /= total);
        }
        (top, total)
    }
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    let (small, one) = (exp(simd, -x.abs()), f32x16::splat(simd, 1.0));
    x.simd_lt(0.0).select(small, one) / (one + small)
}

/// e^x for x <= 0. Below -40 it is 0, which keeps slow subnormal numbers out of the gradients.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    // ln 2 in two parts: the first has so few bits that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let halvings = (x * std::f32::consts::LOG2_E).round_ties_even();
    let rest = x - halvings * LN_2_HIGH - halvings * LN_2_LOW;
    let mut series = f32x16::splat(simd, 1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let exponent = (halvings.to_int::<i32x16<S>>() + 127) << 23;
    let power = f32x16::from_bits(fearless_simd::Bytes::bitcast(exponent));
    x.simd_lt(-40.0).select(f32x16::splat(simd, 0.0), series * power)
}

#[cfg(test)]
mod tests {
    use super::*;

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
