//! Keeps a worker connected, until it is stopped or refused.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_proto::{TokenSource, wire};
use tokio::sync::watch;
use tracing::warn;

use super::compute;
use super::connection::{Connection, Failure};
use super::options::Options;
use crate::core::worker::Worker;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// How long a worker that is told to stop may take to hand over its work.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(700);

/// Works until `stop` completes, or until the coordinator refuses this worker. A token that comes
/// from a file is read again for as long as it is refused.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    let (stopping, is_stopping) = watch::channel(false);
    let hand_over = async {
        stop.await;
        stopping.send_replace(true);
        tokio::time::sleep(HANDOVER_TIMEOUT).await;
    };
    tokio::select! {
        result = keep_connected(&options, is_stopping) => result,
        () = hand_over => Ok(()),
    }
}

async fn keep_connected(options: &Options, is_stopping: watch::Receiver<bool>) -> Result<()> {
    let commands = compute::start(options.threads, options.kernels)?;
    let mut worker = Worker::new(options.kernels);
    let hello = wire::Hello {
        name: options.name.clone(),
        threads: options.threads as u32,
        cache_bytes: options.cache_bytes,
        memory_bytes: Some(options.memory_bytes),
        wants_shared_memory: options.shared_memory.is_some(),
        ..wire::Hello::of_this_process(options.kernels)?
    };
    let token_is_in_file = !matches!(options.token, TokenSource::Given(_));
    let mut give_up_at = Instant::now().checked_add(options.join_timeout);
    let (mut delay, mut last_warning) = (FIRST_RETRY_DELAY, String::new());
    while !*is_stopping.borrow() {
        let result = match Connection::open(options, hello.clone(), &commands).await {
            Ok(connection) => {
                (give_up_at, delay, last_warning) = (None, FIRST_RETRY_DELAY, String::new());
                connection.serve(&mut worker, is_stopping.clone()).await
            }
            Err(failure) => Err(failure),
        };
        worker.disconnect();
        let error = match result {
            Ok(()) => break,
            Err(Failure::Temporary(error)) => error,
            // A rotated token reaches this file and the coordinator's at different times.
            Err(Failure::WrongToken(error)) if token_is_in_file => error,
            Err(Failure::WrongToken(error) | Failure::Refused(error)) => return Err(error),
        };
        if give_up_at.is_some_and(|time| Instant::now() >= time) {
            let seconds = options.join_timeout.as_secs_f64();
            return Err(error).context(format!("gave up after {seconds} s (--join-timeout)"));
        }
        let warning = format!("{error:#}");
        if warning != last_warning {
            warn!("{warning}; trying again");
            last_warning = warning;
        }
        tokio::time::sleep(delay).await;
        delay = MAX_RETRY_DELAY.min(2 * delay);
    }
    Ok(())
}
