//! A coordinator's state folder: its credentials, its submissions, their jobs and their inputs.
//!
//! A job exists only once a submission lists it. Tickets are written first and the submission last,
//! so a crash leaves all of a sweep or none of it.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, ensure};
use lockstep_common::limits;
use lockstep_files::{self as files, Access};
use lockstep_jobs::{DesiredState, InputFile, Inputs, Settings, Submission, Ticket};
use lockstep_proto::JobState;
use tracing::{info, warn};

use super::crashes::CrashLog;
use super::credentials::Credentials;
use super::inputs::InputFolder;
use super::job::{self, JOB_ID, JobFolder, OUTCOME};
use super::lock::{FolderTaken, Lock};
use super::migrate;
use super::sealed::{self, Damaged};
use crate::record::{Progress, Record};

const JOBS: &str = "jobs";
const SUBMISSIONS: &str = "submissions";
/// In a job's folder. The name carries the format's version.
const TICKET: &str = "ticket.v2.json";
/// A submission's file is named by its id and this.
const SUBMISSION_SUFFIX: &str = ".v1.json";
/// A job's folder is renamed to this before it is deleted, so that a crash cannot leave half a job.
const REMOVED: &str = ".removed";

/// Only one process can have it open.
pub struct StateFolder {
    path: PathBuf,
    pub(crate) inputs: InputFolder,
    pub(crate) crashes: CrashLog,
    lock: Lock,
}

impl StateFolder {
    pub fn open(path: &Path) -> Result<Self> {
        files::create_folder(path, Access::Owner)?;
        let (lock, inputs) = (Lock::take(path)?, InputFolder::open(path.join("inputs")));
        let state = Self { path: path.to_owned(), inputs, crashes: CrashLog::new(path), lock };
        let _ = std::fs::remove_dir_all(state.job_path(REMOVED));
        files::remove_unfinished(&path.join(SUBMISSIONS));
        state.migrate().with_context(|| format!("cannot upgrade {}", path.display()))?;
        if let Some(id) = state.crashes.take_culprit() {
            let _ = state.count_crash(&id).inspect_err(|error| warn!("{error:#}"));
        }
        Ok(state)
    }

    pub fn credentials(&self) -> Result<Credentials> {
        Credentials::open(&self.path)
    }

    /// The file to which the process must write a byte when it aborts.
    pub fn abort_file(&self) -> Result<File> {
        self.crashes.abort_file()
    }

    /// Whether it has never had a job.
    pub fn is_new(&self) -> bool {
        !self.path.join(JOBS).exists()
    }

    /// A coordinator cannot go on without the folder, which holds its credentials and inputs.
    pub fn check_exists(&self) -> Result<()> {
        let path = self.path.display();
        let is_lost = self.lock.is_lost();
        ensure!(!is_lost, FolderTaken(format!("the state folder {path} was deleted or moved")));
        Ok(())
    }

    pub fn job_path(&self, id: &str) -> PathBuf {
        self.path.join(JOBS).join(id)
    }

    pub fn store(&self, file: &InputFile) -> Result<()> {
        self.inputs.store(file)
    }

    /// Submits the job that the coordinator's own command line names, and pauses the one that it
    /// named before. Naming that one again, or none, changes only its settings.
    pub fn name_at_start(
        &self,
        named: Option<Ticket>,
        settings: Settings,
        fresh: bool,
    ) -> Result<()> {
        let (tickets, submissions) = self.load()?;
        let last = tickets.iter().find(|ticket| ticket.is_named_at_start);
        let Some(named) = named.or(last.cloned()) else { return Ok(()) };
        if let Some(last) = last {
            let record = self.record(last.clone());
            if last.id == named.id && !(fresh && record.state() == JobState::Done) {
                return self.write_ticket(&Ticket { settings, ..last.clone() });
            }
            let (id, mut desired) = (&last.id, last.desired);
            if record.should_run() {
                desired = DesiredState::Pause;
                info!("job {id} is paused, since another is named; `lockstep resume` resumes it");
            }
            self.write_ticket(&Ticket { is_named_at_start: false, desired, ..last.clone() })?;
        }
        let desired = DesiredState::Run;
        let mut named = Ticket { settings, is_named_at_start: true, desired, ..named };
        let mut submission = Submission::of_one(&named);
        Self::make_latest(&mut submission, slice::from_mut(&mut named), &tickets, &submissions)?;
        // The ticket comes last, so that after a crash the next start submits the job again.
        self.write_submission(&submission)?;
        self.submit_job(named, fresh).map(drop)
    }

