//! The convolutional layer: a dense layer's products, with a row for each position of its window.
//!
//! It takes a few samples at a time. A max pooling that follows is done on them while they are in
//! the cache, so the unpooled maps are never stored.

use std::cell::RefCell;
use std::ops::Range;

use super::block::{Block, Form, Matrix, Place, pair};
use super::linear::{Linear, ones};
use super::max_pool::Pooling;
use super::packing::Packing;
use super::patches::{Padded, Patches};
use super::window::Window;
use crate::data::image::Shape;
use crate::kernels::{Kernels, MASK_BITS, Product, Sparse, Start};
use crate::tensor::Line;

#[derive(Clone, Debug, PartialEq)]
pub struct Convolution {
    place: Place,
    input: Shape,
    window: Window,
    /// Before any pooling.
    output: Shape,
    pub(crate) pooling: Option<Pooling>,
    pub(super) linear: Linear,
    patches: Patches,
}

#[derive(Default)]
struct Scratch {
    padded: Padded,
    /// The outputs before pooling, or their deltas.
    unpooled: Vec<Line>,
    later: LaterLayer,
}

/// What the backward pass needs in any layer but the first.
#[derive(Default)]
struct LaterLayer {
    /// Of up to 64 positions' outputs, with their masks.
    deltas: Matrix,
    /// Those positions' patches, or the deltas of those.
    patches: Matrix,
    padded_deltas: Vec<Line>,
    transposed_gradient: Vec<Line>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Convolution {
    /// Its parameters start at line `offset` of a packed buffer.
    pub(crate) fn new(
        place: Place,
        input: Shape,
        window: Window,
        output: Shape,
        offset: usize,
    ) -> Self {
        // A network's inputs are an image as it is stored, and so have no gaps.
        let whole_lines = input.channels.next_multiple_of(Line::FLOATS);
        let pitch = if place.matrix == 0 { input.channels } else { whole_lines };
        let taps = window.kernel[0] * window.kernel[1];
        let linear = Linear::new(taps * input.channels, output.channels, taps, offset);
        let patches = Patches::new(input, pitch, window, output);
        Self { place, input, window, output, pooling: None, linear, patches }
    }

    pub(super) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let ([height, width], outputs) = (self.window.kernel, self.output.channels);
        vec![("weight", vec![outputs, self.input.channels, height, width]), ("bias", vec![outputs])]
    }

    /// outputs (positions, channels) = patches (positions, taps) x weights + biases
    pub(super) fn forward(&self, kernels: Kernels, parameters: &[Line], block: &mut Block) {
        let (inputs, outputs) = pair(&mut block.activations, self.place.matrix);
        let (winners, width) = (&mut block.saved[self.place.layer], self.width());
        winners.resize(self.pooling.map_or(0, |_| outputs.lines.len()), Line::ZERO);
        SCRATCH.with_borrow_mut(|Scratch { padded, unpooled, .. }| {
            for samples in ranges(inputs.rows, self.patches.samples) {
                self.patches.load(inputs, samples.clone(), padded);
                self.patches.find_zeros(kernels, padded);
                let (first, count) = (samples.start * outputs.stride, self.positions(&samples));
                let outputs = outputs.rows_mut(samples);
                let sums = match self.pooling {
                    Some(_) => first_lines(unpooled, count * width),
                    None => &mut *outputs,
                };
                for positions in ranges(count, MASK_BITS) {
                    self.patches.find_masks(kernels, positions.clone(), padded);
                    for mut strip in self.linear.strips(parameters) {
                        let left =
                            self.patches.columns_from(strip.first, positions.clone(), padded);
                        strip.multiply(kernels, left, &mut sums[positions.start * width..], width);
                    }
                }
                if let Some(pooling) = self.pooling {
                    pooling.forward(kernels, unpooled, outputs, &mut winners[first..]);
                }
            }
        });
    }

