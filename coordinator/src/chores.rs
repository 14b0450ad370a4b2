//! Opens, evaluates and saves jobs, on two threads of their own so that no step is held up.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use lockstep_common::{Job, Kernels, Tensor, evaluate};
use rayon::ThreadPool;
use tokio::sync::oneshot;
use tracing::warn;

use crate::driver::{Handle, Input, News};
use crate::machine::{
    Checkpoint, Chore, Event, MemoryNeeds, RunId, SaveError, Scores, Ticket, check_fits,
};
use crate::storage::{FolderTaken, Inputs, JobFolder, StateFolder};

/// A job that has brought the coordinator down so often is not opened again by itself.
const MOST_CRASHES: u32 = 2;

/// Where a ticket's inputs and its folder are.
pub(crate) enum Library {
    Stored(Arc<StateFolder>),
    Given(Inputs, HashMap<String, Arc<JobFolder>>),
}

/// A job that is open.
pub(crate) struct Run {
    job: Arc<Job>,
    folder: Arc<JobFolder>,
    /// Lets other jobs find them in memory.
    _inputs: Inputs,
}

pub(crate) struct Chores {
    library: Arc<Library>,
    kernels: Kernels,
    memory_bytes: u64,
    handle: Handle,
    tickets: HashMap<RunId, Arc<Ticket>>,
    runs: HashMap<RunId, Run>,
    most_lines: Arc<AtomicUsize>,
    disk: Thread,
    scorer: Thread,
    /// A pool of its own, or an update would queue behind an evaluation.
    pool: Arc<ThreadPool>,
}

/// Does its tasks in their order. Each open job and each caller has only a few waiting.
#[derive(Clone)]
pub(crate) struct Thread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Chores {
    pub fn start(
        library: Library,
        kernels: Kernels,
        memory_bytes: u64,
        handle: Handle,
    ) -> Result<Self> {
        Ok(Self {
            library: library.into(),
            kernels,
            memory_bytes,
            handle,
            tickets: HashMap::new(),
            runs: HashMap::new(),
            most_lines: Arc::default(),
            disk: Thread::start("disk")?,
            scorer: Thread::start("evaluate")?,
            pool: rayon::ThreadPoolBuilder::new().build().context("cannot start threads")?.into(),
        })
    }

    /// Every change to a job's folder goes through it, so that none overtakes another.
    pub fn disk(&self) -> Thread {
        self.disk.clone()
    }

    /// The largest state of any job that has been open.
    pub fn most_lines(&self) -> Arc<AtomicUsize> {
        self.most_lines.clone()
    }

    pub fn perform(&mut self, run: RunId, chore: Chore) -> Option<News> {
        let (handle, kernels) = (self.handle.clone(), self.kernels);
        match chore {
            Chore::Open(ticket) => {
                let (library, ticket) = (self.library.clone(), Arc::<Ticket>::from(ticket));
                self.tickets.insert(run, ticket.clone());
                self.name_suspect();
                let memory_bytes = self.memory_bytes;
                self.disk.queue(move || {
                    handle.blocking_send(Input::Opened(run, library.open(&ticket, memory_bytes)));
                });
            }
            Chore::Evaluate { parameters, with_train } => {
                let (job, pool) = (self.runs[&run].job.clone(), self.pool.clone());
                self.scorer.queue(move || {
                    let scores = pool.install(|| score(&job, kernels, &parameters, with_train));
                    handle.blocking_send(Input::Event(Event::Evaluated(run, scores)));
                });
            }
            Chore::Save(checkpoint) => {
                let (job, folder) = (self.runs[&run].job.clone(), self.runs[&run].folder.clone());
                let (library, ticket) = (self.library.clone(), self.tickets[&run].clone());
                self.disk.queue(move || {
                    let saved =
                        library.restore(&ticket).and_then(|()| folder.save(&job, &checkpoint));
                    // Its memory is free before the next checkpoint can be asked for.
                    drop(checkpoint);
                    let saved = saved.map_err(|error| SaveError {
                        reason: format!("{error:#}"),
                        is_permanent: error.is::<FolderTaken>(),
                    });
                    handle.blocking_send(Input::Event(Event::Saved(run, saved)));
                });
            }
            Chore::Announce(notice) => return Some((self.tickets[&run].clone(), notice)),
            Chore::Close(failure) => {
                let (library, ticket) = (self.library.clone(), self.tickets.remove(&run)?);
                self.name_suspect();
                let (Run { folder, .. }, failure) = self.runs.remove(&run).zip(failure)?;
                self.disk.queue(move || {
                    let saved =
                        library.restore(&ticket).and_then(|()| folder.save_failure(failure));
                    saved.unwrap_or_else(|error| warn!("{error:#}"));
                });
            }
        }
        None
    }

