//! Connects the scheduler to the clock, the workers' streams, the cores and the disk.

pub mod driver;
pub mod executor;
pub mod handle;
mod offload;
pub mod serial;
pub mod session;
pub mod source;
