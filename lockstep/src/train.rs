//! Trains one job, with a coordinator and a worker inside this process.

use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Job, Kernels, Model};
use lockstep_coordinator::{JobFolder, Notice};
use lockstep_jobs::{Epoch, Inputs, Submission, Ticket};
use lockstep_proto::{JobState, SHARED_MEMORY_FOLDER, TokenSource};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::local::{self, ClusterSize, LocalCoordinator, Outcome};

/// A training on a thread of its own. Dropping it stops the training, and waits for that.
struct Training {
    /// The thread stops when this is closed.
    epochs: UnboundedReceiver<Epoch>,
    thread: Option<JoinHandle<Result<Model>>>,
}

/// Trains on every core, and calls `progress` after each epoch. As with `lockstep train`, the
/// checkpoints and the model go to `folder`, and a job that was cut short resumes.
///
/// Dropping the future saves a checkpoint and frees the folder. The drop blocks until that is done.
pub async fn train(job: Job, folder: &Path, mut progress: impl FnMut(&Epoch)) -> Result<Model> {
    let ((report, epochs), folder) = (mpsc::unbounded_channel(), folder.to_owned());
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(run_cluster(job, &folder, report))
    };
    let thread = std::thread::Builder::new().name("lockstep-train".to_owned()).spawn(run)?;
    let mut training = Training { epochs, thread: Some(thread) };
    while let Some(epoch) = training.epochs.recv().await {
        progress(&epoch);
    }
    let result = training.thread.take().and_then(|thread| thread.join().ok());
    result.context("the training has panicked")?
}

async fn run_cluster(job: Job, folder: &Path, report: UnboundedSender<Epoch>) -> Result<Model> {
    // A job's fields are public. If they were changed, its old id would resume another's checkpoint.
    let (data, start) = job.inputs();
    let job = Job::new(job.plan.recipe, data.clone(), start.clone())?;
    let ticket = Ticket::new(&job, Default::default());
    let tickets = std::slice::from_ref(&ticket);
    let size = ClusterSize::choose(&job.plan, tickets, Some(1), None, local::memory_bytes())?;
    // This frees its memory. The coordinator makes its own job from the ticket and the inputs.
    drop(job);
    let folder = JobFolder::open(folder, &ticket, false)?;
    let (model, kernels, memory) = (folder.model(), Kernels::vector(), size.coordinator_bytes);
    let (inputs, submission) = (Inputs { data: data.into(), start }, Submission::of_one(&ticket));
    let (jobs, shared) = (vec![(ticket, folder)], Some(SHARED_MEMORY_FOLDER.into()));
    let local =
        LocalCoordinator::start(inputs, submission, jobs, kernels, memory, shared.clone()).await?;
    let worker = lockstep_worker::Options {
        coordinator: local.address.clone(),
        token: TokenSource::Given(local.token.clone()),
        name: "local".to_owned(),
        threads: size.threads,
        kernels,
        cache_bytes: 0,
        memory_bytes: u64::MAX,
        shared_memory: shared,
        peer_address: ([0; 4], 0).into(),
        join_timeout: Duration::from_secs(60),
    };
    let on_notice = |_: &Ticket, notice: &Notice| {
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
            () = report.closed() => Ok(()),
            ended = worker => ended?,
        }
    };
    let Outcome::Ended(mut status) = local.follow(on_notice, interruption).await? else {
        bail!("the training was stopped");
    };
    let job = status.jobs.remove(0);
    ensure!(job.state() == JobState::Done, job.reason);
    Model::load(&model)
}

impl Drop for Training {
    fn drop(&mut self) {
        self.epochs.close();
        self.thread.take().map(JoinHandle::join);
    }
}
