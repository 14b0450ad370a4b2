//! Samples: how they are stored, shuffled and turned into a network's inputs.

pub mod dataset;
pub mod distortion;
pub mod image;
pub mod shards;
