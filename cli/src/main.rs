//! The `lockstep` command.

mod children;
mod coordinator;
mod data;
mod eval;
mod flags;
mod job;
mod predict;
mod recipes;
mod signals;
mod status;
mod terminal;
mod token;
mod train;
mod weights;
mod worker;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Builder;

/// The system's allocator returns each tensor's pages to the kernel, and faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Data-parallel training with the same weights, bit for bit, on any cluster
#[derive(Parser)]
#[command(version, max_term_width = 100)]
enum Command {
    Train(train::Train),
    Coordinator(coordinator::Coordinator),
    Worker(worker::Worker),
    Status(status::Status),
    Eval(eval::Eval),
    Predict(predict::Predict),
    Import(weights::Import),
    Export(weights::Export),
    #[command(subcommand)]
    Data(data::Data),
    Recipes(recipes::Recipes),
    Token(token::Token),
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
    match run(Command::parse()) {
        Ok(code) => code,
        Err(error) => {
            // A reader that has seen enough, such as `head`, needs no message.
            let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
            if kind != Some(ErrorKind::BrokenPipe) {
                terminal::note(&format!("error: {error:#}"));
            }
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    terminal::start_log(match &command {
        Command::Train(_) => "warn,lockstep_coordinator::storage=info",
        _ => "warn,lockstep=info",
    });
    // Each worker takes a descriptor, and the usual soft limit is 256 or 1,024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    // Handing a step's messages from thread to thread costs more than it gains on a few cores.
    let io_threads = flags::cores().div_ceil(4);
    let many_threads =
        || Builder::new_multi_thread().worker_threads(io_threads).enable_all().build();
    let one_thread = || Builder::new_current_thread().enable_all().build();
    match command {
        Command::Train(train) => return many_threads()?.block_on(train.run()),
        Command::Coordinator(coordinator) => many_threads()?.block_on(coordinator.run()),
        Command::Worker(worker) => one_thread()?.block_on(worker.run()),
        Command::Status(status) => one_thread()?.block_on(status.run()),
        Command::Eval(eval) => eval.run(),
        Command::Predict(predict) => return predict.run(),
        Command::Import(import) => import.run(),
        Command::Export(export) => export.run(),
        Command::Data(data) => data.run(),
        Command::Recipes(recipes) => recipes.run(),
        Command::Token(token) => token.run(),
    }?;
    Ok(ExitCode::SUCCESS)
}
