//! What the scheduler is told, and what it asks for.

use std::ops::Range;
use std::sync::Arc;

use lockstep_common::{Job, Kernels, State, Sum, Tensor};
use lockstep_jobs::{Epoch, Scores, Submission, Ticket};
use lockstep_proto::Transport;
use lockstep_proto::wire::{order, report};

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

/// Adds a round's sums and applies the optimizer, on a range of the model's tiles.
pub struct Update {
    pub job: Arc<Job>,
    pub state: State,
    /// In ascending order of their nodes.
    pub sums: Vec<Sum>,
    pub tiles: Range<usize>,
}

pub struct Updated {
    /// The parameters and the moments.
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
    pub fn compute(mut self, kernels: Kernels) -> Updated {
        let is_finite = self.state.update(&self.job.plan, kernels, &self.sums, self.tiles);
        Updated { values: self.state.values, is_finite }
    }
}
