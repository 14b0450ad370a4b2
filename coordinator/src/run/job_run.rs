//! Runs one job on the workers that it is lent, and says when it has ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use lockstep_common::{Diverged, Job, State, Tensor};
use lockstep_jobs::{Curve, Epoch, MemoryNeeds, Scores, Ticket};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{JobState, WorkerState};

use super::checkpointer::Checkpointer;
use super::evaluator::Evaluator;
use super::lease::{self, Lease};
use super::meter::{Advance, Meter};
use super::orders::order_sum_to_measure;
use super::round::Round;
use super::route::Route;
use crate::messages::{Action, Effect, Ending, RunId, SaveError, Updated};
use crate::placement::roster::Roster;
use crate::placement::worker::{Worker, WorkerId};
use crate::record::{Checkpoint, Outcome, Progress, Record};
use crate::time::Time;

/// How long a job that is stopping waits for its lease to come back.
const LEASE_RETURN_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct JobRun {
    id: RunId,
    job: Arc<Job>,
    memory: MemoryNeeds,
    /// Its `values` may be empty during a round's last update, which gives them back.
    state: State,
    work: Work,
    roster: Roster,
    evaluator: Evaluator,
    checkpointer: Checkpointer,
    /// `None` until the job has sent work.
    meter: Option<Meter>,
    phase: Phase,
    actions: Vec<Action>,
}

/// What the job is waiting for from its workers.
enum Work {
    Idle,
    Round(Box<Round>),
    Lease(Lease),
}

enum Phase {
    Training,
    /// It is to save and stop. It waits until this time for a lease to come back.
    Stopping(Time),
    /// It is done or has failed, and waits only for scores or a save that are under way.
    Finishing(Ending),
    /// It stays only until its late workers have answered or gone.
    Ended,
}

impl JobRun {
    pub fn new(now: Time, id: RunId, job: Arc<Job>, ticket: &Ticket, from: Checkpoint) -> Self {
        Self {
            id,
            memory: MemoryNeeds::of(&job, ticket.settings.spread),
            work: Work::Idle,
            roster: Roster::new(job.clone(), ticket, from.state.step > 0),
            evaluator: Evaluator::new(ticket.settings.eval_every, from.history, from.curve),
            checkpointer: Checkpointer::new(now, from.state.step),
            meter: None,
            phase: Phase::Training,
            actions: Vec::new(),
            state: from.state,
            job,
        }
    }

    /// Decides what comes next, and adds all that it has asked for to `actions`. It returns the
    /// run's ending exactly once, when its last scores and its last save are in.
    pub fn act(&mut self, now: Time, actions: &mut Vec<Action>) -> Option<Ending> {
        self.advance_round(now);
        // A round must last until its update is answered, so nothing is decided meanwhile.
        let is_updating = matches!(&self.work, Work::Round(round) if round.is_updating());
        let ending = if is_updating { None } else { self.decide(now) };
        actions.append(&mut self.actions);
        ending
    }

    /// Updates the parts that are ready, or ends the round if that has updated them all.
    fn advance_round(&mut self, now: Time) {
        let Work::Round(round) = &mut self.work else { return };
        if let Some(update) = round.start_update(&self.job, &mut self.state) {
            return self.actions.push(Action::Update(self.id, update));
        }
        let committed = round.commit(now, &self.job.plan, &mut self.state, &mut self.roster);
        let Some(outcome) = committed else { return };
        self.work = Work::Idle;
        match outcome {
            Ok(advance) => {
                self.measure(now, advance);
                self.evaluate(now);
            }
            Err(diverged) => self.fail(diverged.to_string()),
        }
    }

    fn decide(&mut self, now: Time) -> Option<Ending> {
        match (&self.phase, &mut self.work) {
            _ if self.state.step == self.job.plan.steps() => self.release_workers(),
            (Phase::Training, _) => self.give_out_work(now),
            (&Phase::Stopping(until), Work::Lease(lease)) if now < until => {
                self.actions.extend(lease.set_end(None));
            }
            _ => self.release_workers(),
        }
        let is_last_state = matches!((&self.phase, &self.work), (Phase::Stopping(_), Work::Idle));
        if matches!(self.phase, Phase::Training | Phase::Stopping(_)) {
            self.checkpointer.offer(now, &self.job.plan, &self.state, is_last_state);
        }
        let save = self.checkpointer.start_writing(&self.evaluator).map(Effect::Save);
        self.request(save);
        self.end_if_ready()
    }

