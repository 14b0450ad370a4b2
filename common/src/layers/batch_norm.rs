//! Batch normalization, in place: each channel is standardized, then scaled and shifted.
//!
//! In training the mean and the variance are those of one shard's samples in the step, so the
//! blocks that it is given must be exactly that shard's. A lone value has no variance, so it is
//! standardized by the running statistics, as in evaluation, and leaves them as they are.
//!
//! A sum over a shard adds each sample's positions, then a block's samples, and then the blocks.

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, dispatch, f32x16};
use rayon::prelude::*;

use super::block::{Block, Form, Matrix, Place};
use super::packing::{Packing, Panel};
use crate::kernels::{Kernels, load, store};
use crate::tensor::{Line, floats, floats_mut};

#[derive(Clone, Debug, PartialEq)]
pub struct BatchNorm {
    place: Place,
    positions: usize,
    /// The lines of one position.
    width: usize,
    /// Whether it also does the ReLU that follows, which saves a pass over the memory each way.
    pub(crate) rectifies: bool,
    /// Its rows are the weights, the biases, the running means and the running variances.
    pub(super) packing: Packing,
}

impl BatchNorm {
    /// It is added to the variance. This is PyTorch's default.
    pub const EPSILON: f32 = 1e-5;
    /// One step's share in the running statistics. This is PyTorch's default.
    pub const MOMENTUM: f64 = 0.1;

    /// Its parameters start at line `offset` of a packed buffer.
    pub(crate) fn new(place: Place, form: Form, offset: usize) -> Self {
        let (positions, outputs) = (form.shape().positions(), form.shape().channels);
        let width = Line::count(outputs);
        let panels = vec![Panel { offset, column: 0, width }];
        let packing = Packing { inputs: 1, outputs, taps: 1, statistics: 2, panels };
        Self { place, positions, width, rectifies: false, packing }
    }

    /// The values that one sample has in each channel.
    pub(crate) fn positions(&self) -> usize {
        self.positions
    }

