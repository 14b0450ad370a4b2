//! The `lockstep` command.

mod children;
mod completions;
mod control;
mod coordinator;
mod dashboard;
mod data;
mod eval;
mod fetch;
mod flags;
mod job;
mod outputs;
mod predict;
mod recipes;
mod remote;
mod report;
mod signals;
mod status;
mod submit;
mod sweep;
mod terminal;
mod token;
mod train;
mod weights;
mod worker;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use lockstep_proto::wire::control_request::Verb;
use tokio::runtime::Builder;

/// The system's allocator returns each tensor's pages to the kernel, and faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Data-parallel training with the same weights, bit for bit, on any cluster
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Examples:\n  lockstep train\n  \
    lockstep train --sweep learning_rate=0.002,0.006\n  lockstep submit mine.toml --wait\n\n\
    `lockstep COMMAND --help` has more."
)]
struct Lockstep {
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
    Coordinator(coordinator::Coordinator),
    #[command(
        after_help = "Example:\n  LOCKSTEP_TOKEN=lockstep1_... lockstep worker --coordinator HOST:7420"
    )]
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
    Import(weights::Import),
    Export(weights::Export),
    #[command(subcommand)]
    Data(data::Data),
    Recipes(recipes::Recipes),
    Token(token::Token),
    Completions(completions::Completions),
}

fn main() -> ExitCode {
    // A process whose thread has died must end, so that the cluster replaces it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some(lockstep_formats::GUARDED_THREAD) {
            report(panic);
            std::process::abort();
        }
    }));
    match run(Lockstep::parse()) {
        Ok(code) => code,
        Err(error) => {
            // A reader that has seen enough, such as `head`, needs no message.
            let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
            if kind != Some(ErrorKind::BrokenPipe) {
                terminal::error(&error);
            }
            ExitCode::FAILURE
        }
    }
}

fn run(Lockstep { command, log_format }: Lockstep) -> Result<ExitCode> {
    let log_filter = match &command {
        Command::Train(_) => "warn,lockstep_coordinator::storage=info",
        _ => "warn,lockstep=info",
    };
    terminal::start_log(log_filter, log_format);
    // Each worker takes a descriptor, and the usual soft limit is 256 or 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    // Handing a step's messages from thread to thread costs more than it gains on a few cores.
    // Rayon counts the cores unless RAYON_NUM_THREADS is set, so that variable sizes every pool.
    let io_threads = || rayon::current_num_threads().div_ceil(4);
    let many_threads =
        || Builder::new_multi_thread().worker_threads(io_threads()).enable_all().build();
    let one_thread = || Builder::new_current_thread().enable_all().build();
    match command {
        Command::Train(train) => return many_threads()?.block_on(train.run()),
        Command::Coordinator(coordinator) => many_threads()?.block_on(coordinator.run()),
        Command::Worker(worker) => one_thread()?.block_on(worker.run()),
        Command::Status(status) => one_thread()?.block_on(status.run()),
        Command::Dashboard(dashboard) => dashboard.run(),
        Command::Submit(submit) => return one_thread()?.block_on(submit.run()),
        Command::Pause(jobs) => one_thread()?.block_on(jobs.run(Verb::Pause)),
        Command::Resume(jobs) => one_thread()?.block_on(jobs.run(Verb::Resume)),
        Command::Cancel(jobs) => one_thread()?.block_on(jobs.run(Verb::Cancel)),
        Command::Remove(jobs) => one_thread()?.block_on(jobs.run(Verb::Remove)),
        Command::Fetch(fetch) => one_thread()?.block_on(fetch.run()),
        Command::Eval(eval) => one_thread()?.block_on(eval.run()),
        Command::Predict(predict) => return one_thread()?.block_on(predict.run()),
        Command::Import(import) => import.run(),
        Command::Export(export) => one_thread()?.block_on(export.run()),
        Command::Data(data) => data.run(),
        Command::Recipes(recipes) => recipes.run(),
        Command::Token(token) => token.run(),
        Command::Completions(completions) => completions.run(),
    }?;
    Ok(ExitCode::SUCCESS)
}
