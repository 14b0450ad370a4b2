//! How much memory a job takes, so that one that cannot fit is refused before it is allocated.
//!
//! Each factor counts the copies that can exist at once. The totals agree with measured peaks.

use anyhow::{Result, ensure};
use lockstep_common::{Job, Line, limits};
use serde::{Deserialize, Serialize};

use crate::inputs::all_samples;
use crate::spread::Spread;

/// In bytes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemoryNeeds {
    /// At the coordinator, with one worker and without the data.
    pub coordinator: u64,
    /// At the coordinator. Jobs on the same data share it.
    pub data: u64,
    /// At the coordinator, for each worker after the first.
    pub further_worker: u64,
    /// At a worker that computes.
    pub worker: u64,
}

impl MemoryNeeds {
    pub fn of(job: &Job, spread: Spread) -> Self {
        let plan = &job.plan;
        let lines = [plan.network.lines(), plan.published_lines(), plan.optimizer_lines()];
        let [model, state, optimizer] = lines.map(|lines| (lines * Line::BYTES) as u64);
        // A worker that only computes gradients keeps no moments.
        let only_sums = !spread.may_lease(plan) && !plan.has_local_steps();
        let tensors = if only_sums { 4 * model } else { 3 * optimizer + 3 * model };
        let activations = plan.group_shards(limits::THREADS) as usize * plan.activation_bytes();
        Self {
            // Four states: the current one, a lease's next, one being evaluated, one being saved.
            // Each may be published, and then has the transposed weights too.
            // Four models: a worker's shared memory, or the sums that are arriving.
            coordinator: 4 * state + 4 * model,
            // Its file and its images are both in memory while it is loaded.
            data: 2 * (all_samples(job) * plan.shape.pixels()) as u64,
            further_worker: 4 * model,
            worker: tensors + (activations + plan.shard_bytes(0)) as u64,
        }
    }

    pub fn at_coordinator(&self, workers: usize) -> u64 {
        self.coordinator + self.data + workers.saturating_sub(1) as u64 * self.further_worker
    }
}

/// `place` completes the sentence "the job needs so much memory ...".
pub fn check_fits(needed: u64, available: u64, place: &str) -> Result<()> {
    let size = |bytes: u64| match bytes < 1 << 30 {
        true => format!("{} MiB", bytes.div_ceil(1 << 20)),
        false => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    };
    ensure!(
        needed <= available,
        "the job needs about {} of memory {place}, which has {}; a smaller network or `sgd` \
         needs less",
        size(needed),
        size(available)
    );
    Ok(())
}
