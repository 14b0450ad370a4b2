//! A network: its list of layers, and where their named parameters lie in one flat buffer.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::builder::{Builder, Stage};
use crate::data::image::{PixelMap, Shape};
use crate::kernels::{Kernels, MASK_BITS};
use crate::layers::block::{Block, Form};
use crate::layers::layer::Layer;
use crate::layers::output::Output;
use crate::layers::packing::{Packing, Tile};
use crate::layers::spec::LayerSpec;
use crate::limits;
use crate::tensor::{Line, floats, floats_mut};

/// The samples in a block of a network that has maps. Small blocks let several threads share one
/// shard. A convolution sums its gradient block by block, so changing this changes fingerprints.
const MAP_BLOCK_ROWS: usize = 16;

/// Writing a value to memory and reading it again takes about as long as so many multiply-adds.
const VALUE_COST: u64 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub functions: Functions,
    image: Shape,
    stages: Vec<Stage>,
    layers: Vec<Layer>,
    /// Of a block's matrices.
    forms: Vec<Form>,
    saved_lines: usize,
    /// In this order they make up a packed buffer.
    pub(crate) tiles: Vec<Tile>,
}

/// What a network does before its first layer and after its last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Functions {
    /// The inputs for the bytes 0 and 255.
    pub pixel_range: [f32; 2],
    pub output: Output,
}

impl Network {
    /// These layers, and then a dense one with an output for each class.
    pub fn new(
        image: Shape,
        layers: &[LayerSpec],
        classes: usize,
        functions: Functions,
    ) -> Result<Self> {
        image.check(1)?;
        let is_product =
            |spec: &&LayerSpec| matches!(spec, LayerSpec::Dense(_) | LayerSpec::Convolution { .. });
        let (hidden, limit) = (layers.iter().filter(is_product).count(), limits::HIDDEN_LAYERS);
        ensure!(hidden <= limit, "{hidden} hidden layers are past the limit of {limit}");
        let (count, limit) = (layers.len(), limits::LAYERS);
        ensure!(count <= limit, "{count} `layers` are past the limit of {limit}");
        let specs = [layers, &[LayerSpec::Dense(classes)]].concat();
        let Builder { stages, layers, forms, saved_lines, .. } =
            Builder::build(image, &specs, is_perceptron(layers))?;
        let packings =
            layers.iter().enumerate().filter_map(|(i, layer)| Some((i, layer.packing()?)));
        let tiles = packings.flat_map(|(index, packing)| packing.tiles(index)).collect();
        Ok(Self { functions, image, stages, layers, forms, saved_lines, tiles })
    }

    /// The same network as a model file has it, which does not record what acts only in training.
    pub(crate) fn without_dropout(&self) -> Self {
        let specs = LayerSpec::without_dropout(&self.specs());
        Self::new(self.image, &specs, self.classes(), self.functions).expect("it only gets smaller")
    }

    /// The size of its inputs.
    pub fn image(&self) -> Shape {
        self.image
    }

    pub fn classes(&self) -> usize {
        self.forms[self.forms.len() - 1].shape().channels
    }

    /// From the inputs to the logits. [`Functions::output`] turns those into probabilities.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// The layers that it was made of: all but the last.
    pub fn specs(&self) -> Vec<LayerSpec> {
        self.stages[..self.stages.len() - 1].iter().map(|stage| stage.spec).collect()
    }

    /// What runs. Some stages share a layer, and some need one before them that moves values.
    pub(crate) fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The work of one sample's forward pass. In a multilayer perceptron it equals the parameters.
    pub fn multiply_adds(&self) -> u64 {
        self.stages.iter().map(|stage| stage.multiply_adds).sum()
    }

    /// An estimate of what a sample costs, in multiply-adds. On maps the other layers count too.
    pub fn work(&self) -> u64 {
        let values = if self.has_maps() { self.sample_lines() * Line::FLOATS } else { 0 };
        self.multiply_adds() + VALUE_COST * values as u64
    }

    /// Whether `hidden` could describe it, dropout aside. Such a network takes an image's pixels as
    /// they are stored, and any other takes them channel by channel, as PyTorch does.
    pub fn is_perceptron(&self) -> bool {
        is_perceptron(&self.specs())
    }

    /// Whether it computes on maps, as convolutions do.
    pub(crate) fn has_maps(&self) -> bool {
        self.forms.iter().any(|form| matches!(form, Form::Map(_)))
    }

