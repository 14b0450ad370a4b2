//! Turns the network's passes into launches, each with the shape of tile that is fastest for it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use cudarc::driver::CudaGraph;
use lockstep_common::recipe::{self, Activation, Output};
use lockstep_common::{Dropout, Line, Pass, Plan, Purpose, Targets, Update};

use crate::arguments::{
    Address, Draw, Draws, Gradient, Layer, Loss, Matrix, PARTS, Part, Repack, Rows, Sample,
    Transpose, item,
};
use crate::device::{Device, Tile};
use crate::memory::{LayerMemory, Memory, address, padded};

/// A job on a device.
pub(crate) struct Site {
    pub device: Device,
    pub plan: Plan,
    pub memory: Memory,
}

/// What a step is taken on, and what for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Goal {
    pub shards: u32,
    /// Where the gradient goes, laid out as the parameters are. `None` applies it.
    pub gradient: Option<Address>,
}

pub(crate) struct Program {
    goal: Goal,
    /// The loss has no tile.
    passes: Vec<(Pass, Option<Tile>)>,
    /// By their number of steps.
    runs: HashMap<usize, CudaGraph>,
}

/// The arguments of one pass.
enum Launch {
    Layer(Layer),
    Loss(Loss),
    Gradient(Box<Gradient>, Vec<Part>),
}

impl Goal {
    pub fn steps(shards: u32) -> Self {
        Self { shards, gradient: None }
    }
}

impl Program {
    /// Times the tiles on whatever the buffers hold, which spoils the state.
    pub fn new(site: &Site, goal: Goal) -> Result<Self> {
        let tune = |pass| Ok((pass, site.fastest_tile(&site.arguments(pass, goal, 0))?));
        let passes = site.plan.network.passes().map(tune).collect::<Result<_>>()?;
        Ok(Self { goal, passes, runs: HashMap::new() })
    }

    /// Queues so many steps, on the samples and updates that the memory has been given.
    pub fn run(&mut self, site: &Site, steps: usize) -> Result<()> {
        let graph = match self.runs.entry(steps) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(site.device.record(|| {
                site.make_inputs((steps - 1) * site.memory.step_rows + site.rows(self.goal))?;
                for step in 0..steps {
                    for (pass, tile) in &self.passes {
                        site.launch(&site.arguments(*pass, self.goal, step), tile.as_ref())?;
                    }
                }
                Ok(())
            })?),
        };
        Ok(graph.launch()?)
    }
}

impl Site {
    /// Replaces the first lines of the state with these packed ones.
    pub fn unpack(&self, packed: Address, lines: usize) -> Result<()> {
        self.repack(packed, self.memory.state, lines, false)?;
        let mut layers = self.memory.layers[1..].iter();
        layers.try_for_each(|layer| self.transpose(layer.weights, layer.inputs))
    }

    pub fn pack(&self, whole_rows: Address, packed: Address, lines: usize) -> Result<()> {
        self.repack(packed, whole_rows, lines, true)
    }

    fn repack(
        &self,
        packed: Address,
        whole_rows: Address,
        lines: usize,
        is_packing: bool,
    ) -> Result<()> {
        let repack = Repack {
            packed,
            whole_rows,
            places: self.memory.places,
            parameter_lines: self.plan.network.lines() as u32,
            lines: lines as u32,
            is_packing: is_packing.into(),
        };
        let kernel = &self.device.kernels.repack;
        self.device.launch(kernel, (4 * lines).div_ceil(kernel.threads), repack)
    }

    fn transpose(&self, matrix: Matrix, rows: usize) -> Result<()> {
        let blocks = rows.div_ceil(32) * matrix.straight.width.div_ceil(32) as usize;
        self.device.launch(
            &self.device.kernels.transpose,
            blocks,
            Transpose { matrix, rows: rows as u64 },
        )
    }

