//! The values of the status's text fields. They are text only on the wire and in JSON.

use strum::{Display, EnumString, VariantArray};

use crate::wire::{JobStatus, WorkerEvent};

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum JobState {
    Waiting,
    Running,
    Paused,
    Done,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum WorkerState {
    Loading,
    Working,
    Idle,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum WorkerChange {
    Joined,
    Left,
    Lost,
    Returned,
}

/// How a worker's tensors travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Transport {
    #[default]
    Grpc,
    SharedMemory,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }
}

impl JobStatus {
    /// A state that only a later release knows counts as waiting.
    pub fn state(&self) -> JobState {
        self.state.parse().unwrap_or(JobState::Waiting)
    }
}

impl std::fmt::Display for WorkerEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { worker, kind, reason, .. } = self;
        let verb = if kind.parse() == Ok(WorkerChange::Lost) { "is " } else { "" };
        write!(f, "worker {worker} {verb}{kind}")?;
        if reason.is_empty() { Ok(()) } else { write!(f, ": {reason}") }
    }
}
