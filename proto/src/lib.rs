//! The wire contract in `lockstep.proto`, and what both of its ends need.

mod address;
mod convert;
mod machine;
mod route;
mod states;
mod text;
mod usage;
pub mod wire;

/// Who may call a coordinator or a worker, and how a caller knows that it is the right one.
mod auth {
    pub mod dial;
    pub mod identity;
    pub mod token;
}

/// How tensors travel: in chunks over gRPC, or through shared memory.
mod transport {
    pub mod descriptors;
    pub mod framing;
    pub mod http2;
    pub mod offer;
    pub mod publish;
    pub mod shared_memory;
}

pub use address::Address;
pub use auth::dial::{Client, WrongCertificate, connect};
pub use auth::identity::Identity;
pub use auth::token::{SERVER_NAME, Token, TokenSource, published_token_path};
pub use route::EvenCut;
pub use states::{JobState, Transport, WorkerChange, WorkerState};
pub use text::{describe, one_line, printable};
pub use transport::descriptors::FileChannel;
pub use transport::framing::{
    CHUNK_BYTES, Inbox, MESSAGE_BYTES, Outbox, Payload, pieces, read_lines,
};
pub use transport::http2::{FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, WINDOW_BYTES};
pub use transport::offer::{Offer, SHARED_MEMORY_FOLDER};
pub use transport::publish::Publisher;
pub use usage::TIME_PARTS;
