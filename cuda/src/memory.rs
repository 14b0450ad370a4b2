//! A job's buffers on the device. All are allocated at once, so a job either fits or is refused.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use lockstep_common::{Augmenter, Dropout, Line, Plan, Update};

use crate::arguments::{Address, Draws, Inputs, Matrix, Rows, Sample, item};
use crate::device::{Device, Plain};

/// A run of steps is as long as these allow. Its inputs are made together, and a lease reports
/// only between runs.
const RUN_STEPS: usize = 256;
const RUN_INPUTS: usize = 16 << 20;
const RUN_MULTIPLICATIONS: usize = 150_000_000_000;

/// A tile may read this many floats past the end of an operand.
const SLACK: usize = 256;

pub(crate) type Buffer<T> = CudaSlice<Plain<T>>;

pub(crate) struct Memory {
    /// The most steps in one run.
    pub run_steps: usize,
    /// For one step, with padding.
    pub step_rows: usize,
    /// What the host writes before a run: the samples of each step, and its update.
    pub samples: Buffer<Sample>,
    pub updates: Buffer<Update>,
    /// What a run leaves: the loss of each sample, and for each step whether it diverged.
    pub results: CudaSlice<f32>,
    /// The parameters and the moments. Each layer is whole rows: one per input, then the biases.
    pub state: Address,
    /// Where each packed line lies in the state.
    pub places: Address,
    pub layers: Vec<LayerMemory>,
    /// Of all steps of a run.
    pub inputs: Matrix,
    /// How they are made.
    pub making: Inputs,
    pub dropout: Draws,
    /// Every row of it is the same ones.
    pub ones: Rows,
    _owned: Arena,
}

pub(crate) struct LayerMemory {
    pub inputs: usize,
    pub outputs: usize,
    /// The first layer's are never needed transposed.
    pub weights: Matrix,
    pub activations: Matrix,
    pub deltas: Matrix,
    /// Its first word among a sample's draws for dropout.
    pub dropout_word: usize,
}

/// Keeps alive the buffers that are known only by their addresses.
struct Arena {
    stream: Arc<CudaStream>,
    buffers: Vec<CudaSlice<u8>>,
}

impl Memory {
    pub fn new(device: &Device, plan: &Plan) -> Result<Self> {
        let (stream, widths) = (&device.stream, plan.network.widths());
        let mut arena = Arena { stream: stream.clone(), buffers: Vec::new() };
        let step_rows = padded(plan.shards() as usize * plan.shard_rows());
        let longest = RUN_STEPS
            .min(RUN_INPUTS / (step_rows * widths[0]))
            .min(RUN_MULTIPLICATIONS / (step_rows * plan.network.parameters()));
        let epoch_steps = plan.next_epoch_end(0) as usize;
        let run_steps = epoch_steps.div_ceil(epoch_steps.div_ceil(longest.max(1)));
        let run_rows = run_steps * step_rows;

        let state = arena.zeros(plan.optimizer_lines() * Line::FLOATS)?;
        let (mut layers, mut next, mut dropout_words) = (Vec::new(), state, 0);
        for (index, pair) in widths.windows(2).enumerate() {
            let (inputs, outputs) = (pair[0], pair[1]);
            let straight = Rows::new(next, padded(outputs));
            let transposed =
                if index == 0 { Rows::default() } else { arena.rows(outputs, inputs)? };
            layers.push(LayerMemory {
                inputs,
                outputs,
                weights: Matrix { straight, transposed },
                activations: arena.matrix(step_rows, outputs)?,
                deltas: arena.matrix(step_rows, outputs)?,
                dropout_word: dropout_words,
            });
            next = straight.below(inputs + 1).data;
            if plan.recipe.dropout > 0.0 && index + 2 < widths.len() {
                dropout_words += outputs.next_multiple_of(Dropout::DRAWN_TOGETHER) / 2;
            }
        }
        let inputs = arena.matrix(run_rows, widths[0])?;
        let samples = stream.alloc_zeros(run_rows)?;
        let making = Inputs {
            samples: address(&samples),
            inputs: inputs.straight,
            ..arena.making(plan, run_rows)?
        };
        Ok(Self {
            run_steps,
            step_rows,
            samples,
            updates: stream.alloc_zeros(run_steps)?,
            results: stream.alloc_zeros(run_steps * (1 + step_rows))?,
            state,
            places: arena.copy(&plan.network.lines_in_whole_rows())?,
            layers,
            inputs,
            making,
            dropout: arena.draws(run_rows, dropout_words)?,
            ones: Rows { stride: 0, ..Rows::new(arena.copy(&[1f32; SLACK])?, Line::FLOATS) },
            _owned: arena,
        })
    }

