//! The coordinator's decisions, as a state machine: time and events in, actions out.
//!
//! It knows nothing of sockets, files or clocks, so the simulation runs the very code that a
//! cluster does. [`Machine::handle`] only takes note; [`Machine::act`] decides. A driver that has
//! been held up can therefore read all waiting reports before any worker is found to be late.

mod dispatch;
mod ledger;
mod meter;
mod placement;
mod reports;
#[cfg(test)]
mod simulation;
mod speed;
mod status;
mod team;
mod worker;

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use lockstep_common::{Job, Kernels, Sum, Tensor};
use lockstep_proto::wire::{self, order, report};
use tracing::{info, warn};

pub use ledger::{Checkpoint, Epoch, Notice, Scores};
pub use team::Spread;
pub use worker::{Profile, WorkerId};

use crate::session::printable;
use ledger::Ledger;
use meter::Meter;
use placement::Placement;
use speed::Speed;
use team::Team;
use worker::Worker;

/// Since the coordinator started.
pub type Time = Duration;

type Workers = BTreeMap<WorkerId, Worker>;

/// How many workers that are gone the status still shows.
const DEPARTED_SHOWN: usize = 16;

/// How long a coordinator that is stopping waits for a lease to come back.
const RECALL: Duration = Duration::from_millis(500);

pub enum Event {
    Joined(WorkerId, Profile),
    Report(WorkerId, report::Kind, Tensor),
    /// The connection ended, for this reason.
    Left(WorkerId, String),
    /// Answers the oldest [`Action::Evaluate`].
    Evaluated(Scores),
    /// Answers [`Action::Save`], with the fingerprint if that was the job's end.
    Saved(Result<Option<String>, String>),
    Stop,
}

pub enum Action {
    Send(WorkerId, order::Kind, Tensor),
    /// Closes the connection. With a reason, the worker is refused.
    Dismiss(WorkerId, Option<String>),
    /// Scores these parameters, if so asked on the training set too.
    Evaluate {
        parameters: Tensor,
        with_train: bool,
    },
    Save(Checkpoint),
    Announce(Notice),
}

pub struct Settings {
    /// The recipe's name or file.
    pub name: String,
    pub spread: Spread,
    /// Holds back only the start.
    pub min_workers: usize,
    /// Each worker uses all the cores that they have together, so under `auto` one is enough.
    pub workers_overlap: bool,
    /// The steps between two points of the learning curve.
    pub eval_every: Option<NonZeroU64>,
    pub kernels: Kernels,
}

pub struct Machine {
    job: Arc<Job>,
    settings: Settings,
    ledger: Ledger,
    meter: Meter,
    workers: Workers,
    departed: VecDeque<wire::WorkerStatus>,
    /// Connected, but without room for the job.
    declined: BTreeMap<WorkerId, wire::WorkerStatus>,
    /// What is expected of a worker that has not been measured.
    typical_speed: Speed,
    team: Team,
    placement: Placement,
    /// The answers so far to the step under way. They never overlap.
    sums: Vec<Sum>,
    next_assignment: u64,
    has_started: bool,
    /// Once told to stop: until when a lease may still come back.
    recall_until: Option<Time>,
    actions: Vec<Action>,
}

impl Machine {
    /// `first_assignment` must be above any that an earlier coordinator has used.
    pub fn new(
        job: Arc<Job>,
        mut settings: Settings,
        from: Checkpoint,
        first_assignment: u64,
    ) -> Self {
        // A job that resumes is past its start.
        if from.state.step > 0 {
            settings.min_workers = 1;
        }
        Self {
            ledger: Ledger::new(job.plan.clone(), settings.eval_every, from),
            meter: Meter::default(),
            workers: Workers::new(),
            departed: VecDeque::new(),
            declined: BTreeMap::new(),
            typical_speed: Speed::guess(&job.plan),
            team: Team::new(&settings, &job.plan),
            placement: Placement::new(&job.plan),
            sums: Vec::new(),
            next_assignment: first_assignment,
            has_started: false,
            recall_until: None,
            actions: Vec::new(),
            job,
            settings,
        }
    }

