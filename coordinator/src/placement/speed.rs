//! How long a worker takes, from its recent answers.

use std::collections::VecDeque;
use std::time::Duration;

use lockstep_common::Plan;

/// Enough that a few outliers do not move the median.
const MEASUREMENTS_KEPT: usize = 9;

/// An estimate is cut to a day before it becomes a `Duration`, so that it cannot overflow.
pub const MAX_SECONDS: f64 = 86_400.0;

/// How long a worker took for some work.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub compute: Duration,
    pub samples: u64,
    /// The rest of the time between the order and the answer.
    pub transfer: Duration,
    /// How many tensors of the model's size went either way.
    pub tensors: u64,
    /// How much of `transfer`, and how much of `compute`, the worker waited for a core.
    pub queued: Duration,
    pub preempted: Duration,
}

#[derive(Clone, Default)]
pub struct Speed {
    pub seconds_per_sample: Estimate,
    /// To move one tensor of the model's size, waiting included.
    pub seconds_per_tensor: Estimate,
}

/// The median of the last few measurements, or a guess while there are none.
#[derive(Clone, Default)]
pub struct Estimate {
    values: VecDeque<f64>,
    median: f64,
}

impl Speed {
    /// The speed of a slow core on a slow link. If a worker is slower still, it misses its first
    /// deadline, and that costs only some work done twice.
    pub fn guess(plan: &Plan) -> Self {
        Self {
            seconds_per_sample: Estimate::guess(plan.network.work() as f64 / 2e9),
            seconds_per_tensor: Estimate::guess(plan.network.bytes() as f64 / 1e8),
        }
    }

    /// The same figures, which the first measurement will replace.
    pub fn as_guess(&self) -> Self {
        Self {
            seconds_per_sample: Estimate::guess(self.seconds_per_sample.median),
            seconds_per_tensor: Estimate::guess(self.seconds_per_tensor.median),
        }
    }

    pub fn record(&mut self, timing: Timing) {
        self.seconds_per_sample.record(timing.compute, timing.samples);
        self.seconds_per_tensor.record(timing.transfer, timing.tensors);
    }

    /// The expected time for so many samples and tensors. A round moves at least two tensors: the
    /// parameters and a sum.
    pub fn seconds(&self, samples: f64, tensors: usize) -> f64 {
        samples * self.seconds_per_sample.median + tensors as f64 * self.seconds_per_tensor.median
    }
}

/// How long to wait for work that should take so long, before giving it to another. `minimum`
/// covers the short pauses of a busy machine.
pub fn timeout(seconds: f64, minimum: Duration) -> Duration {
    minimum.max(Duration::from_secs_f64((4.0 * seconds).min(MAX_SECONDS)))
}

impl Estimate {
    fn guess(median: f64) -> Self {
        Self { values: VecDeque::new(), median }
    }

    /// Notes that `count` items took `time`.
    pub fn record(&mut self, time: Duration, count: u64) {
        if count > 0 {
            if self.values.len() == MEASUREMENTS_KEPT {
                self.values.pop_front();
            }
            self.values.push_back(time.as_secs_f64() / count as f64);
            self.median = median(self.values.iter().copied());
        }
    }

    /// Does nothing once there is a measurement.
    pub fn improve_guess(&mut self, seconds: f64) {
        self.median = self.measured().unwrap_or(seconds);
    }

    pub fn measured(&self) -> Option<f64> {
        (!self.values.is_empty()).then_some(self.median)
    }
}

/// With an even number of values, the lower of the middle two. There must be at least one value.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    let middle = (values.len() - 1) / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}