    fn give_out_work(&mut self, now: Time) {
        self.actions.extend(self.roster.place(now));
        // While a shard has no owner, late workers keep their work: nobody could finish it sooner.
        let owners = self.roster.owners(self.meter.is_some());
        let late =
            self.roster.workers().values().filter(|worker| worker.is_late && owners.is_some());
        for id in late.map(|worker| worker.id).collect::<Vec<_>>() {
            self.give_up_on(id);
        }
        self.check_route(now);
        let Some(owners) = owners else { return };

        let Self { job, state, roster, actions, .. } = self;
        let limit = self.evaluator.step_limit(&job.plan, state.step);
        match (&mut self.work, roster.lone_owner(&owners)) {
            (Work::Lease(lease), owner) => {
                let goes_on = owner == Some(lease.worker());
                actions.extend(lease.set_end(goes_on.then_some(limit)));
            }
            _ if state.step >= limit => {}
            (Work::Round(round), None) => {
                actions.extend(round.order_open_shards(now, job, state, &owners, roster));
            }
            (Work::Idle, None) => {
                if let Some((round, orders)) = Round::start(now, job, state, &owners, roster) {
                    actions.extend(orders);
                    self.work = Work::Round(round.into());
                }
            }
            // A lease waits for the sums that are under way, and for its worker to be free.
            (Work::Round(round), Some(_)) if round.expects_sums() => {}
            (_, Some(id)) if roster.workers()[&id].assignment.is_some() => {}
            (_, Some(id)) => {
                let (lease, order) = Lease::start(now, job, state, roster.worker(id), limit);
                actions.push(order);
                self.work = Work::Lease(lease);
                let bytes = lease::state_bytes(&job.plan);
                self.meter.get_or_insert(Meter::start(now)).count_bytes(bytes, 0);
            }
        }
        if !matches!(self.work, Work::Idle) {
            self.meter.get_or_insert(Meter::start(now));
        }
        if let Some(id) = roster.standby_to_measure(now).filter(|id| !owners.contains(id)) {
            actions.extend(order_sum_to_measure(now, job, state, roster, id));
        }
    }

    /// Gives up a round whose route has failed. Between routes, tells the workers of their peers.
    fn check_route(&mut self, now: Time) {
        if matches!(&self.work, Work::Round(round) if round.has_failed(now, &mut self.roster)) {
            self.drop_work();
        }
        if self.route().is_none() {
            self.actions.extend(self.roster.introduce_peers());
        }
    }

    /// Takes a worker's report. An error means that the worker has broken the protocol, and leaves
    /// the job's state as it was.
    pub fn receive(
        &mut self,
        now: Time,
        id: WorkerId,
        report: report::Kind,
        tensor: Tensor,
    ) -> Result<()> {
        let worker = self.roster.worker(id);
        match report {
            report::Kind::Held(held) => worker.receive_held(now, held, &self.job.plan),
            report::Kind::Part(part) => self.receive_part(now, id, part, tensor)?,
            report::Kind::Sum(sum) => self.receive_sum(now, id, sum)?,
            report::Kind::Ready(ready) => {
                worker.receive_ready(now, ready)?;
                let next_part = self.route().and_then(|route| route.receive_ready(id));
                self.actions.extend(next_part);
            }
            report::Kind::Finished(finished) => {
                let has_route = worker.check_sums(finished.assignment)?;
                let is_early = matches!(&self.work, Work::Round(round) if round.expects_of(id));
                ensure!(has_route && !is_early, "an assignment ended without its sums");
                worker.finish_assignment(now);
            }
            report::Kind::Reached(reached) => {
                let has_closed = self.roster.record_link(id, reached);
                let route = self.route().filter(|_| has_closed);
                route.into_iter().for_each(|route| route.lose_link(id, reached.peer));
            }
            other => self.receive_of_lease(now, id, other, tensor)?,
        }
        Ok(())
    }

    fn receive_of_lease(
        &mut self,
        now: Time,
        id: WorkerId,
        report: report::Kind,
        tensor: Tensor,
    ) -> Result<()> {
        let (plan, roster) = (&self.job.plan, &mut self.roster);
        let has_lease = matches!(&self.work, Work::Lease(lease) if lease.worker() == id);
        let ends_lease = match report {
            report::Kind::Progress(progress) => {
                let advance = lease::receive_progress(now, plan, roster, id, progress)?;
                if has_lease && advance.samples > 0 {
                    roster.worker(id).samples += advance.samples;
                    self.measure(now, advance);
                }
                false
            }
            report::Kind::Snapshot(snapshot) => {
                let state = lease::receive_snapshot(now, plan, roster, id, snapshot, tensor)?;
                let bytes = lease::state_bytes(plan);
                self.meter.as_mut().expect("work was given out").count_bytes(0, bytes);
                if has_lease && state.step != self.state.step {
                    self.adopt(now, state)?;
                }
                snapshot.is_last
            }
            report::Kind::Diverged(wire::Diverged { assignment, step }) => {
                roster.worker(id).lease(assignment)?;
                if has_lease {
                    self.fail(Diverged { step }.to_string());
                }
                true
            }
            _ => bail!("a greeting came twice"),
        };
        if ends_lease {
            self.roster.worker(id).finish_assignment(now);
            if has_lease {
                self.work = Work::Idle;
            }
        } else if has_lease {
            // A lease that the job has given up on stays late, so its worker gets nothing new.
            lease::renew(now, &self.job.plan, self.roster.worker(id));
        }
        Ok(())
    }

