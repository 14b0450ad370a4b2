//! The thread that runs a worker's tasks, on its rayon pool.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use lockstep_common::device::Device;
use lockstep_proto::Payload;
use lockstep_proto::wire::report;
use tokio::sync::mpsc;

use super::run_queue::RunQueue;
use crate::core::task::{Computed, Computer, Report, Spent, Task};
use crate::core::worker::Command;

/// The ways to and from the thread.
pub struct ComputeThread {
    /// Each command comes with the queue for its reports, which belongs to its own connection.
    pub commands: mpsc::Sender<(Command, mpsc::Sender<Report>)>,
    pub errors: mpsc::UnboundedReceiver<DeviceError>,
}

/// It has ended a task of this job. The worker leaves after one, so they do not pile up.
pub struct DeviceError {
    pub job: String,
    pub error: Error,
}

/// Where the thread that computes, and the one that serves the connection, wait for a core.
struct RunQueues {
    compute: RunQueue,
    connection: RunQueue,
}

/// To be called on the thread that serves the connection.
pub fn start(threads: usize, device: Arc<dyn Device>) -> Result<ComputeThread> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|index| format!("compute-{index}"))
        .build()
        .with_context(|| format!("cannot start {threads} threads"))?;
    let (commands, mut queue) = mpsc::channel::<(Command, mpsc::Sender<Report>)>(8);
    let (failed, errors) = mpsc::unbounded_channel();
    let connection = RunQueue::of_this_thread();
    // The loop lives on one of the pool's own threads, which saves waking a second one per step.
    pool.spawn(move || {
        let mut computer = Computer::new(device);
        let mut waits = RunQueues { compute: RunQueue::of_this_thread(), connection };
        while let Some((command, reports)) = queue.blocking_recv() {
            // A send fails only once the connection is gone, and then nothing is left to do.
            match command {
                Command::Compute(mut task) => {
                    if let Err(error) = run(&mut computer, &mut task, &mut waits, &reports) {
                        computer.free_memory();
                        drop(failed.send(DeviceError { job: task.job.id.clone(), error }));
                    }
                }
                Command::FreeMemory => computer.free_memory(),
                Command::Leave(leave) => {
                    drop(reports.blocking_send((report::Kind::Leave(leave), Payload::None)))
                }
            }
        }
    });
    Ok(ComputeThread { commands, errors })
}

fn run(
    computer: &mut Computer,
    task: &mut Task,
    waits: &mut RunQueues,
    reports: &mpsc::Sender<Report>,
) -> Result<()> {
    let mut queued = waits.connection.lap() + waits.compute.lap();
    loop {
        let began = Instant::now();
        let piece = computer.compute(task)?;
        let mut spent = Spent { compute: began.elapsed(), ..Spent::default() };
        // A lease's rounds can be too short to pay for the reading, and it reports no waiting.
        if matches!(piece, Computed::Part { .. }) {
            (spent.queued, spent.preempted) = (std::mem::take(&mut queued), waits.compute.lap());
            // The connection's thread may have waited meanwhile, but that has held nothing up.
            waits.connection.lap();
        }
        let is_link_busy = reports.capacity() < reports.max_capacity();
        let (to_send, is_over) = computer.report(task, piece, spent, is_link_busy)?;
        let is_connected = to_send.into_iter().all(|report| reports.blocking_send(report).is_ok());
        if is_over || !is_connected {
            return Ok(());
        }
    }
}
