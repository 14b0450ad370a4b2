//! A coordinator in this process, for given jobs and for workers on this machine.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_coordinator::{
    Credentials, Handle, JobFolder, Jobs, Listeners, News, Notice, Options,
};
use lockstep_jobs::{Inputs, Submission, Ticket, check_fits};
use lockstep_proto::{Address, Token, wire};
use rlimit::Resource;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tokio::sync::mpsc::Receiver;

pub struct Local {
    pub address: Address,
    pub token: Token,
    pub handle: Handle,
    news: Receiver<News>,
    unended: usize,
}

pub enum Ending<T> {
    /// Every job has ended, and this is how.
    Over(wire::Status),
    Interrupted(T),
}

impl Local {
    /// It listens on a free port of the loopback, with credentials that are never stored.
    pub async fn start(
        inputs: Inputs,
        submission: Submission,
        jobs: Vec<(Ticket, JobFolder)>,
        kernels: Kernels,
        memory_bytes: u64,
        shared_memory: Option<PathBuf>,
    ) -> Result<Self> {
        let listeners = Listeners::bind((Ipv4Addr::LOCALHOST, 0).into(), None).await?;
        let address = listeners.grpc_address()?.to_string().parse().map_err(anyhow::Error::msg)?;
        let credentials = Credentials::generate()?;
        let (token, unended) = (credentials.token().clone(), jobs.len());
        let options = Options {
            kernels,
            memory_bytes,
            listeners,
            open_status: false,
            credentials,
            shared_memory,
        };
        let (handle, news) =
            lockstep_coordinator::start(Jobs::Given(inputs, submission, jobs), options).await?;
        Ok(Self { address, token, handle, news, unended })
    }

    /// Passes each notice to `listen` until the jobs have ended, `listen` fails or `interruption`
    /// completes. Then it stops the coordinator, which saves every job.
    pub async fn follow<T>(
        mut self,
        mut listen: impl FnMut(&Ticket, &Notice) -> Result<()>,
        interruption: impl Future<Output = Result<T>>,
    ) -> Result<Ending<T>> {
        let (mut interruption, mut ending) = (pin!(interruption), None);
        // The coordinator may be waiting for its news to be read, so no question may hold that up.
        let mut last_status = pin!(self.handle.status());
        loop {
            let reason_to_stop = tokio::select! {
                news = self.news.recv() => {
                    let Some((ticket, notice)) = news else { break };
                    let has_ended = matches!(notice, Notice::Ended(lockstep_coordinator::Ending::Done { .. }) | Notice::Ended(lockstep_coordinator::Ending::Failed(_)));
                    self.unended -= usize::from(has_ended);
                    listen(&ticket, &notice).err().map(Err)
                }
                status = &mut last_status, if self.unended == 0 && ending.is_none() => {
                    Some(status.map(Ending::Over))
                }
                reason = &mut interruption, if self.unended > 0 && ending.is_none() => {
                    Some(reason.map(Ending::Interrupted))
                }
            };
            if ending.is_none() && reason_to_stop.is_some() {
                ending = reason_to_stop;
                self.handle.stop();
            }
        }
        ending.context("the coordinator has stopped by itself")?
    }
}

/// The memory that this process may use: the machine's, within its container's and its own limits.
pub fn memory_bytes() -> u64 {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(memory);
    let physical = match system.total_memory() {
        // It is unknown, as where /proc is hidden.
        0 => u64::MAX,
        total => system.cgroup_limits().map_or(total, |limits| limits.total_memory),
    };
    let limits = [Resource::AS, Resource::DATA].into_iter().flat_map(Resource::get_soft);
    limits.fold(physical, u64::min)
}

/// What so many computing workers leave of the memory for their coordinator. It is an error if
/// that is too little for one of the jobs.
pub fn coordinator_memory(tickets: &[Ticket], workers: usize, memory_bytes: u64) -> Result<u64> {
    let largest = |need: &dyn Fn(&Ticket) -> u64| tickets.iter().map(need).max().unwrap_or(0);
    let at_workers = workers as u64 * largest(&|ticket| ticket.memory.worker);
    let at_coordinator = largest(&|job| job.memory.at_coordinator(workers.div_ceil(tickets.len())));
    let place = format!("with {workers} worker(s) on this machine");
    check_fits(at_workers + at_coordinator, memory_bytes, &place)?;
    Ok(memory_bytes - at_workers)
}
