//! Training: from a recipe and a data set to the sums of each round, and the updates they make.

mod backprop;
mod init;
pub mod job;
mod local_steps;
mod optimizer;
pub mod plan;
pub mod recipe;
#[cfg(test)]
mod reference_tests;
pub mod self_check;
pub mod state;
pub mod trainer;
pub mod tree;