    fn make_inputs(&self, rows: usize) -> Result<()> {
        let Self { device, memory, plan } = self;
        let purposes =
            [(Purpose::Augment, memory.making.draws), (Purpose::Dropout, memory.dropout)];
        for (purpose, draws) in purposes.into_iter().filter(|(_, draws)| draws.words != 0) {
            let (samples, seed) = (memory.making.samples, plan.recipe.seed);
            let draw = Draw { samples, draws, count: rows as u64, seed, purpose: purpose as u64 };
            let threads = rows * draws.words_per_sample as usize / 16;
            device.launch(
                &device.kernels.draw,
                threads.div_ceil(device.kernels.draw.threads),
                draw,
            )?;
        }
        device.launch(&device.kernels.inputs, rows, memory.making)?;
        self.transpose(memory.inputs, rows)
    }

    fn rows(&self, goal: Goal) -> usize {
        padded(goal.shards as usize * self.plan.shard_rows())
    }

    /// `step` is counted from the start of the run.
    fn arguments(&self, pass: Pass, goal: Goal, step: usize) -> Launch {
        let (memory, recipe, layers) = (&self.memory, &self.plan.recipe, &self.memory.layers);
        let (first_row, rows) = (step * memory.step_rows, self.rows(goal));
        let inputs_of = |layer: usize| match layer {
            0 => memory.inputs.rows(first_row, rows),
            _ => layers[layer - 1].activations.rows(0, rows),
        };
        let after_hidden = |layer: &LayerMemory, activation| {
            let (Draws { words, words_per_sample }, dropout) =
                (memory.dropout, Dropout::of(recipe));
            let first_word = first_row * words_per_sample as usize + layer.dropout_word;
            Layer {
                activation: match activation {
                    Activation::Relu => 1,
                    Activation::Sigmoid => 2,
                    Activation::Tanh => 3,
                },
                dropout: Draws { words: item::<u32>(words, first_word), words_per_sample },
                dropout_threshold: dropout.threshold.into(),
                dropout_factor: dropout.factor,
                kept: dropout.kept,
                ..Layer::default()
            }
        };
        let (losses, has_diverged) = memory.results_at(step);
        match pass {
            Pass::Forward { layer, activation } => {
                let own = &layers[layer];
                Launch::Layer(Layer {
                    inputs: inputs_of(layer).transposed,
                    weights: own.weights.straight,
                    biases: own.weights.straight.below(own.inputs).data,
                    outputs: own.activations,
                    depth: own.inputs as u32,
                    ..activation.map(|activation| after_hidden(own, activation)).unwrap_or_default()
                })
            }
            Pass::Loss => {
                let last = &layers[layers.len() - 1];
                let Targets { on_each, on_label } = Targets::new(recipe, last.outputs);
                Launch::Loss(Loss {
                    samples: item::<Sample>(memory.making.samples, first_row),
                    logits: last.activations.straight,
                    deltas: last.deltas.rows(0, rows),
                    losses,
                    classes: last.outputs as u32,
                    is_softmax: (recipe.output == Output::Softmax).into(),
                    is_cross_entropy: (recipe.loss == recipe::Loss::CrossEntropy).into(),
                    on_each,
                    on_label,
                    padding: 0,
                })
            }
            Pass::Backward { layer, activation } => {
                let (before, own) = (&layers[layer - 1], &layers[layer]);
                Launch::Layer(Layer {
                    inputs: own.deltas.rows(0, rows).transposed,
                    weights: own.weights.transposed,
                    activations: before.activations.straight.data,
                    outputs: before.deltas,
                    depth: own.outputs as u32,
                    ..after_hidden(before, activation)
                })
            }
            Pass::Gradient => {
                let update = item::<Update>(address(&memory.updates), step);
                let gradient = Gradient {
                    update: if goal.gradient.is_none() { update } else { 0 },
                    has_diverged,
                    moment_stride: (self.plan.network.lines() * Line::FLOATS) as u64,
                    shards: goal.shards,
                    shard_rows: self.plan.shard_rows() as u32,
                    ..Gradient::default()
                };
                Launch::Gradient(
                    gradient.into(),
                    self.parts(goal, |layer| inputs_of(layer).straight),
                )
            }
        }
    }

