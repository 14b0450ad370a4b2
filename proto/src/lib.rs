//! The wire contract in `lockstep.proto`, and what both of its ends need: tensors in chunks or in
//! shared memory, the token, and the way to dial a coordinator.

mod address;
mod client;
mod convert;
mod framing;
mod selection;
mod shared_memory;
mod token;

use std::time::Duration;

pub use address::Address;
pub use client::{Client, WrongCertificate, connect, describe};
pub use framing::{CHUNK_BYTES, Inbox, Outbox, Payload, pieces};
pub use selection::{LATEST, Selection};
pub use shared_memory::{Offer, SHARED_MEMORY_FOLDER};
pub use token::{SERVER_NAME, Token, TokenSource, published_token_path};

/// The types generated from `lockstep.proto`.
pub mod wire {
    tonic::include_proto!("lockstep.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// Rises whenever a worker and a coordinator of different releases would misunderstand each other.
pub const PROTOCOL_VERSION: u32 = 2;

/// HTTP/2's default window and frame are far too small for tensors.
pub const WINDOW_BYTES: u32 = 32 << 20;
pub const FRAME_BYTES: u32 = 1 << 20;

/// The largest message that a coordinator takes: a chunk and what comes with it.
pub const MESSAGE_BYTES: usize = CHUNK_BYTES + (64 << 10);

/// A peer that is gone without a reset is given up after these two together.
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
pub const PING_TIMEOUT: Duration = Duration::from_secs(8);
