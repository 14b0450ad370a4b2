//! How a worker is set up.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use lockstep_common::Kernels;
use lockstep_proto::{Address, TokenSource};

pub struct Options {
    pub coordinator: Address,
    pub token: TokenSource,
    pub name: String,
    pub threads: usize,
    pub kernels: Kernels,
    /// How much data it will hold. The shards that it computes are held even if they take more.
    pub cache_bytes: u64,
    /// It is given no job that needs more.
    pub memory_bytes: u64,
    /// Where to look for shared memory. `None` forbids it.
    pub shared_memory: Option<PathBuf>,
    /// Where to listen for the other workers of its team. An unspecified address stands for the one
    /// from which it reaches the coordinator, and for none if that is on this host.
    pub peer_address: SocketAddr,
    /// How long to try for the first connection. After that, it reconnects for ever.
    pub join_timeout: Duration,
}
