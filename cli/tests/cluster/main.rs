//! The `lockstep` binary as users run it: real processes, real gRPC, real signals.

mod chaos;
mod faults;
mod security;
mod support;
mod train;
