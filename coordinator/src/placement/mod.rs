//! Which of a job's workers take part in a step, and which shards each of them computes.

mod forecast;
pub mod links;
mod owners;
pub mod roster;
pub mod routing;
pub mod speed;
pub mod team;
pub mod worker;
