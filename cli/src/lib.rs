//! Lockstep as a library: the named data sets, and training on a cluster inside this process.
//!
//! `examples/train.rs` shows how. A program that only loads and predicts needs just the crates
//! `lockstep-common` and `lockstep-formats`.

pub mod datasets;
pub mod download;
#[doc(hidden)]
pub mod local;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
pub use lockstep_common::{Job, Kernels, Model, Recipe};
pub use lockstep_coordinator::Epoch;
use lockstep_coordinator::{Inputs, JobFolder, Notice, Ticket};
use lockstep_proto::{SHARED_MEMORY_FOLDER, TokenSource};

use local::{Ending, Local};

/// Trains with one worker on every core, and calls `progress` after each epoch. As with `lockstep
/// train`, the checkpoints and the model go to `folder`, and a job that was cut short resumes.
pub async fn train(job: Job, folder: &Path, mut progress: impl FnMut(&Epoch)) -> Result<Model> {
    let (ticket, (data, start)) = (Ticket::of_job(&job), job.inputs());
    let folder = JobFolder::open(folder, &ticket, false)?;
    let (model, kernels) = (folder.model(), Kernels::vector());
    let (inputs, shared_memory) =
        (Inputs { data: data.into(), start }, Some(SHARED_MEMORY_FOLDER.into()));
    let local =
        Local::start(inputs, vec![(ticket, folder)], kernels, shared_memory.clone()).await?;
    let worker = lockstep_worker::Options {
        coordinator: local.address.clone(),
        token: TokenSource::Given(local.token.clone()),
        name: "local".to_owned(),
        threads: std::thread::available_parallelism()?.get(),
        kernels,
        cache_bytes: 0,
        shared_memory,
        join_timeout: Duration::from_secs(60),
    };
    let listen = |_: &Ticket, notice: &Notice| {
        if let Notice::Epoch(epoch) = notice {
            progress(epoch);
        }
        Ok(())
    };
    let work = async {
        lockstep_worker::run(worker, std::future::pending()).await?;
        std::future::pending::<Result<Infallible>>().await
    };
    let Ending::Over(mut status) = local.follow(listen, work).await?;
    let job = status.jobs.remove(0);
    ensure!(job.fingerprint.is_some(), job.reason);
    Model::load(&model)
}
