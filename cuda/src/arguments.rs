//! What the kernels are given. Each structure's twin in `kernels/` says what its fields mean.

use bytemuck::{Pod, Zeroable};

/// Of the device's memory. 0 is none.
pub type Address = u64;

/// The parts of the gradient that one launch can take.
pub const PARTS: usize = 16;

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
    Rows { data: Address, stride: u32, width: u32 }
    Matrix { straight: Rows, transposed: Rows }
    Sample { image: Address, number: u64, epoch: u32, label: u32 }
    Draws { words: Address, words_per_sample: u64 }
    Draw { samples: Address, draws: Draws, count: u64, seed: u64, purpose: u64 }
    Inputs {
        samples: Address, inputs: Rows, draws: Draws, row_weights: Rows, column_weights: Rows,
        noise: Address, height: u32, width: u32, channels: u32, noise_rows: u32, noise_columns: u32,
        pixel_scale: f32, pixel_offset: f32, rotation_radians: f32, scale: f32, stretch: f32,
        slant: f32, shift: f32, elastic_alpha: f32, padding: u32
    }
    Layer {
        inputs: Rows, weights: Rows, outputs: Matrix, biases: Address, activations: Address,
        dropout: Draws, depth: u32, activation: u32, dropout_threshold: u32, dropout_factor: f32,
        kept: f32, padding: u32
    }
    Loss {
        samples: Address, logits: Rows, deltas: Matrix, losses: Address, classes: u32,
        is_softmax: u32, is_cross_entropy: u32, on_each: f32, on_label: f32, padding: u32
    }
    Part { inputs: Rows, deltas: Rows, values: Matrix, height: u32, end: u32 }
    Gradient {
        parts: [Part; PARTS], update: Address, has_diverged: Address, moment_stride: u64,
        shards: u32, shard_rows: u32
    }
    Transpose { matrix: Matrix, rows: u64 }
    Repack {
        packed: Address, whole_rows: Address, places: Address, parameter_lines: u32, lines: u32,
        is_packing: u64
    }
}

/// The address of the item at `index`, in an array of `T`.
pub fn item<T>(array: Address, index: usize) -> Address {
    array + (index * size_of::<T>()) as u64
}

impl Rows {
    pub fn new(data: Address, width: usize) -> Self {
        Self { data, stride: width as u32, width: width as u32 }
    }

    pub fn below(self, rows: usize) -> Self {
        Self { data: item::<f32>(self.data, rows * self.stride as usize), ..self }
    }
}

impl Matrix {
    /// So many rows from `first` on. Both are multiples of 16.
    pub fn rows(self, first: usize, count: usize) -> Self {
        let Rows { data, stride, .. } = self.transposed;
        let data = if data == 0 { 0 } else { item::<f32>(data, first) };
        Self {
            straight: self.straight.below(first),
            transposed: Rows { data, stride, width: count as u32 },
        }
    }
}
