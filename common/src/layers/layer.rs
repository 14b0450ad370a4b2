//! One entry in a network's list of layers. Each method passes the call on to the layer's own file.

use super::activation::ActivationLayer;
use super::block::Block;
use super::dense::Dense;
use super::dropout::Dropout;
use super::packing::{Packing, Tile};
use crate::kernels::Kernels;
use crate::tensor::Line;

#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    Dense(Dense),
    Activation(ActivationLayer),
    Dropout(Dropout),
}

impl Layer {
    /// The name and shape of each of its tensors, as PyTorch has them.
    pub(crate) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        match self {
            Self::Dense(dense) => dense.parameter_shapes(),
            Self::Activation(_) | Self::Dropout(_) => Vec::new(),
        }
    }

    /// Where its parameters lie, if it has any.
    pub(crate) fn packing(&self) -> Option<&Packing> {
        match self {
            Self::Dense(dense) => Some(&dense.packing),
            Self::Activation(_) | Self::Dropout(_) => None,
        }
    }

    /// The width of the matrix that it writes, unless it works in place.
    pub(crate) fn output_width(&self) -> Option<usize> {
        match self {
            Self::Dense(dense) => Some(dense.packing.outputs),
            Self::Activation(_) | Self::Dropout(_) => None,
        }
    }

    pub(crate) fn forward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        match self {
            Self::Dense(layer) => layer.forward(kernels, parameters, blocks),
            Self::Activation(layer) => blocks.iter_mut().for_each(|b| layer.forward(kernels, b)),
            Self::Dropout(layer) => blocks.iter_mut().for_each(|b| layer.forward(kernels, b)),
        }
    }

    /// The size of what [`Layer::prepare`] writes.
    pub(crate) fn prepared_lines(&self) -> usize {
        match self {
            Self::Dense(dense) => dense.transposed_lines(),
            Self::Activation(_) | Self::Dropout(_) => 0,
        }
    }

    /// Once a step, derives from the parameters whatever its backward pass reads.
    pub(crate) fn prepare(&self, kernels: Kernels, parameters: &[Line], prepared: &mut [Line]) {
        if let Self::Dense(dense) = self {
            dense.transpose(kernels, parameters, prepared);
        }
    }

    /// Turns the deltas of its outputs into those of its inputs.
    pub(crate) fn backward(&self, kernels: Kernels, prepared: &[Line], blocks: &mut [Block]) {
        match self {
            Self::Dense(layer) => layer.backward(kernels, prepared, blocks),
            Self::Activation(layer) => blocks.iter_mut().for_each(|b| layer.backward(kernels, b)),
            Self::Dropout(layer) => blocks.iter_mut().for_each(|b| layer.backward(kernels, b)),
        }
    }

    /// After the backward pass, sums one tile of its gradient over the blocks of 1, 2, 4... shards.
    pub(crate) fn write_gradient(
        &self,
        kernels: Kernels,
        tile: &Tile,
        blocks: &[Block],
        blocks_per_shard: usize,
        gradient: &mut [Line],
    ) {
        let Self::Dense(dense) = self else { unreachable!("the layer has no tiles") };
        dense.write_gradient(kernels, tile, blocks, blocks_per_shard, gradient)
    }
}

#[cfg(test)]
mod reference {
    use super::*;
    use crate::layers::reference::{Backward, Values};
    use crate::random::Random;

    impl Layer {
        /// The outputs and the backward pass, from the layer's own parameters in plain order.
        pub(crate) fn reference<'a>(
            &self,
            parameters: &'a [f64],
            dropout_streams: &mut [Random],
            inputs: Values,
        ) -> (Values, Backward<'a>) {
            match self {
                Self::Dense(layer) => layer.reference(parameters, inputs),
                Self::Activation(layer) => layer.reference(inputs),
                Self::Dropout(layer) => layer.reference(dropout_streams, inputs),
            }
        }
    }
}