    /// The weights come first, so that the biases' short blocks fill the gaps at the end.
    fn parts(&self, goal: Goal, inputs_of: impl Fn(usize) -> Rows) -> Vec<Part> {
        let (mut parts, mut biases) = (Vec::new(), Vec::new());
        for (index, layer) in self.memory.layers.iter().enumerate() {
            let mut values = layer.weights;
            if let Some(gradient) = goal.gradient {
                values.straight.data = gradient + (values.straight.data - self.memory.state);
            }
            let (deltas, height) = (layer.deltas.straight, layer.inputs as u32);
            parts.push(Part { inputs: inputs_of(index), deltas, values, height, end: 0 });
            if self.plan.recipe.biases || goal.gradient.is_some() {
                let values =
                    Matrix { straight: values.straight.below(layer.inputs), ..Matrix::default() };
                biases.push(Part { inputs: self.memory.ones, deltas, values, height: 1, end: 0 });
            }
        }
        [parts, biases].concat()
    }

    fn launch(&self, launch: &Launch, tile: Option<&Tile>) -> Result<()> {
        let device = &self.device;
        match (launch, tile) {
            (Launch::Loss(loss), _) => {
                device.launch(&device.kernels.loss, loss.deltas.transposed.width as usize, *loss)
            }
            (Launch::Layer(layer), Some(tile)) => {
                device.launch(&tile.kernel, launch.blocks(tile), *layer)
            }
            (Launch::Gradient(gradient, parts), Some(tile)) => {
                parts.chunks(PARTS).try_for_each(|parts| {
                    let (mut gradient, mut blocks) = (**gradient, 0);
                    for (place, part) in gradient.parts.iter_mut().zip(parts) {
                        blocks += tile.blocks(part.height, part.deltas.width);
                        *place = Part { end: blocks as u32, ..*part };
                    }
                    device.launch(&tile.kernel, blocks, gradient)
                })
            }
            (_, None) => unreachable!("every product has been given a tile"),
        }
    }

    fn fastest_tile(&self, launch: &Launch) -> Result<Option<Tile>> {
        let all = match launch {
            Launch::Loss(_) => return Ok(None),
            Launch::Layer(_) => &self.device.kernels.layer,
            Launch::Gradient(..) => &self.device.kernels.gradient,
        };
        // Only those are timed that neither leave the device idle nor cut the work far too small.
        let cores = self.device.multiprocessors;
        let fewest = (cores / 3).min(launch.blocks(&all[all.len() - 1]));
        let most = 16 * cores.max(launch.blocks(&all[0]) / 4);
        let fitting: Vec<_> =
            all.iter().filter(|tile| (fewest..=most).contains(&launch.blocks(tile))).collect();
        let mut best = (f32::INFINITY, *fitting.first().unwrap_or(&&all[0]));
        for &tile in fitting.iter().filter(|_| fitting.len() > 1) {
            let time = self.device.time(|| self.launch(launch, Some(tile)))?;
            if std::env::var_os("TUNE").is_some() {
                eprint!(
                    "{}:{:.1} ",
                    all.iter().position(|t| std::ptr::eq(t, tile)).unwrap(),
                    time * 1000.0 / 3.0
                );
            }
            best = if time < best.0 { (time, tile) } else { best };
        }
        if std::env::var_os("TUNE").is_some() {
            match launch {
                Launch::Layer(l) => {
                    eprintln!("<- {}x{}x{}", l.inputs.width, l.weights.width, l.depth)
                }
                _ => eprintln!("<- gradient"),
            }
        }
        Ok(Some(best.1.clone()))
    }
}

impl Launch {
    fn blocks(&self, tile: &Tile) -> usize {
        match self {
            Self::Loss(_) => 0,
            Self::Layer(layer) => tile.blocks(layer.inputs.width, layer.weights.width),
            Self::Gradient(_, parts) => {
                parts.iter().map(|part| tile.blocks(part.height, part.deltas.width)).sum()
            }
        }
    }
}
