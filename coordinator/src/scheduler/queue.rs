//! Every job that the coordinator knows, and which of them is opened next.

use std::collections::{BTreeMap, VecDeque};

use itertools::Itertools;
use lockstep_jobs::{DesiredState, Submission, Ticket};

use crate::messages::RunId;
use crate::record::Record;

/// How many more jobs than workers may be open. They are those that are being saved or have lost
/// their workers, and the next in line.
const SPARE_RUNS: usize = 8;

#[derive(Default)]
pub struct JobQueue {
    records: BTreeMap<String, Record>,
    /// From the oldest to the latest.
    submissions: Vec<Submission>,
    /// The jobs that should run and are not open, the next to be opened first.
    waiting: VecDeque<String>,
    /// The jobs that are open or being opened.
    open: BTreeMap<String, RunId>,
    next_run: RunId,
}

/// What the cluster has to run jobs with.
pub(super) struct Capacity {
    pub workers: usize,
    pub coordinator_bytes: u64,
    pub largest_worker_bytes: u64,
}

impl JobQueue {
    pub fn new(records: Vec<Record>, mut submissions: Vec<Submission>) -> Self {
        submissions.sort_by(|a, b| (a.number, &a.id).cmp(&(b.number, &b.id)));
        let mut queue = Self { submissions, ..Self::default() };
        queue.insert(records);
        queue
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn record(&self, id: &str) -> Option<&Record> {
        self.records.get(id)
    }

    pub fn submissions(&self) -> &[Submission] {
        &self.submissions
    }

    /// The job's run, if it is open or being opened.
    pub fn run_of(&self, id: &str) -> Option<RunId> {
        self.open.get(id).copied()
    }

    pub(super) fn open_jobs(&self) -> impl Iterator<Item = (RunId, &Ticket)> {
        self.open.iter().map(|(id, &run)| (run, &self.records[id].ticket))
    }

    pub(super) fn ticket_of(&self, run: RunId) -> &Ticket {
        self.open_jobs().find(|&(open, _)| open == run).expect("the run is open").1
    }

    pub(super) fn submit(&mut self, submission: Submission, new: Vec<Record>) {
        self.remove_submission(&submission.id);
        self.submissions.push(submission);
        self.insert(new);
    }

    pub(super) fn change_ticket(&mut self, mut record: Record) {
        // The job may have got further, or have ended, since that record was read from the disk.
        let Ticket { id, desired, .. } = &record.ticket;
        let may_be_stale = self.open.contains_key(id) || *desired != DesiredState::Run;
        if let Some(known) = self.records.get(id).filter(|_| may_be_stale) {
            record = Record { ticket: record.ticket, ..known.clone() };
        }
        self.insert([record]);
    }

    pub(super) fn remove_job(&mut self, id: &str) {
        self.records.remove(id);
        self.waiting.retain(|waiting| waiting != id);
    }

    pub(super) fn remove_submission(&mut self, id: &str) {
        self.submissions.retain(|submission| submission.id != id);
    }

    /// Takes the next job out of the queue, if there is room for it. One more job is kept open than
    /// there are workers, so that no worker waits for the disk.
    pub(super) fn open_next(
        &mut self,
        capacity: &Capacity,
        needs_workers: impl Fn(RunId) -> bool,
    ) -> Option<(RunId, Ticket)> {
        // A job that is too large for every worker must not hold up those behind it.
        let fits_a_worker = |job: &Ticket| job.memory.worker <= capacity.largest_worker_bytes;
        let place = self.waiting.iter().position(|id| fits_a_worker(&self.records[id].ticket))?;
        let next = &self.records[&self.waiting[place]].ticket;
        let competing =
            self.open_jobs().filter(|&(run, job)| needs_workers(run) && fits_a_worker(job));
        // A job that does not even fit alone is opened too, and then fails with that reason.
        let has_room = competing.count() <= capacity.workers
            && self.open.len() < capacity.workers + SPARE_RUNS
            && (self.open.is_empty()
                || self.memory_bytes_with(Some(next)) <= capacity.coordinator_bytes);
        let (run, ticket) = has_room.then(|| (self.next_run, next.clone()))?;
        self.waiting.remove(place);
        self.open.insert(ticket.id.clone(), run);
        self.next_run += 1;
        Some((run, ticket))
    }

    /// `change` brings the job's record up to date.
    pub(super) fn close(&mut self, run: RunId, change: impl FnOnce(Record) -> Record) {
        let id = self.ticket_of(run).id.clone();
        self.open.remove(&id);
        self.insert([change(self.records[&id].clone())]);
    }

    /// The memory that the open jobs take together, with one more if it is given.
    pub(super) fn memory_bytes_with(&self, next: Option<&Ticket>) -> u64 {
        let jobs = || self.open_jobs().map(|(_, job)| job).chain(next);
        let data: BTreeMap<_, _> = jobs().map(|job| (&job.data, job.memory.data)).collect();
        jobs().map(|job| job.memory.coordinator).chain(data.into_values()).sum()
    }

    /// Adds or replaces records, and works out again which jobs are waiting.
    fn insert(&mut self, records: impl IntoIterator<Item = Record>) {
        self.records.extend(records.into_iter().map(|record| (record.ticket.id.clone(), record)));
        let to_run = self.records().filter(|job| job.should_run()).map(|job| &job.ticket);
        let waiting = to_run.filter(|ticket| !self.open.contains_key(&ticket.id));
        let in_order = waiting.sorted_by_key(|ticket| (ticket.submission, ticket.place));
        self.waiting = in_order.map(|ticket| ticket.id.clone()).collect();
    }
}
