//! The `lockstep` binary as users run it: real processes, real gRPC, real signals.

mod adders;
mod chaos;
mod convolution;
mod damage;
mod download;
mod faults;
mod files;
mod http;
mod jobs;
mod load;
mod outputs;
mod pods;
mod proxy;
mod release;
mod remote;
mod rounds;
mod scale;
mod security;
mod support;
mod sweep;
mod train;
mod watching;
