//! Which job a worker should serve.
//!
//! Jobs get one worker each, in the order of the queue. The other workers are shared out evenly,
//! first among the jobs whose steps can be split. No job loses its last worker to another.

use std::collections::BTreeMap;

use crate::messages::RunId;
use crate::placement::worker::{Worker, WorkerId};
use crate::run::job_run::JobRun;

pub(super) type Runs = BTreeMap<RunId, JobRun>;

/// What one more worker would do for a job. The most urgent need sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    FirstWorker,
    /// It would make the steps faster. The job has this many workers already.
    Speed(usize),
    /// It would only stand by. The job has this many workers already.
    Standby(usize),
}

/// The job with the most urgent need, among those that fit into this worker's memory and into the
/// coordinator's `memory_bytes`.
pub(super) fn neediest(runs: &Runs, worker: &Worker, memory_bytes: u64) -> Option<(Need, RunId)> {
    let fits = |run: &JobRun| {
        run.memory().worker <= worker.profile.memory_bytes
            && run.memory().at_coordinator(run.roster().workers().len() + 1) <= memory_bytes
    };
    let candidates = runs.iter().filter(|(_, run)| run.needs_workers() && fits(run));
    candidates.map(|(&id, run)| (need(run, run.roster().usable_workers()), id)).min()
}

/// The worker that its job would miss least, if another job needs it more.
pub(super) fn worker_to_recall(runs: &Runs, memory_bytes: u64) -> Option<(RunId, WorkerId)> {
    // One is recalled at a time, so that two are never recalled for the same need.
    let mut workers = runs.values().flat_map(|run| run.roster().workers().values());
    if runs.len() < 2 || workers.any(|worker| worker.is_recalled && !worker.is_late) {
        return None;
    }
    let spare = |(&id, run): (&RunId, &JobRun)| {
        let roster = run.roster();
        let worker = roster.least_needed_worker().filter(|_| run.needs_workers())?;
        let own_need = need(run, roster.usable_workers() - 1);
        let (other_need, _) = neediest(runs, &roster.workers()[&worker], memory_bytes)?;
        // No worker changes jobs only to stand by.
        (other_need < own_need.min(Need::Standby(0))).then_some((own_need, id, worker))
    };
    runs.iter().filter_map(spare).max().map(|(_, run, worker)| (run, worker))
}

fn need(run: &JobRun, workers: usize) -> Need {
    match workers {
        0 => Need::FirstWorker,
        _ if workers < run.roster().max_useful_workers() => Need::Speed(workers),
        _ => Need::Standby(workers),
    }
}
