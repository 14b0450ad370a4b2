//! A worker: dials the coordinator, holds the shards that it is told to, and computes.
//!
//! It needs no files, and nothing survives only on it.

mod cache;
mod compute;
mod session;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_proto::{Address, TokenSource, wire};
use tokio::sync::watch;
use tracing::warn;

use crate::cache::Cache;
use crate::compute::Computer;
use crate::session::{Failure, Session};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);

/// How long a worker that is told to stop may take to hand over its work.
const HANDOVER: Duration = Duration::from_millis(700);

pub struct Options {
    pub coordinator: Address,
    pub token: TokenSource,
    pub name: String,
    pub threads: usize,
    pub kernels: Kernels,
    pub cache_bytes: u64,
    /// It is given no job that needs more.
    pub memory_bytes: u64,
    /// Where to look for shared memory. `None` forbids it.
    pub shared_memory: Option<PathBuf>,
    /// How long to try for the first connection. A lost one is tried for ever.
    pub join_timeout: Duration,
}

/// What outlives a connection.
struct Worker {
    options: Options,
    hello: wire::Hello,
    cache: Cache,
    computer: Computer,
}

/// Works until `stop` completes, or until the coordinator refuses this worker. A token that comes
/// from a file is read again for as long as it is refused.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let worker = Worker {
        computer: Computer::start(options.threads, options.kernels)?,
        hello: wire::Hello {
            name: options.name.clone(),
            threads: options.threads as u32,
            cache_bytes: options.cache_bytes,
            memory_bytes: Some(options.memory_bytes),
            wants_shared_memory: options.shared_memory.is_some(),
            ..wire::Hello::of_this_process(options.kernels)?
        },
        cache: Cache::default(),
        options,
    };
    let (stopping, is_stopping) = watch::channel(false);
    let hand_over = async {
        stop.await;
        stopping.send_replace(true);
        tokio::time::sleep(HANDOVER).await;
    };
    tokio::select! {
        result = worker.keep_connected(is_stopping) => result,
        () = hand_over => Ok(()),
    }
}

impl Worker {
    async fn keep_connected(&self, is_stopping: watch::Receiver<bool>) -> Result<()> {
        let mut give_up_at = Instant::now().checked_add(self.options.join_timeout);
        let (mut pause, mut last_complaint) = (FIRST_RETRY, String::new());
        let is_token_in_file = !matches!(self.options.token, TokenSource::Given(_));
        while !*is_stopping.borrow() {
            let failure = match Session::open(self).await {
                Err(failure) => failure,
                Ok(session) => {
                    (give_up_at, pause, last_complaint) = (None, FIRST_RETRY, String::new());
                    match session.serve(is_stopping.clone()).await {
                        Ok(()) => break,
                        Err(failure) => failure,
                    }
                }
            };
            let error = match failure {
                Failure::Passing(error) => error,
                // A rotated token reaches this file and the coordinator's at different times.
                Failure::WrongToken(error) if is_token_in_file => error,
                Failure::WrongToken(error) | Failure::Refused(error) => return Err(error),
            };
            if give_up_at.is_some_and(|time| Instant::now() >= time) {
                let seconds = self.options.join_timeout.as_secs_f64();
                return Err(error).context(format!("gave up after {seconds} s (--join-timeout)"));
            }
            let complaint = format!("{error:#}");
            if complaint != last_complaint {
                warn!("{complaint}; trying again");
                last_complaint = complaint;
            }
            tokio::time::sleep(pause).await;
            pause = SLOWEST_RETRY.min(2 * pause);
        }
        Ok(())
    }
}
