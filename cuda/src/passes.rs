//! A network's layers on the device, and the launches that take a batch through them.

use anyhow::Result;
use lockstep_common::device::{Declined, Dropout, Packing};
use lockstep_common::recipe::{self, Activation, Output};
use lockstep_common::{Layer, Line, Plan};

use crate::arguments::{
    Address, Backward, Count, Draws, Forward, Gradient, Head, InPlace, Loss, Matrix, PARTS, Part,
    Repack, item, padded,
};
use crate::driver::{Driver, Kernel, Launch};
use crate::inputs::Batch;
use crate::memory::Arena;
use crate::tiles::{Product, Tile, Tuner};

/// What a block of the kernel `head` takes, and the shared memory of its tile.
const HEAD_SAMPLES: usize = 8;
const HEAD_CLASSES: u32 = 16;
const HEAD_SHARED_FLOATS: usize = 3 * (8 * 132 + 128 * 16);

pub struct Passes {
    /// The parameters and the moments. Each layer is whole rows: one per input, then the biases.
    pub state: Address,
    /// Laid out as the parameters are.
    pub gradient: Address,
    /// How many random words one sample's dropout takes.
    pub dropout_words: usize,
    plan: Plan,
    layers: Vec<DenseLayer>,
    /// Where each packed line lies in the state.
    places: Address,
    /// The inputs of the biases.
    ones: Matrix,
    tuner: Tuner,
    head_kernel: Kernel,
    loss_kernel: Kernel,
    count_kernel: Kernel,
    repack_kernel: Kernel,
}

/// A dense layer, with the layers that then change its outputs in place.
struct DenseLayer {
    weights: Matrix,
    outputs: Matrix,
    deltas: Matrix,
    after: InPlace,
    /// Its first word among a sample's draws, if it has dropout.
    dropout_word: Option<usize>,
}

/// Where a step finds its update and leaves its results.
#[derive(Clone, Copy)]
pub struct Step {
    pub shards: u32,
    /// Without one, the gradient is only written.
    pub update: Address,
    pub losses: Address,
    pub has_diverged: Address,
}

impl Passes {
    /// For batches of so many rows in training, and in evaluation.
    pub fn new(
        driver: &Driver,
        arena: &mut Arena,
        tuner: Tuner,
        plan: &Plan,
        [rows, evaluation_rows]: [usize; 2],
    ) -> Result<Self> {
        let state = arena.zeros(plan.optimizer_lines() * Line::FLOATS)?;
        let (mut layers, mut places, mut dropout_words) = (Vec::<DenseLayer>::new(), Vec::new(), 0);
        for layer in plan.network.layers() {
            match (layer, layers.last_mut()) {
                (Layer::Dense(dense), _) => {
                    let Packing { inputs, outputs, .. } = *dense.packing();
                    layers.push(DenseLayer {
                        weights: Matrix::new(item::<Line>(state, places.len()), inputs, outputs),
                        outputs: arena.matrix(rows.max(evaluation_rows), outputs)?,
                        deltas: arena.matrix(rows, outputs)?,
                        after: InPlace::default(),
                        dropout_word: None,
                    });
                    add_places(dense.packing(), &mut places);
                }
                (Layer::Activation(layer), Some(DenseLayer { after, dropout_word: None, .. })) => {
                    after.kept_share = layer.kept_share;
                    after.activation = match layer.function {
                        Activation::Relu => 1,
                        Activation::Sigmoid => 2,
                        Activation::Tanh => 3,
                    };
                }
                (Layer::Dropout(dropout), Some(dense)) => {
                    dense.after.dropout_threshold = dropout.threshold().into();
                    dense.after.dropout_scale = dropout.scale();
                    dense.dropout_word = Some(dropout_words);
                    let draws = (dense.outputs.columns as usize).next_multiple_of(Dropout::DRAWS);
                    dropout_words += draws / 2;
                }
                _ => {
                    return Err(
                        Declined("a GPU trains only multilayer perceptrons".to_owned()).into()
                    );
                }
            }
        }
        Ok(Self {
            state,
            gradient: arena.zeros(plan.network.lines() * Line::FLOATS)?,
            dropout_words,
            plan: plan.clone(),
            layers,
            places: arena.copy(&places)?,
            ones: Matrix { stride: 0, ..Matrix::new(arena.copy(&[1f32; 4])?, rows, 1) },
            tuner,
            head_kernel: driver.kernel("head", 128, HEAD_SHARED_FLOATS * size_of::<f32>())?,
            loss_kernel: driver.kernel("loss", 32, 2 * padded(plan.classes) * size_of::<f32>())?,
            count_kernel: driver.kernel("count", 128, 0)?,
            repack_kernel: driver.kernel("repack", 256, 0)?,
        })
    }

