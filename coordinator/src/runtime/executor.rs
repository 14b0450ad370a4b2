//! Opens, evaluates and saves jobs, on two threads of their own so that no step is held up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_jobs::Ticket;
use rayon::ThreadPool;
use tracing::warn;

use super::handle::{Handle, Input};
use super::offload::pool_with_a_thread_on_each_core;
use super::serial::SerialThread;
use super::source::{JobSource, OpenJob};
use crate::messages::{Effect, Event, Notice, RunId, SaveError};
use crate::record::Checkpoint;
use crate::run::evaluator::score;
use crate::store::lock::FolderTaken;

/// A notice, and the job that it is about.
pub type News = (Arc<Ticket>, Notice);

pub(crate) struct Executor {
    /// Every change to a job's folder goes through it, so that none overtakes another.
    pub disk: SerialThread,
    /// The size of the largest state of any job that has been open. No worker may send more.
    pub max_lines: Arc<AtomicUsize>,
    pub memory_bytes: u64,
    pub handle: Handle,
    source: Arc<JobSource>,
    kernels: Kernels,
    tickets: HashMap<RunId, Arc<Ticket>>,
    jobs: HashMap<RunId, OpenJob>,
    evaluation_thread: SerialThread,
    /// Evaluation has its own pool, or an update would queue behind it.
    evaluation_pool: Arc<ThreadPool>,
}

impl Executor {
    pub fn start(
        source: JobSource,
        kernels: Kernels,
        memory_bytes: u64,
        handle: Handle,
    ) -> Result<Self> {
        let pool = pool_with_a_thread_on_each_core().context("cannot start threads")?;
        Ok(Self {
            disk: SerialThread::start("disk")?,
            max_lines: Arc::default(),
            source: source.into(),
            kernels,
            memory_bytes,
            handle,
            tickets: HashMap::new(),
            jobs: HashMap::new(),
            evaluation_thread: SerialThread::start("evaluate")?,
            evaluation_pool: pool.into(),
        })
    }

    pub fn perform(&mut self, run: RunId, effect: Effect) -> Option<News> {
        let (handle, source, kernels) = (self.handle.clone(), self.source.clone(), self.kernels);
        match effect {
            Effect::Open(ticket) => {
                let (ticket, memory_bytes) = (Arc::<Ticket>::from(ticket), self.memory_bytes);
                self.tickets.insert(run, ticket.clone());
                self.record_crash_suspect();
                self.disk.queue(move || {
                    handle.blocking_send(Input::Opened(run, source.open(&ticket, memory_bytes)));
                });
            }
            Effect::Evaluate { parameters, with_train } => {
                let (job, pool) = (self.jobs[&run].job.clone(), self.evaluation_pool.clone());
                self.evaluation_thread.queue(move || {
                    let scores = pool.install(|| score(&job, kernels, &parameters, with_train));
                    handle.blocking_send(Input::Event(Event::Evaluated(run, scores)));
                });
            }
            Effect::Save(checkpoint) => {
                let (open, ticket) = (self.jobs[&run].clone(), self.tickets[&run].clone());
                self.disk.queue(move || {
                    let restored = source.restore_ticket(&ticket);
                    let saved = restored.and_then(|()| open.folder.save(&open.job, &checkpoint));
                    // The memory and the folder must be free by the time that the run hears of it.
                    drop((checkpoint, open));
                    let saved = saved.map_err(|error| SaveError {
                        reason: format!("{error:#}"),
                        is_permanent: error.is::<FolderTaken>(),
                    });
                    handle.blocking_send(Input::Event(Event::Saved(run, saved)));
                });
            }
            Effect::Announce(notice) => return Some((self.tickets[&run].clone(), notice)),
            Effect::Close(failure) => {
                let (open, ticket) = (self.jobs.remove(&run), self.tickets.remove(&run));
                self.record_crash_suspect();
                if let (Some(open), Some(ticket), Some(failure)) = (open, ticket, failure) {
                    self.disk.queue(move || {
                        let restored = source.restore_ticket(&ticket);
                        let saved = restored.and_then(|()| open.folder.save_failure(failure));
                        saved.unwrap_or_else(|error| warn!("{error:#}"));
                    });
                }
            }
        }
        None
    }

    /// Keeps a job that the disk's thread has opened, and returns the event for the scheduler.
    pub fn opened(&mut self, run: RunId, result: Result<(OpenJob, Checkpoint)>) -> Event {
        let result = result.map_err(|error| format!("{error:#}")).map(|(open, checkpoint)| {
            let job = open.job.clone();
            self.max_lines.fetch_max(job.plan.state_lines(), Ordering::Relaxed);
            self.jobs.insert(run, open);
            (job, checkpoint)
        });
        Event::Opened(run, result)
    }

    /// Returns once everything is written and every folder is unlocked.
    pub async fn finish(self) {
        let disk = self.disk.clone();
        drop(self);
        let _ = disk.run(|| Ok(())).await;
    }

    /// Of the open jobs, the one that needs the most memory is the likeliest cause of a crash.
    fn record_crash_suspect(&self) {
        if let JobSource::Stored(state) = &*self.source {
            let open = self.tickets.iter();
            let largest = open.max_by_key(|&(run, job)| (job.memory.at_coordinator(1), run));
            let (state, suspect) = (state.clone(), largest.map(|(_, job)| job.id.clone()));
            self.disk.queue(move || state.crashes.set_suspect(suspect.as_deref()));
        }
    }
}
