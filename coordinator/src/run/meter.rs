//! Times the job as a whole: its epochs, its stalls, its throughput and where a step's time goes.

use std::time::Duration;

use lockstep_common::Plan;
use lockstep_proto::wire::StepSeconds;

use crate::time::Time;

/// The figures in the status are averages over the last finished window.
const WINDOW: Duration = Duration::from_secs(1);

/// It starts when the job first sends work.
#[derive(Default)]
pub(super) struct Meter {
    advanced_at: Time,
    epoch_began_at: Time,
    longest_stall: Duration,
    /// The advances so far in a window, and the time that they took.
    window: (Advance, Duration),
    finished_window: Option<(Advance, Duration)>,
}

/// Steps that a job has got done, and where their time went.
#[derive(Clone, Copy, Default)]
pub(super) struct Advance {
    pub steps: u64,
    pub samples: u64,
    pub compute: Duration,
    pub transfer: Duration,
    pub update: Duration,
}

pub(super) struct EpochTimes {
    pub total: Duration,
    pub longest_stall: Duration,
}

impl Advance {
    /// Counts the steps and their samples, and leaves the times at zero.
    pub fn between(plan: &Plan, from_step: u64, to_step: u64) -> Self {
        let samples = plan.samples_in(to_step) - plan.samples_in(from_step);
        Self { steps: to_step - from_step, samples, ..Self::default() }
    }
}

impl Meter {
    pub fn start(now: Time) -> Self {
        Self { advanced_at: now, epoch_began_at: now, ..Self::default() }
    }

    /// Returns the time since the last advance.
    pub fn record(&mut self, now: Time, advance: Advance) -> Duration {
        let gap = now - std::mem::replace(&mut self.advanced_at, now);
        self.longest_stall = self.longest_stall.max(gap);
        let (sum, total) = &mut self.window;
        sum.steps += advance.steps;
        sum.samples += advance.samples;
        sum.compute += advance.compute;
        sum.transfer += advance.transfer;
        sum.update += advance.update;
        *total += gap;
        if *total >= WINDOW {
            self.finished_window = Some(std::mem::take(&mut self.window));
        }
        gap
    }

    pub fn end_epoch(&mut self, now: Time) -> EpochTimes {
        let total = now - std::mem::replace(&mut self.epoch_began_at, now);
        EpochTimes { total, longest_stall: std::mem::take(&mut self.longest_stall) }
    }

    /// Samples per second, and the parts of a step.
    pub fn recent(&self) -> Option<(f64, StepSeconds)> {
        let (Advance { steps, samples, compute, transfer, update }, total) =
            self.finished_window.unwrap_or(self.window);
        let per_step = |time: Duration| time.as_secs_f64() / steps as f64;
        let waiting = per_step(total.saturating_sub(compute + transfer + update));
        let [compute, transfer, update] = [compute, transfer, update].map(per_step);
        let parts = StepSeconds { compute, transfer, update, waiting };
        (steps > 0 && !total.is_zero()).then(|| (samples as f64 / total.as_secs_f64(), parts))
    }
}
