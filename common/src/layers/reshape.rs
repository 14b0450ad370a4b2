//! The layer that only moves values from one matrix to the next. A recipe never names it.

use std::iter;

use super::block::{Block, Form, Matrix, pair};
use crate::data::image::Shape;
use crate::kernels::Kernels;
use crate::tensor::{Line, floats, floats_mut};

#[derive(Clone, Debug, PartialEq)]
pub struct Reshape {
    /// The index of its inputs in a block's `activations` and `deltas`.
    matrix: usize,
    shape: Shape,
    from: Strides,
    to: Strides,
}

/// The floats from one position to the next, and from one channel to the next. In one of the two
/// matrices the latter is 1.
type Strides = [usize; 2];

impl Reshape {
    /// Makes a map of the network's inputs.
    pub(crate) fn to_map(shape: Shape) -> Self {
        Self { matrix: 0, shape, from: [shape.channels, 1], to: map_strides(shape) }
    }

    /// Puts the network's inputs channel by channel.
    pub(crate) fn flatten_inputs(shape: Shape) -> Self {
        Self { to: [1, shape.positions()], ..Self::to_map(shape) }
    }

    /// Flattens a map channel by channel, as PyTorch does.
    pub(crate) fn flatten(matrix: usize, shape: Shape) -> Self {
        Self { matrix, shape, from: map_strides(shape), to: [1, shape.positions()] }
    }

    pub(crate) fn copy(matrix: usize, form: Form) -> Self {
        let shape = Form::Flat(form.lines() * Line::FLOATS).shape();
        Self { matrix, shape, from: [0, 1], to: [0, 1] }
    }

    pub(super) fn forward(&self, kernels: Kernels, block: &mut Block) {
        let (inputs, outputs) = pair(&mut block.activations, self.matrix);
        self.write(kernels, (inputs, self.from), (outputs, self.to));
    }

    pub(super) fn backward(&self, kernels: Kernels, block: &mut Block) {
        let (inputs, outputs) = pair(&mut block.deltas, self.matrix);
        self.write(kernels, (outputs, self.to), (inputs, self.from));
    }

    fn write(
        &self,
        kernels: Kernels,
        (from, by): (&Matrix, Strides),
        (to, to_by): (&mut Matrix, Strides),
    ) {
        let channels = self.shape.channels;
        to.write_rows(kernels, |row, lines| {
            for position in 0..self.shape.positions() {
                let from = &floats(from.row(row))[position * by[0]..];
                let to = &mut floats_mut(lines)[position * to_by[0]..];
                match (by[1], to_by[1]) {
                    (1, 1) => to[..channels].copy_from_slice(&from[..channels]),
                    (1, step) => iter::zip(to.chunks_mut(step), &from[..channels])
                        .for_each(|(to, from)| to[0] = *from),
                    (step, _) => iter::zip(&mut to[..channels], from.chunks(step))
                        .for_each(|(to, from)| *to = from[0]),
                }
            }
        });
    }
}

fn map_strides(shape: Shape) -> Strides {
    [shape.channels.next_multiple_of(Line::FLOATS), 1]
}

#[cfg(test)]
mod reference {
    use super::*;
    use crate::layers::reference::{Backward, Values, channels_first};

    impl Reshape {
        /// A reference's maps are channel by channel already, so only an image changes.
        pub(crate) fn reference(&self, inputs: Values) -> (Values, Backward<'static>) {
            let outputs =
                if self.matrix == 0 { channels_first(inputs, self.shape) } else { inputs };
            (outputs, Box::new(|deltas| (deltas, Vec::new())))
        }
    }
}
