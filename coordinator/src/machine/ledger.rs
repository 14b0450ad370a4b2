//! The job's state and its record: what has been evaluated, what has been saved, how it ended.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_common::{Diverged, Kernels, Line, Plan, State, Sum};
use lockstep_jobs::{Epoch, Scores};
use tracing::{info, warn};

use super::meter::EpochTimes;
use super::{Chore, Time};

/// With the second that a lease may hold back, this bounds the work lost with the coordinator.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);

/// How far training may run ahead of evaluation. Each epoch that waits keeps a copy of the model.
const EPOCHS_AHEAD: u64 = 3;

const EPOCHS_KEPT: usize = 1000;

/// All that a coordinator needs to carry on.
#[derive(Clone)]
pub struct Checkpoint {
    pub state: State,
    /// The latest of the epochs that have ended by `state`.
    pub history: VecDeque<Epoch>,
}

/// Why a checkpoint could not be written.
pub struct SaveError {
    pub reason: String,
    /// Whether trying again is of no use.
    pub is_permanent: bool,
}

#[derive(Clone, Debug)]
pub enum Notice {
    Epoch(Epoch),
    /// A point of the learning curve.
    Point {
        step: u64,
        scores: Scores,
    },
    Ended(Ending),
}

#[derive(Clone, Debug)]
pub enum Ending {
    Done {
        scores: Scores,
        fingerprint: String,
    },
    Failed(String),

    /// The job is paused or cancelled, or the coordinator stops. These steps will not be redone.
    Stopped {
        saved_steps: u64,
    },
}

pub(super) struct Ledger {
    plan: Plan,
    state: State,
    history: VecDeque<Epoch>,
    eval_every: Option<NonZeroU64>,
    /// The steps whose scores are awaited, the oldest first, with the epoch that each ends.
    unscored: VecDeque<(u64, Option<Epoch>)>,
    /// Why it cannot go on.
    failure: Option<String>,
    fingerprint: Option<String>,
    saving: Saving,
    saved_step: u64,
    save_at: Time,
    save_error: Option<String>,
    /// The save that a stop asks for is tried only once.
    has_tried_last_save: bool,
    notices: Vec<Notice>,
    has_announced_failure: bool,
    has_stopped: bool,
}

enum Saving {
    Nothing,
    /// Waits for the scores of its epochs, so that no epoch is ever left out of the history.
    Waiting(State),
    Writing {
        step: u64,
    },
}

