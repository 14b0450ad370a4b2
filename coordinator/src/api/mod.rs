//! What callers see: gRPC and HTTP, over one job service.

mod connections;
mod control;
pub mod grpc;
pub mod listeners;
pub mod service;
mod submit;

pub mod http {
    mod access;
    mod metrics;
    mod models;
    mod refusal;
    pub mod server;
}
