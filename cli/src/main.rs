//! The `lockstep` command.

mod commands;
mod flags;
mod local_workers;
mod output;
mod signals;
mod stdin;

use std::io::{Error, ErrorKind};
use std::process::ExitCode;

use clap::Parser;

/// The system's allocator returns each tensor's pages to the kernel, and faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // A process whose thread has died must end, so that the cluster replaces it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some(lockstep_formats::GUARDED_THREAD) {
            report(panic);
            std::process::abort();
        }
    }));
    commands::Lockstep::parse().run().unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, needs no message.
        if error.downcast_ref().map(Error::kind) != Some(ErrorKind::BrokenPipe) {
            output::terminal::error(&error);
        }
        ExitCode::FAILURE
    })
}
