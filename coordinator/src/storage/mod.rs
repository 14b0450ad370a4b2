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

pub(crate) use inputs::DATA_FILE_BYTES;
pub use inputs::{InputFile, Inputs};
pub use job::{JobFolder, MODEL, RECIPE, RESULTS};
pub(crate) use lock::FolderTaken;
pub(crate) use results::{open_model, rebuild_model, small_result};
pub use state::StateFolder;
