//! The end of a network: the function that turns logits into probabilities, and the loss on them.

use fearless_simd::dispatch;
use libm::{expf, log1pf, logf};
use serde::{Deserialize, Serialize};

use super::block::Block;
use crate::kernels::{Kernels, exp, load, sigmoid, store};
use crate::tensor::{Line, floats, floats_mut};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    CrossEntropy,
    SquaredError,
}

/// The loss that training minimizes. The fields are the recipe's keys of the same names.
pub struct Criterion {
    pub output: Output,
    pub loss: Loss,
    pub targets: [f64; 2],
    pub label_smoothing: f64,
}

impl Output {
    /// Writes one sample's probabilities, with zeros as padding. It returns what softmax's loss
    /// needs: the highest logit, and the sum of the exponentials relative to that.
    pub(crate) fn forward(
        self,
        kernels: Kernels,
        logits: &[Line],
        classes: usize,
        outputs: &mut [Line],
    ) -> (f32, f32) {
        let higher = |max: f32, &logit: &f32| if logit > max { logit } else { max };
        let max_logit = floats(logits)[..classes].iter().fold(logits[0].0[0], higher);
        dispatch!(kernels.0, simd => {
            for (output, logit) in outputs.iter_mut().zip(logits) {
                *output = store(match self {
                    Output::Softmax => exp(simd, load(simd, logit) - max_logit),
                    Output::Sigmoid => sigmoid(simd, load(simd, logit)),
                });
            }
        });
        let (outputs, padding) = floats_mut(outputs).split_at_mut(classes);
        padding.fill(0.0);
        let total: f32 = outputs.iter().sum();
        if self == Output::Softmax {
            outputs.iter_mut().for_each(|output| *output /= total);
        }
        (max_logit, total)
    }
}

impl Criterion {
    /// Writes each sample's loss, and the deltas of the logits, which are the block's last matrix.
    pub fn backward(&self, kernels: Kernels, block: &mut Block) {
        let last = block.activations.len() - 1;
        let Block { activations, deltas, labels, losses, .. } = block;
        let (logits, classes) = (&activations[last], activations[last].columns);
        losses.clear();
        deltas[last].write_rows(kernels, |row, deltas| {
            let totals = self.output.forward(kernels, logits.row(row), classes, deltas);
            let (logits, outputs) = (floats(logits.row(row)), &mut floats_mut(deltas)[..classes]);
            losses.push(self.sample_loss(&logits[..classes], totals, labels[row].into(), outputs));
        });
    }

    /// Returns one sample's loss, and replaces its probabilities with the deltas of its logits.
    fn sample_loss(
        &self,
        logits: &[f32],
        (max_logit, total): (f32, f32),
        label: usize,
        outputs: &mut [f32],
    ) -> f32 {
        let (smoothing, [low, high]) =
            (self.label_smoothing as f32, self.targets.map(|t| t as f32));
        // Every class has the target `base`, and the sample's own class has `bonus` on top of it.
        let base = low + (high - low) * smoothing / logits.len() as f32;
        let bonus = (high - low) * (1.0 - smoothing);
        if self.loss == Loss::CrossEntropy {
            outputs.iter_mut().for_each(|output| *output -= base);
            outputs[label] -= bonus;
            // The loss is taken from the logits, since a probability may have been flushed to zero.
            return match self.output {
                Output::Softmax => {
                    let gaps: f32 = logits.iter().map(|logit| max_logit - logit).sum();
                    logf(total) + bonus * (max_logit - logits[label]) + base * gaps
                }
                Output::Sigmoid => {
                    let softplus = |x: f32| (x + x.abs()) / 2.0 + log1pf(expf(-x.abs()));
                    let each = logits.iter().map(|&logit| softplus(logit) - base * logit);
                    each.sum::<f32>() - bonus * logits[label]
                }
            };
        }

        let error = |class, output: f32| output - base - if class == label { bonus } else { 0.0 };
        let errors = || outputs.iter().enumerate().map(|(class, &output)| error(class, output));
        let loss = errors().map(|error| error * error).sum::<f32>() / 2.0;
        let mean_error: f32 = errors().zip(&*outputs).map(|(error, output)| error * output).sum();
        for (class, output) in outputs.iter_mut().enumerate() {
            *output *= match self.output {
                Output::Softmax => error(class, *output) - mean_error,
                Output::Sigmoid => error(class, *output) * (1.0 - *output),
            };
        }
        loss
    }
}

#[cfg(test)]
mod reference {
    use ndarray::Axis;

    use super::Loss::*;
    use super::Output::*;
    use super::*;
    use crate::layers::reference::Values;

    impl Criterion {
        /// The loss summed over the samples, and the deltas of the logits.
        pub fn reference(&self, logits: Values, labels: &[u16]) -> (f64, Values) {
            let exponentials = logits.exp();
            let row_sums = |values: &Values| values.sum_axis(Axis(1)).insert_axis(Axis(1));
            let outputs = match self.output {
                Softmax => &exponentials / &row_sums(&exponentials),
                Sigmoid => &exponentials / (&exponentials + 1.0),
            };
            let (smoothing, [low, high]) = (self.label_smoothing, self.targets);
            let targets = Values::from_shape_fn(outputs.dim(), |(row, class)| {
                let is_label = usize::from(labels[row]) == class;
                let share = smoothing / outputs.ncols() as f64
                    + if is_label { 1.0 - smoothing } else { 0.0 };
                low + (high - low) * share
            });
            let errors = &outputs - &targets;
            let losses = match (self.loss, self.output) {
                (SquaredError, _) => errors.pow2() / 2.0,
                (CrossEntropy, Softmax) => -(&targets * outputs.ln()),
                (CrossEntropy, Sigmoid) => {
                    -(&targets * outputs.ln() + (1.0 - &targets) * (1.0 - &outputs).ln())
                }
            };
            let deltas = match (self.loss, self.output) {
                (CrossEntropy, _) => errors,
                (SquaredError, Softmax) => &outputs * (&errors - &row_sums(&(&errors * &outputs))),
                (SquaredError, Sigmoid) => errors * &outputs * (1.0 - &outputs),
            };
            (losses.sum(), deltas)
        }
    }
}
