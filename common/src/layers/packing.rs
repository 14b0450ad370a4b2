//! Where a layer's weights and biases lie in the flat buffers of parameters, gradients and moments.
//!
//! There are two orders. The *plain* order is the model file's: the weights as (outputs, inputs),
//! then the biases. The *packed* order is the kernels': the outputs are cut into panels, each with
//! one row of whole lines per input, then the row of biases. Padding is zero and stays zero.
//!
//! A convolution's inputs are a patch: channel by channel in the plain order, and position by
//! position in the packed one. Batch normalization has one input, and then its running statistics.

use std::ops::Range;

use crate::kernels::PANEL_LINES;
use crate::tensor::Line;

/// Rows of a panel in one tile. A tile's partial sums must stay in the second-level cache.
const TILE_ROWS: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Packing {
    pub inputs: usize,
    pub outputs: usize,
    /// The positions in a convolution's kernel. Other layers have 1.
    pub taps: usize,
    /// The rows after the biases.
    pub statistics: usize,
    pub panels: Vec<Panel>,
}

/// The weights and biases of as many outputs as one product computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Panel {
    /// The line of the buffer at which the panel starts.
    pub offset: usize,
    /// Its first output, counted in lines.
    pub column: usize,
    /// Lines per row.
    pub width: usize,
}

/// Some rows of a panel's weights, its biases or its statistics: the unit of work for gradients and updates.
#[derive(Clone, Debug, PartialEq)]
pub struct Tile {
    /// An index into the network's layers.
    pub layer: usize,
    pub panel: Panel,
    pub rows: Range<usize>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Weights,
    Biases,
    /// Running means of what the samples give. They bypass the optimizer.
    Statistics,
}

impl Packing {
    /// The panels start at line `offset` and are about equally wide.
    pub fn new(inputs: usize, outputs: usize, offset: usize) -> Self {
        let lines = Line::count(outputs);
        let count = lines.div_ceil(PANEL_LINES);
        let panel = |index| {
            let (column, end) = (lines * index / count, lines * (index + 1) / count);
            Panel { offset: offset + column * (inputs + 1), column, width: end - column }
        };
        Self { inputs, outputs, taps: 1, statistics: 0, panels: (0..count).map(panel).collect() }
    }

    /// With the statistics.
    pub fn parameters(&self) -> usize {
        self.rows() * self.outputs
    }

    /// The layer's part of a buffer.
    pub fn lines(&self) -> Range<usize> {
        let first = self.panels[0].offset;
        first..first + self.rows() * Line::count(self.outputs)
    }

    /// The tiles that make up the layer's part of a buffer, in order.
    pub fn tiles(&self, layer: usize) -> impl Iterator<Item = Tile> {
        let inputs = self.inputs;
        self.panels.iter().flat_map(move |&panel| {
            let weights = (0..inputs).step_by(TILE_ROWS);
            let weights = weights.map(move |row| (Role::Weights, row..inputs.min(row + TILE_ROWS)));
            let rest =
                [(Role::Biases, inputs..inputs + 1), (Role::Statistics, inputs + 1..self.rows())];
            let parts = weights.chain(rest).filter(|(_, rows)| !rows.is_empty());
            parts.map(move |(role, rows)| Tile { layer, panel, rows, role })
        })
    }

    /// Calls `visit` with each parameter's plain index in the layer and packed index in the buffer.
    pub fn for_each_index(&self, mut visit: impl FnMut(usize, usize)) {
        let channels = self.inputs / self.taps;
        for panel in &self.panels {
            let (first, width) = (panel.column * Line::FLOATS, panel.width * Line::FLOATS);
            for output in first..self.outputs.min(first + width) {
                let top = panel.offset * Line::FLOATS + output - first;
                for tap in 0..self.taps {
                    for channel in 0..channels {
                        let (input, row) = (channel * self.taps + tap, tap * channels + channel);
                        visit(output * self.inputs + input, top + row * width);
                    }
                }
                for row in self.inputs..self.rows() {
                    visit(row * self.outputs + output, top + row * width);
                }
            }
        }
    }

    fn rows(&self) -> usize {
        self.inputs + 1 + self.statistics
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

/// Cuts ascending, disjoint ranges of lines out of a buffer. An empty buffer gives none.
pub fn split_lines(
    mut rest: &mut [Line],
    ranges: impl Iterator<Item = Range<usize>>,
) -> impl Iterator<Item = &mut [Line]> {
    let mut end = 0;
    ranges.map_while(move |lines| {
        rest.split_off_mut(..lines.start - std::mem::replace(&mut end, lines.end))?;
        rest.split_off_mut(..lines.len())
    })
}
