//! What the job and each worker are doing, and why.

use lockstep_proto::wire;

use super::worker::Worker;
use super::{Machine, Ticket, WorkerId};

impl Machine {
    /// The steps done, with those that a lease has not sent back yet.
    pub(super) fn step(&self) -> u64 {
        let leased = self.workers.values().find_map(Worker::lease).map(|lease| lease.step);
        leased.unwrap_or(self.ledger.state().step)
    }

    /// Fills in what only an open job knows.
    pub(super) fn job_status(&self, ticket: &Ticket) -> wire::JobStatus {
        let (plan, ledger, step) = (&self.job.plan, &self.ledger, self.step());
        let (state, reason) = match self.wait() {
            Some(wait) => ("waiting", wait),
            None => ("running", ledger.save_error().unwrap_or_default().to_owned()),
        };
        let (rate, step_seconds) = self.meter.recent().filter(|_| state == "running").unzip();
        let samples_left = plan.samples_in(plan.steps()) - plan.samples_in(step);
        wire::JobStatus {
            samples_per_second: rate,
            seconds_left: rate.map(|rate| samples_left as f64 / rate),
            step_seconds,
            ..super::record::ticket_status(ticket, state, reason, step, ledger.last_epoch())
        }
    }

    /// What keeps a job with steps left from taking them.
    fn wait(&self) -> Option<String> {
        let (present, needed) = (self.workers.len(), self.settings.min_workers);
        if !self.ledger.has_steps_left() {
            None
        } else if self.workers.values().all(|worker| worker.is_lost) {
            Some("no worker is free; the job goes on when one is".to_owned())
        } else if !self.has_started {
            Some(format!("{present} of the {needed} workers that it starts with have joined"))
        } else {
            let is_loading = self.placement.owners().is_none() || !self.meter.has_begun();
            is_loading.then(|| "workers are loading its shards".to_owned())
        }
    }

    pub(super) fn worker_status(&self, id: WorkerId, worker: &Worker) -> wire::WorkerStatus {
        let shards: Vec<u32> = self.placement.owned_by(id).collect();
        let wanted: Vec<u32> = self.placement.wanted_of(id).collect();
        let loaded = wanted.iter().filter(|shard| worker.held.contains(shard)).count();
        let (state, reason) = if worker.is_lost {
            ("lost", "it has missed its deadline".to_owned())
        } else if !self.is_hiring() {
            ("idle", "it is handing back its job".to_owned())
        } else if !self.has_started {
            ("idle", "the job has not started".to_owned())
        } else if !shards.is_empty() && self.wait().is_none() {
            return worker.status("working", String::new(), shards);
        } else if !wanted.is_empty() {
            ("loading", format!("it has {loaded} of its {} shard(s)", wanted.len()))
        } else {
            ("idle", self.team.reason())
        };
        worker.status(state, reason, Vec::new())
    }
}
