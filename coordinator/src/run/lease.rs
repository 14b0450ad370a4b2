//! A lease: one worker holds every shard and takes whole steps, and sends the state back now and then.

use std::time::Duration;

use anyhow::{Result, ensure};
use lockstep_common::{Job, Line, Plan, State, Tensor};
use lockstep_proto::wire::{self, order};

use super::meter::Advance;
use crate::messages::Action;
use crate::placement::roster::Roster;
use crate::placement::speed::Timing;
use crate::placement::worker::{Task, Worker, WorkerId};
use crate::time::Time;

/// Longer than a round's, because giving up on a lease loses up to a second of work.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);

/// The lease that the job counts on. Its worker's reports of any other are ignored.
pub(super) struct Lease {
    worker: WorkerId,
    assignment: u64,
    /// `None` once it is recalled, which is final.
    until_step: Option<u64>,
}

impl Lease {
    pub fn start(
        now: Time,
        job: &Job,
        state: &State,
        roster: &mut Roster,
        id: WorkerId,
        until_step: u64,
    ) -> (Self, Action) {
        let worker = roster.worker(id);
        let assignment = worker.assign(now, state.step, timeout(&job.plan, worker), Task::Lease);
        let order =
            wire::Lease { assignment, job: job.id.clone(), totals: Some(state.into()), until_step };
        let lease = Self { worker: id, assignment, until_step: Some(until_step) };
        (lease, Action::Send(id, order::Kind::Lease(order), state.values.clone()))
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
        let limit =
            wire::Limit { assignment: self.assignment, until_step: until_step.unwrap_or(0) };
        Some(Action::order(self.worker, order::Kind::Limit(limit)))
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
    ensure!(
        (from..=plan.next_epoch_end(from)).contains(&to),
        "a lease went from step {from} to step {to}"
    );
    (assignment.step, assignment.since) = (to, now);
    let compute = Duration::from_nanos(progress.compute_nanos);
    let advance = Advance { compute, ..Advance::between(plan, from, to) };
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
    let (step, state) =
        (assignment.step, snapshot.totals.unwrap_or_default().with_values(values, plan)?);
    ensure!(state.step == step, "a lease at step {step} sent the state of step {}", state.step);
    let is_finite = state.parameters(plan).iter().all(Line::is_finite);
    ensure!(is_finite, "a lease sent a parameter that is not finite");
    // A snapshot directly follows a report of progress, so the time between them is its transfer.
    let transfer = now - std::mem::replace(&mut assignment.since, now);
    roster.record_timing(
        id,
        Timing { transfer, tensors: plan.state_tensors() as u64, ..Timing::default() },
    );
    Ok(state)
}

/// Between two reports of a lease lie at most a round and the transfer of a state.
fn timeout(plan: &Plan, worker: &Worker) -> Duration {
    worker.speed.timeout(plan.most_round_samples(), plan.state_tensors(), SHORTEST_TIMEOUT)
}
