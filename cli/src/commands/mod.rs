//! The command line, and which command it runs.

mod completions;
mod control;
mod coordinator;
mod dashboard;
mod data;
mod eval;
mod export;
mod fetch;
mod import;
mod layers;
mod predict;
mod recipes;
mod scale;
mod status;
mod submit;
mod token;
mod train;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use lockstep_proto::wire::control_request::Verb;
use tokio::runtime::Builder;

use crate::output::terminal;

/// Data-parallel training with the same weights, bit for bit, on any cluster
#[derive(Parser)]
#[command(
    name = "lockstep",
    version,
    max_term_width = 100,
    after_help = "Examples:\n  lockstep train\n  \
    lockstep train --sweep learning_rate=0.002,0.006\n  lockstep submit mine.toml --wait\n\n\
    `lockstep COMMAND --help` has more."
)]
pub struct Lockstep {
    #[command(subcommand)]
    command: Command,

    /// How the log on stderr is written
    #[arg(
        long,
        global = true,
        env = "LOCKSTEP_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        display_order = 100
    )]
    log_format: terminal::LogFormat,
}

#[derive(Subcommand)]
enum Command {
    Train(train::Train),
    Scale(scale::Scale),
    Coordinator(coordinator::Coordinator),
    Worker(worker::Worker),
    Status(status::Status),
    Dashboard(dashboard::Dashboard),
    Submit(submit::Submit),
    /// Save a job and take its workers away, until `resume`
    #[command(after_help = "Example:\n  lockstep pause latest")]
    Pause(control::Control),
    /// Carry on with a job that is paused or cancelled, or try a failed one again
    #[command(after_help = "Example:\n  lockstep resume latest")]
    Resume(control::Control),
    /// End a job. Its checkpoints stay until it is removed
    #[command(after_help = "Example:\n  lockstep cancel 3f9a")]
    Cancel(control::Control),
    /// Delete a job that has ended, with all its files, or a sweep with the jobs that only it has
    #[command(after_help = "Example:\n  lockstep remove 3f9a 77c0")]
    Remove(control::Control),
    Fetch(fetch::Fetch),
    Eval(eval::Eval),
    Predict(predict::Predict),
    Import(import::Import),
    Export(export::Export),
    #[command(subcommand)]
    Data(data::Data),
    Recipes(recipes::Recipes),
    Layers(layers::Layers),
    Token(token::Token),
    Completions(completions::Completions),
}

impl Lockstep {
    pub fn run(self) -> Result<ExitCode> {
        let log_filter = match self.command {
            Command::Train(_) | Command::Scale(_) => "warn,lockstep_coordinator::store=info",
            _ => "warn,lockstep=info",
        };
        terminal::start_log(log_filter, self.log_format);
        // Each worker takes a descriptor, and the usual soft limit is 256 or 1,024.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let mut runtime = Builder::new_current_thread();
        if let Command::Train(_) | Command::Scale(_) | Command::Coordinator(_) = self.command {
            // Passing a step's messages between threads costs time, so use one thread per 4 cores.
            // Rayon counts the cores, so that RAYON_NUM_THREADS sizes this pool too.
            runtime = Builder::new_multi_thread();
            runtime.worker_threads(rayon::current_num_threads().div_ceil(4));
        }
        runtime.enable_all().build()?.block_on(self.command.run())
    }
}

impl Command {
    async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Train(train) => return train.run().await,
            Self::Scale(scale) => return scale.run().await,
            Self::Coordinator(coordinator) => coordinator.run().await,
            Self::Worker(worker) => worker.run().await,
            Self::Status(status) => status.run().await,
            Self::Dashboard(dashboard) => dashboard.run(),
            Self::Submit(submit) => return submit.run().await,
            Self::Pause(jobs) => jobs.run(Verb::Pause).await,
            Self::Resume(jobs) => jobs.run(Verb::Resume).await,
            Self::Cancel(jobs) => jobs.run(Verb::Cancel).await,
            Self::Remove(jobs) => jobs.run(Verb::Remove).await,
            Self::Fetch(fetch) => fetch.run().await,
            Self::Eval(eval) => eval.run().await,
            Self::Predict(predict) => return predict.run().await,
            Self::Import(import) => import.run(),
            Self::Export(export) => export.run().await,
            Self::Data(data) => data.run(),
            Self::Recipes(recipes) => recipes.run(),
            Self::Layers(layers) => layers.run().await,
            Self::Token(token) => token.run(),
            Self::Completions(completions) => completions.run(Lockstep::command()),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
