//! What is known of a job whether or not it is open, in the form in which it is stored.

use std::collections::VecDeque;

use lockstep_proto::wire;
use serde::{Deserialize, Serialize};

use super::{DesiredState, Epoch, Ticket};

/// How far a job has got.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub outcome: Option<Outcome>,
    pub step: u64,
    pub history: VecDeque<Epoch>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done { fingerprint: String },
    Failed { reason: String },
}

/// It has only the last of the epochs, so that a thousand jobs take little memory.
#[derive(Clone)]
pub struct Record {
    pub ticket: Ticket,
    pub outcome: Option<Outcome>,
    pub step: u64,
    pub last_epoch: Option<Epoch>,
}

impl Progress {
    pub fn is_done(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Done { .. }))
    }
}

impl Record {
    pub fn new(ticket: Ticket, Progress { outcome, step, history }: Progress) -> Self {
        let last_epoch = Epoch::last_of(&history);
        Self { ticket, outcome, step, last_epoch }
    }

    /// Whether it has steps to take, and may take them.
    pub fn is_due(&self) -> bool {
        self.outcome.is_none() && self.ticket.desired == DesiredState::Run
    }

    pub fn is_done(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Done { .. }))
    }

    pub fn status(&self) -> wire::JobStatus {
        let (state, reason, fingerprint) = match (&self.outcome, self.ticket.desired) {
            (Some(Outcome::Done { fingerprint }), _) => ("done", "", Some(fingerprint.clone())),
            (Some(Outcome::Failed { reason }), _) => ("failed", &**reason, None),
            (None, DesiredState::Pause) => ("paused", "", None),
            (None, DesiredState::Cancel) => ("cancelled", "", None),
            (None, DesiredState::Run) => ("waiting", "it is in the queue", None),
        };
        let last = self.last_epoch.as_ref();
        wire::JobStatus {
            fingerprint,
            ..ticket_status(&self.ticket, state, reason.into(), self.step, last)
        }
    }
}

pub(super) fn ticket_status(
    this: &Ticket,
    state: &str,
    reason: String,
    step: u64,
    last: Option<&Epoch>,
) -> wire::JobStatus {
    wire::JobStatus {
        id: this.id.clone(),
        name: this.name.clone(),
        state: state.to_owned(),
        reason,
        epoch: this.epochs_in(this.steps.min(step + 1)),
        epochs: this.epochs(),
        step,
        steps: this.steps,
        loss: last.map(|last| last.loss),
        test_accuracy: last.map(|last| last.scores.test_accuracy),
        validation_accuracy: last.and_then(|last| last.scores.validation_accuracy),
        train_seconds: last.map_or(0.0, |last| last.total_seconds),
        ..wire::JobStatus::default()
    }
}
