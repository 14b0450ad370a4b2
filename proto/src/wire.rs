//! The types generated from `lockstep.proto`.

tonic::include_proto!("lockstep.v1");

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// Rises whenever a worker and a coordinator of different releases would misunderstand each other.
pub const PROTOCOL_VERSION: u32 = 3;
