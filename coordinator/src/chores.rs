//! Opens, evaluates and saves jobs, on two threads of their own so that no step is held up.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use lockstep_common::{Job, Kernels, Tensor, evaluate};
use rayon::ThreadPool;
use tokio::sync::oneshot;
use tracing::warn;

use crate::driver::{Handle, Input, News};
use crate::machine::{Checkpoint, Chore, Event, RunId, Scores, Ticket};
use crate::storage::{Inputs, JobFolder, StateFolder};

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
    pub fn start(library: Library, kernels: Kernels, handle: Handle) -> Result<Self> {
        Ok(Self {
            library: library.into(),
            kernels,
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
                let open = move || handle.blocking_send(Input::Opened(run, library.open(&ticket)));
                self.disk.queue(open);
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
                self.disk.queue(move || {
                    let saved =
                        folder.save(&job, &checkpoint).map_err(|error| format!("{error:#}"));
                    handle.blocking_send(Input::Event(Event::Saved(run, saved)));
                });
            }
            Chore::Announce(notice) => return Some((self.tickets[&run].clone(), notice)),
            Chore::Close(failure) => {
                self.tickets.remove(&run);
                let (Run { folder, .. }, failure) = self.runs.remove(&run).zip(failure)?;
                self.disk.queue(move || drop(folder.end(&failure).inspect_err(|e| warn!("{e:#}"))));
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

    /// Returns once all is written and every folder is let go of.
    pub async fn finish(self) {
        let disk = self.disk();
        drop(self);
        let _ = disk.run(|| Ok(())).await;
    }
}

impl Library {
    fn open(&self, ticket: &Ticket) -> Result<(Run, Checkpoint)> {
        let (inputs, folder) = match self {
            Self::Stored(state) => {
                let inputs = state.inputs.load(&ticket.data, ticket.start.as_deref())?;
                (inputs, JobFolder::open(&state.job_path(&ticket.id), ticket, false)?.into())
            }
            Self::Given(inputs, folders) => (inputs.clone(), folders[&ticket.id].clone()),
        };
        let job = Arc::new(ticket.job(&inputs)?);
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
