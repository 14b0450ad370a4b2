//! The workers that are lent to one job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::Job;
use lockstep_jobs::{Settings, Spread, Ticket};
use lockstep_proto::{WorkerState, wire};

use super::forecast::Forecast;
use super::links::Links;
use super::owners::Owners;
use super::routing::{RoutePlan, Routing};
use super::speed::{Speed, Timing};
use super::team::{Team, is_worth_splitting};
use super::worker::{Worker, WorkerId, Workers};
use crate::messages::Action;
use crate::time::Time;

pub(crate) struct Roster {
    job: Arc<Job>,
    /// What workers are told of the job.
    wire_plan: wire::Plan,
    settings: Settings,
    workers: Workers,
    /// What is expected of a worker that has not been measured.
    typical_speed: Speed,
    team: Team,
    owners: Owners,
    links: Links,
    routing: Routing,
    /// It stays true once they have joined, even if some leave again.
    has_min_workers: bool,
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
            links: Links::default(),
            routing: Routing::default(),
            has_min_workers: false,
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

    pub fn add(&mut self, now: Time, mut worker: Worker) {
        worker.start_job(now, &self.job.plan, self.typical_speed.as_guess());
        self.team.admit(now, worker.id);
        self.workers.insert(worker.id, worker);
        self.has_min_workers |= self.workers.len() >= self.settings.min_workers;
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
        let (plan, spread) = (&self.job.plan, self.settings.spread);
        let splits = spread != Spread::Auto || is_worth_splitting(plan);
        let to_start = if self.has_min_workers { 1 } else { self.settings.min_workers };
        to_start.max(if splits { spread.max_workers(plan) } else { 1 })
    }

    pub fn least_needed_worker(&self) -> Option<WorkerId> {
        self.team.usable(&self.workers).last()
    }

    pub fn recall(&mut self, id: WorkerId) {
        self.worker(id).is_recalled = true;
        self.team.demote(id);
    }

    pub fn set_all_recalled(&mut self, is_recalled: bool) {
        self.workers.values_mut().for_each(|worker| worker.is_recalled = is_recalled);
    }

    /// The recalled workers that owe no answer and, if the job `needs_workers`, own no shard.
    pub fn ready_to_leave(&self, needs_workers: bool) -> Vec<WorkerId> {
        let is_needed = |id| needs_workers && self.owners.owned_by(id).next().is_some();
        let recalled = self.workers.values().filter(|worker| worker.is_recalled);
        let idle = recalled.filter(|worker| worker.assignment.is_none());
        idle.map(|worker| worker.id).filter(|&id| !is_needed(id)).collect()
    }