    pub(super) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let names = ["weight", "bias", "running_mean", "running_var"];
        names.map(|name| (name, vec![self.packing.outputs])).into()
    }

    /// In plain order.
    pub(crate) fn initial_parameters(&self) -> impl Iterator<Item = f32> {
        let row = |value| std::iter::repeat_n(value, self.packing.outputs);
        [1.0, 0.0, 0.0, 1.0].into_iter().flat_map(row)
    }

    /// In training it also begins each block's gradient. The rows of the statistics there get the
    /// shard's, once for each sample, so that the tree pools them by the number of samples.
    pub(super) fn forward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        let (width, Place { layer, matrix }) = (self.width, self.place);
        let (affine, running) = parameters[self.packing.lines()].split_at(2 * width);
        let count = self.count(blocks);
        let mut statistics =
            count.map_or_else(|| running.to_vec(), |n| self.measure(kernels, blocks, n));
        let (means, mut scales) = (statistics[..width].to_vec(), statistics[width..].to_vec());
        floats_mut(&mut scales).iter_mut().for_each(|v| *v = 1.0 / (*v + Self::EPSILON).sqrt());
        if let Some(count) = count {
            // The running variance is the unbiased one.
            floats_mut(&mut statistics[width..])
                .iter_mut()
                .for_each(|v| *v *= count / (count - 1.0));
        }

        blocks.par_iter_mut().for_each(|block| {
            let (is_training, rows) = (block.is_training(), block.rows());
            let (values, saved) = (&mut block.activations[matrix], &mut block.saved[layer]);
            // It saves the scales, and then the standardized values.
            saved.resize(width + if is_training { values.lines.len() } else { 0 }, Line::ZERO);
            let (saved_scales, standardized) = saved.split_at_mut(width);
            saved_scales.copy_from_slice(&scales);
            dispatch!(kernels.0, simd => self.map(simd, values, #[inline(always)] |index, line, x| {
                let x = (x - load(simd, &means[line])) * load(simd, &scales[line]);
                if is_training {
                    standardized[index] = store(x);
                }
                let output = self.scale_and_shift(simd, affine, line, x);
                self.unless_cut(simd, output, output)
            }));
            values.record_masks(kernels);

            let gradient = &mut block.gradients[layer];
            gradient.resize(4 * width, Line::ZERO);
            for (sum, value) in
                floats_mut(&mut gradient[2 * width..]).iter_mut().zip(floats(&statistics))
            {
                *sum = value * rows as f32;
            }
        });
    }

    pub(super) fn backward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        let (width, Place { layer, matrix }) = (self.width, self.place);
        let affine = &parameters[self.packing.lines()];
        blocks.par_iter_mut().for_each(|Block { deltas, saved, gradients, .. }| {
            let (standardized, gradient) = (&saved[layer][width..], &mut gradients[layer]);
            dispatch!(kernels.0, simd => {
                self.sum(simd, &deltas[matrix], gradient, #[inline(always)] |index, line, delta| {
                    let x = load(simd, &standardized[index]);
                    (self.unless_cut(simd, self.scale_and_shift(simd, affine, line, x), delta), x)
                })
            });
        });

        // Every value has moved the mean and the variance, unless those were the running ones.
        let mut means = vec![Line::ZERO; 2 * width];
        if let Some(count) = self.count(blocks) {
            means = self.add_blocks(kernels, blocks, count);
        }
        blocks.par_iter_mut().for_each(|Block { deltas, saved, .. }| {
            let ((scales, standardized), deltas) = (saved[layer].split_at(width), &mut deltas[matrix]);
            dispatch!(kernels.0, simd => self.map(simd, deltas, #[inline(always)] |index, line, delta| {
                let x = load(simd, &standardized[index]);
                let delta = self.unless_cut(simd, self.scale_and_shift(simd, affine, line, x), delta);
                let scale = load(simd, &affine[line]) * load(simd, &scales[line]);
                (delta - load(simd, &means[width + line]) - x * load(simd, &means[line])) * scale
            }));
            deltas.record_masks(kernels);
        });
    }

    #[inline(always)]
    fn scale_and_shift<S: Simd>(
        &self,
        simd: S,
        affine: &[Line],
        line: usize,
        x: f32x16<S>,
    ) -> f32x16<S> {
        x.mul_add_precise(load(simd, &affine[line]), load(simd, &affine[self.width + line]))
    }

    /// `value`, with zeros where a ReLU cuts `output` off.
    #[inline(always)]
    fn unless_cut<S: Simd>(&self, simd: S, output: f32x16<S>, value: f32x16<S>) -> f32x16<S> {
        match self.rectifies {
            true => output.simd_le(0.0).select(f32x16::splat(simd, 0.0), value),
            false => value,
        }
    }

    /// The values in a channel, unless the running statistics are to be used.
    fn count(&self, blocks: &[Block]) -> Option<f32> {
        let count = blocks.iter().map(Block::rows).sum::<usize>() * self.positions;
        (blocks[0].is_training() && count > 1).then_some(count as f32)
    }

    /// The shard's means, and then its variances.
    fn measure(&self, kernels: Kernels, blocks: &mut [Block], count: f32) -> Vec<Line> {
        let (width, Place { layer, matrix }) = (self.width, self.place);
        // Sums of squares would lose a small variance beside a large mean, so they are taken of the
        // distances from the shard's first values.
        let mut statistics = blocks[0].activations[matrix].lines[..width].to_vec();
        blocks.par_iter_mut().for_each(|Block { activations, gradients, .. }| {
            gradients[layer].resize(4 * width, Line::ZERO);
            dispatch!(kernels.0, simd => {
                self.sum(simd, &activations[matrix], &mut gradients[layer], #[inline(always)] |_, line, x| {
                    let distance = x - load(simd, &statistics[line]);
                    (distance, distance)
                })
            });
        });
        let mut moments = self.add_blocks(kernels, blocks, count);
        let (squares, distances) = moments.split_at_mut(width);
        kernels.add(&mut statistics, distances);
        for (square, distance) in floats_mut(squares).iter_mut().zip(floats(distances)) {
            let variance = *square - distance * distance;
            *square = if variance < 0.0 { 0.0 } else { variance };
        }
        statistics.extend_from_slice(squares);
        statistics
    }

    /// Adds what [`BatchNorm::sum`] has left in the blocks' gradients, and divides it by `count`.
    fn add_blocks(&self, kernels: Kernels, blocks: &[Block], count: f32) -> Vec<Line> {
        let mut sums = vec![Line::ZERO; 2 * self.width];
        blocks.iter().for_each(|block| kernels.add(&mut sums, &block.gradients[self.place.layer]));
        floats_mut(&mut sums).iter_mut().for_each(|sum| *sum /= count);
        sums
    }

    /// With `(a, b) = terms(index in the matrix, index in its position, line)`, writes each channel's
    /// sum of `a * b` and then its sum of `a`.
    #[inline(always)]
    fn sum<S: Simd>(
        &self,
        simd: S,
        values: &Matrix,
        sums: &mut [Line],
        terms: impl Fn(usize, usize, f32x16<S>) -> (f32x16<S>, f32x16<S>),
    ) {
        sums[..2 * self.width].fill(Line::ZERO);
        for row in 0..values.rows {
            for line in 0..self.width {
                let [mut products, mut plain] = [f32x16::splat(simd, 0.0); 2];
                for position in 0..self.positions {
                    let index = row * values.stride + position * self.width + line;
                    let (a, b) = terms(index, line, load(simd, &values.lines[index]));
                    (products, plain) = (a.mul_add_precise(b, products), plain + a);
                }
                sums[line] = store(load(simd, &sums[line]) + products);
                sums[self.width + line] = store(load(simd, &sums[self.width + line]) + plain);
            }
        }
    }

    /// Replaces each line with `f(index in the matrix, index in its position, line)`.
    #[inline(always)]
    fn map<S: Simd>(
        &self,
        simd: S,
        values: &mut Matrix,
        mut f: impl FnMut(usize, usize, f32x16<S>) -> f32x16<S>,
    ) {
        for row in 0..values.rows {
            let (first, mut line) = (row * values.stride, 0);
            for (index, value) in
                (first..).zip(&mut values.lines[first..][..self.positions * self.width])
            {
                *value = store(f(index, line, load(simd, value)));
                line = if line + 1 == self.width { 0 } else { line + 1 };
            }
        }
    }
}

