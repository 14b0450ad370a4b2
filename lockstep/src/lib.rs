//! Lockstep as a library: data sets by name, training on this machine, and a cluster's client.
//!
//! `examples/train.rs` shows how to train. A program that only loads and predicts needs just the
//! crates `lockstep-common` and `lockstep-formats`.

pub mod client;
pub mod datasets;
pub mod download;
pub mod grid;
pub mod local;
mod train;

pub use lockstep_common::{Job, Kernels, Model, Recipe};
pub use lockstep_jobs::Epoch;
pub use train::train;
