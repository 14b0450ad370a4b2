//! What is recorded of each epoch, and of the steps that `--eval-every` asks for.

use std::collections::VecDeque;

use lockstep_proto::wire;
use serde::{Deserialize, Serialize};

const POINTS_KEPT: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Epoch {
    /// Counted from 1.
    pub epoch: u64,
    /// The steps done since the job began.
    pub step: u64,
    pub samples: u64,
    /// The mean over its samples.
    pub loss: f64,
    #[serde(flatten)]
    pub scores: Scores,
    pub train_seconds: f64,
    /// The longest time in which the job took no step.
    pub longest_stall_seconds: f64,
    /// The `train_seconds` of all the epochs up to this one, or 0 if release 0.2 wrote it.
    #[serde(default)]
    pub total_seconds: f64,
    /// `None` if release 0.2 wrote it.
    #[serde(flatten)]
    pub usage: Option<wire::Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    pub test_accuracy: f64,
    pub validation_accuracy: Option<f64>,
    /// Only at the steps that `--eval-every` asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_accuracy: Option<f64>,
}

/// A learning curve. A long one is thinned out, so that it still spans the whole job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curve(Vec<wire::CurvePoint>);

impl Curve {
    pub fn end(&self) -> Option<wire::CurvePoint> {
        self.0.last().copied()
    }

    /// The curve as it was once `step` steps were done.
    pub fn until(&self, step: u64) -> Self {
        Self(self.0.iter().copied().filter(|point| point.step <= step).collect())
    }

    pub fn push(&mut self, point: wire::CurvePoint) {
        if self.0.len() >= POINTS_KEPT {
            let gap = point.step.div_ceil(POINTS_KEPT as u64 / 2);
            self.0.dedup_by_key(|old| old.step / gap);
        }
        self.0.push(point);
    }
}

impl Epoch {
    /// The last epoch of a history, with its `total_seconds` filled in.
    pub fn last_of(history: &VecDeque<Self>) -> Option<Self> {
        let listed: f64 = history.iter().map(|epoch| epoch.train_seconds).sum();
        let last = history.back()?;
        let total_seconds = if last.total_seconds > 0.0 { last.total_seconds } else { listed };
        Some(Self { total_seconds, ..last.clone() })
    }
}

impl From<&Epoch> for wire::Epoch {
    fn from(from: &Epoch) -> Self {
        Self {
            epoch: from.epoch,
            step: from.step,
            samples: from.samples,
            loss: from.loss,
            test_accuracy: from.scores.test_accuracy,
            validation_accuracy: from.scores.validation_accuracy,
            train_seconds: from.train_seconds,
            longest_stall_seconds: from.longest_stall_seconds,
            total_seconds: from.total_seconds,
            usage: from.usage,
        }
    }
}

impl From<wire::Epoch> for Epoch {
    fn from(from: wire::Epoch) -> Self {
        let wire::Epoch { test_accuracy, validation_accuracy, .. } = from;
        Self {
            epoch: from.epoch,
            step: from.step,
            samples: from.samples,
            loss: from.loss,
            scores: Scores { test_accuracy, validation_accuracy, train_accuracy: None },
            train_seconds: from.train_seconds,
            longest_stall_seconds: from.longest_stall_seconds,
            total_seconds: from.total_seconds,
            usage: from.usage,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_stays_small_and_has_no_wide_gap() {
        let mut curve = Curve::default();
        (1..=100_000).for_each(|step| curve.push(wire::CurvePoint { step, ..Default::default() }));
        let steps = Vec::from_iter(curve.0.iter().map(|point| point.step));
        assert!(steps.len() <= POINTS_KEPT && steps[0] == 1 && steps.ends_with(&[100_000]));
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] < 1000), "{steps:?}");
    }
}
