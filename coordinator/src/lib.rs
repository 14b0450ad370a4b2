//! The coordinator: shards jobs across workers, applies their gradients, evaluates and saves.
//!
//! `machine` makes every decision. The rest connects it to the clock, the network and the disk.

mod chores;
mod connections;
mod credentials;
mod desk;
mod driver;
mod dual_stack;
mod grpc;
mod http;
mod machine;
mod session;
mod storage;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_proto::wire;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

pub use credentials::Credentials;
pub use driver::{Handle, News};
use lockstep_jobs::{Inputs, Submission, Ticket};
pub use machine::{Ending, Notice, is_worth_splitting};
pub use storage::{JobFolder, StateFolder};

use chores::Library;
use machine::{Cluster, Progress, Record};

pub struct Options {
    pub kernels: Kernels,
    /// What its open jobs may take together.
    pub memory_bytes: u64,
    pub listeners: Listeners,
    /// Whether the status needs no token even on a listener that is not loopback.
    pub open_status: bool,
    pub credentials: Credentials,
    /// Where to create shared memory. `None` forbids it.
    pub shared_memory: Option<PathBuf>,
}

pub enum Jobs {
    /// Those of a state folder, and whichever are submitted.
    Stored(Arc<StateFolder>),
    /// Only these, each in its folder.
    Given(Inputs, Submission, Vec<(Ticket, JobFolder)>),
}

pub struct Listeners {
    grpc: TcpListener,
    http: Option<TcpListener>,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Self> {
        let bind = async |address, protocol| {
            let listener = dual_stack::bind(address).await;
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

/// Starts or resumes the jobs, and serves on the current tokio runtime. The news must be read to
/// its end, which comes after [`Handle::stop`].
pub async fn start(jobs: Jobs, options: Options) -> Result<(Handle, mpsc::Receiver<News>)> {
    let Options { kernels, memory_bytes, listeners, open_status, credentials, shared_memory } =
        options;
    let hello = wire::Hello::of_this_process(kernels)?;
    shared_memory.iter().for_each(|folder| lockstep_proto::Offer::remove_abandoned(folder));
    let (records, submissions, library, state) = match jobs {
        Jobs::Stored(state) => {
            let (tickets, submissions) = state.load()?;
            let records = tickets.into_iter().map(|ticket| state.record(ticket)).collect();
            (records, submissions, Library::Stored(state.clone()), Some(state))
        }
        Jobs::Given(inputs, submission, jobs) => {
            let record =
                |(ticket, _): &(Ticket, _)| Record::new(ticket.clone(), Progress::default());
            let records = jobs.iter().map(record).collect();
            let folders = jobs.into_iter().map(|(ticket, folder)| (ticket.id, Arc::new(folder)));
            (records, vec![submission], Library::Given(inputs, folders.collect()), None)
        }
    };
    let (handle, queue) = Handle::new();
    let chores = chores::Chores::start(library, kernels, memory_bytes, handle.clone())?;
    let desk = state
        .map(|state| Arc::new(desk::Desk::new(state, handle.clone(), chores.disk(), memory_bytes)));
    let sessions =
        session::Sessions::new(chores.most_lines(), handle.clone(), hello, shared_memory);
    let news =
        driver::start(Cluster::new(kernels, memory_bytes, records, submissions), chores, queue)
            .await;

    let (identity, token) = credentials.into_service();
    let is_open = |listener: &TcpListener| {
        open_status || listener.local_addr().is_ok_and(|address| address.ip().is_loopback())
    };
    if let Some((listener, desk)) = listeners.http.zip(desk.clone()) {
        let is_status_open = is_open(&listener);
        http::serve(listener, desk, kernels, token.clone(), is_status_open)?;
    }
    let is_status_open = is_open(&listeners.grpc);
    let service = grpc::Service { desk, handle: handle.clone(), sessions, token, is_status_open };
    grpc::serve(listeners.grpc, identity, service).await?;
    Ok((handle, news))
}