#[cfg(test)]
mod reference {
    use ndarray::{Array3, ArrayView3, Axis};

    use super::*;
    use crate::layers::reference::{Backward, Values};

    impl BatchNorm {
        /// The inputs are one shard's. The "gradient" of a statistic is its sum over the samples.
        pub(crate) fn reference<'a>(
            &self,
            parameters: &'a [f64],
            inputs: Values,
        ) -> (Values, Backward<'a>) {
            let (flat, channels) = (inputs.dim(), self.packing.outputs);
            let (size, count) =
                ((flat.0, channels, self.positions), (flat.0 * self.positions) as f64);
            let [weights, biases, mut mean, mut variance] = [0, 1, 2, 3].map(|row| {
                let values = &parameters[row * channels..][..channels];
                ArrayView3::from_shape((1, channels, 1), values).unwrap().to_owned()
            });
            let sum = |values: &Array3<f64>| {
                values.sum_axis(Axis(2)).sum_axis(Axis(0)).insert_axis(Axis(0)).insert_axis(Axis(2))
            };
            let (inputs, mut unbiased) =
                (inputs.to_shape(size).unwrap().to_owned(), variance.clone());
            if count > 1.0 {
                mean = sum(&inputs) / count;
                variance = sum(&(&inputs - &mean).pow2()) / count;
                unbiased = &variance * count / (count - 1.0);
            }
            let deviation = (variance + 1e-5).sqrt();
            let standardized = (inputs - &mean) / &deviation;
            let outputs = (&standardized * &weights + biases).to_shape(flat).unwrap().to_owned();
            let slopes = outputs.mapv(|output| f64::from(output > 0.0 || !self.rectifies));
            let outputs = outputs * &slopes;
            let backward = move |deltas: Values| {
                let mut deltas = (deltas * slopes).to_shape(size).unwrap().to_owned();
                let (by_weights, by_biases) = (sum(&(&deltas * &standardized)), sum(&deltas));
                if count > 1.0 {
                    deltas = deltas - &by_biases / count - standardized * &by_weights / count;
                }
                let rows = [by_weights, by_biases, mean * flat.0 as f64, unbiased * flat.0 as f64];
                let deltas = (deltas * weights / deviation).to_shape(flat).unwrap().to_owned();
                (deltas, rows.into_iter().flatten().collect())
            };
            (outputs, Box::new(backward))
        }
    }
}