impl Ledger {
    pub fn new(
        now: Time,
        plan: Plan,
        eval_every: Option<NonZeroU64>,
        Checkpoint { state, mut history }: Checkpoint,
    ) -> Self {
        if let Some(last) = Epoch::last_of(&history) {
            history.pop_back();
            history.push_back(last);
        }
        Self {
            plan,
            saved_step: state.step,
            state,
            history,
            eval_every,
            unscored: VecDeque::new(),
            failure: None,
            fingerprint: None,
            saving: Saving::Nothing,
            save_at: now + CHECKPOINT_INTERVAL,
            save_error: None,
            has_tried_last_save: false,
            notices: Vec::new(),
            has_announced_failure: false,
            has_stopped: false,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn last_epoch(&self) -> Option<&Epoch> {
        self.history.back()
    }

    pub fn history(&self) -> &VecDeque<Epoch> {
        &self.history
    }

    pub fn save_error(&self) -> Option<&str> {
        self.save_error.as_deref()
    }

    pub fn has_steps_left(&self) -> bool {
        self.failure.is_none() && self.state.step < self.plan.steps()
    }

    /// The step up to which training may go for now.
    pub fn horizon(&self) -> u64 {
        let scored = self.last_epoch().map_or(0, |last| last.epoch);
        // A lease ends at each point of the curve, which is how that state comes back.
        let point = self.eval_every.map_or(u64::MAX, |every| {
            match self.unscored.len() as u64 >= EPOCHS_AHEAD && self.is_at_point() {
                true => self.state.step,
                false => {
                    (self.state.step + 1).checked_next_multiple_of(every.get()).unwrap_or(u64::MAX)
                }
            }
        });
        let horizon =
            self.plan.steps().min(point).min((scored + EPOCHS_AHEAD) * self.plan.steps_per_epoch());
        // There is no state inside a round.
        horizon.checked_sub(1).map_or(0, |last| self.plan.round(last).end)
    }

    pub fn apply(&mut self, kernels: Kernels, sums: &[Sum]) {
        if let Err(diverged) = self.state.apply(&self.plan, kernels, sums) {
            self.fail(diverged);
        }
    }

    /// Takes a later state from a lease.
    pub fn adopt(&mut self, mut state: State) -> Result<()> {
        let (from, to) = (self.state.step, state.step);
        let is_in_order = from < to && to <= self.plan.next_epoch_end(from).min(self.horizon());
        ensure!(is_in_order, "a lease went from step {from} to step {to} without a snapshot");
        let parameters = state.parameters(&self.plan);
        ensure!(
            parameters.iter().all(Line::is_finite),
            "a lease sent a parameter that is not finite"
        );
        drop(parameters);
        // Frees the worker's shared memory for its next snapshot.
        state.values.make_mut();
        self.state = state;
        Ok(())
    }

    pub fn fail(&mut self, diverged: Diverged) {
        self.failure = Some(diverged.to_string());
    }

    /// To be called whenever the state has moved on.
    pub fn evaluation(&mut self, end_epoch: impl FnOnce() -> EpochTimes) -> Option<Chore> {
        let State { step, epoch_loss, epoch_samples, .. } = self.state;
        let epoch = self.plan.is_epoch_end(step).then(end_epoch).map(|times| Epoch {
            epoch: self.plan.epochs_in(step),
            step,
            samples: epoch_samples,
            loss: epoch_loss / epoch_samples as f64,
            scores: Scores::default(),
            train_seconds: times.total.as_secs_f64(),
            longest_stall_seconds: times.longest_stall.as_secs_f64(),
            total_seconds: 0.0,
        });
        let with_train = self.is_at_point();
        (self.failure.is_none() && (epoch.is_some() || with_train)).then(|| {
            self.unscored.push_back((step, epoch));
            Chore::Evaluate { parameters: self.state.parameters(&self.plan), with_train }
        })
    }

    pub fn evaluated(&mut self, scores: Scores) {
        let (step, epoch) = self.unscored.pop_front().expect("each answer has its question");
        self.notices.extend(scores.train_accuracy.map(|_| Notice::Point { step, scores }));
        if let Some(epoch) = epoch {
            let before = self.last_epoch().map_or(0.0, |last| last.total_seconds);
            let scores = Scores { train_accuracy: None, ..scores };
            let epoch = Epoch { scores, total_seconds: before + epoch.train_seconds, ..epoch };
            if self.history.len() == EPOCHS_KEPT {
                self.history.pop_front();
            }
            self.history.push_back(epoch.clone());
            self.notices.push(Notice::Epoch(epoch));
        }
    }

    pub fn saved(&mut self, now: Time, result: Result<Option<String>, SaveError>) {
        let Saving::Writing { step } = std::mem::replace(&mut self.saving, Saving::Nothing) else {
            unreachable!("each answer has its question")
        };
        self.save_at = now + CHECKPOINT_INTERVAL;
        match result {
            Ok(fingerprint) => {
                if self.save_error.take().is_some() {
                    info!("checkpoints can be written again");
                }
                (self.saved_step, self.fingerprint) = (step, fingerprint.clone());
                let scores = self.last_epoch().map(|last| last.scores).unwrap_or_default();
                self.notices.extend(
                    fingerprint
                        .map(|fingerprint| Notice::Ended(Ending::Done { scores, fingerprint })),
                );
            }
            Err(SaveError { reason, is_permanent: true }) => self.failure = Some(reason),
            Err(SaveError { reason: error, .. }) => {
                let kept = match self.saved_step {
                    0 => "there is no checkpoint yet".to_owned(),
                    step => format!("the checkpoint of step {step} is kept"),
                };
                let reason = format!("{error}; {kept}, and saving will be tried again");
                if self.save_error.replace(reason.clone()).is_none() {
                    warn!("{reason}");
                }
            }
        }
    }

    /// `is_closing` says that the job is stopping and expects no later state.
    pub fn act(&mut self, now: Time, is_closing: bool) -> Vec<Chore> {
        let is_last_save = is_closing && !self.has_tried_last_save;
        let is_first_try_at_model = !self.has_steps_left() && self.save_error.is_none();
        let is_due =
            is_last_save || (!is_closing && (now >= self.save_at || is_first_try_at_model));
        if matches!(self.saving, Saving::Nothing) && is_due {
            self.has_tried_last_save = is_closing;
            if self.is_unsaved() {
                self.saving = Saving::Waiting(self.state.clone());
            }
        }
        let save = self.begin_save();

        if let Some(failure) = self.failure.clone().filter(|_| self.unscored.is_empty())
            && !std::mem::replace(&mut self.has_announced_failure, true)
        {
            self.notices.push(Notice::Ended(Ending::Failed(failure)));
        }
        if self.has_tried_last_save
            && matches!(self.saving, Saving::Nothing)
            && !std::mem::replace(&mut self.has_stopped, true)
        {
            self.notices.push(Notice::Ended(Ending::Stopped { saved_steps: self.saved_step }));
        }
        self.notices.drain(..).map(Chore::Announce).chain(save).collect()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.is_unsaved().then_some(self.save_at)
    }

    /// Whether the last round has reached a multiple of `eval_every`.
    fn is_at_point(&self) -> bool {
        let round = self.state.step.checked_sub(1).map(|last| self.plan.round(last));
        round
            .zip(self.eval_every)
            .is_some_and(|(round, every)| round.start / every < round.end / every)
    }

    /// A finished job is saved even if its checkpoint is there, to make sure of the model's file.
    fn is_unsaved(&self) -> bool {
        let is_new = self.state.step > self.saved_step || self.state.step == self.plan.steps();
        is_new && self.failure.is_none() && self.fingerprint.is_none()
    }

    fn begin_save(&mut self) -> Option<Chore> {
        let Saving::Waiting(state) = &self.saving else { return None };
        let (state, step) = (state.clone(), state.step);
        if self.unscored.front().is_some_and(|&(unscored, _)| unscored <= step) {
            return None;
        }
        self.saving = Saving::Writing { step };
        let history = self.history.iter().filter(|epoch| epoch.step <= step).cloned().collect();
        Some(Chore::Save(Checkpoint { state, history }))
    }
}
