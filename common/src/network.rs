//! A network's sizes, and where each parameter lies in the flat buffers.
//!
//! There are two orders. The *plain* order is the model file's: for each layer the weights as
//! (outputs, inputs), then the biases. The *packed* order is the kernels': each layer's outputs are
//! cut into panels, and a panel holds one row of whole lines per input, then the row of biases.
//! Padding is zero, has a zero gradient and so stays zero.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::data::PixelMap;
use crate::kernels::PANEL_LINES;
use crate::limits;
use crate::random::{Purpose, Random};
use crate::recipe::{Activation, Init, Output, Recipe, Sigma};
use crate::tensor::{Line, floats, floats_mut};

/// Rows of a panel in one tile. A tile's partial sums must stay in the second-level cache.
const TILE_ROWS: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub functions: Functions,
    pub(crate) layers: Vec<Layer>,
    pub(crate) tiles: Vec<Tile>,
}

/// What a network computes besides its weighted sums.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Functions {
    /// The inputs for the bytes 0 and 255.
    pub pixel_range: [f32; 2],
    /// Of the hidden layers.
    pub activation: Activation,
    pub output: Output,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layer {
    pub inputs: usize,
    pub outputs: usize,
    pub panels: Vec<Panel>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Panel {
    /// The line of the buffer at which it starts.
    pub offset: usize,
    /// The line of the layer's outputs at which it starts.
    pub column: usize,
    /// Lines per row.
    pub width: usize,
}

/// Some rows of a panel: the unit of parallel work on gradients and updates. In their order the
/// tiles make up the buffer. The row of biases is a tile of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tile {
    pub layer: usize,
    pub panel: Panel,
    pub rows: Range<usize>,
}

impl Network {
    /// `widths` lists the inputs, the hidden layers and the classes.
    pub fn new(widths: &[usize], functions: Functions) -> Result<Self> {
        ensure!(widths.len() >= 2, "a network needs at least one layer");
        let (hidden, limit) = (widths.len() - 2, limits::HIDDEN_LAYERS);
        ensure!(hidden <= limit, "{hidden} `hidden` layers are past the limit of {limit}");
        ensure!(
            (1..=limits::IMAGE_PIXELS).contains(&widths[0]),
            "a network must have from 1 to {} inputs, not {}",
            limits::IMAGE_PIXELS,
            widths[0]
        );
        for width in &widths[1..] {
            let limit = limits::LAYER_WIDTH;
            ensure!(
                (1..=limit).contains(width),
                "a `hidden` width must be from 1 to {limit}, not {width}"
            );
        }
        let parameters: usize = widths.windows(2).map(|pair| (pair[0] + 1) * pair[1]).sum();
        ensure!(
            parameters <= limits::PARAMETERS,
            "the network has {parameters} parameters, past the limit of {}",
            limits::PARAMETERS
        );

        let mut network = Network { functions, layers: Vec::new(), tiles: Vec::new() };
        for (index, pair) in widths.windows(2).enumerate() {
            let layer = Layer::new(pair[0], pair[1], network.lines());
            for &panel in &layer.panels {
                let weights = (0..layer.inputs).step_by(TILE_ROWS);
                let weights = weights.map(|row| row..layer.inputs.min(row + TILE_ROWS));
                let rows = weights.chain(std::iter::once(layer.inputs..layer.inputs + 1));
                network.tiles.extend(rows.map(|rows| Tile { layer: index, panel, rows }));
            }
            network.layers.push(layer);
        }
        Ok(network)
    }

    pub fn widths(&self) -> Vec<usize> {
        let outputs = self.layers.iter().map(|layer| layer.outputs);
        std::iter::once(self.layers[0].inputs).chain(outputs).collect()
    }

    /// The number of parameters, without padding.
    pub fn parameters(&self) -> usize {
        self.layers.iter().map(Layer::parameters).sum()
    }

    /// The length of a packed buffer.
    pub fn lines(&self) -> usize {
        self.tiles.last().map_or(0, |tile| tile.lines().end)
    }

    pub fn bytes(&self) -> usize {
        self.lines() * Line::BYTES
    }

