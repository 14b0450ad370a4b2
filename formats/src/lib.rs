//! The files that people have: data sets, weights and pictures. It needs no network and no runtime.
//!
//! Every form of a data set gives the same [`lockstep_common::Dataset`], or an error that names the
//! cause. `examples/predict.rs` shows the usual calls.

pub mod chart;
pub mod export;
pub mod idx;
pub mod picture;
pub mod sheet;
pub mod write;

mod archive;
mod array;
mod budget;
mod csv;
mod digit;
mod folders;
mod import;
mod parquet;
mod pickle;
mod pixels;
mod source;

pub use folders::data_files;
pub use import::import;
pub use parquet::GUARDED_THREAD;
pub use source::{Source, Split};