    fn receive_part(
        &mut self,
        now: Time,
        id: WorkerId,
        part: wire::Part,
        values: Tensor,
    ) -> Result<()> {
        let lines = self.job.plan.network.lines() as u64;
        let end = part.first_line.saturating_add(values.len() as u64);
        ensure!(end <= lines, "expected a gradient of {lines} lines, found {end}");
        let from = (id, self.roster.worker(id).check_sums(part.assignment)?);
        let Work::Round(round) = &mut self.work else { return Ok(()) };
        round.add_part(now, &self.job.plan, from, part, values)
    }

    fn receive_sum(&mut self, now: Time, id: WorkerId, sum: wire::Sum) -> Result<()> {
        let from = (id, self.roster.worker(id).check_sums(sum.assignment)?);
        let (node, timing) = self.roster.worker(id).receive_sum(now, &sum)?;
        timing.into_iter().for_each(|timing| self.roster.record_timing(id, timing));
        if let Work::Round(round) = &mut self.work
            && round.add_loss(now, from, node, sum.loss, timing)?
        {
            self.roster.worker(id).samples += timing.map_or(0, |timing| timing.samples);
        }
        Ok(())
    }

    pub fn receive_update(&mut self, updated: Updated) {
        let Work::Round(round) = &mut self.work else {
            unreachable!("a round lasts until its update is answered")
        };
        round.receive_update(updated);
    }

    pub fn receive_scores(&mut self, scores: Scores) {
        let notices = self.evaluator.record(scores);
        self.request(notices.into_iter().map(Effect::Announce));
    }

    pub fn receive_save(&mut self, now: Time, result: Result<Option<String>, SaveError>) {
        self.checkpointer.finish_writing(now, result.as_ref().err());
        match result {
            Ok(Some(fingerprint)) => {
                let scores = self.history().back().map(|last| last.scores).unwrap_or_default();
                self.phase = Phase::Finishing(Ending::Done { scores, fingerprint });
            }
            Err(error) if error.is_permanent => self.fail(error.reason),
            _ => {}
        }
    }

