//! Puts a coordinator's parts together.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use lockstep_common::Kernels;
use lockstep_jobs::{Inputs, Submission, Ticket};
use lockstep_proto::{Offer, wire};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::api::listeners::Listeners;
use crate::api::service::JobService;
use crate::api::{grpc, http};
use crate::record::{Progress, Record};
use crate::runtime::driver;
use crate::runtime::executor::{Executor, News};
use crate::runtime::handle::Handle;
use crate::runtime::session::Sessions;
use crate::runtime::source::JobSource;
use crate::scheduler::cluster::Cluster;
use crate::scheduler::queue::JobQueue;
use crate::store::credentials::Credentials;
use crate::store::job::JobFolder;
use crate::store::state::StateFolder;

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
    Given(Box<Inputs>, Submission, Vec<(Ticket, JobFolder)>),
}

/// Starts or resumes the jobs, and serves on the current tokio runtime. The news must be read to
/// its end, which comes after [`Handle::stop`].
pub async fn start(jobs: Jobs, options: Options) -> Result<(Handle, mpsc::Receiver<News>)> {
    let Options { kernels, memory_bytes, listeners, shared_memory, .. } = options;
    let hello = wire::Hello::of_this_process(kernels)?;
    shared_memory.iter().for_each(|folder| Offer::remove_abandoned(folder));
    let (queue, source, state) = match jobs {
        Jobs::Stored(state) => {
            let (tickets, submissions) = state.load()?;
            let records = tickets.into_iter().map(|ticket| state.record(ticket)).collect();
            (JobQueue::new(records, submissions), JobSource::Stored(state.clone()), Some(state))
        }
        Jobs::Given(inputs, submission, jobs) => {
            let records =
                jobs.iter().map(|(ticket, _)| Record::new(ticket.clone(), Progress::default()));
            let queue = JobQueue::new(records.collect(), vec![submission]);
            let folders = jobs.into_iter().map(|(ticket, folder)| (ticket.id, Arc::new(folder)));
            (queue, JobSource::Given(inputs, folders.collect()), None)
        }
    };
    let (handle, inputs) = Handle::new();
    let executor = Executor::start(source, kernels, memory_bytes, handle.clone())?;
    let jobs = state.map(|state| Arc::new(JobService::new(state, &executor)));
    let sessions = Sessions::new(&executor, hello, shared_memory.clone());
    let cluster = Cluster::new(queue, memory_bytes);
    let news =
        driver::start(cluster, kernels, executor, shared_memory, (handle.clone(), inputs)).await;

    let (identity, token) = options.credentials.into_identity_and_token();
    let is_public = |listener: &TcpListener| {
        options.open_status || listener.local_addr().is_ok_and(|address| address.ip().is_loopback())
    };
    if let Some((listener, jobs)) = listeners.http.zip(jobs.clone()) {
        let is_status_public = is_public(&listener);
        http::server::serve(listener, jobs, kernels, token.clone(), is_status_public)?;
    }
    let is_status_public = is_public(&listeners.grpc);
    let service = grpc::Service { jobs, handle: handle.clone(), sessions, token, is_status_public };
    grpc::serve(listeners.grpc, identity, service).await?;
    Ok((handle, news))
}
