//! Keeps a worker connected, until it is stopped or refused, or its device breaks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_common::device::Declined;
use lockstep_common::{limits, self_check};
use lockstep_proto::{TokenSource, wire};
use tokio::sync::watch;
use tracing::{info, warn};

use super::compute::{self, DeviceError};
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
    let mut compute = compute::start(options.threads, options.device.clone())?;
    let (mut worker, mut hello) = (Worker::new(options.device.clone()), greeting(options)?);
    let token_is_in_file = !matches!(options.token, TokenSource::Given(_));
    let mut give_up_at = Instant::now().checked_add(options.join_timeout);
    let (mut delay, mut last_warning) = (FIRST_RETRY_DELAY, String::new());
    while !*is_stopping.borrow() {
        let result = match Connection::open(options, hello.clone(), &mut compute).await {
            Ok(connection) => {
                (give_up_at, delay, last_warning) = (None, FIRST_RETRY_DELAY, String::new());
                connection.serve(&mut worker, is_stopping.clone()).await
            }
            Err(failure) => Err(failure),
        };
        worker.disconnect();
        let error = match result {
            Ok(None) => {
                info!("handed over and left");
                break;
            }
            Ok(Some(error)) => {
                decline(&mut hello, error)?;
                continue;
            }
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

fn greeting(options: &Options) -> Result<wire::Hello> {
    let device = &*options.device;
    let own = wire::Hello::of_this_process(device.kernels())?;
    let gpu = device.is_gpu().then(|| wire::Gpu { name: device.name(), ..Default::default() });
    if let Some(wire::Gpu { name, .. }) = &gpu {
        let found =
            self_check(device).with_context(|| format!("{name} fails a small known job"))?;
        let expected = &own.self_check;
        ensure!(found == *expected, "a small known job gives {found} on {name}, not {expected}");
    }
    Ok(wire::Hello {
        name: options.name.clone(),
        threads: options.threads as u32,
        cache_bytes: options.cache_bytes,
        memory_bytes: Some(options.memory_bytes),
        wants_shared_memory: options.shared_memory.is_some(),
        gpu: gpu.map(Box::new),
        ..own
    })
}

/// Makes the next greeting decline the job, unless the error means that the device is broken.
fn decline(hello: &mut wire::Hello, DeviceError { job, error }: DeviceError) -> Result<()> {
    let Declined(reason) = error.downcast().context("the GPU has failed")?;
    warn!("it declines job {job}: {reason}");
    let declined = &mut hello.gpu.get_or_insert_default().declined;
    // No coordinator has more jobs than this, so some of these have been removed.
    if declined.len() == limits::JOBS {
        declined.clear();
    }
    declined.insert(job, reason);
    Ok(())
}
