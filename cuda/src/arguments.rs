//! What the kernels are given. Each structure's twin in `kernels/` says what its fields mean.

use bytemuck::{Pod, Zeroable};
use lockstep_common::Line;
use lockstep_common::device::{self, Rule};

/// Of the device's memory. 0 is none.
pub type Address = u64;

/// The parts of the gradient that one launch can take.
pub const PARTS: usize = 8;

/// Declares structures with C's layout. `Pod` sees to it that they have no hidden padding.
macro_rules! twins {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

twins! {
    Matrix { data: Address, stride: u64, rows: u32, columns: u32 }
    Sample { image: Address, number: u64, epoch: u32, label: u32 }
    Draws { words: Address, words_per_sample: u64 }
    Draw { samples: Address, draws: Draws, count: u64, seed: u64, purpose: u64 }
    Inputs {
        samples: Address, inputs: Matrix, draws: Draws, row_weights: Matrix, column_weights: Matrix,
        noise: Address, height: u32, width: u32, channels: u32, pixel_scale: f32, pixel_offset: f32,
        rotation_radians: f32, scale: f32, stretch: f32, slant: f32, shift: f32, elastic_alpha: f32,
        padding: u32
    }
    InPlace {
        dropout: Draws, activation: u32, dropout_threshold: u32, dropout_scale: f32, kept_share: f32
    }
    Forward { inputs: Matrix, weights: Matrix, outputs: Matrix, after: InPlace }
    Backward {
        output_deltas: Matrix, weights: Matrix, inputs: Matrix, input_deltas: Matrix, before: InPlace
    }
    Loss {
        samples: Address, logits: Matrix, deltas: Matrix, losses: Address, is_softmax: u32,
        is_cross_entropy: u32, base: f32, bonus: f32
    }
    Head { forward: Forward, loss: Loss, backward: Backward }
    Update {
        per_sample: f32, decay: f32, shrink: f32, rate: f32, betas: [f32; 2],
        one_minus_betas: [f32; 2], bias_correction: f32, epsilon: f32
    }
    Part { inputs: Matrix, deltas: Matrix, values: Matrix }
    Gradient {
        ends: [u32; PARTS], parts: [Part; PARTS], update: Address, has_diverged: Address,
        moment_stride: u64, moments: u32, shards: u32, shard_rows: u32, padding: u32
    }
    Count { samples: Address, logits: Matrix, correct: Address }
    Repack {
        packed: Address, whole_rows: Address, places: Address, parameter_lines: u32, lines: u32,
        is_packing: u64
    }
}

/// The address of the item at `index`, in an array of `T`.
pub fn item<T>(array: Address, index: usize) -> Address {
    array + (index * size_of::<T>()) as u64
}

pub fn padded(floats: usize) -> usize {
    floats.next_multiple_of(Line::FLOATS)
}

impl Matrix {
    pub fn new(data: Address, rows: usize, columns: usize) -> Self {
        Self { data, stride: padded(columns) as u64, rows: rows as u32, columns: columns as u32 }
    }

    /// So many rows from `first` on.
    pub fn slice(self, first: usize, rows: usize) -> Self {
        let data = item::<f32>(self.data, first * self.stride as usize);
        Self { data, rows: rows as u32, ..self }
    }
}

impl Draws {
    /// Without the first samples, and without the first words of each other one.
    pub fn skip(self, samples: usize, words: usize) -> Self {
        let words = item::<u32>(self.words, samples * self.words_per_sample as usize + words);
        Self { words, ..self }
    }
}

impl From<device::Update> for Update {
    fn from(device::Update { rule, per_sample, decay, shrink, rate, .. }: device::Update) -> Self {
        let sgd = Self { per_sample, decay, shrink, rate, ..Self::default() };
        match rule {
            Rule::Sgd => sgd,
            Rule::Momentum(momentum) => Self { betas: [momentum, 0.0], ..sgd },
            Rule::Adam { betas, one_minus_betas, bias_correction, epsilon } => {
                Self { betas, one_minus_betas, bias_correction, epsilon, ..sgd }
            }
        }
    }
}