    /// Adds the launches of both passes and the gradient. The first time for a number of shards, it
    /// also runs them, with the update if there is one.
    pub fn train(&mut self, batch: Batch, step: Step, launches: &mut Vec<Launch>) -> Result<()> {
        let (last, rows) = (self.layers.len() - 1, batch.rows());
        let loss = self.loss(batch, step);
        let has_head = loss.logits.columns <= HEAD_CLASSES;
        let plain_layers = if has_head { last } else { last + 1 };
        for index in 0..plain_layers {
            launches.push(self.launch_forward(self.forward(batch, index))?);
        }
        launches.push(match has_head {
            true => {
                let backward =
                    if last > 0 { self.backward(batch, last) } else { Backward::default() };
                let head = Head { forward: self.forward(batch, last), loss, backward };
                self.head_kernel.launch(rows.div_ceil(HEAD_SAMPLES), head)
            }
            false => self.loss_kernel.launch(rows, loss),
        });
        for index in (1..plain_layers).rev() {
            launches.push(self.launch_backward(self.backward(batch, index))?);
        }
        for (number, parts) in (0..).zip(self.parts(batch, step).chunks(PARTS)) {
            launches.push(self.launch_gradient(step, number, parts)?);
        }
        Ok(())
    }

    /// Adds the launches that add the batch's right answers to the `u32` at `correct`.
    pub fn evaluate(
        &mut self,
        batch: Batch,
        correct: Address,
        launches: &mut Vec<Launch>,
    ) -> Result<()> {
        for index in 0..self.layers.len() {
            launches.push(self.launch_forward(self.forward(batch, index))?);
        }
        let logits = self.inputs_of(batch, self.layers.len());
        let count = Count { samples: batch.samples, logits, correct };
        launches.push(self.count_kernel.launch_threads(batch.rows(), count));
        Ok(())
    }

    /// Copies so many lines of the state or the gradient to the packed layout, or else from it.
    pub fn repack(
        &self,
        whole_rows: Address,
        packed: Address,
        lines: usize,
        packs: bool,
    ) -> Launch {
        let repack = Repack {
            packed,
            whole_rows,
            places: self.places,
            parameter_lines: self.plan.network.lines() as u32,
            lines: lines as u32,
            is_packing: packs.into(),
        };
        self.repack_kernel.launch_threads(4 * lines, repack)
    }

    fn inputs_of(&self, batch: Batch, index: usize) -> Matrix {
        let before = index.checked_sub(1).map(|before| self.layers[before].outputs);
        before.map_or(batch.inputs, |outputs| outputs.slice(0, batch.rows()))
    }

    fn deltas_of(&self, batch: Batch, index: usize) -> Matrix {
        self.layers[index].deltas.slice(0, batch.rows())
    }

    fn in_place(&self, batch: Batch, index: usize) -> InPlace {
        let DenseLayer { after, dropout_word, .. } = self.layers[index];
        let word = dropout_word.filter(|_| batch.dropout.words != 0);
        InPlace {
            dropout: word.map_or(Draws::default(), |word| batch.dropout.skip(0, word)),
            ..after
        }
    }

    fn forward(&self, batch: Batch, index: usize) -> Forward {
        Forward {
            inputs: self.inputs_of(batch, index),
            weights: self.layers[index].weights,
            outputs: self.inputs_of(batch, index + 1),
            after: self.in_place(batch, index),
        }
    }

