//! The kinds of layer: a file each, with its forward pass, backward pass and float64 reference.

pub mod activation;
pub mod block;
pub mod dense;
pub mod dropout;
pub mod layer;
pub mod output;
pub mod packing;
#[cfg(test)]
pub mod reference;
