//! All the jobs and all the workers. A worker is lent to one job at a time.
//!
//! [`Cluster::handle`] only takes note; [`Cluster::act`] decides. A driver that has been held up
//! can therefore read all waiting reports before any worker is found to be late.

mod jobs;
mod lending;
mod status;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use lockstep_common::{Job, Kernels, Tensor};
use lockstep_proto::wire::{self, report};

use super::{
    Action, Checkpoint, Machine, Profile, Record, SaveError, Scores, Submission, Time, WorkerId,
    Workers,
};

/// Of one stretch in which a job is open. A job that is paused and resumed gets a new one.
pub type RunId = u64;

pub enum Event {
    Joined(WorkerId, Profile),
    /// How its tensors travel from now on.
    Transport(WorkerId, &'static str),
    Report(WorkerId, report::Kind, Tensor),
    /// The connection ended, for this reason.
    Left(WorkerId, String),
    /// A new job, or a new ticket for a known one.
    Filed(Box<Record>),
    /// A submission, with those of its jobs that are new.
    Submitted(Submission, Vec<Record>),
    /// Answers `Chore::Open`.
    Opened(RunId, Result<(Arc<Job>, Checkpoint), String>),
    /// Answers the run's oldest `Chore::Evaluate`.
    Evaluated(RunId, Scores),
    /// Answers `Chore::Save`, with the fingerprint if that was the job's end.
    Saved(RunId, Result<Option<String>, SaveError>),
    Stop,
}

pub struct Cluster {
    kernels: Kernels,
    /// What the open jobs may take together.
    memory_bytes: u64,
    records: BTreeMap<String, Record>,
    /// The latest last.
    submissions: Vec<Submission>,
    /// The jobs that are due and not open, in their turn.
    queue: VecDeque<String>,
    /// The jobs that are open or being opened. Only those that have a machine take memory.
    open: BTreeMap<String, RunId>,
    /// A machine outlasts its run until late workers have answered or gone.
    pub(super) machines: BTreeMap<RunId, Machine>,
    next_run: RunId,
    seats: BTreeMap<WorkerId, Seat>,
    /// Those that are not lent.
    free: Workers,
    pub(super) departed: VecDeque<wire::WorkerStatus>,
    events: VecDeque<(Time, wire::WorkerEvent)>,
    is_stopping: bool,
    actions: Vec<Action>,
}

#[derive(Default)]
struct Seat {
    run: Option<RunId>,
    memory_bytes: u64,
    /// It has been told that there is no job for it.
    is_resting: bool,
}

impl Cluster {
    pub fn new(
        kernels: Kernels,
        memory_bytes: u64,
        records: Vec<Record>,
        mut submissions: Vec<Submission>,
    ) -> Self {
        submissions.sort_by(|a, b| (a.number, &a.id).cmp(&(b.number, &b.id)));
        let records = records.into_iter().map(|record| (record.ticket.id.clone(), record));
        let mut cluster = Self {
            kernels,
            memory_bytes,
            records: records.collect(),
            submissions,
            queue: VecDeque::new(),
            open: BTreeMap::new(),
            machines: BTreeMap::new(),
            next_run: 0,
            seats: BTreeMap::new(),
            free: Workers::new(),
            departed: VecDeque::new(),
            events: VecDeque::new(),
            is_stopping: false,
            actions: Vec::new(),
        };
        cluster.line_up();
        cluster
    }

    pub fn handle(&mut self, now: Time, event: Event) {
        match event {
            Event::Joined(id, profile) => self.seat(now, id, profile),
            Event::Transport(id, transport) => {
                self.worker(id).into_iter().for_each(|worker| worker.profile.transport = transport)
            }
            Event::Report(id, report, tensor) => self.receive(now, id, report, tensor),
            Event::Left(id, reason) => self.lose(now, id, reason),
            Event::Filed(record) => self.file(*record),
            Event::Submitted(submission, records) => {
                self.forget_submission(&submission.id);
                self.submissions.push(submission);
                self.records.extend(records.into_iter().map(|new| (new.ticket.id.clone(), new)));
                self.line_up();
            }
            Event::Opened(run, result) => self.opened(now, run, result),
            Event::Evaluated(run, scores) => {
                self.machines.entry(run).and_modify(|machine| machine.ledger.evaluated(scores));
            }
            Event::Saved(run, result) => {
                self.machines.entry(run).and_modify(|machine| machine.ledger.saved(now, result));
            }
            Event::Stop => self.is_stopping = true,
        }
    }

    /// To be called after any events, and at [`Cluster::next_deadline`].
    pub fn act(&mut self, now: Time) -> Vec<Action> {
        self.notice_silence(now);
        self.stop_unwanted(now);
        self.run_machines(now);
        while self.lend(now) {
            self.run_machines(now);
        }
        self.open_next();
        self.rest_free_workers();
        std::mem::take(&mut self.actions)
    }

    /// `None` if only an event can change anything, so an idle cluster sleeps.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        self.machines.values().filter_map(|machine| machine.next_deadline(now)).min()
    }

    /// Whether it was told to stop, and every job has been saved.
    pub fn has_stopped(&self) -> bool {
        self.is_stopping && self.open.is_empty()
    }

    fn run_machines(&mut self, now: Time) {
        let mut chores = Vec::new();
        for (&run, machine) in &mut self.machines {
            machine.act(now);
            self.actions.append(&mut machine.actions);
            chores.extend(machine.chores.drain(..).map(|chore| (run, chore)));
            for (id, worker) in machine.give_back() {
                self.seats.entry(id).and_modify(|seat| seat.run = None);
                self.free.insert(id, worker);
            }
        }
        chores.into_iter().for_each(|(run, chore)| self.pass_on(run, chore));
        self.machines.retain(|run, machine| {
            self.open.get(&machine.job.id) == Some(run) || !machine.workers.is_empty()
        });
    }
}