    fn backward(&self, batch: Batch, index: usize) -> Backward {
        Backward {
            output_deltas: self.deltas_of(batch, index),
            weights: self.layers[index].weights,
            inputs: self.inputs_of(batch, index),
            input_deltas: self.deltas_of(batch, index - 1),
            before: self.in_place(batch, index - 1),
        }
    }

    fn loss(&self, batch: Batch, step: Step) -> Loss {
        let criterion = self.plan.recipe.criterion();
        let (base, bonus) = criterion.base_and_bonus(self.plan.classes);
        Loss {
            samples: batch.samples,
            logits: self.inputs_of(batch, self.layers.len()),
            deltas: self.deltas_of(batch, self.layers.len() - 1),
            losses: step.losses,
            is_softmax: (criterion.output == Output::Softmax).into(),
            is_cross_entropy: (criterion.loss == recipe::Loss::CrossEntropy).into(),
            base,
            bonus,
        }
    }

    /// The weights come first, so that the biases' short blocks fill the gaps at the end.
    fn parts(&self, batch: Batch, step: Step) -> Vec<Part> {
        let (mut parts, mut biases) = (Vec::new(), Vec::new());
        let target = if step.update == 0 { self.gradient } else { self.state };
        for (index, DenseLayer { weights, .. }) in self.layers.iter().enumerate() {
            let values = Matrix { data: target + (weights.data - self.state), ..*weights };
            let (inputs, deltas) = (self.inputs_of(batch, index), self.deltas_of(batch, index));
            parts.push(Part { inputs, deltas, values });
            if self.plan.recipe.biases {
                let values = values.slice(values.rows as usize, 1);
                biases.push(Part { inputs: self.ones, deltas, values });
            }
        }
        [parts, biases].concat()
    }

    fn launch_forward(&mut self, layer: Forward) -> Result<Launch> {
        let (Matrix { rows, columns, .. }, depth) = (layer.outputs, layer.inputs.columns);
        let launch = |tile: &Tile| tile.kernel.launch(tile.blocks(rows, columns), layer);
        self.tuner.fastest(Product::Forward, [rows, columns, depth], launch)
    }

    fn launch_backward(&mut self, layer: Backward) -> Result<Launch> {
        let (Matrix { rows, columns, .. }, depth) = (layer.inputs, layer.weights.columns);
        let launch = |tile: &Tile| tile.kernel.launch(tile.blocks(rows, columns), layer);
        self.tuner.fastest(Product::Backward, [rows, columns, depth], launch)
    }

    /// `number` tells a step's launches apart.
    fn launch_gradient(&mut self, step: Step, number: u32, parts: &[Part]) -> Result<Launch> {
        let without_parts = Gradient {
            ends: [u32::MAX; PARTS],
            parts: Default::default(),
            update: step.update,
            has_diverged: step.has_diverged,
            moment_stride: (self.plan.network.lines() * Line::FLOATS) as u64,
            moments: (self.plan.optimizer_lines() / self.plan.network.lines() - 1) as u32,
            padding: 0,
            shards: step.shards,
            shard_rows: self.plan.shard_batch_size() as u32,
        };
        let launch = |tile: &Tile| {
            let (mut gradient, mut blocks) = (without_parts, 0);
            for (index, &part) in parts.iter().enumerate() {
                blocks += tile.blocks(part.values.rows, part.values.columns);
                (gradient.parts[index], gradient.ends[index]) = (part, blocks as u32);
            }
            tile.kernel.launch(blocks, gradient)
        };
        let size = [step.shards, number, (step.update != 0).into()];
        self.tuner.fastest(Product::Gradient, size, launch)
    }
}

/// For each packed line of the next layer, adds its place among whole rows.
fn add_places(packing: &Packing, places: &mut Vec<u32>) {
    let (first, row_lines) = (places.len(), Line::count(packing.outputs));
    for panel in &packing.panels {
        for row in 0..=packing.inputs {
            let start = first + row * row_lines + panel.column;
            places.extend((start..start + panel.width).map(|place| place as u32));
        }
    }
}
