//! From samples to a network's inputs, and the random numbers for their dropout.

use anyhow::Result;
use lockstep_common::device::Declined;
use lockstep_common::recipe::Edges;
use lockstep_common::{Plan, Purpose};

use crate::arguments::{Address, Draw, Draws, Inputs, Matrix, Sample, item};
use crate::driver::{Driver, Kernel, Launch};
use crate::memory::Arena;

/// Rows that go through the network together.
#[derive(Clone, Copy)]
pub struct Batch {
    pub samples: Address,
    pub inputs: Matrix,
    pub dropout: Draws,
}

pub struct InputMaker {
    plain: Inputs,
    /// The same with the recipe's distortion, if it has any.
    distorted: Inputs,
    dropout: Draws,
    seed: u64,
    draw_kernel: Kernel,
    inputs_kernel: Kernel,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.inputs.rows as usize
    }

    /// So many rows from `first` on.
    pub fn slice(self, first: usize, rows: usize) -> Self {
        Self {
            samples: item::<Sample>(self.samples, first),
            inputs: self.inputs.slice(first, rows),
            dropout: self.dropout.skip(first, 0),
        }
    }
}

impl InputMaker {
    /// For so many rows at a time in training, and in evaluation.
    pub fn new(
        driver: &Driver,
        arena: &mut Arena,
        plan: &Plan,
        [rows, evaluation_rows]: [usize; 2],
        dropout_words: usize,
    ) -> Result<Self> {
        let (shape, map) = (plan.shape, plan.network.functions.pixel_map());
        let plain = Inputs {
            inputs: arena.matrix(rows.max(evaluation_rows), shape.pixels())?,
            height: shape.height as u32,
            width: shape.width as u32,
            channels: shape.channels as u32,
            pixel_scale: map.scale,
            pixel_offset: map.offset,
            ..Inputs::default()
        };
        Ok(Self {
            plain,
            distorted: with_distortion(plain, arena, plan, rows)?,
            dropout: arena.draws(rows, dropout_words)?,
            seed: plan.recipe.seed,
            draw_kernel: driver.kernel("draw", 128, 0)?,
            inputs_kernel: driver.kernel("inputs", 64, 0)?,
        })
    }

    /// Adds the launches that make a batch of these samples. It replaces the batch before it.
    pub fn for_training(&self, samples: Address, rows: usize, launches: &mut Vec<Launch>) -> Batch {
        let wanted =
            [(Purpose::Distortion, self.distorted.draws), (Purpose::Dropout, self.dropout)];
        for (purpose, draws) in wanted.into_iter().filter(|(_, draws)| draws.words != 0) {
            let (count, seed, purpose) = (rows as u64, self.seed, purpose as u64);
            let blocks_of_words = rows * draws.words_per_sample as usize / 16;
            let draw = Draw { samples, draws, count, seed, purpose };
            launches.push(self.draw_kernel.launch_threads(blocks_of_words, draw));
        }
        launches.push(self.inputs_kernel.launch(rows, Inputs { samples, ..self.distorted }));
        Batch { samples, inputs: self.plain.inputs.slice(0, rows), dropout: self.dropout }
    }

    /// The same without distortion and dropout.
    pub fn for_evaluation(
        &self,
        samples: Address,
        rows: usize,
        launches: &mut Vec<Launch>,
    ) -> Batch {
        launches.push(self.inputs_kernel.launch(rows, Inputs { samples, ..self.plain }));
        Batch { samples, inputs: self.plain.inputs.slice(0, rows), dropout: Draws::default() }
    }
}

fn with_distortion(plain: Inputs, arena: &mut Arena, plan: &Plan, rows: usize) -> Result<Inputs> {
    let Some(distorter) = plan.distorter() else { return Ok(plain) };
    let (amounts, shape) = (distorter.amounts, plan.shape);
    if amounts.mirror || amounts.edges != Edges::Blank {
        return Err(
            Declined("a GPU neither mirrors images nor reflects their edges".to_owned()).into()
        );
    }
    let (by_row, by_column) = (distorter.row_weights, distorter.column_weights);
    Ok(Inputs {
        // Two for each point of noise, and six for the affine part.
        draws: arena.draws(rows, 2 * by_row.len() * by_column.len() + 6)?,
        row_weights: Matrix::new(arena.copy(&by_row.concat())?, by_row.len(), shape.height),
        column_weights: Matrix::new(arena.copy(&by_column.concat())?, by_column.len(), shape.width),
        noise: arena.zeros(rows * by_row.len() * shape.width * 2)?,
        rotation_radians: amounts.radians() as f32,
        scale: amounts.scale as f32,
        stretch: amounts.stretch as f32,
        slant: amounts.slant as f32,
        shift: amounts.shift as f32,
        elastic_alpha: amounts.elastic_alpha as f32,
        ..plain
    })
}
