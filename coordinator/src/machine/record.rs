//! What is known of a job whether or not it is open, in the form in which it is stored.

use std::collections::VecDeque;

use lockstep_proto::wire;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Epoch, MemoryNeeds, Settings};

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
    /// Whether it is the job that the coordinator's own command line last named.
    pub is_named_at_start: bool,
    pub wish: Wish,
    /// All 0 if they are not known.
    #[serde(default)]
    pub memory: MemoryNeeds,
    /// How often it has brought the coordinator down since a user last asked for it.
    #[serde(default)]
    pub crashes: u32,
}

/// One job that was submitted by itself, or a sweep. A job may be in several.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Submission {
    /// The job's id, or the sweep's.
    pub id: String,
    /// The latest has the highest.
    pub number: u64,
    /// In the order of the grid.
    pub jobs: Vec<Member>,
    /// Whether it is known to have had more jobs than it lists.
    pub is_partial: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub job: String,
    /// What sets it apart in its sweep, each as `KEY=VALUE`.
    pub settings: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wish {
    #[default]
    Run,
    Pause,
    Cancel,
}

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

impl Submission {
    pub fn of_one(ticket: &Ticket) -> Self {
        let jobs = vec![Member { job: ticket.id.clone(), settings: Vec::new() }];
        Self { id: ticket.id.clone(), number: ticket.submission, jobs, is_partial: false }
    }

    pub fn sweep_id(jobs: &[Member]) -> String {
        let ids: String = jobs.iter().map(|member| &*member.job).collect();
        format!("{:.12x}", Sha256::digest(ids))
    }

    pub fn is_sweep(&self) -> bool {
        self.job_ids().any(|job| job != self.id)
    }

    pub fn job_ids(&self) -> impl Iterator<Item = &str> {
        self.jobs.iter().map(|member| &*member.job)
    }
}

impl Progress {
    pub fn is_done(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Done { .. }))
    }
}

impl Record {
    pub fn new(ticket: Ticket, Progress { outcome, step, history }: Progress) -> Self {
        let total_seconds = Epoch::total_seconds(&history);
        let last_epoch = history.back().map(|last| Epoch { total_seconds, ..last.clone() });
        Self { ticket, outcome, step, last_epoch }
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
            train_seconds: last.map_or(0.0, |last| last.total_seconds),
            ..wire::JobStatus::default()
        }
    }

    fn epochs_in(&self, steps: u64) -> u64 {
        steps.div_ceil(self.steps_per_epoch.max(1))
    }
}
