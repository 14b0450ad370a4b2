//! Drives the real state machine, arithmetic, framing, shared memory and checkpoint format through
//! a cluster in simulated time.

mod faults;
mod jobs;
mod placement;
mod process;
mod shelf;
mod world;
