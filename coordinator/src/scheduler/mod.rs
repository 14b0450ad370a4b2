//! All the jobs and all the workers: the queue, the pool, and which job has which workers.

pub mod cluster;
mod crowding;
mod lending;
mod pool;
pub mod queue;
pub mod status;
