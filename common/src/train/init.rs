//! The random parameters that training starts from.

use super::recipe::{Init, Recipe, Sigma};
use crate::model::network::Network;
use crate::random::{Purpose, Random};

/// In plain order. `uniform` is what PyTorch's `Linear` draws; the others leave the biases at zero.
pub fn initial_parameters(network: &Network, recipe: &Recipe) -> Vec<f32> {
    let mut parameters = Vec::with_capacity(network.parameters());
    for (index, layer) in (0..).zip(network.packings()) {
        let mut random = Random::new(recipe.seed, Purpose::Weights, 0, index);
        let size = match recipe.init_sigma {
            Sigma::ByInputs => 1.0 / (layer.inputs as f32).sqrt(),
            Sigma::ByOutputs => 1.0 / (layer.outputs as f32).sqrt(),
            Sigma::Fixed(sigma) => sigma as f32,
        };
        let draw = || match recipe.init {
            Init::Uniform => random.symmetric(size),
            Init::Normal => random.normal() * size,
            Init::TruncatedNormal => loop {
                if let value @ -2.0..=2.0 = random.normal() {
                    break value * size;
                }
            },
            Init::Zeros => 0.0,
        };
        let rows = layer.inputs + usize::from(recipe.biases && recipe.init == Init::Uniform);
        let draws = std::iter::repeat_with(draw).take(rows * layer.outputs);
        parameters.extend(draws.chain(std::iter::repeat(0.0)).take(layer.parameters()));
    }
    parameters
}
