//! The thread that runs a worker's tasks, on its rayon pool.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_proto::Payload;
use lockstep_proto::wire::{self, report};
use tokio::sync::mpsc;

use super::run_queue::RunQueue;
use crate::core::task::{Computed, Computer, Report, Spent, Task};
use crate::core::worker::Command;

/// Each command comes with the queue for its reports, which belongs to its own connection.
pub type Commands = mpsc::Sender<(Command, mpsc::Sender<Report>)>;

const LEAVE: Report = (report::Kind::Leave(wire::Leave {}), Payload::None);

/// Where the thread that computes, and the one that serves the connection, wait for a core.
struct RunQueues {
    compute: RunQueue,
    connection: RunQueue,
}

/// To be called on the thread that serves the connection.
pub fn start(threads: usize, kernels: Kernels) -> Result<Commands> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|index| format!("compute-{index}"))
        .build()
        .with_context(|| format!("cannot start {threads} threads"))?;
    let (commands, mut queue): (Commands, _) = mpsc::channel(8);
    let connection = RunQueue::of_this_thread();
    // The loop lives on one of the pool's own threads, which saves waking a second one per step.
    pool.spawn(move || {
        let mut computer = Computer::new(kernels);
        let mut waits = RunQueues { compute: RunQueue::of_this_thread(), connection };
        let mut head_start = Duration::ZERO;
        while let Some((command, reports)) = queue.blocking_recv() {
            // A send fails only once the connection is gone, and then nothing is left to do.
            match command {
                Command::Begin(mut start) => {
                    let began = Instant::now();
                    computer.begin(&mut start);
                    head_start = began.elapsed();
                }
                Command::Compute(task) => {
                    run(
                        &mut computer,
                        *task,
                        std::mem::take(&mut head_start),
                        &mut waits,
                        &reports,
                    );
                }
                Command::FreeMemory => computer.free_memory(),
                Command::Leave => drop(reports.blocking_send(LEAVE)),
            }
        }
    });
    Ok(commands)
}

/// `head_start` is the time that has been spent on the task already.
fn run(
    computer: &mut Computer,
    mut task: Task,
    mut head_start: Duration,
    waits: &mut RunQueues,
    reports: &mpsc::Sender<Report>,
) -> Option<()> {
    let mut queued = waits.connection.lap() + waits.compute.lap();
    loop {
        let began = Instant::now();
        let piece = computer.compute(&mut task);
        let mut spent = Spent {
            compute: began.elapsed() + std::mem::take(&mut head_start),
            ..Spent::default()
        };
        // A lease's rounds can be too short to pay for the reading, and it reports no waiting.
        if matches!(piece, Computed::Part { .. }) {
            (spent.queued, spent.preempted) = (std::mem::take(&mut queued), waits.compute.lap());
            // The connection's thread may have waited meanwhile, but that has held nothing up.
            waits.connection.lap();
        }
        let is_link_busy = reports.capacity() < reports.max_capacity();
        let (to_send, is_over) = task.report(piece, spent, is_link_busy);
        to_send.into_iter().try_for_each(|report| reports.blocking_send(report).ok())?;
        if is_over {
            return Some(());
        }
    }
}