    pub fn opened(&mut self, id: RunId, result: Result<(Run, Checkpoint)>) -> Event {
        let result = result.map_err(|error| format!("{error:#}")).map(|(run, checkpoint)| {
            let job = run.job.clone();
            self.most_lines.fetch_max(job.plan.state_lines(), Ordering::Relaxed);
            self.runs.insert(id, run);
            (job, checkpoint)
        });
        Event::Opened(id, result)
    }

    /// Of the open jobs, the one that needs the most memory is the likeliest cause of a crash.
    fn name_suspect(&self) {
        if let Library::Stored(state) = &*self.library {
            let size =
                |(run, ticket): &(&RunId, &Arc<Ticket>)| (ticket.memory.at_coordinator(1), **run);
            let suspect = self.tickets.iter().max_by_key(size).map(|(_, ticket)| ticket.id.clone());
            let state = state.clone();
            self.disk.queue(move || state.set_suspect(suspect.as_deref()));
        }
    }

    /// Returns once all is written and every folder is let go of.
    pub async fn finish(self) {
        let disk = self.disk();
        drop(self);
        let _ = disk.run(|| Ok(())).await;
    }
}

impl Library {
    fn restore(&self, ticket: &Ticket) -> Result<()> {
        match self {
            Self::Stored(state) => state.restore_ticket(ticket),
            Self::Given(..) => Ok(()),
        }
    }

    fn open(&self, ticket: &Ticket, memory_bytes: u64) -> Result<(Run, Checkpoint)> {
        ensure!(
            ticket.crashes < MOST_CRASHES,
            "the coordinator has crashed twice with this job open, probably for lack of memory; \
             `lockstep resume` tries it again"
        );
        let check = |needs: MemoryNeeds| {
            check_fits(needs.at_coordinator(1), memory_bytes, "at the coordinator")
        };
        check(ticket.memory)?;
        self.restore(ticket)?;
        let (inputs, folder) = match self {
            Self::Stored(state) => {
                let inputs = state.inputs.load(&ticket.data, ticket.start.as_deref())?;
                (inputs, JobFolder::open(&state.job_path(&ticket.id), ticket, false)?.into())
            }
            Self::Given(inputs, folders) => (inputs.clone(), folders[&ticket.id].clone()),
        };
        let job = Arc::new(ticket.job(&inputs)?);
        // The ticket may not have known.
        check(MemoryNeeds::of(&job, ticket.settings.spread == lockstep_jobs::Spread::All))?;
        let checkpoint = folder.resume(&job)?;
        Ok((Run { job, folder, _inputs: inputs }, checkpoint))
    }
}

impl Thread {
    pub async fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.queue(move || drop(reply.send(task())));
        answer.await?
    }

    fn start(name: &str) -> Result<Self> {
        let (sender, tasks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let work = move || tasks.into_iter().for_each(|task| task());
        std::thread::Builder::new().name(name.to_owned()).spawn(work)?;
        Ok(Self(sender))
    }

    fn queue(&self, task: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(task)).expect("the thread lasts as long as any sender");
    }
}

pub(crate) fn score(job: &Job, kernels: Kernels, parameters: &Tensor, with_train: bool) -> Scores {
    let accuracy = |data| evaluate(kernels, &job.plan.network, parameters, data).accuracy();
    let validation_accuracy = job.validation.as_ref().map(accuracy);
    let train_accuracy = with_train.then(|| job.train_accuracy(kernels, parameters));
    Scores { test_accuracy: accuracy(&job.test), validation_accuracy, train_accuracy }
}
