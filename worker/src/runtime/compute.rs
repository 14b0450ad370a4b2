//! The thread that runs a worker's tasks, on its rayon pool.

use std::time::Instant;

use anyhow::{Context, Result};
use lockstep_common::Kernels;
use lockstep_proto::Payload;
use lockstep_proto::wire::{self, report};
use tokio::sync::mpsc;

use crate::core::task::{Computer, Report, Task};
use crate::core::worker::Command;

/// Each command comes with the queue of its own connection's reports.
pub type Commands = mpsc::Sender<(Command, mpsc::Sender<Report>)>;

const LEAVE: Report = (report::Kind::Leave(wire::Leave {}), Payload::None);

pub fn start(threads: usize, kernels: Kernels) -> Result<Commands> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|index| format!("compute-{index}"))
        .build()
        .with_context(|| format!("cannot start {threads} threads"))?;
    let (commands, mut queue): (Commands, _) = mpsc::channel(8);
    // The loop lives on one of the pool's own threads, which saves waking a second one per step.
    pool.spawn(move || {
        let mut computer = Computer::new(kernels);
        while let Some((command, reports)) = queue.blocking_recv() {
            // A send fails only once the connection is gone, and then nothing is left to do.
            match command {
                Command::Compute(task) => drop(run(&mut computer, *task, &reports)),
                Command::FreeMemory => computer.free_memory(),
                Command::Leave => drop(reports.blocking_send(LEAVE)),
            }
        }
    });
    Ok(commands)
}

fn run(computer: &mut Computer, mut task: Task, reports: &mpsc::Sender<Report>) -> Option<()> {
    loop {
        let began = Instant::now();
        let piece = computer.compute(&mut task);
        let is_link_busy = reports.capacity() < reports.max_capacity();
        let (to_send, is_over) = task.report(piece, began.elapsed(), is_link_busy);
        to_send.into_iter().try_for_each(|report| reports.blocking_send(report)).ok()?;
        if is_over {
            return Some(());
        }
    }
}
