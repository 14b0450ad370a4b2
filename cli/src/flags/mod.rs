//! Flags that several commands share.

mod compute;
mod connection;
mod job;
mod model;
mod samples;

pub use compute::ComputeFlags;
pub use connection::{Connection, GRPC_ADDRESS, HTTP_ADDRESS, TOKEN_VARIABLE};
pub use job::{JobDefinition, JobFlags, SweepFlags, built_in_recipe};
pub use model::{JOB_ID_HEADING, ModelFlags};
pub use samples::SampleFlags;

pub const STATE_FOLDER: &str = "lockstep-state";

/// Parses a number from 1 to `max`.
pub fn count(max: usize) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=max as u64).into()
}
