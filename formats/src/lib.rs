//! The files that people have: data sets, weights and pictures. It needs no network and no runtime.
//!
//! Every form of a data set gives the same [`lockstep_common::Dataset`], or an error that names the
//! cause. `examples/predict.rs` shows the usual calls.

mod charts {
    pub mod chart;
}
mod data;
mod listing;
mod pictures;
mod weights;

pub use charts::chart;
pub use data::{GUARDED_THREAD, Source, Split, data_files, idx, write};
pub use pictures::{picture, sheet};
pub use weights::{export::export, import::import};
