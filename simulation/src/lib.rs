//! Drives the real scheduler and the real worker core through a cluster in simulated time, with the
//! real arithmetic, framing, shared memory and checkpoint format. It consists only of tests.

#![cfg(test)]

mod peers;
mod process;
mod stored_job;
mod timeline;
mod world;

// The tests.
mod adders;
mod faults;
mod lending;
mod placement;
