//! The coordinator's decisions, as a state machine: the time and events go in, actions come out.
//!
//! It knows of no socket, file or clock, so the simulation runs the very code that a cluster does.
//! [`Cluster::handle`] only records what has happened, and [`Cluster::act`] decides. So a driver
//! that has been held up can pass on all the waiting reports before any worker is found to be late.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::anyhow;
use lockstep_common::{Job, Tensor};
use lockstep_jobs::{Curve, DesiredState, Epoch};
use lockstep_proto::wire::{self, report};
use lockstep_proto::{WorkerChange, WorkerState};

use super::lending::{self, Need, Runs};
use super::pool::WorkerPool;
use super::queue::{Capacity, JobQueue};
use crate::messages::{Action, Effect, Ending, Event, Notice, RunId};
use crate::placement::worker::{Profile, Worker, WorkerId};
use crate::record::{Checkpoint, Outcome, Record};
use crate::run::job_run::JobRun;
use crate::time::Time;

/// The size of the shared memory of a worker that has no job. It is not 0, because an offer is how
/// the status learns whether the worker is on the coordinator's host.
const IDLE_LINES: usize = 1;

pub struct Cluster {
    queue: JobQueue,
    pub(super) pool: WorkerPool,
    pub(super) runs: Runs,
    /// What the open jobs may take together.
    memory_bytes: u64,
    is_stopping: bool,
    actions: Vec<Action>,
}

impl Cluster {
    pub fn new(queue: JobQueue, memory_bytes: u64) -> Self {
        let (pool, runs, actions) = Default::default();
        Self { queue, pool, runs, memory_bytes, is_stopping: false, actions }
    }

    pub fn handle(&mut self, now: Time, event: Event) {
        match event {
            // A worker's messages may still be on their way when it is disconnected.
            Event::TransportChanged(id, _) | Event::Report(id, ..) | Event::Disconnected(id, _)
                if !self.pool.free.contains_key(&id) && self.run_of(id).is_none() => {}
            Event::Joined(id, profile) => self.join(now, id, profile),
            Event::TransportChanged(id, transport) => self.worker(id).transport = transport,
            Event::Report(id, report, tensor) => self.receive(now, id, report, tensor),
            Event::Disconnected(id, reason) => self.lose(now, id, &reason),
            Event::Submitted(submission, records) => self.queue.submit(submission, records),
            Event::TicketChanged(record) => self.queue.change_ticket(*record),
            Event::JobRemoved(id) => self.queue.remove_job(&id),
            Event::SubmissionRemoved(id) => self.queue.remove_submission(&id),
            Event::Opened(run, result) => self.start_run(now, run, result),
            Event::Updated(run, updated) => self.run(run).receive_update(updated),
            Event::Evaluated(run, scores) => self.run(run).receive_scores(scores),
            Event::Saved(run, result) => self.run(run).receive_save(now, result),
            Event::Stop => self.is_stopping = true,
        }
    }

    /// To be called after any events, and at [`Cluster::next_deadline`].
    pub fn act(&mut self, now: Time) -> Vec<Action> {
        self.check_deadlines(now);
        self.stop_unwanted_jobs(now);
        self.advance_runs(now);
        while self.move_workers(now) {
            self.advance_runs(now);
        }
        self.open_jobs();
        self.free_unused_memory();
        std::mem::take(&mut self.actions)
    }

