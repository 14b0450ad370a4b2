//! A network as a list of layers, the file that holds a trained one, and prediction.

pub mod builder;
pub mod file;
pub mod network;
pub mod prediction;