    pub fn pack(&self, plain: &[f32]) -> Vec<Line> {
        assert_eq!(plain.len(), self.parameters());
        let mut packed = vec![Line::ZERO; self.lines()];
        let values = floats_mut(&mut packed);
        self.for_each_place(|from, to| values[to] = plain[from]);
        packed
    }

    pub fn unpack(&self, packed: &[Line]) -> Vec<f32> {
        assert_eq!(packed.len(), self.lines());
        let mut plain = vec![0.0; self.parameters()];
        self.for_each_place(|to, from| plain[to] = floats(packed)[from]);
        plain
    }

    /// Plain parameters. `uniform` is what PyTorch's `Linear` draws, and alone draws biases too.
    pub(crate) fn initialize(&self, recipe: &Recipe) -> Vec<f32> {
        let mut parameters = Vec::with_capacity(self.parameters());
        for (index, layer) in (0..).zip(&self.layers) {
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

    pub(crate) fn is_biases(&self, tile: &Tile) -> bool {
        tile.rows.start == self.layers[tile.layer].inputs
    }

    /// Cuts a packed buffer into its tiles.
    pub(crate) fn split<'a>(
        &self,
        mut packed: &'a mut [Line],
    ) -> impl Iterator<Item = &'a mut [Line]> {
        let next = move |tile: &Tile| packed.split_off_mut(..tile.lines().len());
        self.tiles.iter().map_while(next)
    }

    /// Calls `visit` with the plain and the packed index of every parameter.
    fn for_each_place(&self, mut visit: impl FnMut(usize, usize)) {
        let mut start = 0;
        for layer in &self.layers {
            let biases = start + layer.inputs * layer.outputs;
            for panel in &layer.panels {
                let (first, width) = (panel.column * Line::FLOATS, panel.width * Line::FLOATS);
                for output in first..layer.outputs.min(first + width) {
                    let top = panel.offset * Line::FLOATS + output - first;
                    for input in 0..layer.inputs {
                        visit(start + output * layer.inputs + input, top + input * width);
                    }
                    visit(biases + output, top + layer.inputs * width);
                }
            }
            start += layer.parameters();
        }
    }
}

impl Functions {
    pub fn of(recipe: &Recipe) -> Self {
        let Recipe { pixel_range, activation, output, .. } = *recipe;
        Self { pixel_range: pixel_range.map(|end| end as f32), activation, output }
    }

    pub fn pixel_map(self) -> PixelMap {
        let [black, white] = self.pixel_range;
        PixelMap { scale: (white - black) / 255.0, offset: black }
    }
}

impl Layer {
    /// A layer whose panels start at line `offset` and are about equally wide.
    pub fn new(inputs: usize, outputs: usize, offset: usize) -> Self {
        let lines = Line::count(outputs);
        let count = lines.div_ceil(PANEL_LINES);
        let panel = |index| {
            let (column, end) = (lines * index / count, lines * (index + 1) / count);
            Panel { offset: offset + column * (inputs + 1), column, width: end - column }
        };
        Self { inputs, outputs, panels: (0..count).map(panel).collect() }
    }

    pub fn parameters(&self) -> usize {
        (self.inputs + 1) * self.outputs
    }

    pub fn lines(&self) -> usize {
        (self.inputs + 1) * Line::count(self.outputs)
    }
}

impl Panel {
    /// The line of the buffer at which a row starts.
    pub fn row(&self, row: usize) -> usize {
        self.offset + row * self.width
    }
}

impl Tile {
    pub fn lines(&self) -> Range<usize> {
        self.panel.row(self.rows.start)..self.panel.row(self.rows.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_loses_nothing_and_tiles_make_up_the_buffer() {
        for widths in [&[1, 1][..], &[784, 100, 10], &[129, 113, 300, 17, 62]] {
            let network = Network::new(widths, Functions::of(&Recipe::default())).unwrap();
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
                Network::new(&widths, Functions::of(&Recipe::default()))
                    .unwrap_err()
                    .to_string()
                    .contains(message),
                "{message}"
            );
        }
    }
}
