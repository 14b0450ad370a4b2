//! Max pooling: the largest value of each channel under a window. A tie goes to the first.

use fearless_simd::{Bytes, Select, SimdBase, dispatch, f32x16, u32x16};

use super::block::{Block, Form, Place, pair};
use super::window::Window;
use crate::data::image::Shape;
use crate::kernels::{Kernels, load, store};
use crate::tensor::Line;

/// The arithmetic, on whole samples that lie one after another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pooling {
    pub input: Shape,
    pub window: Window,
    pub output: Shape,
}

/// A pooling that does not follow a convolution, and so is a layer of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct MaxPool {
    pub(crate) place: Place,
    pub(crate) pooling: Pooling,
}

impl MaxPool {
    pub(super) fn forward(&self, kernels: Kernels, block: &mut Block) {
        let (inputs, outputs) = pair(&mut block.activations, self.place.matrix);
        let winners = &mut block.saved[self.place.layer];
        winners.resize(outputs.lines.len(), Line::ZERO);
        self.pooling.forward(kernels, &inputs.lines, outputs.rows_mut(0..inputs.rows), winners);
    }

    pub(super) fn backward(&self, kernels: Kernels, block: &mut Block) {
        let (rows, winners) = (0..block.rows(), &block.saved[self.place.layer]);
        let (inputs, outputs) = pair(&mut block.deltas, self.place.matrix);
        self.pooling.backward(
            kernels,
            outputs.rows_mut(rows.clone()),
            winners,
            inputs.rows_mut(rows),
        );
    }
}

impl Pooling {
    /// Fills `outputs`. For each, `winners` gets the number of the line that it came from.
    pub fn forward(
        self,
        kernels: Kernels,
        inputs: &[Line],
        outputs: &mut [Line],
        winners: &mut [Line],
    ) {
        let (samples, width) = (outputs.len() / Form::Map(self.output).lines(), self.width());
        dispatch!(kernels.0, simd => self.for_each_window(samples, #[inline(always)] |target, first, [rows, columns]| {
            let (mut best, mut winner) = (load(simd, &inputs[first]), u32x16::splat(simd, first as u32));
            for row in 0..rows {
                for column in usize::from(row == 0)..columns {
                    let source = first + (row * self.input.width + column) * width;
                    let value = load(simd, &inputs[source]);
                    let is_better = value.simd_gt(best);
                    best = is_better.select(value, best);
                    winner = is_better.select(u32x16::splat(simd, source as u32), winner);
                }
            }
            (outputs[target], winners[target]) = (store(best), store(winner.bitcast()));
        }));
    }

    /// Gives each delta to its winner, and zeros to the other inputs.
    pub fn backward(
        self,
        kernels: Kernels,
        deltas: &[Line],
        winners: &[Line],
        inputs: &mut [Line],
    ) {
        let (samples, width) = (deltas.len() / Form::Map(self.output).lines(), self.width());
        let Window { kernel, stride, padding } = self.window;
        let covered = self.output.positions() * kernel[0] * kernel[1];
        let covers_each_once =
            kernel == stride && padding == [0; 2] && covered == self.input.positions();
        if !covers_each_once {
            inputs.fill(Line::ZERO);
        }
        dispatch!(kernels.0, simd => self.for_each_window(samples, #[inline(always)] |target, first, [rows, columns]| {
            let (delta, zero) = (load(simd, &deltas[target]), f32x16::splat(simd, 0.0));
            let winner: u32x16<_> = load(simd, &winners[target]).bitcast();
            for row in 0..rows {
                for column in 0..columns {
                    let source = first + (row * self.input.width + column) * width;
                    let own = winner.simd_eq(source as u32).select(delta, zero);
                    inputs[source] = store(if covers_each_once { own } else { load(simd, &inputs[source]) + own });
                }
            }
        }));
    }

    /// Calls `visit` with each line of the outputs, the first input line under its window, and the
    /// rows and columns that the window has inside the map.
    #[inline(always)]
    fn for_each_window(self, samples: usize, mut visit: impl FnMut(usize, usize, [usize; 2])) {
        let (Self { input, window, output }, width, mut target) = (self, self.width(), 0);
        for sample in 0..samples {
            for y in 0..output.height {
                let rows = window.covers(0, y, input.height);
                let top = (sample * input.height + rows.start) * input.width;
                for x in 0..output.width {
                    let columns = window.covers(1, x, input.width);
                    for line in 0..width {
                        let first = (top + columns.start) * width + line;
                        // A copy for the usual size has its loops unrolled.
                        match [rows.len(), columns.len()] {
                            [2, 2] => visit(target, first, [2, 2]),
                            size => visit(target, first, size),
                        }
                        target += 1;
                    }
                }
            }
        }
    }

    /// The lines of one position.
    fn width(self) -> usize {
        Line::count(self.input.channels)
    }
}

#[cfg(test)]
mod reference {
    use ndarray::{Array2, indices};

    use super::*;
    use crate::layers::reference::{Backward, Values};

    impl Pooling {
        pub(crate) fn reference(self, inputs: Values) -> (Values, Backward<'static>) {
            let Self { input, window, output } = self;
            let winner = |(sample, target): (usize, usize)| {
                let (channel, position) =
                    (target / output.positions(), target % output.positions());
                let (y, x) = (position / output.width, position % output.width);
                let sources = indices(window.kernel).into_iter().filter_map(|(down, across)| {
                    let row = (y * window.stride[0] + down).checked_sub(window.padding[0])?;
                    let column = (x * window.stride[1] + across).checked_sub(window.padding[1])?;
                    let is_inside = row < input.height && column < input.width;
                    is_inside
                        .then(|| [sample, (channel * input.height + row) * input.width + column])
                });
                sources.reduce(|best, next| if inputs[next] > inputs[best] { next } else { best })
            };
            let size = (inputs.nrows(), output.pixels());
            let winners = Array2::from_shape_fn(size, |place| winner(place).unwrap());
            let outputs = winners.mapv(|source| inputs[source]);
            let backward = move |deltas: Values| {
                let mut input_deltas = Values::zeros(inputs.dim());
                winners
                    .iter()
                    .zip(deltas)
                    .for_each(|(&source, delta)| input_deltas[source] += delta);
                (input_deltas, Vec::new())
            };
            (outputs, Box::new(backward))
        }
    }
}
