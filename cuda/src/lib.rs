//! A job's steps on an NVIDIA GPU, with the same bits as on a processor.
//!
//! The driver is loaded when a [`Gpu`] is opened, so the same binary runs where there is none.

mod arguments;
mod backend;
mod driver;
mod gpu;
mod inputs;
mod memory;
mod passes;
mod tiles;

pub use driver::find_gpu;
pub use gpu::Gpu;
