//! The coordinator's decisions, as a state machine: time and events in, actions out.
//!
//! It knows nothing of sockets, files or clocks, so the simulation runs the very code that a
//! cluster does. The [`Cluster`] lends workers to jobs, and each open job has a [`Machine`].

mod cluster;
mod dispatch;
mod forecast;
mod ledger;
mod meter;
mod placement;
mod record;
mod reports;
#[cfg(test)]
mod simulation;
mod speed;
mod status;
mod team;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Sum, Tensor};
use lockstep_proto::wire::{self, order};

pub use cluster::{Cluster, Event, RunId};
pub use ledger::{Checkpoint, Ending, Notice, SaveError};
pub use lockstep_jobs::{
    DesiredState, Epoch, Member, MemoryNeeds, Scores, Settings, Spread, Submission, Ticket,
    check_fits,
};
pub use record::{Outcome, Progress, Record};
pub use team::is_worth_splitting;
pub use worker::{OVER_GRPC, Profile, WorkerId};

use ledger::Ledger;
use meter::Meter;
use placement::Placement;
use speed::Speed;
use team::Team;
use worker::Worker;

/// Since the coordinator started.
pub type Time = Duration;

type Workers = BTreeMap<WorkerId, Worker>;

/// How long a job that is stopping waits for a lease to come back.
const RECALL: Duration = Duration::from_millis(500);

pub enum Action {
    Send(WorkerId, order::Kind, Tensor),
    /// Fits its shared memory to a model of so many lines, before any later order.
    Fit(WorkerId, usize),
    /// Closes the connection. With a reason, the worker is refused.
    Dismiss(WorkerId, Option<String>),
    Chore(RunId, Chore),
}

/// What a run needs done besides its workers' part.
pub enum Chore {
    /// Loads the job and its checkpoint.
    Open(Box<Ticket>),
    /// Scores these parameters, if so asked on the training set too.
    Evaluate {
        parameters: Tensor,
        with_train: bool,
    },
    Save(Checkpoint),
    Announce(Notice),
    /// The last chore. A job that has failed leaves its progress to be stored.
    Close(Option<Progress>),
}

/// Runs one job on the workers that it is lent.
struct Machine {
    job: Arc<Job>,
    /// The job as workers are told it.
    wire_plan: wire::Plan,
    settings: Settings,
    memory: MemoryNeeds,
    kernels: Kernels,
    ledger: Ledger,
    meter: Meter,
    workers: Workers,
    /// What is expected of a worker that has not been measured.
    typical_speed: Speed,
    team: Team,
    placement: Placement,
    /// The answers so far to the step under way. They never overlap.
    sums: Vec<Sum>,
    has_started: bool,
    /// Once told to stop: until when a lease may still come back.
    recall_until: Option<Time>,
    actions: Vec<Action>,
    chores: Vec<Chore>,
}

impl Machine {
    fn new(now: Time, job: Arc<Job>, ticket: &Ticket, kernels: Kernels, from: Checkpoint) -> Self {
        let mut settings = ticket.settings;
        // A job that resumes is past its start.
        if from.state.step > 0 || settings.min_workers == 0 {
            settings.min_workers = 1;
        }
        Self {
            wire_plan: wire::Plan::new(&job, &ticket.data),
            ledger: Ledger::new(now, job.plan.clone(), settings.eval_every, from),
            memory: MemoryNeeds::of(&job, settings.spread == Spread::All),
            meter: Meter::default(),
            workers: Workers::new(),
            typical_speed: Speed::guess(&job.plan),
            team: Team::new(&settings, &job.plan),
            placement: Placement::new(&job.plan),
            sums: Vec::new(),
            has_started: false,
            recall_until: None,
            actions: Vec::new(),
            chores: Vec::new(),
            job,
            settings,
            kernels,
        }
    }

    fn admit(&mut self, now: Time, id: WorkerId, worker: Worker) {
        self.actions.push(Action::Fit(id, self.job.plan.network.lines()));
        self.workers
            .insert(id, worker.for_another_job(&self.job.plan, self.typical_speed.as_guess(), now));
        self.team.admit(now, id);
        self.placement.expect_newcomer();
    }

    fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        self.team.remove(id);
        self.workers.remove(&id)
    }

    /// Whether it has use for workers.
    fn is_hiring(&self) -> bool {
        self.ledger.has_steps_left() && self.recall_until.is_none()
    }

    /// The workers that it can count on.
    fn hands(&self) -> usize {
        self.workers.values().filter(|worker| worker.is_usable()).count()
    }

    /// How many workers could make its steps faster.
    fn appetite(&self) -> usize {
        let plan = &self.job.plan;
        let splits = self.settings.spread == Spread::All || is_worth_splitting(plan);
        let to_start = if self.has_started { 1 } else { self.settings.min_workers };
        to_start.max(if splits { plan.shards() as usize } else { 1 })
    }

    /// Lets go of the worker that it misses least, once the others have taken over its shards.
    fn recall_one(&mut self) {
        if let Some(id) = self.team.last(&self.workers) {
            self.workers.entry(id).and_modify(|worker| worker.is_recalled = true);
            self.team.demote(id);
        }
    }

    /// The recalled workers that owe no more answers.
    fn give_back(&mut self) -> Vec<(WorkerId, Worker)> {
        let is_needed = |id| self.is_hiring() && self.placement.owned_by(id).next().is_some();
        let free = self.workers.iter().filter(|&(&id, worker)| {
            worker.is_recalled && worker.assignment.is_none() && !is_needed(id)
        });
        let ids: Vec<_> = free.map(|(&id, _)| id).collect();
        ids.into_iter().filter_map(|id| Some((id, self.remove(id)?))).collect()
    }

    /// Asks for a last checkpoint. [`Notice::Stopped`] follows.
    fn stop(&mut self, now: Time) {
        self.recall_until.get_or_insert(now + RECALL);
    }

    fn act(&mut self, now: Time) {
        self.has_started |= self.workers.len() >= self.settings.min_workers;
        let is_leased = self.workers.values().any(|worker| worker.lease().is_some());
        let is_closing = self.recall_until.is_some_and(|until| now >= until || !is_leased);
        if is_closing || !self.ledger.has_steps_left() {
            self.release_workers();
        } else if self.recall_until.is_some() {
            self.recall_leases();
        } else if self.has_started {
            // Nobody is left to take over.
            if self.hands() == 0 {
                self.workers.values_mut().for_each(|worker| worker.is_recalled = false);
            }
            self.place(now);
            // A start with several workers waits for them to load too.
            let is_alone = self.settings.min_workers <= 1;
            if is_alone || self.meter.has_begun() || self.placement.is_as_wanted() {
                self.dispatch(now);
            }
        }
        self.chores.extend(self.ledger.act(now, is_closing));
    }

    fn next_deadline(&self, now: Time) -> Option<Time> {
        let workers = self.workers.values().filter_map(|worker| worker.deadline(&self.job.plan));
        let all = workers.chain(self.ledger.next_deadline()).chain(self.recall_until);
        all.filter(|&deadline| deadline > now).min()
    }

    /// Returns the workers that have just missed their deadline, or have answered after it.
    fn notice_silence(&mut self, now: Time) -> Vec<WorkerId> {
        let mut changed = Vec::new();
        for (&id, worker) in &mut self.workers {
            let is_late = worker.deadline(&self.job.plan).is_some_and(|deadline| deadline <= now);
            if std::mem::replace(&mut worker.is_lost, is_late) != is_late {
                changed.push(id);
                if is_late {
                    self.team.demote(id);
                }
            }
        }
        changed
    }
}