    pub fn handle(&mut self, now: Time, event: Event) {
        match event {
            Event::Joined(id, profile) => {
                let Profile { name, threads, transport, .. } = &profile;
                info!("worker {name} joined with {threads} thread(s), over {transport}");
                self.departed.retain(|departed| departed.name != *name);
                self.workers.insert(id, Worker::new(profile, self.typical_speed.as_guess(), now));
                self.team.admit(now, id);
            }
            Event::Report(id, report::Kind::Declined(declined), _) => {
                self.excuse(now, id, &declined.reason)
            }
            Event::Report(id, report::Kind::Leave(_), _) => {
                if let Some(worker) = self.remove(id) {
                    info!("worker {} handed over and left", worker.profile.name);
                    self.actions.push(Action::Dismiss(id, None));
                }
            }
            Event::Report(id, report, tensor) => {
                if let Err(error) = self.receive(now, id, report, tensor) {
                    self.lose(id, format!("refused: {error}"));
                    self.actions.push(Action::Dismiss(id, Some(error.to_string())));
                }
            }
            Event::Left(id, reason) => self.lose(id, reason),
            Event::Evaluated(scores) => self.ledger.evaluated(scores),
            Event::Saved(result) => self.ledger.saved(now, result),
            Event::Stop => self.recall_until = self.recall_until.or(Some(now + RECALL)),
        }
    }

    /// To be called after any events, and at [`Machine::next_deadline`].
    pub fn act(&mut self, now: Time) -> Vec<Action> {
        self.notice_silence(now);
        self.has_started |= self.workers.len() >= self.settings.min_workers;
        if !self.ledger.has_steps_left() {
            self.release_workers(now);
        } else if self.recall_until.is_some() {
            self.recall_leases();
        } else if self.has_started {
            self.place(now);
            // A start with several workers waits for them to load too.
            let is_alone = self.settings.min_workers <= 1;
            if is_alone || self.meter.has_begun() || self.placement.is_as_wanted() {
                self.dispatch(now);
            }
        }
        let is_leased = self.workers.values().any(|worker| worker.lease().is_some());
        let is_closing = self.recall_until.is_some_and(|until| now >= until || !is_leased);
        self.actions.extend(self.ledger.act(now, is_closing));
        std::mem::take(&mut self.actions)
    }

    /// `None` if only an event can change anything, so an idle cluster sleeps.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let workers = self.workers.values().filter_map(|worker| worker.deadline(&self.job.plan));
        let all = workers.chain(self.ledger.next_deadline()).chain(self.recall_until);
        all.filter(|&deadline| deadline > now).min()
    }

    fn notice_silence(&mut self, now: Time) {
        for (&id, worker) in &mut self.workers {
            let is_late = worker.deadline(&self.job.plan).is_some_and(|deadline| deadline <= now);
            match (std::mem::replace(&mut worker.is_lost, is_late), is_late) {
                (false, true) => {
                    warn!("worker {} has missed its deadline", worker.profile.name);
                    self.team.demote(id);
                }
                (true, false) => info!("worker {} is back", worker.profile.name),
                _ => {}
            }
        }
    }

    fn lose(&mut self, id: WorkerId, reason: String) {
        if let Some(worker) = self.remove(id) {
            warn!("worker {} is lost: {reason}", worker.profile.name);
            if self.departed.len() == DEPARTED_SHOWN {
                self.departed.pop_front();
            }
            self.departed.push_back(worker.status("lost", reason, Vec::new()));
        }
    }

    fn excuse(&mut self, now: Time, id: WorkerId, reason: &str) {
        self.order_hold(now, id, Vec::new());
        if let Some(worker) = self.remove(id) {
            let reason = format!("it has declined the job: {}", printable(reason));
            warn!("worker {} is idle; {reason}", worker.profile.name);
            if self.workers.is_empty() {
                self.actions.push(Action::Announce(Notice::Declined));
            }
            self.declined.insert(id, worker.status("idle", reason, Vec::new()));
        }
    }

    fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        self.declined.remove(&id);
        self.team.remove(id);
        self.workers.remove(&id)
    }
}
