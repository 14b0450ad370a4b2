//! How far a job has got, and how it has ended.

use std::collections::VecDeque;

use lockstep_common::{Job, State};
use lockstep_jobs::{Curve, DesiredState, Epoch, Ticket};
use lockstep_proto::{JobState, wire};
use serde::{Deserialize, Serialize};

/// All that a coordinator needs to carry on with a job.
#[derive(Clone)]
pub struct Checkpoint {
    pub state: State,
    /// The epochs that have ended by `state`. A long job keeps only the latest.
    pub history: VecDeque<Epoch>,
    pub curve: Curve,
}

/// How far a closed job has got. Without an outcome, it has steps left.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub outcome: Option<Outcome>,
    pub step: u64,
    pub history: VecDeque<Epoch>,
    #[serde(default)]
    pub curve: Curve,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done { fingerprint: String },
    Failed { reason: String },
}

/// What the coordinator remembers of every job. It has only the last of the epochs, so that a
/// thousand jobs take little memory.
#[derive(Clone)]
pub struct Record {
    pub ticket: Ticket,
    pub outcome: Option<Outcome>,
    pub step: u64,
    pub last_epoch: Option<Epoch>,
    pub curve_end: Option<wire::CurvePoint>,
}

impl Checkpoint {
    pub fn first(job: &Job) -> Self {
        Self { state: job.first_state(), history: VecDeque::new(), curve: Curve::default() }
    }
}

impl Progress {
    pub fn is_done(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Done { .. }))
    }
}

impl Record {
    pub fn new(ticket: Ticket, Progress { outcome, step, history, curve }: Progress) -> Self {
        Self { ticket, outcome, step, last_epoch: Epoch::last_of(&history), curve_end: curve.end() }
    }

    /// A job that is running counts as waiting here, since only its run can tell the two apart.
    pub fn state(&self) -> JobState {
        match (&self.outcome, self.ticket.desired) {
            (Some(Outcome::Done { .. }), _) => JobState::Done,
            (Some(Outcome::Failed { .. }), _) => JobState::Failed,
            (None, DesiredState::Pause) => JobState::Paused,
            (None, DesiredState::Cancel) => JobState::Cancelled,
            (None, DesiredState::Run) => JobState::Waiting,
        }
    }

    /// Whether it has steps left, and its user wants them taken.
    pub fn should_run(&self) -> bool {
        self.state() == JobState::Waiting
    }

    pub fn status(&self) -> wire::JobStatus {
        let (ticket, last) = (&self.ticket, self.last_epoch.as_ref());
        let (reason, fingerprint) = match self.outcome.clone() {
            Some(Outcome::Done { fingerprint }) => (String::new(), Some(fingerprint)),
            Some(Outcome::Failed { reason }) => (reason, None),
            None if self.should_run() => ("it is in the queue".to_owned(), None),
            None => (String::new(), None),
        };
        wire::JobStatus {
            id: ticket.id.clone(),
            name: ticket.name.clone(),
            state: self.state().to_string(),
            reason,
            fingerprint,
            epoch: ticket.epochs_in(ticket.steps.min(self.step + 1)),
            epochs: ticket.epochs(),
            step: self.step,
            steps: ticket.steps,
            loss: last.map(|last| last.loss),
            test_accuracy: last.map(|last| last.scores.test_accuracy),
            validation_accuracy: last.and_then(|last| last.scores.validation_accuracy),
            train_seconds: last.map_or(0.0, |last| last.total_seconds),
            data: Some(ticket.data_summary.clone()),
            changes: ticket.changes.clone(),
            curve_end: self.curve_end,
            ..wire::JobStatus::default()
        }
    }
}
