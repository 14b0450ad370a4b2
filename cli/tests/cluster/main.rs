//! The `lockstep` binary as users run it: real processes, real gRPC, real signals.

mod chaos;
mod download;
mod faults;
mod files;
mod http;
mod jobs;
mod pods;
mod proxy;
mod rounds;
mod security;
mod support;
mod sweep;
mod train;
