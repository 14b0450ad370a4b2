//! Lockstep as a library: the named data sets, and training on a cluster inside this process.
//!
//! `examples/train.rs` shows how. A program that only loads and predicts needs just the crates
//! `lockstep-common` and `lockstep-formats`.

pub mod datasets;
pub mod download;

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use lockstep_common::{Job, Kernels, Model, Recipe};
pub use lockstep_coordinator::Epoch;
use lockstep_coordinator::{Credentials, JobFolder, Listeners, Notice, Options, Settings, Spread};
use lockstep_proto::{SHARED_MEMORY_FOLDER, TokenSource};

/// Trains with one worker on every core, and calls `progress` after each epoch. As with `lockstep
/// train`, the checkpoints and the model go to `folder`, and a job that was cut short resumes.
pub async fn train(job: Job, folder: &Path, mut progress: impl FnMut(&Epoch)) -> Result<Model> {
    let folder = JobFolder::open(folder, &job, false)?;
    let listeners = Listeners::bind((Ipv4Addr::LOCALHOST, 0).into(), None).await?;
    let (model, credentials, kernels) =
        (folder.model(), Credentials::generate()?, Kernels::vector());
    let shared_memory = Some(SHARED_MEMORY_FOLDER.into());
    let worker = lockstep_worker::Options {
        coordinator: listeners.grpc_address()?.to_string().parse().map_err(anyhow::Error::msg)?,
        token: TokenSource::Given(credentials.token().clone()),
        name: "local".to_owned(),
        threads: std::thread::available_parallelism()?.get(),
        kernels,
        device: lockstep_worker::Device::Cpu,
        cache_bytes: 0,
        shared_memory: shared_memory.clone(),
        join_timeout: Duration::from_secs(60),
    };
    let (name, spread) = (job.id.clone(), Spread::Auto);
    let settings =
        Settings { name, spread, min_workers: 1, workers_overlap: true, eval_every: None, kernels };
    let options = Options { settings, listeners, open_status: false, credentials, shared_memory };
    let (coordinator, mut notices) = lockstep_coordinator::start(job, folder, options).await?;

    let follow = async {
        loop {
            match notices.recv().await.context("the coordinator has ended")? {
                Notice::Epoch(epoch) => progress(&epoch),
                Notice::Done { .. } => return Ok(()),
                Notice::Failed(reason) => bail!(reason),
                Notice::Declined => bail!("the worker has no room for the job"),
                Notice::Point { .. } | Notice::Stopped { .. } => {}
            }
        }
    };
    let result = tokio::select! {
        result = follow => result,
        Err(error) = lockstep_worker::run(worker, std::future::pending()) => Err(error),
    };
    coordinator.stop();
    while notices.recv().await.is_some() {}
    result.and_then(|()| Model::load(&model))
}