    /// Writes the block's gradient and the deltas of its inputs, which both start from the same
    /// output deltas. Each element of the gradient is one chain over the samples and their positions.
    pub(super) fn backward(&self, kernels: Kernels, transposed: &[Line], block: &mut Block) {
        let (rows, Place { layer, matrix }) = (block.rows(), self.place);
        let (inputs, winners) = (&block.activations[matrix], &block.saved[layer]);
        let (input_deltas, output_deltas) = pair(&mut block.deltas, matrix);
        let (Linear { packing, is_first, .. }, width) = (&self.linear, self.width());
        let gradient = zeros(&mut block.gradients[layer], packing.lines().len());
        for deltas in output_deltas.rows_mut(0..rows).chunks(MASK_BITS * width) {
            let ones = ones(deltas.len() / width);
            add_product(kernels, ones, (deltas, width), packing, packing.inputs, gradient);
        }

        let Scratch { mut padded, mut unpooled, mut later } = SCRATCH.take();
        if !is_first {
            later.reset(packing, self.pooling.map_or(0, |_| transposed.len()));
        }
        for samples in ranges(rows, self.patches.samples) {
            self.patches.load(inputs, samples.clone(), &mut padded);
            let first = samples.start * output_deltas.stride;
            let mut deltas = output_deltas.rows_mut(samples.clone());
            if let Some(pooling) = self.pooling {
                let unpooled = first_lines(&mut unpooled, self.positions(&samples) * width);
                pooling.backward(kernels, deltas, &winners[first..], unpooled);
                deltas = unpooled;
            }
            if *is_first || self.pooling.is_none() {
                self.patches.find_zeros(kernels, &mut padded);
            }
            self.patches.clear(if *is_first { 0 } else { samples.len() }, &mut later.padded_deltas);

            for positions in ranges(self.positions(&samples), MASK_BITS) {
                let mut right = (&deltas[positions.start * width..positions.end * width], width);
                if !is_first {
                    later.deltas.copy_rows(kernels, right.0);
                    self.add_input_deltas(kernels, transposed, positions.clone(), &mut later);
                    if self.pooling.is_some() {
                        self.add_transposed_gradient(kernels, positions, &padded, &mut later);
                        continue;
                    }
                    // The copy's rows spread over all sets of the cache.
                    right = (&later.deltas.lines, later.deltas.stride);
                }
                // gradient (taps, channels) += transposed patches x deltas
                let left = self.patches.transposed(kernels, positions, &mut padded);
                add_product(kernels, left, right, packing, 0, gradient);
            }
            if !is_first {
                self.patches.store(&later.padded_deltas, samples, input_deltas);
            }
        }
        if !is_first && self.pooling.is_some() {
            self.linear.transpose_back(kernels, &later.transposed_gradient, gradient);
        }
        SCRATCH.set(Scratch { padded, unpooled, later });
    }

    /// patch deltas (positions, taps) = deltas x transposed weights, each added where its patch lies
    fn add_input_deltas(
        &self,
        kernels: Kernels,
        transposed: &[Line],
        positions: Range<usize>,
        later: &mut LaterLayer,
    ) {
        let LaterLayer { deltas, patches, padded_deltas, .. } = later;
        for mut strip in self.linear.transposed_strips(transposed) {
            let left = deltas.columns_from(strip.first);
            strip.multiply(kernels, left, &mut patches.lines, patches.stride);
        }
        self.patches.scatter(kernels, positions, patches, padded_deltas);
    }

    /// transposed gradient (channels, taps) += transposed deltas x patches
    ///
    /// A product skips the zeros of its left operand, and a pooling leaves most deltas zero.
    fn add_transposed_gradient(
        &self,
        kernels: Kernels,
        positions: Range<usize>,
        padded: &Padded,
        later: &mut LaterLayer,
    ) {
        let LaterLayer { deltas, patches, transposed_gradient, .. } = later;
        self.patches.gather(positions, padded, patches);
        kernels.transpose_masks(&mut deltas.masks);
        let (left, right) =
            (deltas.transposed(0..deltas.columns), (&*patches.lines, patches.stride));
        add_product(kernels, left, right, &self.linear.transposed, 0, transposed_gradient);
    }

    /// The lines of one output position.
    fn width(&self) -> usize {
        Line::count(self.output.channels)
    }

    fn positions(&self, samples: &Range<usize>) -> usize {
        samples.len() * self.output.positions()
    }
}

