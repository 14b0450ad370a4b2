//! The random parameters that training starts from.

use super::recipe::{Init, Recipe, Sigma};
use crate::layers::layer::Layer;
use crate::model::network::Network;
use crate::random::{Purpose, Random};

/// In plain order. `uniform` is what PyTorch's layers draw; the others leave the biases at zero.
pub fn initial_parameters(network: &Network, recipe: &Recipe) -> Vec<f32> {
    let mut parameters = Vec::with_capacity(network.parameters());
    let layers = network.layers().iter().filter_map(|layer| Some((layer, layer.packing()?)));
    for (index, (kind, layer)) in (0..).zip(layers) {
        if let Layer::BatchNorm(layer) = kind {
            parameters.extend(layer.initial_parameters());
            continue;
        }
        let mut random = Random::new(recipe.seed, Purpose::Weights, 0, index);
        let size = match recipe.init_sigma {
            Sigma::ByInputs => 1.0 / (layer.inputs as f32).sqrt(),
            Sigma::ByOutputs => 1.0 / ((layer.outputs * layer.taps) as f32).sqrt(),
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
