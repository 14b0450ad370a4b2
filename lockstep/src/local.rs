//! A coordinator in this process, for given jobs and for workers on this machine.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result};
use lockstep_common::{Kernels, Plan};
use lockstep_coordinator::{
    self as coordinator, Credentials, Ending, JobFolder, Listeners, Notice,
};
use lockstep_jobs::{Inputs, Spread, Submission, Ticket, check_fits};
use lockstep_proto::{Address, Token, wire};
use rlimit::Resource;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tokio::sync::mpsc::Receiver;

pub struct LocalCoordinator {
    pub address: Address,
    pub token: Token,
    pub handle: coordinator::Handle,
    notices: Receiver<coordinator::News>,
    jobs_left: usize,
}

pub enum Outcome<T> {
    /// Every job has ended, and the status says how.
    Ended(wire::Status),
    Interrupted(T),
}

/// How this machine's cores and memory are divided between workers and their coordinator.
pub struct ClusterSize {
    pub workers: usize,
    /// For each worker.
    pub threads: usize,
    pub coordinator_bytes: u64,
}

impl LocalCoordinator {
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
        let (token, jobs_left) = (credentials.token().clone(), jobs.len());
        let options = coordinator::Options {
            kernels,
            memory_bytes,
            listeners,
            open_status: false,
            credentials,
            shared_memory,
        };
        let jobs = coordinator::Jobs::Given(inputs.into(), submission, jobs);
        let (handle, notices) = coordinator::start(jobs, options).await?;
        Ok(Self { address, token, handle, notices, jobs_left })
    }

    /// Passes each notice to `on_notice`. Once the jobs have ended, `on_notice` has failed or
    /// `interruption` has completed, it stops the coordinator, which saves every job.
    pub async fn follow<T>(
        mut self,
        mut on_notice: impl FnMut(&Ticket, &Notice) -> Result<()>,
        interruption: impl Future<Output = Result<T>>,
    ) -> Result<Outcome<T>> {
        let (mut interruption, mut outcome) = (pin!(interruption), None);
        // The coordinator blocks while its notices are unread, so the status is awaited beside them.
        let mut last_status = pin!(self.handle.status());
        loop {
            let reason_to_stop = tokio::select! {
                news = self.notices.recv() => {
                    let Some((ticket, notice)) = news else { break };
                    if let Notice::Ended(Ending::Done { .. } | Ending::Failed(_)) = notice {
                        self.jobs_left -= 1;
                    }
                    on_notice(&ticket, &notice).err().map(Err)
                }
                status = &mut last_status, if self.jobs_left == 0 && outcome.is_none() => {
                    Some(status.map(Outcome::Ended))
                }
                reason = &mut interruption, if self.jobs_left > 0 && outcome.is_none() => {
                    Some(reason.map(Outcome::Interrupted))
                }
            };
            if outcome.is_none() && reason_to_stop.is_some() {
                outcome = reason_to_stop;
                self.handle.stop();
            }
        }
        outcome.context("the coordinator has stopped by itself")?
    }
}

impl ClusterSize {
    /// Chooses the `workers` and the `threads` that are not given. `plan` is the first job's. It is
    /// an error if a job does not fit the memory.
    pub fn choose(
        plan: &Plan,
        tickets: &[Ticket],
        workers: Option<usize>,
        threads: Option<usize>,
        memory_bytes: u64,
    ) -> Result<Self> {
        let (cores, jobs, spread) = (cores(), tickets.len(), tickets[0].settings.spread);
        // Under `auto` one worker may do all of a job, so the cores are divided between the jobs.
        let max_busy = match spread {
            Spread::Auto => jobs,
            Spread::All | Spread::UpTo(_) => jobs * spread.max_workers(plan),
        };
        let largest = |need: &dyn Fn(&Ticket) -> u64| tickets.iter().map(need).max().unwrap_or(0);
        let size = |workers: usize| {
            let busy = workers.min(max_busy);
            let at_workers = busy as u64 * largest(&|job| job.memory.worker);
            let at_coordinator = largest(&|job| job.memory.at_coordinator(busy.div_ceil(jobs)));
            let place = format!("with {busy} worker(s) on this machine");
            check_fits(at_workers + at_coordinator, memory_bytes, &place)?;
            let threads = threads.unwrap_or((cores / busy).max(1));
            Ok(Self { workers, threads, coordinator_bytes: memory_bytes - at_workers })
        };
        let max_useful = match spread {
            Spread::UpTo(_) => max_busy,
            _ if jobs == 1 && coordinator::is_worth_splitting(plan) => 2,
            _ => jobs,
        };
        let max_that_fit = (1..=max_useful.min(cores)).rfind(|&workers| size(workers).is_ok());
        size(workers.or(max_that_fit).unwrap_or(1))
    }
}

/// The memory that this process may use: the machine's, within its container's and its own limits.
pub fn memory_bytes() -> u64 {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(memory);
    let physical = match system.total_memory() {
        // The total is unknown, for example where /proc is hidden.
        0 => u64::MAX,
        total => system.cgroup_limits().map_or(total, |limits| limits.total_memory),
    };
    // These count address space, and the allocator and the threads reserve far more than they use.
    let limits = [Resource::AS, Resource::DATA].into_iter().flat_map(Resource::get_soft);
    limits.map(|limit| limit / 2).fold(physical, u64::min)
}

/// The cores that this process may use, within its affinity and its CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