impl LaterLayer {
    fn reset(&mut self, packing: &Packing, gradient_lines: usize) {
        self.deltas = Matrix::new(MASK_BITS, Form::Flat(packing.outputs));
        self.patches = Matrix::new(MASK_BITS, Form::Flat(packing.inputs));
        zeros(&mut self.transposed_gradient, gradient_lines);
    }
}

/// Adds `left` x `right` to the rows from `row` on, in the part of a buffer that `packing` has.
fn add_product(
    kernels: Kernels,
    left: Sparse,
    (right, right_stride): (&[Line], usize),
    packing: &Packing,
    row: usize,
    sums: &mut [Line],
) {
    for panel in &packing.panels {
        kernels.multiply(Product {
            left,
            right: &right[panel.column..],
            right_stride,
            next_right: &[],
            width: panel.width,
            start: Start::Out,
            addends: &[],
            out: &mut sums[panel.row(row) - packing.lines().start..],
            out_stride: panel.width,
        });
    }
}

fn zeros(buffer: &mut Vec<Line>, count: usize) -> &mut [Line] {
    buffer.clear();
    first_lines(buffer, count)
}

/// Cuts `0..count` into ranges of `size`, of which the last may be shorter.
fn ranges(count: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(size).map(move |first| first..count.min(first + size))
}

/// Grows a buffer if need be, and keeps what it holds.
fn first_lines(buffer: &mut Vec<Line>, count: usize) -> &mut [Line] {
    buffer.resize(buffer.len().max(count), Line::ZERO);
    &mut buffer[..count]
}

#[cfg(test)]
mod reference {
    use ndarray::indices;

    use super::*;
    use crate::layers::reference::{Backward, Values, channels_first};

    impl Convolution {
        pub(crate) fn reference<'a>(
            &self,
            parameters: &'a [f64],
            inputs: Values,
        ) -> (Values, Backward<'a>) {
            let inputs =
                if self.place.matrix == 0 { channels_first(inputs, self.input) } else { inputs };
            // Each multiplication of one sample: its output, its input and its weight.
            let (mut terms, &Self { input, output, window, .. }) = (Vec::new(), self);
            let kernels = (output.channels, input.channels, window.kernel[0], window.kernel[1]);
            for (weight, (to, from, down, across)) in indices(kernels).into_iter().enumerate() {
                for (y, x) in indices((output.height, output.width)) {
                    let row = (y * window.stride[0] + down).wrapping_sub(window.padding[0]);
                    let column = (x * window.stride[1] + across).wrapping_sub(window.padding[1]);
                    if row < input.height && column < input.width {
                        let source = (from * input.height + row) * input.width + column;
                        terms.push(((to * output.height + y) * output.width + x, source, weight));
                    }
                }
            }
            let first_bias = parameters.len() - output.channels;
            let bias = move |target: usize| first_bias + target / output.positions();
            let size = (inputs.nrows(), output.pixels());
            let mut outputs = Values::from_shape_fn(size, |(_, target)| parameters[bias(target)]);
            for (mut outputs, inputs) in outputs.rows_mut().into_iter().zip(inputs.rows()) {
                for &(target, source, weight) in &terms {
                    outputs[target] += inputs[source] * parameters[weight];
                }
            }
            let (outputs, unpool) = match self.pooling {
                Some(pooling) => pooling.reference(outputs),
                None => (outputs, Box::new(|deltas| (deltas, Vec::new())) as Backward),
            };
            let backward = move |deltas: Values| {
                let (deltas, mut gradient) = (unpool(deltas).0, vec![0.0; parameters.len()]);
                let mut input_deltas = Values::zeros(inputs.dim());
                deltas
                    .indexed_iter()
                    .for_each(|((_, target), delta)| gradient[bias(target)] += delta);
                for (sample, deltas) in deltas.rows().into_iter().enumerate() {
                    for &(target, source, weight) in &terms {
                        gradient[weight] += deltas[target] * inputs[[sample, source]];
                        input_deltas[[sample, source]] += deltas[target] * parameters[weight];
                    }
                }
                (input_deltas, gradient)
            };
            (outputs, Box::new(backward))
        }
    }
}
