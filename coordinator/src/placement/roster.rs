//! The workers that are lent to one job.

use std::sync::Arc;

use lockstep_common::Job;
use lockstep_jobs::{Settings, Spread, Ticket};
use lockstep_proto::{WorkerState, wire};

use super::forecast::Forecast;
use super::owners::Owners;
use super::speed::{Speed, Timing};
use super::team::{Team, is_worth_splitting};
use super::worker::{Worker, WorkerId, Workers};
use crate::time::Time;

pub(crate) struct Roster {
    job: Arc<Job>,
    /// The job as workers are told it.
    wire_plan: wire::Plan,
    settings: Settings,
    workers: Workers,
    /// What is expected of a worker that has not been measured.
    typical_speed: Speed,
    team: Team,
    owners: Owners,
    /// The job has had its `min_workers`.
    has_started: bool,
}

impl Roster {
    pub fn new(job: Arc<Job>, ticket: &Ticket, is_resumed: bool) -> Self {
        let min_workers = if is_resumed { 1 } else { ticket.settings.min_workers.max(1) };
        let settings = Settings { min_workers, ..ticket.settings };
        Self {
            wire_plan: wire::Plan::new(&job, &ticket.data),
            workers: Workers::new(),
            typical_speed: Speed::guess(&job.plan),
            team: Team::new(&settings, &job.plan),
            owners: Owners::new(&job.plan),
            has_started: false,
            settings,
            job,
        }
    }

    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    pub fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("the worker is lent to this job")
    }

    pub fn add(&mut self, now: Time, id: WorkerId, mut worker: Worker) {
        worker.start_job(now, &self.job.plan, self.typical_speed.as_guess());
        self.workers.insert(id, worker);
        self.has_started |= self.workers.len() >= self.settings.min_workers;
        self.team.admit(now, id);
        self.owners.note_newcomer();
    }

    pub fn remove(&mut self, id: WorkerId) -> Worker {
        self.team.remove(id);
        self.workers.remove(&id).expect("the worker is lent to this job")
    }

    pub fn usable_workers(&self) -> usize {
        self.workers.values().filter(|worker| worker.is_usable()).count()
    }

    /// How many workers could make the job's steps faster, or let it start.
    pub fn max_useful_workers(&self) -> usize {
        let plan = &self.job.plan;
        let splits = self.settings.spread == Spread::All || is_worth_splitting(plan);
        let to_start = if self.has_started { 1 } else { self.settings.min_workers };
        to_start.max(if splits { plan.shards() as usize } else { 1 })
    }

    pub fn least_needed_worker(&self) -> Option<WorkerId> {
        self.team.last(&self.workers)
    }

    pub fn recall(&mut self, id: WorkerId) {
        self.worker(id).is_recalled = true;
        self.team.demote(id);
    }

    pub fn set_all_recalled(&mut self, is_recalled: bool) {
        self.workers.values_mut().for_each(|worker| worker.is_recalled = is_recalled);
    }

    /// The recalled workers that owe no answer and, if the job `goes_on`, own no shard.
    pub fn ready_to_leave(&self, goes_on: bool) -> Vec<WorkerId> {
        let is_ready = |&(&id, worker): &(&WorkerId, &Worker)| {
            let is_needed = || goes_on && self.owners.owned_by(id).next().is_some();
            worker.is_recalled && worker.assignment.is_none() && !is_needed()
        };
        self.workers.iter().filter(is_ready).map(|(&id, _)| id).collect()
    }

    /// Chooses the team and the shards' owners. Returns the orders to load that follow from that.
    pub fn place(&mut self, now: Time) -> Vec<(WorkerId, wire::Hold)> {
        if !self.has_started {
            return Vec::new();
        }
        // A recalled worker stays if nobody is left to take over from it.
        if self.usable_workers() == 0 {
            self.set_all_recalled(false);
        }
        let (plan, workers, typical) = (&self.job.plan, &self.workers, &self.typical_speed);
        self.team.review(now, Forecast { plan, workers, typical });
        if !self.owners.update(now, self.team.choose(workers), workers) {
            return Vec::new();
        }
        let on_time = workers.iter().filter(|(_, worker)| !worker.is_late);
        let lists: Vec<_> =
            on_time.map(|(&id, _)| (id, self.owners.to_hold(id, workers))).collect();
        let order = |(id, shards)| {
            let hold = self.worker(id).hold(now, shards)?;
            Some((id, wire::Hold { plan: Some(self.wire_plan.clone()), ..hold }))
        };
        lists.into_iter().filter_map(order).collect()
    }

    /// Each shard's owner, unless one has none. Before its first order, a job that starts with
    /// several workers also waits until they have all loaded.
    pub fn owners(&self, is_first_order: bool) -> Option<Vec<WorkerId>> {
        let must_wait =
            is_first_order && self.settings.min_workers > 1 && !self.owners.is_settled();
        self.owners.all().filter(|_| !must_wait)
    }

    /// The worker to give a lease to, if it owns every shard and the job need not split its steps.
    pub fn lone_owner(&self, owners: &[WorkerId]) -> Option<WorkerId> {
        let may_lease = self.settings.spread == Spread::Auto || owners.len() == 1;
        Some(owners[0]).filter(|id| may_lease && owners.iter().all(|owner| owner == id))
    }

    pub fn standby_to_measure(&mut self, now: Time) -> Option<WorkerId> {
        self.team.standby_to_measure(now, &self.workers)
    }

    pub fn record_timing(&mut self, id: WorkerId, timing: Timing) {
        self.worker(id).speed.record(timing);
        self.typical_speed.record(timing);
    }

    /// Takes the whole job's seconds per sample, by which teams are compared.
    pub fn record_pace(&mut self, now: Time, pace: f64) {
        if self.owners.is_settled() {
            self.team.observe(now, pace, &self.workers);
        }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Time> {
        self.workers.values().filter_map(|worker| worker.deadline(&self.job.plan))
    }

    /// Returns the workers that have just missed their deadline, or have answered after it.
    pub fn check_deadlines(&mut self, now: Time) -> Vec<WorkerId> {
        let mut changed = Vec::new();
        for (&id, worker) in &mut self.workers {
            let is_late = worker.deadline(&self.job.plan).is_some_and(|deadline| deadline <= now);
            if std::mem::replace(&mut worker.is_late, is_late) != is_late {
                changed.push(id);
                if is_late {
                    self.team.demote(id);
                }
            }
        }
        changed
    }

    /// Why the job cannot take a step, if it cannot. `has_begun` says that it has sent an order.
    pub fn reason_to_wait(&self, has_begun: bool) -> Option<String> {
        let (present, needed) = (self.workers.len(), self.settings.min_workers);
        if self.workers.values().all(|worker| worker.is_late) {
            Some("no worker is free; the job goes on when one is".to_owned())
        } else if !self.has_started {
            Some(format!("{present} of the {needed} workers that it starts with have joined"))
        } else {
            let is_loading = self.owners.all().is_none() || !has_begun;
            is_loading.then(|| "workers are loading its shards".to_owned())
        }
    }

    /// What a worker that is on time is doing for a job that goes on, and why.
    pub fn worker_status(&self, id: WorkerId, has_begun: bool) -> wire::WorkerStatus {
        let (worker, owned) = (&self.workers[&id], Vec::from_iter(self.owners.owned_by(id)));
        let wanted: Vec<u32> = self.owners.wanted_of(id).collect();
        if !self.has_started {
            worker.status(WorkerState::Idle, "the job has not started", Vec::new())
        } else if !owned.is_empty() && self.reason_to_wait(has_begun).is_none() {
            worker.status(WorkerState::Working, "", owned)
        } else if !wanted.is_empty() {
            let loaded = wanted.iter().filter(|shard| worker.held.contains(shard)).count();
            let reason = format!("it has {loaded} of its {} shard(s)", wanted.len());
            worker.status(WorkerState::Loading, &reason, Vec::new())
        } else {
            worker.status(WorkerState::Idle, &self.team.reason(), Vec::new())
        }
    }
}