    /// Reads the tickets and the submissions. What cannot be read is left out, with a warning.
    pub(crate) fn load(&self) -> Result<(Vec<Ticket>, Vec<Submission>)> {
        let (mut submissions, mut are_all_read) = (Vec::new(), true);
        for name in files::list(&self.path.join(SUBMISSIONS))? {
            let Some(id) = name.strip_suffix(SUBMISSION_SUFFIX) else { continue };
            match sealed::read::<Submission>(&self.submission_path(id)) {
                Ok(submission) => submissions.extend(submission),
                Err(error) => {
                    warn!("{error:#}; submit {id} again to restore it");
                    are_all_read = false;
                }
            }
        }
        let listed: HashSet<_> =
            submissions.iter().flat_map(Submission::job_ids).map(str::to_owned).collect();
        let mut tickets = Vec::new();
        for id in self.job_ids()? {
            match self.read_ticket(&id) {
                Err(error) => warn!("{error:#}; submit job {id} again to carry on"),
                // A crash may have come before its ticket. A folder with anything else in it stays.
                Ok(None) => {
                    files::remove_unfinished(&self.job_path(&id));
                    let _ = std::fs::remove_dir(self.job_path(&id));
                }
                Ok(Some(ticket)) if listed.contains(&id) => tickets.push(ticket),
                // Its submission is lost, so it gets a new one and keeps its work.
                Ok(Some(ticket)) if !are_all_read || self.job_path(&id).join(JOB_ID).exists() => {
                    submissions.push(Submission::of_one(&ticket));
                    tickets.push(ticket);
                }
                // Its submission was cut short by a crash, so it has never run.
                Ok(Some(_)) => self.remove_job(&id)?,
            }
        }
        Ok((tickets, submissions))
    }

    pub(crate) fn open_job(&self, ticket: &Ticket) -> Result<JobFolder> {
        JobFolder::open(&self.job_path(&ticket.id), ticket, false)
    }

    pub(crate) fn load_inputs(&self, ticket: &Ticket) -> Result<Inputs> {
        self.inputs.load(&ticket.data, ticket.start.as_deref())
    }

    pub(crate) fn record(&self, ticket: Ticket) -> Record {
        let progress = self.progress(&ticket.id);
        Record::new(ticket, progress)
    }

    pub(crate) fn progress(&self, id: &str) -> Progress {
        job::progress(&self.job_path(id))
    }

    /// Gives a submission and its tickets the next number. Fails past the limit of jobs or sweeps.
    pub(crate) fn make_latest(
        submission: &mut Submission,
        tickets: &mut [Ticket],
        known: &[Ticket],
        earlier: &[Submission],
    ) -> Result<()> {
        submission.number = 1 + earlier.iter().map(|earlier| earlier.number).max().unwrap_or(0);
        let mut jobs = known.len();
        for ticket in tickets {
            ticket.submission = submission.number;
            match known.iter().find(|old| old.id == ticket.id) {
                None => jobs += 1,
                Some(old) => ticket.is_named_at_start |= old.is_named_at_start,
            }
        }
        let others = earlier.iter().filter(|other| other.is_sweep() && other.id != submission.id);
        let sweeps = if submission.is_sweep() { others.count() + 1 } else { 0 };
        let limit = limits::JOBS;
        let past_limit = format!("past the limit of {limit}; `lockstep remove` makes room");
        ensure!(jobs <= limit.max(known.len()), "that would make {jobs} jobs, {past_limit}");
        ensure!(sweeps <= limit, "that would make {sweeps} sweeps, {past_limit}");
        Ok(())
    }

    /// With `fresh`, the results of a job that is done are moved aside.
    pub(crate) fn submit_job(&self, ticket: Ticket, fresh: bool) -> Result<Record> {
        let record = self.update_job(ticket)?;
        if fresh && record.state() == JobState::Done {
            JobFolder::open(&self.job_path(&record.ticket.id), &record.ticket, fresh)?;
            return Ok(self.record(record.ticket));
        }
        Ok(record)
    }

    /// Stores a ticket. A job that has failed and is to run gets another try.
    pub(crate) fn update_job(&self, ticket: Ticket) -> Result<Record> {
        let ticket = Ticket { crashes: 0, ..ticket };
        self.write_ticket(&ticket)?;
        let record = self.record(ticket);
        let has_failed = record.state() == JobState::Failed;
        if has_failed && record.ticket.desired == DesiredState::Run {
            files::remove(&self.job_path(&record.ticket.id).join(OUTCOME))?;
            return Ok(self.record(record.ticket));
        }
        Ok(record)
    }

    /// Writes a ticket again if its folder has been deleted while the job runs.
    pub(crate) fn restore_ticket(&self, ticket: &Ticket) -> Result<()> {
        self.check_exists()?;
        let is_there = self.job_path(&ticket.id).join(TICKET).exists();
        if is_there { Ok(()) } else { self.write_ticket(ticket) }
    }

