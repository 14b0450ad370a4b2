//! The coordinator: shards jobs across workers, applies their gradients, evaluates and saves.
//!
//! `scheduler`, `run` and `placement` make every decision, and know of no socket, file or clock.
//! `runtime`, `api` and `store` connect them to those.

mod api;
mod messages;
mod placement;
mod record;
mod run;
mod runtime;
mod scheduler;
mod start;
mod store;
mod time;

pub use api::listeners::Listeners;
pub use messages::{Ending, Notice};
pub use placement::team::is_worth_splitting;
pub use runtime::executor::News;
pub use runtime::handle::Handle;
pub use start::{Jobs, Options, start};
pub use store::credentials::Credentials;
pub use store::job::JobFolder;
pub use store::state::StateFolder;

/// The part that does no I/O, for a driver of one's own such as the simulation.
pub mod core {
    pub use crate::messages::{Action, Effect, Event, RunId, SaveError};
    pub use crate::placement::worker::{Profile, WorkerId};
    pub use crate::record::{Checkpoint, Outcome, Progress, Record};
    pub use crate::run::evaluator::score;
    pub use crate::scheduler::{cluster::Cluster, queue::JobQueue, status::status};
    pub use crate::store::checkpoint::{decode as decode_checkpoint, encode as encode_checkpoint};
    pub use crate::time::Time;
}
