//! What is known of a job whether or not it is open, in the form in which it is stored.

use std::collections::VecDeque;

use lockstep_proto::wire;
use serde::{Deserialize, Serialize};

use super::{Epoch, Settings};

/// What the user has asked for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ticket {
    pub id: String,
    /// The recipe's name or file. Safe to print.
    pub name: String,
    /// Resolved, as TOML.
    pub recipe: String,
    /// The hashes of its inputs.
    pub data: String,
    pub start: Option<String>,
    pub steps: u64,
    pub steps_per_epoch: u64,
    pub settings: Settings,
    /// Counts the submissions. The jobs of one are in the order of their `place`.
    pub submission: u64,
    pub place: usize,
    /// Its own id, or that of the sweep in which it was last submitted.
    pub submitted_as: String,
    pub sweeps: Vec<wire::SweepPoint>,
    /// Whether it is the job that the coordinator's own command line last named.
    pub is_named_at_start: bool,
    pub wish: Wish,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wish {
    #[default]
    Run,
    Pause,
    Cancel,
}

/// How far a job has got. A checkpoint's header reads as one too.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub outcome: Option<Outcome>,
    pub step: u64,
    pub history: VecDeque<Epoch>,
}

#[derive(Clone, Serialize, Deserialize)]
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

impl Record {
    pub fn new(ticket: Ticket, Progress { outcome, step, mut history }: Progress) -> Self {
        Self { ticket, outcome, step, last_epoch: history.pop_back() }
    }

    /// Whether it has steps to take, and may take them.
    pub fn is_due(&self) -> bool {
        self.outcome.is_none() && self.ticket.wish == Wish::Run
    }

    pub fn is_done(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Done { .. }))
    }

    pub fn status(&self) -> wire::JobStatus {
        let (state, reason, fingerprint) = match (&self.outcome, self.ticket.wish) {
            (Some(Outcome::Done { fingerprint }), _) => ("done", "", Some(fingerprint.clone())),
            (Some(Outcome::Failed { reason }), _) => ("failed", &**reason, None),
            (None, Wish::Pause) => ("paused", "", None),
            (None, Wish::Cancel) => ("cancelled", "", None),
            (None, Wish::Run) => ("waiting", "it is in the queue", None),
        };
        let last = self.last_epoch.as_ref();
        wire::JobStatus { fingerprint, ..self.ticket.status(state, reason.into(), self.step, last) }
    }
}

impl Ticket {
    pub fn epochs(&self) -> u64 {
        self.epochs_in(self.steps)
    }

    pub(super) fn status(
        &self,
        state: &str,
        reason: String,
        step: u64,
        last: Option<&Epoch>,
    ) -> wire::JobStatus {
        wire::JobStatus {
            id: self.id.clone(),
            name: self.name.clone(),
            state: state.to_owned(),
            reason,
            epoch: self.epochs_in(self.steps.min(step + 1)),
            epochs: self.epochs(),
            step,
            steps: self.steps,
            loss: last.map(|last| last.loss),
            test_accuracy: last.map(|last| last.scores.test_accuracy),
            validation_accuracy: last.and_then(|last| last.scores.validation_accuracy),
            sweeps: self.sweeps.clone(),
            ..wire::JobStatus::default()
        }
    }

    fn epochs_in(&self, steps: u64) -> u64 {
        steps.div_ceil(self.steps_per_epoch.max(1))
    }
}
