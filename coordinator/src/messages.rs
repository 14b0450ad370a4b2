//! What the scheduler is told, and what it asks for.

use std::sync::Arc;

use lockstep_common::{Job, Kernels, Line, PartSums, Tensor, update_parts};
use lockstep_jobs::{Epoch, Scores, Submission, Ticket};
use lockstep_proto::wire::{order, report};
use lockstep_proto::{Publisher, Transport};

use crate::placement::worker::{Profile, WorkerId};
use crate::record::{Checkpoint, Progress, Record};

/// Names a run: the time from opening a job, which loads it into memory, until it is closed. A job
/// that is paused and resumed gets a new one.
pub type RunId = u64;

pub enum Event {
    Joined(WorkerId, Profile),
    TransportChanged(WorkerId, Transport),
    Report(WorkerId, report::Kind, Tensor),
    /// The worker's connection ended, for this reason.
    Disconnected(WorkerId, String),
    /// A submission, with those of its jobs that are new.
    Submitted(Submission, Vec<Record>),
    /// A job has a new ticket.
    TicketChanged(Box<Record>),
    /// The job with this id is deleted. It must not be open.
    JobRemoved(String),
    SubmissionRemoved(String),
    /// Answers [`Effect::Open`].
    Opened(RunId, Result<(Arc<Job>, Checkpoint), String>),
    /// Answers [`Action::Update`].
    Updated(RunId, Updated),
    /// Answers the run's oldest [`Effect::Evaluate`].
    Evaluated(RunId, Scores),
    /// Answers [`Effect::Save`], with the model's fingerprint if that was the job's last step.
    Saved(RunId, Result<Option<String>, SaveError>),
    /// The coordinator is to save its jobs and stop.
    Stop,
}

pub enum Action {
    Send(WorkerId, order::Kind, Tensor),
    /// Sizes the worker's shared memory for a model of so many lines (of 16 floats each). That
    /// takes effect before any later order.
    ResizeSharedMemory(WorkerId, usize),
    /// Closes the worker's connection. With a reason, the worker is refused and does not return.
    Disconnect(WorkerId, Option<String>),
    Update(RunId, Update),
    Effect(RunId, Effect),
}

/// Work that a run needs from the disk, the evaluation threads or the user's terminal.
pub enum Effect {
    /// Loads the job and its checkpoint.
    Open(Box<Ticket>),
    /// Scores these parameters, with `with_train` on the training set too.
    Evaluate {
        parameters: Tensor,
        with_train: bool,
    },
    Save(Checkpoint),
    Announce(Notice),
    /// The run's last effect. If the job has failed, it carries the progress to store.
    Close(Option<Progress>),
}

/// Adds some parts of a round's sums, and applies the optimizer to them.
pub struct Update {
    pub job: Arc<Job>,
    pub step: u64,
    /// The parameters and the moments. They are copied first if a clone of them lives.
    pub values: Tensor,
    /// In ascending order of their lines.
    pub parts: Vec<PartSums>,
    /// Whether every other part has been updated.
    pub is_last: bool,
    /// Whether the values should lie in shared memory.
    pub publishes: bool,
}

pub struct Updated {
    pub values: Tensor,
    pub is_finite: bool,
}

pub struct SaveError {
    pub reason: String,
    /// Whether trying again would fail too.
    pub is_permanent: bool,
}

/// News of a job, for the user.
#[derive(Clone, Debug)]
pub enum Notice {
    Epoch(Epoch),
    /// A point of the learning curve that `eval_every` asks for.
    Point {
        step: u64,
        scores: Scores,
    },
    Ended(Ending),
}

/// How a run has ended.
#[derive(Clone, Debug)]
pub enum Ending {
    Done {
        scores: Scores,
        fingerprint: String,
    },
    Failed(String),
    /// The job is paused or cancelled, or the coordinator stops. It will resume after these steps.
    Stopped {
        saved_steps: u64,
    },
}

impl Action {
    /// An order that carries no tensor.
    pub(crate) fn order(worker: WorkerId, order: order::Kind) -> Self {
        Self::Send(worker, order, Tensor::default())
    }
}

impl Update {
    pub fn compute(self, kernels: Kernels, publisher: &Publisher) -> Updated {
        let Self { job, step, mut values, parts, is_last, publishes } = self;
        let update = |values: &mut [Line], prepared: &mut [Line]| {
            let is_finite = update_parts(&job.plan, kernels, step, &parts, values);
            if is_last && !prepared.is_empty() {
                job.plan.network.prepare(kernels, values, prepared);
            }
            is_finite
        };
        let is_finite = match publishes {
            true => publisher.change(&mut values, update),
            false => update(values.make_mut(), &mut []),
        };
        Updated { values, is_finite }
    }

    /// About how many lines it reads, at most.
    pub fn lines(&self) -> usize {
        let sums = self.parts.iter().flat_map(|(_, sums)| sums).map(|sum| sum.values.len());
        sums.sum::<usize>().max(self.values.len())
    }
}
