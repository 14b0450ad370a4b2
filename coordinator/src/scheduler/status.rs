//! What every job and every worker is doing, and why.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use lockstep_jobs::{Submission, check_fits};
use lockstep_proto::{WorkerState, wire};

use super::cluster::Cluster;
use super::crowding;
use super::queue::JobQueue;
use crate::placement::worker::Profile;
use crate::record::Record;
use crate::time::Time;

pub fn status(cluster: &Cluster, now: Time) -> wire::Status {
    let queue = cluster.queue();
    let has_jobs =
        |submission: &&Submission| submission.job_ids().any(|id| queue.record(id).is_some());
    let latest = queue.submissions().iter().rfind(has_jobs);
    let (profiles, connected): (Vec<_>, Vec<_>) = connected_workers(cluster).unzip();
    let is_working = |status: &wire::WorkerStatus| status.state.parse() == Ok(WorkerState::Working);
    let working = profiles.into_iter().zip(&connected).filter(|(_, status)| is_working(status));
    wire::Status {
        warnings: crowding::warnings(working.map(|(profile, _)| profile)),
        latest: latest.map(|latest| latest.id.clone()).unwrap_or_default(),
        jobs: jobs(cluster),
        workers: connected.into_iter().chain(cluster.pool.departed.iter().cloned()).collect(),
        deciding_seconds: 0.0,
        events: cluster.pool.events(now).collect(),
    }
}

/// The jobs of the latest submission come first.
fn jobs(cluster: &Cluster) -> Vec<wire::JobStatus> {
    let (queue, largest_worker) = (cluster.queue(), cluster.largest_worker_bytes());
    let (mut records, mut points) = (Vec::from_iter(queue.records()), sweep_points(queue));
    records.sort_by_key(|Record { ticket, .. }| (Reverse(ticket.submission), ticket.place));
    let job = |record: &Record| {
        let ticket = &record.ticket;
        let run = queue.run_of(&ticket.id).and_then(|run| cluster.runs.get(&run));
        let mut status = run.map_or_else(|| record.status(), |run| run.status(record));
        status.sweeps = points.remove(&*ticket.id).unwrap_or_default();
        let fit = check_fits(ticket.memory.worker, largest_worker, "at the largest worker");
        if let Some(too_large) = fit.err().filter(|_| record.should_run()) {
            status.reason = too_large.to_string();
        }
        status
    };
    records.into_iter().map(job).collect()
}

/// Each job's places in sweeps, from the oldest sweep to the latest.
fn sweep_points(queue: &JobQueue) -> HashMap<&str, Vec<wire::SweepPoint>> {
    let mut points = HashMap::<_, Vec<_>>::new();
    for sweep in queue.submissions().iter().filter(|submission| submission.is_sweep()) {
        let is_partial = sweep.is_partial || sweep.job_ids().any(|id| queue.record(id).is_none());
        for (member, place) in sweep.jobs.iter().zip(0..) {
            let (sweep, settings) = (sweep.id.clone(), member.settings.clone());
            let point = wire::SweepPoint { sweep, settings, place, is_partial };
            points.entry(&*member.job).or_default().push(point);
        }
    }
    points
}

/// In the order in which they joined.
fn connected_workers(cluster: &Cluster) -> impl Iterator<Item = (&Profile, wire::WorkerStatus)> {
    let (pool, runs) = (&cluster.pool, &cluster.runs);
    let why_free = if cluster.is_opening() {
        "a job is being read from the disk"
    } else if runs.values().any(|run| run.needs_workers()) {
        "it has too little memory for the jobs, or the coordinator for one more worker"
    } else {
        "there is no job to run"
    };
    let mut connected = BTreeMap::new();
    for (&id, worker) in &pool.free {
        connected.insert(id, (&worker.profile, worker.status(WorkerState::Idle, why_free)));
    }
    for run in runs.values() {
        for (&id, worker) in run.roster().workers() {
            connected.insert(id, (&worker.profile, run.worker_status(id)));
        }
    }
    connected.into_values()
}
