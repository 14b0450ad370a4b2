//! One open job: its round or its lease, its evaluation and its checkpoints.

mod checkpointer;
pub mod evaluator;
pub mod job_run;
mod lease;
mod meter;
mod orders;
mod parts;
mod round;
mod route;