    /// Asks for a last checkpoint. [`Ending::Stopped`] follows, unless the job ends before that.
    pub fn stop(&mut self, now: Time) {
        if matches!(self.phase, Phase::Training) {
            self.phase = Phase::Stopping(now + LEASE_RETURN_TIMEOUT);
        }
    }

    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let own = match self.phase {
            Phase::Training => self.checkpointer.deadline(&self.job.plan, self.state.step),
            Phase::Stopping(until) => Some(until),
            Phase::Finishing(_) | Phase::Ended => None,
        };
        let route = match &self.work {
            Work::Round(round) => round.route().and_then(Route::deadline),
            _ => None,
        };
        self.roster.deadlines().chain(own).chain(route).filter(|&deadline| deadline > now).min()
    }

    pub fn job(&self) -> &Arc<Job> {
        &self.job
    }

    pub fn memory(&self) -> MemoryNeeds {
        self.memory
    }

    pub fn history(&self) -> &VecDeque<Epoch> {
        self.evaluator.history()
    }

    pub fn curve(&self) -> &Curve {
        self.evaluator.curve()
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// A worker must leave by [`JobRun::remove_worker`], and not through this.
    pub fn roster_mut(&mut self) -> &mut Roster {
        &mut self.roster
    }

    pub fn remove_worker(&mut self, id: WorkerId) -> Worker {
        self.give_up_on(id);
        self.roster.remove(id)
    }

    pub fn needs_workers(&self) -> bool {
        matches!(self.phase, Phase::Training) && self.state.step < self.job.plan.steps()
    }

    /// Whether it has ended, and has no worker left to hear from.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Ended) && self.roster.workers().is_empty()
    }

    /// The steps done, with those that a lease has not sent back yet.
    pub fn step(&self) -> u64 {
        match &self.work {
            Work::Lease(lease) => lease.step(&self.roster),
            _ => self.state.step,
        }
    }

    /// What is to be remembered of the job after this ending.
    pub fn progress(&self, ending: &Ending) -> Progress {
        let step = self.state.step;
        let (outcome, step) = match ending.clone() {
            Ending::Done { fingerprint, .. } => (Some(Outcome::Done { fingerprint }), step),
            Ending::Failed(reason) => (Some(Outcome::Failed { reason }), step),
            Ending::Stopped { saved_steps } => (None, saved_steps),
        };
        Progress { outcome, step, history: self.history().clone(), curve: self.curve().clone() }
    }

    /// The record's status, with what only an open job knows.
    pub fn status(&self, record: &Record) -> wire::JobStatus {
        let (plan, step) = (&self.job.plan, self.step());
        let (last_epoch, curve_end) = (Epoch::last_of(self.history()), self.curve().end());
        let status = Record { step, last_epoch, curve_end, ..record.clone() }.status();
        if !record.should_run() {
            return status;
        }
        let reason_to_wait = self.roster.reason_to_wait(self.meter.is_some());
        if let Some(reason) = reason_to_wait.filter(|_| self.needs_workers()) {
            return wire::JobStatus { reason, ..status };
        }
        let (rate, step_seconds) = self.meter.as_ref().and_then(Meter::recent).unzip();
        let samples_left = plan.samples_in(plan.steps()) - plan.samples_in(step);
        wire::JobStatus {
            state: JobState::Running.to_string(),
            reason: self.checkpointer.error().unwrap_or_default().to_owned(),
            samples_per_second: rate,
            seconds_left: rate.map(|rate| samples_left as f64 / rate),
            step_seconds,
            ..status
        }
    }

    pub fn worker_status(&self, id: WorkerId) -> wire::WorkerStatus {
        let worker = &self.roster.workers()[&id];
        let status = if worker.is_late {
            worker.status(WorkerState::Lost, "it has missed its deadline")
        } else if !self.needs_workers() {
            worker.status(WorkerState::Idle, "it is handing back its job")
        } else {
            self.roster.worker_status(id, self.meter.is_some())
        };
        wire::WorkerStatus { job: self.job.id.clone(), ..status }
    }

    /// Takes a later state from the lease.
    fn adopt(&mut self, now: Time, state: State) -> Result<()> {
        let (plan, from, to) = (&self.job.plan, self.state.step, state.step);
        let latest = plan.next_epoch_end(from).min(self.evaluator.step_limit(plan, from));
        let is_in_order = from < to && to <= latest;
        ensure!(is_in_order, "a lease went from step {from} to step {to} without a snapshot");
        self.state = state;
        self.evaluate(now);
        Ok(())
    }

    /// Stops waiting for a worker. Whatever it still sends of its assignment is ignored.
    fn give_up_on(&mut self, id: WorkerId) {
        match &mut self.work {
            Work::Round(round) => round.withdraw(id),
            Work::Lease(lease) if lease.worker() == id => self.drop_work(),
            _ => {}
        }
    }

    /// Drops the work under way, and lets every worker leave once it has answered.
    fn release_workers(&mut self) {
        self.drop_work();
        self.roster.set_all_recalled(true);
    }

    fn drop_work(&mut self) {
        match std::mem::replace(&mut self.work, Work::Idle) {
            Work::Lease(mut lease) => self.actions.extend(lease.set_end(None)),
            Work::Round(round) => {
                self.actions.extend(round.route().into_iter().flat_map(Route::abandon))
            }
            Work::Idle => {}
        }
    }

    fn route(&mut self) -> Option<&mut Route> {
        let Work::Round(round) = &mut self.work else { return None };
        round.route_mut()
    }

    fn measure(&mut self, now: Time, advance: Advance) {
        let gap = self.meter.as_mut().expect("work was given out").record(now, advance);
        self.roster.record_pace(now, gap.as_secs_f64() / advance.samples as f64);
    }

    fn evaluate(&mut self, now: Time) {
        let end_epoch = || self.meter.as_mut().expect("work was given out").end_epoch(now);
        let effect = self.evaluator.request(&self.job.plan, &self.state, end_epoch);
        self.request(effect);
    }

    fn fail(&mut self, reason: String) {
        self.phase = Phase::Finishing(Ending::Failed(reason));
    }

    fn request(&mut self, effects: impl IntoIterator<Item = Effect>) {
        self.actions.extend(effects.into_iter().map(|effect| Action::Effect(self.id, effect)));
    }

    fn end_if_ready(&mut self) -> Option<Ending> {
        if !self.checkpointer.is_idle() || !self.evaluator.has_scored(u64::MAX) {
            return None;
        }
        let ending = match &self.phase {
            Phase::Finishing(ending) => ending.clone(),
            Phase::Stopping(_) => Ending::Stopped { saved_steps: self.checkpointer.resume_step()? },
            _ => return None,
        };
        self.phase = Phase::Ended;
        Some(ending)
    }
}
