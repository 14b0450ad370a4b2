//! A network: its list of layers, and where their named parameters lie in one flat buffer.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::image::PixelMap;
use crate::kernels::Kernels;
use crate::layers::activation::{Activation, ActivationLayer};
use crate::layers::dense::Dense;
use crate::layers::dropout::Dropout;
use crate::layers::layer::Layer;
use crate::layers::output::Output;
use crate::layers::packing::{Packing, Tile};
use crate::limits;
use crate::tensor::{Line, floats, floats_mut};

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub functions: Functions,
    inputs: usize,
    layers: Vec<Layer>,
    /// In this order they make up a packed buffer.
    pub(crate) tiles: Vec<Tile>,
}

/// What the weights alone do not say: how inputs are scaled, and which functions follow the layers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Functions {
    /// The inputs for the bytes 0 and 255.
    pub pixel_range: [f32; 2],
    pub activation: Activation,
    pub output: Output,
}

impl Network {
    /// A multilayer perceptron. `widths` lists the inputs, the hidden layers and the classes.
    pub fn new(widths: &[usize], functions: Functions) -> Result<Self> {
        Self::with_dropout(widths, functions, 0.0)
    }

    /// The same with a dropout layer after each activation, unless `rate` is 0.
    pub(crate) fn with_dropout(widths: &[usize], functions: Functions, rate: f64) -> Result<Self> {
        check_limits(widths)?;
        let mut network = Self { functions, inputs: widths[0], layers: vec![], tiles: vec![] };
        for (matrix, pair) in widths.windows(2).enumerate() {
            if matrix > 0 {
                let (function, kept_share) = (functions.activation, (1.0 - rate) as f32);
                network.push(Layer::Activation(ActivationLayer { function, matrix, kept_share }));
                if rate > 0.0 {
                    network.push(Layer::Dropout(Dropout { rate, matrix }));
                }
            }
            network.push(Layer::Dense(Dense::new(matrix, pair[0], pair[1], network.lines())));
        }
        Ok(network)
    }

    fn push(&mut self, layer: Layer) {
        let index = self.layers.len();
        self.tiles.extend(layer.packing().into_iter().flat_map(|packing| packing.tiles(index)));
        self.layers.push(layer);
    }

    /// From the inputs to the logits. [`Functions::output`] turns those into probabilities.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The name and shape of each tensor of parameters, in plain order: the model file's.
    pub(crate) fn parameter_shapes(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let layers = self.layers.iter().filter(|layer| layer.packing().is_some());
        layers.enumerate().flat_map(|(number, layer)| {
            let shapes = layer.parameter_shapes().into_iter();
            shapes.map(move |(name, shape)| (format!("layers.{number}.{name}"), shape))
        })
    }

    /// The width of the inputs, then that of each layer that does not work in place.
    pub fn widths(&self) -> Vec<usize> {
        let outputs = self.layers.iter().filter_map(Layer::output_width);
        [self.inputs].into_iter().chain(outputs).collect()
    }

    /// The number of parameters, without padding.
    pub fn parameters(&self) -> usize {
        self.packings().map(Packing::parameters).sum()
    }

    /// Cuts a packed buffer between tiles, into at most `count` ranges of about equal length.
    pub fn cut(&self, count: usize) -> Vec<Range<usize>> {
        let place = |tile: &Tile| tile.lines().start * count / self.lines();
        let groups = self.tiles.chunk_by(|a, b| place(a) == place(b));
        groups.map(|tiles| tiles[0].lines().start..tiles[tiles.len() - 1].lines().end).collect()
    }

    /// The indices of the tiles that overlap these lines.
    pub(crate) fn tiles_in(&self, lines: &Range<usize>) -> Range<usize> {
        let first = self.tiles.partition_point(|tile| tile.lines().end <= lines.start);
        first..self.tiles.partition_point(|tile| tile.lines().start < lines.end)
    }

    /// The size of what [`Network::prepare`] writes.
    pub fn prepared_lines(&self) -> usize {
        self.layers.iter().map(Layer::prepared_lines).sum()
    }

    /// Derives what the backward pass reads from the parameters, for one layer after another.
    /// `prepared` must be zero, or have been written by an earlier call.
    pub fn prepare(&self, kernels: Kernels, parameters: &[Line], mut prepared: &mut [Line]) {
        for layer in &self.layers {
            let own;
            (own, prepared) = prepared.split_at_mut(layer.prepared_lines());
            layer.prepare(kernels, parameters, own);
        }
    }

    /// The length of a packed buffer.
    pub fn lines(&self) -> usize {
        self.tiles.last().map_or(0, |tile| tile.lines().end)
    }

    pub fn bytes(&self) -> usize {
        self.lines() * Line::BYTES
    }

