//! A lease: one worker holds every shard, takes whole steps, and sends the state back now and then.

use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_common::{Job, Line, Plan, State, Tensor};
use lockstep_proto::wire::{self, order};

use super::meter::Advance;
use crate::messages::Action;
use crate::placement::roster::Roster;
use crate::placement::speed::{self, Timing};
use crate::placement::worker::{AssignmentKind, Worker, WorkerId};
use crate::time::Time;

/// Longer than a round's, because giving up on a lease loses up to a second of work.
const MIN_TIMEOUT: Duration = Duration::from_millis(500);

/// The job's current lease. Reports of a lease that the job has given up on are ignored.
pub(super) struct Lease {
    worker: WorkerId,
    assignment: u64,
    /// `None` once the worker has been told to stop, which cannot be undone.
    until_step: Option<u64>,
}

impl Lease {
    pub fn start(
        now: Time,
        job: &Job,
        state: &State,
        worker: &mut Worker,
        until_step: u64,
    ) -> (Self, Action) {
        let timeout = timeout(&job.plan, worker);
        let assignment = worker.assign(now, state.step, timeout, AssignmentKind::Lease);
        let totals = Some(state.into());
        let order = wire::Lease { assignment, job: job.id.clone(), totals, until_step };
        let lease = Self { worker: worker.id, assignment, until_step: Some(until_step) };
        (lease, Action::Send(worker.id, order::Kind::Lease(order), state.values.clone()))
    }

    pub fn worker(&self) -> WorkerId {
        self.worker
    }

    /// The steps that the worker has reported, whether or not their state has come back.
    pub fn step(&self, roster: &Roster) -> u64 {
        let assignment = roster.workers()[&self.worker].assignment.as_ref();
        assignment.expect("a lease ends with its assignment").step
    }

    /// Moves the lease's end. With `None` the worker is to stop now, and send the state back.
    pub fn set_end(&mut self, until_step: Option<u64>) -> Option<Action> {
        if self.until_step.is_none() || self.until_step == until_step {
            return None;
        }
        self.until_step = until_step;
        let (assignment, until_step) = (self.assignment, until_step.unwrap_or(0));
        Some(Action::order(self.worker, order::Kind::Limit(wire::Limit { assignment, until_step })))
    }
}

/// Gives a lease a new deadline, after a report.
pub(super) fn renew(now: Time, plan: &Plan, worker: &mut Worker) {
    let deadline = now + timeout(plan, worker);
    worker.assignment.iter_mut().for_each(|assignment| assignment.deadline = deadline);
}

/// Checks a report of progress, and returns what has been done since the last one.
pub(super) fn receive_progress(
    now: Time,
    plan: &Plan,
    roster: &mut Roster,
    id: WorkerId,
    progress: wire::Progress,
) -> Result<Advance> {
    let assignment = roster.worker(id).lease(progress.assignment)?;
    let (from, to) = (assignment.step, progress.step);
    let is_in_order = (from..=plan.next_epoch_end(from)).contains(&to);
    ensure!(is_in_order, "a lease went from step {from} to step {to}");
    (assignment.step, assignment.since) = (to, now);
    let compute = Duration::from_nanos(progress.compute_nanos);
    let advance = Advance { compute, workers: 1, ..Advance::between(plan, from, to) };
    roster.record_timing(id, Timing { compute, samples: advance.samples, ..Timing::default() });
    Ok(advance)
}

/// Checks a snapshot, and returns the state in it.
pub(super) fn receive_snapshot(
    now: Time,
    plan: &Plan,
    roster: &mut Roster,
    id: WorkerId,
    snapshot: wire::Snapshot,
    values: Tensor,
) -> Result<State> {
    let assignment = roster.worker(id).lease(snapshot.assignment)?;
    let step = assignment.step;
    let state = snapshot.totals.unwrap_or_default().with_values(values, plan)?;
    ensure!(state.step == step, "a lease at step {step} sent the state of step {}", state.step);
    let is_finite = state.parameters(plan).iter().all(Line::is_finite);
    ensure!(is_finite, "a lease sent a parameter that is not finite");
    // A snapshot directly follows a report of progress, so the time between them is its transfer.
    let transfer = now - std::mem::replace(&mut assignment.since, now);
    let tensors = plan.state_tensors() as u64;
    roster.record_timing(id, Timing { transfer, tensors, ..Timing::default() });
    Ok(state)
}

/// What travels when a lease starts, and with each of its snapshots.
pub(super) fn state_bytes(plan: &Plan) -> u64 {
    (plan.state_lines() * Line::BYTES) as u64
}

/// Between two reports, a lease computes at most one round and sends at most one state.
fn timeout(plan: &Plan, worker: &Worker) -> Duration {
    let seconds = worker.speed.seconds(plan.most_round_samples() as f64, plan.state_tensors());
    speed::timeout(seconds, MIN_TIMEOUT)
}
