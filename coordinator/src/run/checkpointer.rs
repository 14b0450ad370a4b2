//! Decides when a job is saved, and tries again when that fails.

use std::time::Duration;

use lockstep_common::{Plan, State};
use tracing::{info, warn};

use super::evaluator::Evaluator;
use crate::messages::SaveError;
use crate::record::Checkpoint;
use crate::time::Time;

/// A crash of the coordinator loses this much work, and up to a second more under a lease.
const INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Checkpointer {
    phase: Phase,
    saved_step: u64,
    due_at: Time,
    /// Why the last try failed.
    error: Option<String>,
    /// The save of a job that is stopping is tried only once.
    has_tried_last_save: bool,
}

enum Phase {
    Idle,
    /// The state waits for its epochs' scores, so that no epoch is ever missing from the history.
    Waiting(State),
    /// The state at this step is being written.
    Writing(u64),
}

impl Checkpointer {
    pub fn new(now: Time, saved_step: u64) -> Self {
        let due_at = now + INTERVAL;
        Self { phase: Phase::Idle, saved_step, due_at, error: None, has_tried_last_save: false }
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    /// Once a job that is stopping has tried its last save, the step that it will resume after.
    pub fn resume_step(&self) -> Option<u64> {
        self.has_tried_last_save.then_some(self.saved_step)
    }

    /// When to save the state at `step`, or `None` if it is saved. The final state is saved even if
    /// its checkpoint exists, because that also writes the model's file.
    pub fn deadline(&self, plan: &Plan, step: u64) -> Option<Time> {
        (step > self.saved_step || step == plan.steps()).then_some(self.due_at)
    }

    /// Keeps the state for saving, if a save is due. `is_last` says that the job is stopping.
    pub fn offer(&mut self, now: Time, plan: &Plan, state: &State, is_last: bool) {
        if !self.is_idle() || self.has_tried_last_save {
            return;
        }
        self.has_tried_last_save = is_last;
        let is_urgent = is_last || (state.step == plan.steps() && self.error.is_none());
        if self.deadline(plan, state.step).is_some_and(|due_at| is_urgent || now >= due_at) {
            self.phase = Phase::Waiting(state.clone());
        }
    }

    /// The checkpoint to write, once the state that it keeps has its scores.
    pub fn start_writing(&mut self, evaluator: &Evaluator) -> Option<Checkpoint> {
        let Phase::Waiting(state) = &self.phase else { return None };
        let (state, step) = (state.clone(), state.step);
        evaluator.has_scored(step).then(|| {
            self.phase = Phase::Writing(step);
            let history = evaluator.history().iter().filter(|epoch| epoch.step <= step);
            let curve = evaluator.curve().until(step);
            Checkpoint { state, history: history.cloned().collect(), curve }
        })
    }

    pub fn finish_writing(&mut self, now: Time, error: Option<&SaveError>) {
        let Phase::Writing(step) = std::mem::replace(&mut self.phase, Phase::Idle) else {
            unreachable!("a save is answered only after it has started")
        };
        self.due_at = now + INTERVAL;
        let Some(error) = error else {
            self.saved_step = step;
            if self.error.take().is_some() {
                info!("checkpoints can be written again");
            }
            return;
        };
        let kept = match self.saved_step {
            0 => "there is no checkpoint yet".to_owned(),
            step => format!("the checkpoint of step {step} is kept"),
        };
        let reason = format!("{}; {kept}, and saving will be tried again", error.reason);
        if !error.is_permanent && self.error.replace(reason.clone()).is_none() {
            warn!("{reason}");
        }
    }
}
