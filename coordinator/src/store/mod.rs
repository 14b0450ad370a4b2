//! The folders that a coordinator keeps. `docs/files.md` describes what is in them.

pub mod checkpoint;
mod crashes;
pub mod credentials;
mod curves;
mod inputs;
pub mod job;
pub mod lock;
mod migrate;
pub mod results;
mod sealed;
pub mod state;
