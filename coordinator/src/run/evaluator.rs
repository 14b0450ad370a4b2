//! Asks for a job's scores after each epoch, while training goes on, and keeps the history.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use lockstep_common::{Job, Kernels, Plan, State, Tensor, evaluate};
use lockstep_jobs::{Curve, Epoch, Scores};
use lockstep_proto::wire::CurvePoint;

use super::meter::EpochTimes;
use crate::messages::{Effect, Notice};

/// How far training may run ahead of evaluation. Each epoch that waits keeps a copy of the model.
const MAX_EPOCHS_AHEAD: u64 = 3;

const EPOCHS_KEPT: usize = 1000;

pub(super) struct Evaluator {
    eval_every: Option<NonZeroU64>,
    history: VecDeque<Epoch>,
    curve: Curve,
    /// The steps whose scores are awaited, the oldest first, with the epoch that each ends, if any.
    pending: VecDeque<(u64, Option<Epoch>)>,
}

/// Does the work of [`Effect::Evaluate`].
pub fn score(job: &Job, kernels: Kernels, parameters: &Tensor, with_train: bool) -> Scores {
    let accuracy = |data| evaluate(kernels, &job.plan.network, parameters, data).accuracy();
    let validation_accuracy = job.validation.as_ref().map(accuracy);
    let train_accuracy = with_train.then(|| job.train_accuracy(kernels, parameters));
    Scores { test_accuracy: accuracy(&job.test), validation_accuracy, train_accuracy }
}

impl Evaluator {
    pub fn new(eval_every: Option<NonZeroU64>, history: VecDeque<Epoch>, curve: Curve) -> Self {
        Self { eval_every, history, curve, pending: VecDeque::new() }
    }

    pub fn history(&self) -> &VecDeque<Epoch> {
        &self.history
    }

    pub fn curve(&self) -> &Curve {
        &self.curve
    }

    /// Whether no score is awaited for this step or an earlier one.
    pub fn has_scored(&self, step: u64) -> bool {
        self.pending.front().is_none_or(|&(oldest, _)| oldest > step)
    }

    /// The step up to which training may go from `step`, for now.
    pub fn step_limit(&self, plan: &Plan, step: u64) -> u64 {
        if self.pending.len() as u64 >= MAX_EPOCHS_AHEAD && self.is_curve_point(plan, step) {
            return step;
        }
        // A lease must end at each point of the learning curve, so that the state comes back.
        let next_multiple = |every: NonZeroU64| (step + 1).checked_next_multiple_of(every.get());
        let next_point = self.eval_every.and_then(next_multiple).unwrap_or(u64::MAX);
        let scored_epochs = self.history.back().map_or(0, |last| last.epoch);
        let furthest = (scored_epochs + MAX_EPOCHS_AHEAD) * plan.steps_per_epoch();
        // A round cannot be cut short, so the limit moves to the end of the round that it is in.
        let limit = plan.steps().min(next_point).min(furthest);
        limit.checked_sub(1).map_or(0, |last| plan.round(last).end)
    }

    /// To be called with each new state. `end_epoch` is called if the state ends one.
    pub fn request(
        &mut self,
        plan: &Plan,
        state: &State,
        end_epoch: impl FnOnce() -> EpochTimes,
    ) -> Option<Effect> {
        let State { step, epoch_loss, epoch_samples, .. } = *state;
        let epoch = plan.is_epoch_end(step).then(end_epoch).map(|times| Epoch {
            epoch: plan.epochs_in(step),
            step,
            samples: epoch_samples,
            loss: epoch_loss / epoch_samples as f64,
            scores: Scores::default(),
            train_seconds: times.total.as_secs_f64(),
            longest_stall_seconds: times.longest_stall.as_secs_f64(),
            total_seconds: 0.0,
            usage: Some(times.usage),
        });
        let with_train = self.is_curve_point(plan, step);
        (epoch.is_some() || with_train).then(|| {
            self.pending.push_back((step, epoch));
            Effect::Evaluate { parameters: state.parameters(plan), with_train }
        })
    }

    /// Takes the answer to the oldest request.
    pub fn record(&mut self, scores: Scores) -> Vec<Notice> {
        let (step, epoch) = self.pending.pop_front().expect("scores come only when requested");
        let mut notices = Vec::new();
        if let Scores { train_accuracy: Some(train_accuracy), validation_accuracy, test_accuracy } =
            scores
        {
            self.curve.push(CurvePoint {
                step,
                train_accuracy,
                validation_accuracy,
                test_accuracy,
            });
            notices.push(Notice::Point { step, scores });
        }
        if let Some(epoch) = epoch {
            let before = Epoch::last_of(&self.history).map_or(0.0, |last| last.total_seconds);
            let scores = Scores { train_accuracy: None, ..scores };
            let epoch = Epoch { scores, total_seconds: before + epoch.train_seconds, ..epoch };
            if self.history.len() == EPOCHS_KEPT {
                self.history.pop_front();
            }
            self.history.push_back(epoch.clone());
            notices.push(Notice::Epoch(epoch));
        }
        notices
    }

    /// Whether the round that ended at `step` has reached a multiple of `eval_every`.
    fn is_curve_point(&self, plan: &Plan, step: u64) -> bool {
        let Some(every) = self.eval_every.filter(|_| step > 0) else { return false };
        let round = plan.round(step - 1);
        round.start / every < round.end / every
    }
}