    /// `None` if only an event can change anything, so an idle cluster sleeps.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        self.runs.values().filter_map(|run| run.next_deadline(now)).min()
    }

    /// Whether it was told to stop, and every job has been saved.
    pub fn has_stopped(&self) -> bool {
        self.is_stopping && self.queue.open_jobs().next().is_none()
    }

    /// Whether a job is being read from the disk.
    pub fn is_opening(&self) -> bool {
        self.queue.open_jobs().any(|(run, _)| !self.runs.contains_key(&run))
    }

    pub fn queue(&self) -> &JobQueue {
        &self.queue
    }

    /// An open job, and its epochs so far.
    pub fn open_job(&self, id: &str) -> Option<(&Arc<Job>, &VecDeque<Epoch>)> {
        self.runs.get(&self.queue.run_of(id)?).map(|run| (run.job(), run.history()))
    }

    /// An open job's learning curve so far.
    pub fn open_curve(&self, id: &str) -> Option<&Curve> {
        self.runs.get(&self.queue.run_of(id)?).map(JobRun::curve)
    }

    /// The memory that the open jobs leave.
    pub fn spare_bytes(&self) -> u64 {
        self.memory_bytes.saturating_sub(self.queue.memory_bytes_with(None))
    }

    /// The memory of the worker that has the most. Without workers there is no bound.
    pub fn largest_worker_bytes(&self) -> u64 {
        self.workers().map(|worker| worker.profile.memory_bytes).max().unwrap_or(u64::MAX)
    }

    fn join(&mut self, now: Time, id: WorkerId, profile: Profile) {
        let threads = format!("it has {} thread(s)", profile.threads);
        self.pool.departed.retain(|departed| departed.name != profile.name);
        self.pool.free.insert(id, Worker::new(id, profile));
        // It is lent first, so that the event names the job that it joins.
        self.lend(now, id);
        self.log_change(now, id, WorkerChange::Joined, &threads);
    }

    fn receive(&mut self, now: Time, id: WorkerId, report: report::Kind, tensor: Tensor) {
        let result = match (report, self.run_of(id)) {
            (report::Kind::Leave(_), _) => {
                self.log_change(now, id, WorkerChange::Left, "it has handed over");
                self.remove_worker(id);
                return self.actions.push(Action::Disconnect(id, None));
            }
            (report::Kind::Listening(contact), _) => {
                return self.worker(id).contact = Some(contact);
            }
            (report, Some(run)) => self.run(run).receive(now, id, report, tensor),
            // It may still have been loading or dialling for its last job.
            (report::Kind::Held(_) | report::Kind::Reached(_), None) => Ok(()),
            (_, None) => Err(anyhow!("a report came from a worker that has no job")),
        };
        if let Err(error) = result {
            self.lose(now, id, &format!("refused: {error}"));
            self.actions.push(Action::Disconnect(id, Some(error.to_string())));
        }
    }

    fn lose(&mut self, now: Time, id: WorkerId, reason: &str) {
        self.log_change(now, id, WorkerChange::Lost, reason);
        let status = self.remove_worker(id).status(WorkerState::Lost, reason);
        // After a partition, a worker may join again before its old connection has timed out.
        if self.workers().all(|worker| worker.profile.name != status.name) {
            self.pool.add_departed(status);
        }
    }

    fn remove_worker(&mut self, id: WorkerId) -> Worker {
        match self.run_of(id) {
            Some(run) => self.run(run).remove_worker(id),
            None => self.pool.free.remove(&id).expect("the worker is connected"),
        }
    }

    fn start_run(&mut self, now: Time, id: RunId, result: Result<(Arc<Job>, Checkpoint), String>) {
        match result {
            Ok((job, from)) => {
                self.runs.insert(id, JobRun::new(now, id, job, self.queue.ticket_of(id), from));
            }
            // This failure is not stored, so the next coordinator tries the job again.
            Err(reason) => {
                let outcome = Some(Outcome::Failed { reason: reason.clone() });
                self.queue.close(id, |record| Record { outcome, ..record });
                self.announce_and_close(id, Ending::Failed(reason), Effect::Close(None));
            }
        }
    }

    fn check_deadlines(&mut self, now: Time) {
        let changed = self.runs.values_mut().flat_map(|run| run.roster_mut().check_deadlines(now));
        for (id, is_late) in changed.collect::<Vec<_>>() {
            match is_late {
                true => self.log_change(now, id, WorkerChange::Lost, "it has missed its deadline"),
                false => self.log_change(now, id, WorkerChange::Returned, ""),
            }
        }
    }

    fn stop_unwanted_jobs(&mut self, now: Time) {
        for (id, ticket) in self.queue.open_jobs() {
            let is_unwanted = self.is_stopping || ticket.desired != DesiredState::Run;
            // A job that is still being opened is stopped once it has a run.
            if let Some(run) = self.runs.get_mut(&id).filter(|_| is_unwanted) {
                run.stop(now);
            }
        }
    }

    /// Lets each run decide, takes back the workers that it has released, and closes it if it ends.
    fn advance_runs(&mut self, now: Time) {
        let mut endings = Vec::new();
        for (&id, run) in &mut self.runs {
            let ending = run.act(now, &mut self.actions);
            endings.extend(ending.map(|ending| (id, run.progress(&ending), ending)));
            for worker in run.roster().ready_to_leave(run.needs_workers()) {
                let mut worker = run.remove_worker(worker);
                self.actions
                    .extend(worker.forget_peers().map(|order| Action::order(worker.id, order)));
                self.pool.free.insert(worker.id, worker);
            }
        }
        for (id, progress, ending) in endings {
            let failure = matches!(ending, Ending::Failed(_)).then(|| progress.clone());
            self.queue.close(id, |record| Record::new(record.ticket, progress));
            self.announce_and_close(id, ending, Effect::Close(failure));
        }
        self.runs.retain(|_, run| !run.is_over());
    }

    fn announce_and_close(&mut self, run: RunId, ending: Ending, close: Effect) {
        let effects = [Effect::Announce(Notice::Ended(ending)), close];
        self.actions.extend(effects.map(|effect| Action::Effect(run, effect)));
    }

    /// Lends out free workers, or else recalls one for another job. Returns whether it did either.
    fn move_workers(&mut self, now: Time) -> bool {
        let free: Vec<_> = self.pool.free.keys().copied().collect();
        free.iter().for_each(|&id| self.lend(now, id));
        if self.pool.free.len() < free.len() {
            return true;
        }
        let recall = lending::worker_to_recall(&self.runs, self.memory_bytes);
        let Some((run, worker)) = recall.filter(|_| !self.is_opening()) else { return false };
        self.run(run).roster_mut().recall(worker);
        true
    }

    fn lend(&mut self, now: Time, id: WorkerId) {
        let neediest = lending::neediest(&self.runs, &self.pool.free[&id], self.memory_bytes);
        let Some((need, run)) = neediest else { return };
        // A job that is being opened is about to need its first worker, so keep this one for it.
        if need == Need::FirstWorker || !self.is_opening() {
            let lines = self.runs[&run].job().plan.network.lines();
            self.actions.push(Action::ResizeSharedMemory(id, lines));
            let worker = self.remove_worker(id);
            self.run(run).roster_mut().add(now, worker);
        }
    }

    fn open_jobs(&mut self) {
        let capacity = Capacity {
            workers: self.workers().count(),
            coordinator_bytes: self.memory_bytes,
            largest_worker_bytes: self.largest_worker_bytes(),
        };
        let needs_workers = |run| self.runs.get(&run).is_none_or(JobRun::needs_workers);
        while !self.is_stopping
            && let Some((run, ticket)) = self.queue.open_next(&capacity, needs_workers)
        {
            self.actions.push(Action::Effect(run, Effect::Open(ticket.into())));
        }
    }

    /// Tells the free workers to drop their shards, unless a job that is being opened may use them.
    fn free_unused_memory(&mut self) {
        if self.pool.free.is_empty() || self.is_opening() {
            return;
        }
        for (&id, worker) in &mut self.pool.free {
            if let Some(order) = worker.free_memory() {
                self.actions.push(Action::order(id, order));
                self.actions.push(Action::ResizeSharedMemory(id, IDLE_LINES));
            }
        }
    }

    fn log_change(&mut self, now: Time, id: WorkerId, change: WorkerChange, reason: &str) {
        let worker = self.worker(id).profile.name.clone();
        let run = self.run_of(id).map(|run| &self.runs[&run]);
        let (job, step) = run.map(|run| (run.job().id.clone(), run.step())).unwrap_or_default();
        let reason = reason.to_owned();
        let event = wire::WorkerEvent { worker, reason, job, step, ..Default::default() };
        self.pool.add_event(now, change, event);
    }

    fn workers(&self) -> impl Iterator<Item = &Worker> {
        let lent = self.runs.values().flat_map(|run| run.roster().workers().values());
        self.pool.free.values().chain(lent)
    }

    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        match self.run_of(id) {
            Some(run) => self.run(run).roster_mut().worker(id),
            None => self.pool.free.get_mut(&id).expect("the worker is connected"),
        }
    }

    /// The run that a worker is lent to.
    fn run_of(&self, id: WorkerId) -> Option<RunId> {
        let has_worker = |run: &JobRun| run.roster().workers().contains_key(&id);
        self.runs.iter().find_map(|(&run_id, run)| has_worker(run).then_some(run_id))
    }

    fn run(&mut self, id: RunId) -> &mut JobRun {
        self.runs.get_mut(&id).expect("a run lasts until it has all its answers and no worker")
    }
}
