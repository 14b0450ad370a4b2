//! The coordinator: shards a job across workers, applies their gradients, evaluates and saves.
//!
//! `machine` makes every decision. The rest connects it to the clock, the network and the disk.

mod checkpoint;
mod credentials;
mod driver;
mod grpc;
mod http;
mod machine;
mod session;
mod storage;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use lockstep_common::Job;
use lockstep_proto::wire;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

pub use credentials::Credentials;
pub use driver::Handle;
pub use machine::{Epoch, Notice, Scores, Settings, Spread};
pub use storage::{JobFolder, StateFolder};

pub struct Options {
    pub settings: Settings,
    pub listeners: Listeners,
    /// Whether the status needs no token even on a listener that is not loopback.
    pub open_status: bool,
    pub credentials: Credentials,
    /// Where to create shared memory. `None` forbids it.
    pub shared_memory: Option<PathBuf>,
}

pub struct Listeners {
    grpc: TcpListener,
    http: Option<TcpListener>,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Self> {
        let bind = async |address, protocol| {
            let listener = TcpListener::bind(address).await;
            listener.with_context(|| format!("cannot listen for {protocol} on {address}"))
        };
        let grpc = bind(grpc, "gRPC").await?;
        let http = match http {
            Some(address) => Some(bind(address, "HTTP").await?),
            None => None,
        };
        Ok(Self { grpc, http })
    }

    pub fn grpc_address(&self) -> Result<SocketAddr> {
        Ok(self.grpc.local_addr()?)
    }

    pub fn http_address(&self) -> Result<Option<SocketAddr>> {
        Ok(self.http.as_ref().map(TcpListener::local_addr).transpose()?)
    }
}

/// Starts the job, or resumes it from its folder, and serves on the current tokio runtime. The
/// notices must be read, up to the one that answers [`Handle::stop`].
pub async fn start(
    job: Job,
    folder: JobFolder,
    options: Options,
) -> Result<(Handle, mpsc::Receiver<Notice>)> {
    let Options { settings, listeners, open_status, credentials, shared_memory } = options;
    let job = Arc::new(job);
    let hello = wire::Hello::of_this_process(settings.kernels)?;
    shared_memory.iter().for_each(|folder| lockstep_proto::Offer::remove_abandoned(folder));
    let (handle, notices) = driver::start(job.clone(), folder, settings)?;

    let (identity, token) = credentials.into_service();
    let is_open = |listener: &TcpListener| {
        open_status || listener.local_addr().is_ok_and(|address| address.ip().is_loopback())
    };
    if let Some(listener) = listeners.http {
        let is_status_open = is_open(&listener);
        http::serve(listener, handle.clone(), token.clone(), is_status_open);
    }
    let sessions = session::Sessions::new(&job.plan, handle.clone(), hello, shared_memory);
    let is_status_open = is_open(&listeners.grpc);
    let service = grpc::Service { job, handle: handle.clone(), sessions, token, is_status_open };
    grpc::serve(listeners.grpc, identity, service).await?;
    Ok((handle, notices))
}
