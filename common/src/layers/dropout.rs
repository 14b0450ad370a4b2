//! The dropout layer: in training it zeroes random units, in place, and scales up the others.

use fearless_simd::dispatch;

use super::block::{Block, Form, Matrix, Place};
use crate::kernels::{Kernels, load};
use crate::tensor::{Line, floats_mut};

/// Random numbers are drawn for this many units at a time. Changing it changes fingerprints.
const DRAWS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Dropout {
    /// The share of units that it drops.
    pub(crate) rate: f64,
    pub(crate) place: Place,
    pub(crate) form: Form,
}

impl Dropout {
    pub(super) fn forward(&self, kernels: Kernels, block: &mut Block) {
        if !block.is_training() {
            return;
        }
        let values = &mut block.activations[self.place.matrix];
        let factors = &mut block.saved[self.place.layer];
        factors.resize(values.lines.len(), Line::ZERO);
        let (threshold, scale) = ((self.rate * 65_536.0) as u16, (1.0 / (1.0 - self.rate)) as f32);
        let mut draws = [0; DRAWS];
        for (row, random) in factors.chunks_mut(values.stride).zip(&mut block.dropout_streams) {
            for factors in floats_mut(row)[..values.columns].chunks_mut(DRAWS) {
                random.fill(&mut draws);
                for (factor, &draw) in factors.iter_mut().zip(&draws) {
                    *factor = if draw < threshold { 0.0 } else { scale };
                }
            }
        }
        multiply(kernels, values, factors);
    }

    pub(super) fn backward(&self, kernels: Kernels, block: &mut Block) {
        multiply(kernels, &mut block.deltas[self.place.matrix], &block.saved[self.place.layer]);
    }
}

fn multiply(kernels: Kernels, values: &mut Matrix, factors: &[Line]) {
    dispatch!(kernels.0, simd => {
        values.map(simd, #[inline(always)] |index, x| x * load(simd, &factors[index]))
    });
}

#[cfg(test)]
mod reference {
    use super::*;
    use crate::layers::reference::{Backward, Values};
    use crate::random::Random;

    impl Dropout {
        pub(crate) fn reference(
            &self,
            streams: &mut [Random],
            inputs: Values,
        ) -> (Values, Backward<'static>) {
            let mut factors = Values::zeros(inputs.dim());
            for (mut row, random) in factors.rows_mut().into_iter().zip(streams) {
                let mut draws = vec![0; (self.form.lines() * Line::FLOATS).next_multiple_of(DRAWS)];
                random.fill(&mut draws);
                let positions = self.form.shape().positions();
                let pitch = self.form.lines() / positions * Line::FLOATS;
                for (index, factor) in row.iter_mut().enumerate() {
                    let draw = draws[index % positions * pitch + index / positions];
                    let is_kept = f64::from(draw) >= (self.rate * 65_536.0).floor();
                    *factor = f64::from(is_kept) / (1.0 - self.rate);
                }
            }
            (inputs * &factors, Box::new(|deltas| (deltas * factors, Vec::new())))
        }
    }
}
