//! A worker: dials the coordinator, holds the shards that it is told to, and computes.
//!
//! It needs no files, and all that it holds can be fetched or computed again.

/// What a worker does with its orders. It does no I/O and reads no clock, so both the runtime and
/// the simulation can drive it.
pub mod core {
    mod exchange;
    pub mod task;
    pub mod worker;
}

/// Drives the core with tokio, gRPC and a rayon pool.
mod runtime {
    pub mod compute;
    pub mod connection;
    pub mod options;
    pub mod peer_link;
    pub mod peers;
    pub mod reconnect;
    pub mod run_queue;
}

pub use runtime::options::Options;
pub use runtime::reconnect::run;