    pub(crate) fn has_dropout(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer, Layer::Dropout(_)))
    }

    /// The size of the parameters of its *trunk*: the first layers of a network with maps, which do
    /// much of the work with at most a quarter of the parameters. While they are computed, the rest of
    /// the model can be on its way over a link. It is 0 if there is no trunk.
    pub fn trunk_lines(&self) -> usize {
        let starts = self.packings().map(|packing| packing.lines().start);
        starts.filter(|start| self.has_maps() && 4 * start <= self.lines()).max().unwrap_or(0)
    }

    pub(crate) fn trunk_layers(&self) -> usize {
        let after_trunk = self.trunk_lines()..self.lines();
        self.tiles[self.tiles_in(&after_trunk).start].layer
    }

    /// The most samples in a block.
    pub(crate) fn block_rows(&self) -> usize {
        if self.has_maps() { MAP_BLOCK_ROWS } else { MASK_BITS }
    }

    pub(crate) fn training_block(&self, capacity: usize) -> Block {
        Block::for_training(&self.forms, self.layers.len(), capacity)
    }

    pub(crate) fn evaluation_block(&self, capacity: usize) -> Block {
        Block::for_evaluation(&self.forms, self.layers.len(), capacity)
    }

    /// One sample's activations and deltas in training, with what the layers save.
    pub(crate) fn sample_lines(&self) -> usize {
        let lines: usize = self.forms.iter().map(|form| form.lines()).sum();
        2 * lines - self.forms[0].lines() + self.saved_lines
    }

    /// The gradients that each block keeps.
    pub(crate) fn block_gradient_lines(&self) -> usize {
        let layers = self.layers.iter().filter(|layer| !matches!(layer, Layer::Dense(_)));
        layers.filter_map(Layer::packing).map(|packing| packing.lines().len()).sum()
    }

    /// The name and shape of each tensor of parameters, in plain order: the model file's.
    pub fn parameter_shapes(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let layers = self.layers.iter().filter(|layer| layer.packing().is_some());
        layers.enumerate().flat_map(|(number, layer)| {
            let shapes = layer.parameter_shapes().into_iter();
            shapes.map(move |(name, shape)| (format!("layers.{number}.{name}"), shape))
        })
    }

    /// The number of parameters and running statistics, without padding.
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

    fn packings(&self) -> impl Iterator<Item = &Packing> {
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

fn is_perceptron(layers: &[LayerSpec]) -> bool {
    LayerSpec::as_perceptron(&LayerSpec::without_dropout(layers)).is_some()
}

/// A multilayer perceptron as its widths, such as `784-100-10`, and any other network as its sizes.
impl std::fmt::Display for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_dense = |stage: &&Stage| matches!(stage.spec, LayerSpec::Dense(_));
        if !self.is_perceptron() {
            return write!(f, "{} layers with {} parameters", self.stages.len(), self.parameters());
        }
        write!(f, "{}", self.image.pixels())?;
        self.stages.iter().filter(is_dense).try_for_each(|stage| write!(f, "-{}", stage.output))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layers are separated by semicolons.
    fn network(image: &str, layers: &str, classes: usize) -> Result<Network> {
        let layers: Vec<_> =
            layers.split_terminator(';').map(|text| text.parse().unwrap()).collect();
        let functions = Functions { pixel_range: [0.0, 1.0], output: Output::Softmax };
        Network::new(image.parse().unwrap(), &layers, classes, functions)
    }

    #[test]
    fn layers_have_pytorchs_shapes_and_names() {
        let layers =
            "conv(6, (3, 5), stride=2, padding=1); relu; max_pool(2); batch_norm; dense(4)";
        let network = network("11x20x3", layers, 3).unwrap();
        let outputs: Vec<_> =
            network.stages().iter().map(|stage| stage.output.to_string()).collect();
        assert_eq!(outputs, ["6 x 6 x 9", "6 x 6 x 9", "6 x 3 x 4", "6 x 3 x 4", "4", "3"]);
        assert_eq!(network.multiply_adds(), 54 * 46 * 6 + 73 * 4 + 5 * 3);
        let shapes: Vec<_> =
            network.parameter_shapes().map(|(name, shape)| format!("{name} {shape:?}")).collect();
        assert_eq!(
            shapes,
            [
                "layers.0.weight [6, 3, 3, 5]",
                "layers.0.bias [6]",
                "layers.1.weight [6]",
                "layers.1.bias [6]",
                "layers.1.running_mean [6]",
                "layers.1.running_var [6]",
                "layers.2.weight [4, 72]",
                "layers.2.bias [4]",
                "layers.3.weight [3, 4]",
                "layers.3.bias [3]"
            ]
        );
    }

    #[test]
    fn packing_loses_nothing_and_tiles_make_up_the_buffer() {
        for (image, layers, classes) in [
            ("1x1", "", 1),
            ("28x28", "dense(100)", 10),
            ("3x43", "dense(113); dense(300); dense(17)", 62),
            ("6x7x3", "conv(37, 3); batch_norm; conv(130, (3, 4)); batch_norm", 5),
        ] {
            let network = network(image, layers, classes).unwrap();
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
    fn a_list_that_cannot_work_is_refused_with_the_layer_and_the_shapes() {
        let huge = "conv(65536, 1, padding=65536)";
        for (layers, message) in [
            (
                "conv(8, 5); max_pool(4); conv(8, 7)",
                "layer 3, conv(8, 7), cannot take 8 x 6 x 6 values: its kernel of 7 x 7 is larger",
            ),
            ("conv(8, 31, padding=1)", "larger than their 30 x 30 with the padding"),
            ("dense(9); conv(8, 1)", "layer 2, conv(8, 1), cannot take 9 values: a dense layer"),
            ("dense(9); relu; global_max_pool", "before every dense layer"),
            ("dense(20000); dense(20000)", "parameters, past the limit of 100000000"),
            ("conv(20000, 1)", "the last layer, dense(10), cannot take 20000 x 28 x 28 values"),
            (huge, "activations, past the limit"),
            ("conv(1, 65536, padding=65536)", "under its kernel are past the limit"),
            (&"dense(2);".repeat(65), "past the limit of 64"),
            (&"relu;".repeat(400), "past the limit of 320"),
        ] {
            let error = format!("{:#}", network("28x28", layers, 10).unwrap_err());
            assert!(error.contains(message), "{error}");
        }
    }
}