    pub(crate) fn write_submission(&self, submission: &Submission) -> Result<()> {
        files::create_folder(&self.path.join(SUBMISSIONS), Access::Usual)?;
        sealed::write(&self.submission_path(&submission.id), submission)
    }

    pub(crate) fn remove_submission(&self, id: &str) -> Result<()> {
        files::remove(&self.submission_path(id))
    }

    pub(crate) fn remove_job(&self, id: &str) -> Result<()> {
        let (path, removed) = (self.job_path(id), self.job_path(REMOVED));
        let _ = std::fs::remove_dir_all(&removed);
        let gone = std::fs::rename(&path, &removed).and_then(|()| std::fs::remove_dir_all(removed));
        // The user may have deleted it already.
        files::if_exists(gone, "remove", &path).map(drop)
    }

    /// Removes none while a ticket cannot be read, since that one may name any of them.
    pub(crate) fn remove_unused_inputs(&self) -> Result<()> {
        let mut used = BTreeSet::new();
        for id in self.job_ids()? {
            match self.read_ticket(&id) {
                Ok(Some(ticket)) => used.extend(ticket.start.into_iter().chain([ticket.data])),
                Err(error) if !error.is::<Damaged>() => return Ok(()),
                _ => {}
            }
        }
        self.inputs.keep_only(&used)
    }

    fn count_crash(&self, id: &str) -> Result<()> {
        let Some(ticket) = self.read_ticket(id)? else { return Ok(()) };
        warn!("the last coordinator crashed, and job {id} was the largest that it had open");
        self.write_ticket(&Ticket { crashes: ticket.crashes + 1, ..ticket })
    }

    /// The old files are removed only once all the new ones are written, so a crash does no harm.
    fn migrate(&self) -> Result<()> {
        let folders: Vec<_> = self.job_ids()?.iter().map(|id| self.job_path(id)).collect();
        let (tickets, submissions) = migrate::read_tickets(&folders)?;
        for submission in submissions {
            if !self.submission_path(&submission.id).exists() {
                self.write_submission(&submission)?;
            }
        }
        for ticket in &tickets {
            migrate::convert_outcome(&self.job_path(&ticket.id))?;
            self.write_ticket(ticket)?;
        }
        tickets.iter().try_for_each(|ticket| migrate::remove_old(&self.job_path(&ticket.id)))
    }

    fn read_ticket(&self, id: &str) -> Result<Option<Ticket>> {
        let path = self.job_path(id).join(TICKET);
        let ticket: Option<Ticket> = sealed::read(&path)?;
        let is_own = ticket.as_ref().is_none_or(|ticket| ticket.id == id);
        ensure!(is_own, "{} is another job's", path.display());
        Ok(ticket)
    }

    fn write_ticket(&self, ticket: &Ticket) -> Result<()> {
        files::create_folder(&self.job_path(&ticket.id), Access::Usual)?;
        sealed::write(&self.job_path(&ticket.id).join(TICKET), ticket)
    }

    fn submission_path(&self, id: &str) -> PathBuf {
        self.path.join(SUBMISSIONS).join(format!("{id}{SUBMISSION_SUFFIX}"))
    }

    fn job_ids(&self) -> Result<Vec<String>> {
        let mut names = files::list(&self.path.join(JOBS))?;
        names.retain(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()));
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(number: usize) -> Ticket {
        Ticket { id: number.to_string(), ..Ticket::default() }
    }

    #[test]
    fn a_full_coordinator_takes_only_the_jobs_that_it_knows() {
        let known: Vec<_> = (1..limits::JOBS).map(ticket).collect();
        let number = |jobs: [usize; 2]| {
            StateFolder::make_latest(&mut Submission::default(), &mut jobs.map(ticket), &known, &[])
        };
        assert!(number([0, 1]).is_ok());
        let error = number([0, limits::JOBS]).unwrap_err();
        assert!(error.to_string().contains("1001 jobs, past the limit"), "{error}");
    }

    #[test]
    fn a_job_without_a_submission_is_dropped_unless_it_has_run() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateFolder::open(folder.path()).unwrap();
        (1..=3).for_each(|number| state.write_ticket(&ticket(number)).unwrap());
        state.write_submission(&Submission::of_one(&ticket(1))).unwrap();
        JobFolder::open(&state.job_path("2"), &ticket(2), false).unwrap();
        let ids: BTreeSet<_> = state.load().unwrap().0.into_iter().map(|job| job.id).collect();
        assert_eq!(Vec::from_iter(ids), ["1", "2"]);
        assert!(!state.job_path("3").exists());
    }
}