    /// A step's losses, and its mark of divergence, from a copy of `results`.
    pub fn results_of<'a>(&self, step: usize, results: &'a [f32]) -> (&'a [f32], bool) {
        let own = &results[step * (1 + self.step_rows)..][..1 + self.step_rows];
        (&own[1..], own[0] != 0.0)
    }

    /// Where the kernels write those two.
    pub fn results_at(&self, step: usize) -> (Address, Address) {
        let first = item::<f32>(address(&self.results), step * (1 + self.step_rows));
        (item::<f32>(first, 1), first)
    }
}

impl Arena {
    fn keep(&mut self, buffer: CudaSlice<u8>) -> Address {
        self.buffers.push(buffer);
        self.buffers.last().map_or(0, address)
    }

    /// Of 32-bit values.
    fn zeros(&mut self, count: usize) -> Result<Address> {
        Ok(if count == 0 { 0 } else { self.keep(self.stream.alloc_zeros(4 * (count + SLACK))?) })
    }

    fn copy<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Address> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        Ok(if bytes.is_empty() { 0 } else { self.keep(self.stream.clone_htod(bytes)?) })
    }

    fn rows(&mut self, rows: usize, columns: usize) -> Result<Rows> {
        Ok(Rows::new(self.zeros(padded(rows) * padded(columns))?, padded(columns)))
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix { straight: self.rows(rows, columns)?, transposed: self.rows(columns, rows)? })
    }

    fn draws(&mut self, samples: usize, words: usize) -> Result<Draws> {
        Ok(Draws {
            words: self.zeros(samples * padded(words))?,
            words_per_sample: padded(words) as u64,
        })
    }

    fn making(&mut self, plan: &Plan, samples: usize) -> Result<Inputs> {
        let (shape, map) = (plan.shape, plan.network.functions.pixel_map());
        let plain = Inputs {
            height: shape.height as u32,
            width: shape.width as u32,
            channels: shape.channels as u32,
            pixel_scale: map.scale,
            pixel_offset: map.offset,
            ..Inputs::default()
        };
        let Some(augmenter) = Augmenter::new(&plan.recipe, shape, map) else { return Ok(plain) };
        let Augmenter { row_weights, column_weights, .. } = &augmenter;
        let (rows, columns) = (row_weights.len(), column_weights.len());
        Ok(Inputs {
            // Two for each point of noise, and six for the affine part.
            draws: self.draws(samples, 2 * rows * columns + 6)?,
            row_weights: Rows::new(self.copy(&row_weights.concat())?, padded(shape.height)),
            column_weights: Rows::new(self.copy(&column_weights.concat())?, padded(shape.width)),
            noise: self.zeros(samples * rows * shape.width * 2)?,
            noise_rows: rows as u32,
            noise_columns: columns as u32,
            rotation_radians: augmenter.rotation_radians,
            scale: augmenter.scale,
            stretch: augmenter.stretch,
            slant: augmenter.slant,
            shift: augmenter.shift,
            elastic_alpha: augmenter.elastic_alpha,
            ..plain
        })
    }
}

pub(crate) fn address<T>(buffer: &CudaSlice<T>) -> Address {
    buffer.device_ptr(buffer.stream()).0
}

pub(crate) fn padded(floats: usize) -> usize {
    floats.next_multiple_of(Line::FLOATS)
}
