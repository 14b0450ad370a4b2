//! What a step computes, and in what order. The processor and the GPU each bring kernels for it.

use crate::network::Network;
use crate::recipe::{Activation, Recipe};

/// Layer `i` takes the activations `i` to the activations `i + 1`, whose derivative is the deltas
/// `i`. The first activations are the inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    /// The next activations = biases + activations x weights. With an activation, dropout follows it.
    Forward { layer: usize, activation: Option<Activation> },
    /// The losses and the last deltas, from the logits and the labels.
    Loss,
    /// The deltas before = deltas x weights^T, times dropout's factor and the activation's slope.
    Backward { layer: usize, activation: Activation },
    /// Each layer's gradient = activations^T x deltas, summed within each shard and along the tree.
    Gradient,
}

/// A unit is dropped if its 16-bit draw is below `threshold`, and else multiplied by `factor`.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub threshold: u16,
    pub factor: f32,
    /// The share that is not dropped.
    pub kept: f32,
}

impl Network {
    pub fn passes(&self) -> impl Iterator<Item = Pass> + use<> {
        let (last, activation) = (self.layers.len() - 1, self.functions.activation);
        let forward =
            move |layer| Pass::Forward { layer, activation: (layer < last).then_some(activation) };
        let backward = (1..=last).rev().map(move |layer| Pass::Backward { layer, activation });
        (0..=last).map(forward).chain([Pass::Loss]).chain(backward).chain([Pass::Gradient])
    }
}

impl Dropout {
    /// Each layer takes a multiple of this many draws from a sample's stream.
    pub const DRAWN_TOGETHER: usize = 64;

    pub fn of(&Recipe { dropout: rate, .. }: &Recipe) -> Self {
        let (threshold, kept) = ((rate * 65_536.0) as u16, 1.0 - rate);
        Self { threshold, factor: (1.0 / kept) as f32, kept: kept as f32 }
    }
}
