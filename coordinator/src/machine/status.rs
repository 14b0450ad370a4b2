//! What the job and each worker are doing, and why.

use lockstep_proto::wire;

use super::worker::Worker;
use super::{Machine, WorkerId};

impl Machine {
    pub fn status(&self) -> wire::Status {
        let workers = self.workers.iter().map(|(&id, worker)| self.worker_status(id, worker));
        wire::Status {
            jobs: vec![self.job_status()],
            workers: workers.chain(self.declined.values().chain(&self.departed).cloned()).collect(),
        }
    }

    fn job_status(&self) -> wire::JobStatus {
        let (plan, ledger) = (&self.job.plan, &self.ledger);
        let leased = self.workers.values().find_map(Worker::lease).map(|lease| lease.step);
        let step = leased.unwrap_or(ledger.state().step);
        let (state, reason) = match (ledger.diverged(), ledger.fingerprint(), self.wait()) {
            (Some(diverged), ..) => ("failed", diverged.to_string()),
            (_, Some(_), _) => ("done", String::new()),
            (.., Some(wait)) => ("waiting", wait),
            _ => ("running", ledger.save_error().unwrap_or_default().to_owned()),
        };
        let (rate, step_seconds) = self.meter.recent().filter(|_| state == "running").unzip();
        let samples_left = plan.samples_in(plan.steps()) - plan.samples_in(step);
        let last = ledger.last_epoch();
        wire::JobStatus {
            id: self.job.id.clone(),
            name: self.settings.name.clone(),
            state: state.to_owned(),
            reason,
            epoch: plan.epochs_in(plan.steps().min(step + 1)),
            epochs: plan.epochs_in(plan.steps()),
            step,
            steps: plan.steps(),
            loss: last.map(|last| last.loss),
            test_accuracy: last.map(|last| last.scores.test_accuracy),
            validation_accuracy: last.and_then(|last| last.scores.validation_accuracy),
            fingerprint: ledger.fingerprint().map(str::to_owned),
            samples_per_second: rate,
            seconds_left: rate.map(|rate| samples_left as f64 / rate),
            step_seconds,
        }
    }

    /// What keeps a job with steps left from taking them.
    fn wait(&self) -> Option<String> {
        let (present, needed) = (self.workers.len(), self.settings.min_workers);
        if !self.ledger.has_steps_left() {
            None
        } else if self.workers.values().all(|worker| worker.is_lost) {
            Some("no worker is available; the job goes on when one joins".to_owned())
        } else if !self.has_started {
            Some(format!("{present} of the {needed} workers that it starts with have joined"))
        } else {
            let is_loading = self.placement.owners().is_none() || !self.meter.has_begun();
            is_loading.then(|| "workers are loading its shards".to_owned())
        }
    }

    fn worker_status(&self, id: WorkerId, worker: &Worker) -> wire::WorkerStatus {
        let shards: Vec<u32> = self.placement.owned_by(id).collect();
        let wanted: Vec<u32> = self.placement.wanted_of(id).collect();
        let loaded = wanted.iter().filter(|shard| worker.held.contains(shard)).count();
        let (state, reason) = if worker.is_lost {
            ("lost", "it has missed its deadline".to_owned())
        } else if !self.ledger.has_steps_left() {
            ("idle", "the job has ended".to_owned())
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
