//! Lockstep as a library: the named data sets, and training on a cluster inside this process.
//!
//! `examples/train.rs` shows how. A program that only loads and predicts needs just the crates
//! `lockstep-common` and `lockstep-formats`.

pub mod datasets;
pub mod download;
#[doc(hidden)]
pub mod local;

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use lockstep_common::{Job, Kernels, Model, Recipe};
use lockstep_coordinator::{JobFolder, Notice};
pub use lockstep_jobs::Epoch;
use lockstep_jobs::{Inputs, Submission, Ticket};
use lockstep_proto::{SHARED_MEMORY_FOLDER, TokenSource};
use tokio::sync::{mpsc, oneshot};

use local::{Ending, Local};

/// A training on a thread of its own. Dropping it stops the training, and waits for that.
struct Training {
    /// The thread stops when this is dropped.
    running: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Result<Model>>>,
}

/// Trains with one worker on every core, and calls `progress` after each epoch. As with `lockstep
/// train`, the checkpoints and the model go to `folder`, and a job that was cut short resumes.
///
/// Dropping the future saves a checkpoint and frees the folder. The drop blocks until that is done.
pub async fn train(job: Job, folder: &Path, mut progress: impl FnMut(&Epoch)) -> Result<Model> {
    let ((running, stopped), (report, mut epochs)) =
        (oneshot::channel(), mpsc::unbounded_channel());
    let folder = folder.to_owned();
    let thread =
        std::thread::Builder::new().name("lockstep-train".to_owned()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(run_cluster(job, folder, report, stopped))
        })?;
    let mut training = Training { running: Some(running), thread: Some(thread) };
    while let Some(epoch) = epochs.recv().await {
        progress(&epoch);
    }
    let result = training.thread.take().and_then(|thread| thread.join().ok());
    result.context("the training has panicked")?
}

async fn run_cluster(
    job: Job,
    folder: PathBuf,
    report: mpsc::UnboundedSender<Epoch>,
    stopped: oneshot::Receiver<()>,
) -> Result<Model> {
    // A job's fields are public. If they were changed, its old id would resume another's checkpoint.
    let (data, start) = job.inputs();
    let ticket =
        Ticket::new(&Job::new(job.plan.recipe, data.clone(), start.clone())?, Default::default());
    let memory_bytes =
        local::coordinator_memory(std::slice::from_ref(&ticket), 1, local::memory_bytes())?;
    let folder = JobFolder::open(&folder, &ticket, false)?;
    let (model, kernels) = (folder.model(), Kernels::vector());
    let (inputs, submission) = (Inputs { data: data.into(), start }, Submission::of_one(&ticket));
    let (jobs, shared_memory) = (vec![(ticket, folder)], Some(SHARED_MEMORY_FOLDER.into()));
    let local =
        Local::start(inputs, submission, jobs, kernels, memory_bytes, shared_memory.clone())
            .await?;
    let worker = lockstep_worker::Options {
        coordinator: local.address.clone(),
        token: TokenSource::Given(local.token.clone()),
        name: "local".to_owned(),
        threads: std::thread::available_parallelism()?.get(),
        kernels,
        cache_bytes: 0,
        memory_bytes: u64::MAX,
        shared_memory,
        join_timeout: Duration::from_secs(60),
    };
    let listen = |_: &Ticket, notice: &Notice| {
        if let Notice::Epoch(epoch) = notice {
            // Nobody listens once the training has been dropped.
            let _ = report.send(epoch.clone());
        }
        Ok(())
    };
    // A task of its own, so that it still hands back its lease when the coordinator stops.
    let worker = tokio::spawn(lockstep_worker::run(worker, std::future::pending()));
    let interruption = async {
        tokio::select! {
            _ = stopped => Ok(()),
            ended = worker => ended?,
        }
    };
    let Ending::Over(mut status) = local.follow(listen, interruption).await? else {
        bail!("the training was stopped");
    };
    let job = status.jobs.remove(0);
    ensure!(job.fingerprint.is_some(), job.reason);
    Model::load(&model)
}

impl Drop for Training {
    fn drop(&mut self) {
        self.running = None;
        self.thread.take().map(JoinHandle::join);
    }
}
