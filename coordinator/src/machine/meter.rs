//! Times the job as a whole: its epochs, its stalls, its throughput and where a step's time goes.

use std::time::Duration;

use lockstep_proto::wire::StepSeconds;

use super::Time;

/// The figures in the status are averages over the last finished window.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Meter {
    /// When the job last moved on, and when the last epoch ended. `None` before the first order.
    marks: Option<(Time, Time)>,
    /// The update that began at the last advance has not been timed yet.
    is_updating: bool,
    longest_stall: Duration,
    window: Window,
    finished_window: Option<Window>,
}

#[derive(Clone, Copy, Default)]
struct Window {
    steps: u64,
    samples: u64,
    total: Duration,
    compute: Duration,
    transfer: Duration,
    update: Duration,
}

/// What a job has just got done, and how long the worker that answered last took for it.
pub(super) struct Advance {
    pub steps: u64,
    pub samples: u64,
    pub compute: Duration,
    pub transfer: Duration,
}

pub(super) struct EpochTimes {
    pub total: Duration,
    pub longest_stall: Duration,
}

impl Meter {
    pub fn has_begun(&self) -> bool {
        self.marks.is_some()
    }

    pub fn dispatched(&mut self, now: Time) {
        let (advanced_at, _) = *self.marks.get_or_insert((now, now));
        if std::mem::take(&mut self.is_updating) {
            self.window.update += now - advanced_at;
        }
    }

    /// Returns the time since the job last moved on.
    pub fn advanced(&mut self, now: Time, advance: &Advance) -> Duration {
        let Advance { steps, samples, compute, transfer } = *advance;
        let (advanced_at, _) = self.marks.get_or_insert((now, now));
        let gap = now - std::mem::replace(advanced_at, now);
        self.longest_stall = self.longest_stall.max(gap);
        self.is_updating = true;
        let window = &mut self.window;
        window.steps += steps;
        window.samples += samples;
        window.total += gap;
        window.compute += compute;
        window.transfer += transfer;
        if window.total >= WINDOW {
            self.finished_window = Some(std::mem::take(window));
        }
        gap
    }

    pub fn end_epoch(&mut self, now: Time) -> EpochTimes {
        let (_, epoch_ended_at) = self.marks.get_or_insert((now, now));
        let total = now - std::mem::replace(epoch_ended_at, now);
        EpochTimes { total, longest_stall: std::mem::take(&mut self.longest_stall) }
    }

    /// Samples per second, and the parts of a step.
    pub fn recent(&self) -> Option<(f64, StepSeconds)> {
        let window = self.finished_window.unwrap_or(self.window);
        let Window { steps, samples, total, compute, transfer, update } = window;
        let per_step = |time: Duration| time.as_secs_f64() / steps as f64;
        (steps > 0 && !total.is_zero()).then(|| {
            let parts = StepSeconds {
                compute: per_step(compute),
                transfer: per_step(transfer),
                update: per_step(update),
                waiting: per_step(total.saturating_sub(compute + transfer + update)),
            };
            (samples as f64 / total.as_secs_f64(), parts)
        })
    }
}
