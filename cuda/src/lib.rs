//! A job's steps on an NVIDIA GPU, with the same bits as on a processor.
//!
//! The driver is loaded when a [`Device`] is opened, so the same binary runs where there is none.
//! What a step computes comes from `lockstep_common::Pass`; the kernels in `kernels/` carry it out.

mod arguments;
mod device;
mod memory;
mod program;
mod trainer;

pub use device::{Device, is_out_of_memory};
pub use trainer::Trainer;