    /// Reorders parameters from the model file's plain order into the kernels' packed order.
    pub fn pack(&self, plain: &[f32]) -> Vec<Line> {
        assert_eq!(plain.len(), self.parameters());
        let mut packed = vec![Line::ZERO; self.lines()];
        let values = floats_mut(&mut packed);
        self.for_each_index(|from, to| values[to] = plain[from]);
        packed
    }

    pub fn unpack(&self, packed: &[Line]) -> Vec<f32> {
        assert_eq!(packed.len(), self.lines());
        let mut plain = vec![0.0; self.parameters()];
        self.for_each_index(|to, from| plain[to] = floats(packed)[from]);
        plain
    }

    pub(crate) fn packings(&self) -> impl Iterator<Item = &Packing> {
        self.layers.iter().filter_map(Layer::packing)
    }

    /// Calls `visit` with the plain and the packed index of every parameter.
    fn for_each_index(&self, mut visit: impl FnMut(usize, usize)) {
        let mut start = 0;
        for packing in self.packings() {
            packing.for_each_index(|plain, packed| visit(start + plain, packed));
            start += packing.parameters();
        }
    }
}

impl Functions {
    pub fn pixel_map(self) -> PixelMap {
        let [black, white] = self.pixel_range;
        PixelMap { scale: (white - black) / 255.0, offset: black }
    }
}

fn check_limits(widths: &[usize]) -> Result<()> {
    ensure!(widths.len() >= 2, "a network needs at least one layer");
    let (hidden, limit) = (widths.len() - 2, limits::HIDDEN_LAYERS);
    ensure!(hidden <= limit, "{hidden} `hidden` layers are past the limit of {limit}");
    let (inputs, limit) = (widths[0], limits::IMAGE_PIXELS);
    let is_allowed = (1..=limit).contains(&inputs);
    ensure!(is_allowed, "a network must have from 1 to {limit} inputs, not {inputs}");
    let limit = limits::LAYER_WIDTH;
    for width in &widths[1..] {
        let is_allowed = (1..=limit).contains(width);
        ensure!(is_allowed, "a `hidden` width must be from 1 to {limit}, not {width}");
    }
    let count: usize = widths.windows(2).map(|pair| (pair[0] + 1) * pair[1]).sum();
    let limit = limits::PARAMETERS;
    ensure!(count <= limit, "the network has {count} parameters, past the limit of {limit}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUNCTIONS: Functions = Functions {
        pixel_range: [0.0, 1.0],
        activation: Activation::Tanh,
        output: Output::Softmax,
    };

    #[test]
    fn widths_become_layers_with_named_parameters() {
        let network = Network::with_dropout(&[5, 4, 3], FUNCTIONS, 0.25).unwrap();
        assert!(matches!(
            network.layers(),
            [
                Layer::Dense(_),
                Layer::Activation(ActivationLayer { function: Activation::Tanh, .. }),
                Layer::Dropout(Dropout { rate: 0.25, .. }),
                Layer::Dense(_),
            ]
        ));
        let shapes: Vec<_> =
            network.parameter_shapes().map(|(name, shape)| format!("{name} {shape:?}")).collect();
        assert_eq!(
            shapes,
            [
                "layers.0.weight [4, 5]",
                "layers.0.bias [4]",
                "layers.1.weight [3, 4]",
                "layers.1.bias [3]"
            ]
        );
    }

    #[test]
    fn packing_loses_nothing_and_tiles_make_up_the_buffer() {
        for widths in [&[1, 1][..], &[784, 100, 10], &[129, 113, 300, 17, 62]] {
            let network = Network::new(widths, FUNCTIONS).unwrap();
            let plain: Vec<f32> = (1..=network.parameters()).map(|i| i as f32).collect();
            let packed = network.pack(&plain);
            assert_eq!(network.unpack(&packed), plain);
            assert_eq!(floats(&packed).iter().filter(|&&v| v != 0.0).count(), plain.len());
            let end = network.tiles.iter().fold(0, |end, tile| {
                assert_eq!(tile.lines().start, end);
                tile.lines().end
            });
            assert_eq!(end, packed.len());
        }
    }

    #[test]
    fn sizes_past_the_limits_are_refused() {
        for (widths, message) in [
            (vec![784, 0, 10], "from 1 to 65536"),
            (vec![784, usize::MAX, 10], "from 1 to 65536"),
            (vec![784, 20000, 20000, 10], "past the limit of 100000000"),
            (vec![2; 67], "past the limit of 64"),
        ] {
            assert!(
                Network::new(&widths, FUNCTIONS).unwrap_err().to_string().contains(message),
                "{message}"
            );
        }
    }
}
