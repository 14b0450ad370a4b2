//! The folders that a coordinator keeps. `docs/files.md` describes what is in them.

pub(crate) mod checkpoint;
mod crashes;
mod curves;
mod inputs;
mod job;
mod lock;
mod migrate;
mod results;
mod sealed;
mod state;

pub use job::JobFolder;
pub(crate) use lock::FolderTaken;
pub use lockstep_jobs::{DATA_FILE_BYTES, InputFile, Inputs, MODEL};
pub(crate) use results::{open_model, rebuild_model, small_result};
pub use state::StateFolder;
