//! The activation layer: ReLU, sigmoid or tanh of each value, in place.

use fearless_simd::{Select, SimdBase, dispatch, f32x16};
use serde::{Deserialize, Serialize};

use super::block::Block;
use crate::kernels::{Kernels, flush, load, sigmoid, tanh};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Relu,
    Sigmoid,
    Tanh,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ActivationLayer {
    pub function: Activation,
    /// The index, in a block's `activations` and `deltas`, of the matrix that it changes.
    pub(crate) matrix: usize,
    /// A dropout that follows divides the outputs by this, which `backward` undoes. Without one, 1.
    pub(crate) kept_share: f32,
}

impl ActivationLayer {
    pub(super) fn forward(&self, kernels: Kernels, block: &mut Block) {
        let values = &mut block.activations[self.matrix];
        dispatch!(kernels.0, simd => match self.function {
            // Compare-and-select keeps NaN everywhere, while `max` differs between processors.
            Activation::Relu => values.map(simd, #[inline(always)] |_, x| {
                x.simd_le(0.0).select(f32x16::splat(simd, 0.0), x)
            }),
            Activation::Sigmoid => values.map(simd, #[inline(always)] |_, x| sigmoid(simd, x)),
            Activation::Tanh => values.map(simd, #[inline(always)] |_, x| tanh(simd, x)),
        });
    }

    /// Multiplies the deltas by the function's slope, which it works out from the outputs.
    pub(super) fn backward(&self, kernels: Kernels, block: &mut Block) {
        let outputs = &block.activations[self.matrix].lines[..];
        let (deltas, kept_share) = (&mut block.deltas[self.matrix], self.kept_share);
        dispatch!(kernels.0, simd => match self.function {
            Activation::Relu => deltas.map(simd, #[inline(always)] |index, delta| {
                load(simd, &outputs[index]).simd_eq(0.0).select(f32x16::splat(simd, 0.0), delta)
            }),
            Activation::Sigmoid => deltas.map(simd, #[inline(always)] |index, delta| {
                let y = load(simd, &outputs[index]) * kept_share;
                flush(simd, delta * (y * (f32x16::splat(simd, 1.0) - y)))
            }),
            Activation::Tanh => deltas.map(simd, #[inline(always)] |index, delta| {
                let y = load(simd, &outputs[index]) * kept_share;
                flush(simd, delta * (f32x16::splat(simd, 1.0) - y * y))
            }),
        });
    }
}

#[cfg(test)]
mod reference {
    use super::*;
    use crate::layers::reference::{Backward, Values};

    impl ActivationLayer {
        pub(crate) fn reference(&self, inputs: Values) -> (Values, Backward<'static>) {
            let [function, slope]: [fn(f64) -> f64; 2] = match self.function {
                Activation::Relu => [|x| x.max(0.0), |y| f64::from(y > 0.0)],
                Activation::Sigmoid => [|x| 1.0 / (1.0 + (-x).exp()), |y| y * (1.0 - y)],
                Activation::Tanh => [f64::tanh, |y| 1.0 - y * y],
            };
            let outputs = inputs.mapv(function);
            let slopes = outputs.mapv(slope);
            (outputs, Box::new(|deltas| (deltas * slopes, Vec::new())))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layers::block::Form;

    #[test]
    fn relu_gives_positive_zeros_and_keeps_nan() {
        let relu = ActivationLayer { function: Activation::Relu, matrix: 0, kept_share: 1.0 };
        for kernels in Kernels::available() {
            let mut block = Block::for_evaluation(&[Form::Flat(80)], 1, 8);
            block.fill(kernels, 8, |_, lines| {
                lines[4].0[..4].copy_from_slice(&[-1.0, -0.0, 2.0, f32::NAN]);
            });
            block.activations[0].masks.fill([u64::MAX; 64]);
            relu.forward(kernels, &mut block);
            let outputs = &block.activations[0];
            let bits = outputs.row(7)[4].0.map(f32::to_bits);
            assert_eq!(bits[..3], [0, 0, 2f32.to_bits()], "{kernels:?}");
            assert_eq!((outputs.masks[0][7], outputs.masks[1][7]), (0, 0b1100), "{kernels:?}");
        }
    }
}
