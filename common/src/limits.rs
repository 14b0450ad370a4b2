//! The sizes past which input is refused, before anything is allocated for it.

pub const PARAMETERS: usize = 100_000_000;
pub const HIDDEN_LAYERS: usize = 64;
/// The entries of `layers`, with those that have no parameters.
pub const LAYERS: usize = 5 * HIDDEN_LAYERS;
/// The outputs of all the layers for one sample.
pub const SAMPLE_ACTIVATIONS: usize = 1 << 26;
pub const LAYER_WIDTH: usize = 65_536;
pub const SHARDS: u32 = 1024;
pub const EPOCHS: u64 = 1_000_000;
/// The activations and deltas of one shard in one step.
pub const ACTIVATION_BYTES: usize = 2 << 30;
/// The pixels of one split, decoded.
pub const DATA_BYTES: usize = 4 << 30;
pub const SAMPLES: usize = 100_000_000;
pub const IMAGE_PIXELS: usize = 1 << 20;
pub const CLASSES: usize = 4096;
pub const WORKERS: usize = 1024;
/// The jobs in one coordinator, ended or not.
pub const JOBS: usize = 1000;
pub const SWEEP_JOBS: usize = 256;
pub const THREADS: usize = 1024;
/// A worker's name is cut to this length.
pub const NAME_CHARACTERS: usize = 64;
pub const RECIPE_BYTES: u64 = 64 << 10;
pub const MODEL_BYTES: u64 = 4 * PARAMETERS as u64 + (1 << 20);
/// Room for the parameters, two moments and the history.
pub const CHECKPOINT_BYTES: u64 = 3 * MODEL_BYTES;
/// A CSV, Parquet, npz, pickle or tar file, and also what it unpacks to.
pub const FILE_BYTES: u64 = 2 << 30;
pub const PICTURE_PIXELS: u64 = 100_000_000;
