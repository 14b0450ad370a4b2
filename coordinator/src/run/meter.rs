//! Times the job as a whole: its epochs, its stalls, its throughput and where a step's time goes.

use std::time::Duration;

use lockstep_common::Plan;
use lockstep_proto::wire::{StepSeconds, Usage};

use crate::time::Time;

/// The figures in the status are averages over the last finished window.
const WINDOW: Duration = Duration::from_secs(1);

/// It starts when the job first sends work.
#[derive(Default)]
pub(super) struct Meter {
    advanced_at: Time,
    epoch_began_at: Time,
    longest_stall: Duration,
    /// The advances so far in the epoch.
    epoch: Advance,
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
    /// How many computed them.
    pub workers: u32,
    /// Of the tensors that were handed to workers and taken from them, by any transport.
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

pub(super) struct EpochTimes {
    pub total: Duration,
    pub longest_stall: Duration,
    pub usage: Usage,
}

impl Advance {
    /// Counts the steps and their samples, and leaves the rest at zero.
    pub fn between(plan: &Plan, from_step: u64, to_step: u64) -> Self {
        let samples = plan.samples_in(to_step) - plan.samples_in(from_step);
        Self { steps: to_step - from_step, samples, ..Self::default() }
    }

    fn add(&mut self, other: Self) {
        self.steps += other.steps;
        self.samples += other.samples;
        self.compute += other.compute;
        self.transfer += other.transfer;
        self.update += other.update;
        self.workers = self.workers.max(other.workers);
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
    }

    /// Divides `total` into the seconds of compute, transfer, update and waiting. Workers time
    /// themselves and report with a delay, so a part is cut to what the earlier ones leave.
    fn split(&self, total: Duration) -> [f64; 4] {
        let mut left = total;
        [self.compute, self.transfer, self.update, Duration::MAX].map(|time| {
            let part = time.min(left);
            left -= part;
            part.as_secs_f64()
        })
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
        self.epoch.add(advance);
        let (sum, total) = &mut self.window;
        sum.add(advance);
        *total += gap;
        if *total >= WINDOW {
            self.finished_window = Some(std::mem::take(&mut self.window));
        }
        gap
    }

    /// For a lease's states, which travel apart from its steps.
    pub fn count_bytes(&mut self, bytes_sent: u64, bytes_received: u64) {
        self.epoch.add(Advance { bytes_sent, bytes_received, ..Advance::default() });
    }

    pub fn end_epoch(&mut self, now: Time) -> EpochTimes {
        let total = now - std::mem::replace(&mut self.epoch_began_at, now);
        let sum = std::mem::take(&mut self.epoch);
        let [compute_seconds, transfer_seconds, update_seconds, waiting_seconds] = sum.split(total);
        let Advance { workers, bytes_sent, bytes_received, .. } = sum;
        let usage = Usage {
            workers,
            compute_seconds,
            transfer_seconds,
            update_seconds,
            waiting_seconds,
            bytes_sent,
            bytes_received,
        };
        EpochTimes { total, longest_stall: std::mem::take(&mut self.longest_stall), usage }
    }

    /// Samples per second, and the parts of a step.
    pub fn recent(&self) -> Option<(f64, StepSeconds)> {
        let (sum @ Advance { steps, samples, .. }, total) =
            self.finished_window.unwrap_or(self.window);
        let [compute, transfer, update, waiting] = sum.split(total).map(|part| part / steps as f64);
        let parts = StepSeconds { compute, transfer, update, waiting };
        (steps > 0 && !total.is_zero()).then(|| (samples as f64 / total.as_secs_f64(), parts))
    }
}