    /// Chooses the team and the shards' owners. Returns the orders to load that follow from that.
    pub fn place(&mut self, now: Time) -> Vec<Action> {
        if !self.has_min_workers {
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
        let order = |worker: &mut Worker| {
            let hold = worker.hold(now, &self.wire_plan, self.owners.to_hold(worker))?;
            Some(Action::order(worker.id, hold))
        };
        self.workers.values_mut().filter(|worker| !worker.is_late).filter_map(order).collect()
    }

    /// Each shard's owner, unless one has none. Before it first sends work, a job that starts with
    /// several workers also waits until they have all loaded.
    pub fn owners(&self, has_sent_work: bool) -> Option<Vec<WorkerId>> {
        let is_ready = has_sent_work || self.settings.min_workers == 1 || self.owners.is_settled();
        self.owners.all().filter(|_| is_ready)
    }

    /// The worker to give a lease to, if it owns every shard and the job need not split its steps.
    pub fn lone_owner(&self, owners: &[WorkerId]) -> Option<WorkerId> {
        let may_lease = self.settings.spread.may_lease(&self.job.plan);
        Some(owners[0]).filter(|id| may_lease && owners.iter().all(|owner| owner == id))
    }

    /// Tells the workers that have ports of each other. No route may be under way, since those that
    /// have left the team are hung up on.
    pub fn introduce_peers(&mut self) -> Vec<Action> {
        let has_port = |id: &_| self.workers.get(id).is_some_and(|worker| worker.contact.is_some());
        let team: BTreeSet<_> = self.owners.involved().filter(has_port).collect();
        self.links.introduce(team, &mut self.workers)
    }

    /// Takes a worker's report of a link. Returns whether that was open, and is no longer.
    pub fn record_link(&mut self, id: WorkerId, reached: wire::Reached) -> bool {
        let is_current = self.workers[&id].peers_version == reached.version;
        if is_current {
            self.links.record(id, reached.peer, reached.is_open);
        }
        is_current && !reached.is_open
    }

    /// The route for a round of these workers, if they can have one and it would pay.
    pub fn plan_route(&mut self, now: Time, team: &BTreeSet<WorkerId>) -> Option<RoutePlan> {
        self.routing.choose(now, &self.job.plan, self.links.group(team), &self.workers)
    }

    pub fn record_route(&mut self, transfer: Duration) {
        self.routing.record(transfer);
    }

    /// A link that is cut off without a reset shows only when it is dialled anew. So after a route
    /// that `has_timed_out`, every worker is introduced again.
    pub fn record_failed_route(&mut self, now: Time, lost: Duration, has_timed_out: bool) {
        self.routing.record_failure(now, lost);
        if has_timed_out {
            self.links = Links::default();
        }
    }

    /// How long a worker should take for so many samples and tensors, without a route.
    pub fn direct_seconds(&self, id: WorkerId, samples: usize, tensors: usize) -> f64 {
        let (worker, samples) = (&self.workers[&id], samples as f64);
        let crowded = self.routing.crowded_seconds_per_tensor() * tensors as f64;
        let at_least = worker.speed.seconds(samples, 0) + crowded * f64::from(worker.has_peers);
        worker.speed.seconds(samples, tensors).max(at_least)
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

    /// Returns the workers that have just become late or have returned, and whether each is late.
    pub fn check_deadlines(&mut self, now: Time) -> Vec<(WorkerId, bool)> {
        let mut changed = Vec::new();
        for (&id, worker) in &mut self.workers {
            let is_late = worker.deadline(&self.job.plan).is_some_and(|deadline| deadline <= now);
            if std::mem::replace(&mut worker.is_late, is_late) != is_late {
                changed.push((id, is_late));
                if is_late {
                    self.team.demote(id);
                }
            }
        }
        changed
    }

    /// Why the job cannot take a step, if it cannot.
    pub fn reason_to_wait(&self, has_sent_work: bool) -> Option<String> {
        let (present, needed) = (self.workers.len(), self.settings.min_workers);
        if self.workers.values().all(|worker| worker.is_late) {
            Some("no worker is free; the job goes on when one is".to_owned())
        } else if !self.has_min_workers {
            Some(format!("{present} of the {needed} workers that it starts with have joined"))
        } else {
            let is_loading = self.owners.all().is_none() || !has_sent_work;
            is_loading.then(|| "workers are loading its shards".to_owned())
        }
    }

    /// What a worker that is on time is doing for a job that goes on, and why.
    pub fn worker_status(&self, id: WorkerId, has_sent_work: bool) -> wire::WorkerStatus {
        let (worker, owned) = (&self.workers[&id], Vec::from_iter(self.owners.owned_by(id)));
        let wanted: Vec<u32> = self.owners.wanted_of(id).collect();
        if !self.has_min_workers {
            worker.status(WorkerState::Idle, "the job has not started")
        } else if !owned.is_empty() && self.reason_to_wait(has_sent_work).is_none() {
            let seconds = worker.speed.seconds_per_sample.measured();
            let samples_per_second = seconds.filter(|&seconds| seconds > 0.0).map(f64::recip);
            let adders = self.routing.group().map(|group| &group.members[..group.adders]);
            let is_adder = adders.is_some_and(|adders| adders.contains(&id));
            let status = worker.status(WorkerState::Working, "");
            wire::WorkerStatus { shards: owned, samples_per_second, is_adder, ..status }
        } else if !wanted.is_empty() {
            let loaded = wanted.iter().filter(|shard| worker.held.contains(shard)).count();
            let reason = format!("it has {loaded} of its {} shard(s)", wanted.len());
            worker.status(WorkerState::Loading, &reason)
        } else {
            worker.status(WorkerState::Idle, &self.team.reason_for_idle_worker())
        }
    }
}
