//! One entry in a network's list of layers. Each method passes the call on to the layer's own file.

use rayon::prelude::*;

use super::activation::ActivationLayer;
use super::batch_norm::BatchNorm;
use super::block::Block;
use super::convolution::Convolution;
use super::dense::Dense;
use super::dropout::Dropout;
use super::linear::Linear;
use super::max_pool::MaxPool;
use super::packing::Packing;
use super::reshape::Reshape;
use crate::kernels::Kernels;
use crate::tensor::Line;

/// Blocks smaller than this take less time than handing one to another thread.
const PARALLEL_BLOCK_LINES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Layer {
    Dense(Dense),
    Convolution(Box<Convolution>),
    MaxPool(MaxPool),
    BatchNorm(BatchNorm),
    Activation(ActivationLayer),
    Dropout(Dropout),
    Reshape(Reshape),
}

impl Layer {
    /// The name and shape of each of its tensors, as PyTorch has them.
    pub(crate) fn parameter_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        match self {
            Self::Dense(layer) => layer.parameter_shapes(),
            Self::Convolution(layer) => layer.parameter_shapes(),
            Self::BatchNorm(layer) => layer.parameter_shapes(),
            _ => Vec::new(),
        }
    }

    /// Where its parameters lie, if it has any.
    pub(crate) fn packing(&self) -> Option<&Packing> {
        match self {
            Self::BatchNorm(layer) => Some(&layer.packing),
            _ => self.linear().map(|linear| &linear.packing),
        }
    }

    /// With batch normalization in training, the blocks must be those of one shard.
    pub(crate) fn forward(&self, kernels: Kernels, parameters: &[Line], blocks: &mut [Block]) {
        match self {
            Self::Dense(layer) => layer.forward(kernels, parameters, blocks),
            Self::Convolution(layer) => {
                blocks.par_iter_mut().for_each(|block| layer.forward(kernels, parameters, block))
            }
            Self::MaxPool(layer) => for_each(blocks, |block| layer.forward(kernels, block)),
            Self::BatchNorm(layer) => layer.forward(kernels, parameters, blocks),
            Self::Activation(layer) => for_each(blocks, |block| layer.forward(kernels, block)),
            Self::Dropout(layer) => for_each(blocks, |block| layer.forward(kernels, block)),
            Self::Reshape(layer) => for_each(blocks, |block| layer.forward(kernels, block)),
        }
    }

    /// The size of what [`Layer::prepare`] writes.
    pub(crate) fn prepared_lines(&self) -> usize {
        self.linear().map_or(0, Linear::transposed_lines)
    }

    /// Once a step, derives from the parameters whatever its backward pass reads.
    pub(crate) fn prepare(&self, kernels: Kernels, parameters: &[Line], prepared: &mut [Line]) {
        if let Some(linear) = self.linear() {
            linear.transpose(kernels, parameters, prepared);
        }
    }

    /// Turns the deltas of its outputs into those of its inputs. A layer with parameters also leaves
    /// each block's gradient in that block, unless it is dense.
    pub(crate) fn backward(
        &self,
        kernels: Kernels,
        parameters: &[Line],
        prepared: &[Line],
        blocks: &mut [Block],
    ) {
        match self {
            Self::Dense(layer) => layer.backward(kernels, prepared, blocks),
            Self::Convolution(layer) => {
                blocks.par_iter_mut().for_each(|block| layer.backward(kernels, prepared, block))
            }
            Self::MaxPool(layer) => for_each(blocks, |block| layer.backward(kernels, block)),
            Self::BatchNorm(layer) => layer.backward(kernels, parameters, blocks),
            Self::Activation(layer) => for_each(blocks, |block| layer.backward(kernels, block)),
            Self::Dropout(layer) => for_each(blocks, |block| layer.backward(kernels, block)),
            Self::Reshape(layer) => for_each(blocks, |block| layer.backward(kernels, block)),
        }
    }

    fn linear(&self) -> Option<&Linear> {
        match self {
            Self::Dense(layer) => Some(&layer.linear),
            Self::Convolution(layer) => Some(&layer.linear),
            _ => None,
        }
    }
}

/// A pass that does little with each value. Only maps are worth sharing between threads.
fn for_each(blocks: &mut [Block], pass: impl Fn(&mut Block) + Sync + Send) {
    match blocks[0].has_maps() && blocks[0].lines() > PARALLEL_BLOCK_LINES {
        true => blocks.par_iter_mut().for_each(pass),
        false => blocks.iter_mut().for_each(pass),
    }
}

#[cfg(test)]
mod reference {
    use super::*;
    use crate::layers::reference::{Backward, Values};
    use crate::random::Random;

    impl Layer {
        /// One shard's outputs and backward pass, from the layer's own parameters in plain order.
        pub(crate) fn reference<'a>(
            &self,
            parameters: &'a [f64],
            dropout_streams: &mut [Random],
            inputs: Values,
        ) -> (Values, Backward<'a>) {
            match self {
                Self::Dense(layer) => layer.reference(parameters, inputs),
                Self::Convolution(layer) => layer.reference(parameters, inputs),
                Self::MaxPool(layer) => layer.pooling.reference(inputs),
                Self::BatchNorm(layer) => layer.reference(parameters, inputs),
                Self::Activation(layer) => layer.reference(inputs),
                Self::Dropout(layer) => layer.reference(dropout_streams, inputs),
                Self::Reshape(layer) => layer.reference(inputs),
            }
        }
    }
}
