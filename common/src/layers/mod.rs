//! The kinds of layer: a file each, with its forward pass, backward pass and float64 reference.

pub mod activation;
pub mod batch_norm;
pub mod block;
pub mod convolution;
pub mod dense;
pub mod dropout;
pub mod layer;
mod linear;
pub mod max_pool;
pub mod output;
pub mod packing;
mod patches;
#[cfg(test)]
pub mod reference;
pub mod reshape;
pub mod spec;
pub mod window;
