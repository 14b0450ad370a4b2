//! A coordinator's state folder: its credentials, its jobs and their inputs.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lockstep_common::files::{self, Access};
use lockstep_common::{Model, Recipe, limits};
use tracing::{info, warn};

use super::inputs::InputFolder;
use super::job::{self, JOB_ID, MODEL, OUTCOME, RECIPE};
use super::{InputFile, JSON_BYTES, JobFolder, lock};
use crate::credentials::Credentials;
use crate::machine::{Outcome, Progress, Record, Settings, Ticket, Wish};

const JOBS: &str = "jobs";
/// In a job's folder. The name carries the format's version.
const TICKET: &str = "ticket.v1.json";
/// What a job's folder is renamed to, so that a crash cannot leave half a job.
const REMOVED: &str = ".removed";
/// How many of the sweeps that it has been in a job remembers.
const SWEEPS_KEPT: usize = 8;

/// Only one process can have it open.
pub struct StateFolder {
    path: PathBuf,
    pub(crate) inputs: InputFolder,
    _lock: File,
}

impl StateFolder {
    pub fn open(path: &Path) -> Result<Self> {
        files::create_folder(path, Access::Owner)?;
        let (_lock, inputs) = (lock(path)?, InputFolder::open(path.join("inputs")));
        let state = Self { path: path.to_owned(), inputs, _lock };
        let _ = std::fs::remove_dir_all(state.job_path(REMOVED));
        for id in state.ids().filter(|id| !state.job_path(id).join(TICKET).exists()) {
            let _ = state.adopt(&id).inspect_err(|error| warn!("job {id} is left out: {error:#}"));
        }
        Ok(state)
    }

    pub fn credentials(&self) -> Result<Credentials> {
        Credentials::open(&self.path)
    }

    /// Whether it has never had a job.
    pub fn is_new(&self) -> bool {
        !self.path.join(JOBS).exists()
    }

    pub fn job_path(&self, id: &str) -> PathBuf {
        self.path.join(JOBS).join(id)
    }

    pub fn store(&self, file: &InputFile) -> Result<()> {
        self.inputs.store(file)
    }

    /// Files the job that the coordinator's own command line names, and pauses the one that it named
    /// before. Naming that one again, or none, changes only its settings.
    pub fn name_at_start(
        &self,
        named: Option<Ticket>,
        settings: Settings,
        fresh: bool,
    ) -> Result<()> {
        let records = self.records();
        let last = records.iter().find(|record| record.ticket.is_named_at_start);
        let Some(named) = named.or(last.map(|last| last.ticket.clone())) else { return Ok(()) };
        if let Some(last @ Record { ticket, .. }) = last {
            if ticket.id == named.id && !(fresh && last.is_done()) {
                // A restart must not need room on the disk.
                let is_same = ticket.settings == settings;
                return if is_same {
                    Ok(())
                } else {
                    self.write(&Ticket { settings, ..ticket.clone() })
                };
            }
            let wish = if last.is_due() { Wish::Pause } else { ticket.wish };
            if last.is_due() {
                info!(
                    "job {} is paused, since another is named; `lockstep resume` resumes it",
                    ticket.id
                );
            }
            self.write(&Ticket { is_named_at_start: false, wish, ..ticket.clone() })?;
        }
        let named = Ticket { settings, is_named_at_start: true, wish: Wish::Run, ..named };
        Self::number(vec![named], &records)?
            .into_iter()
            .try_for_each(|ticket| self.file(ticket, fresh).map(drop))
    }

    pub(crate) fn records(&self) -> Vec<Record> {
        let record = |id: String| {
            let path = Some(self.job_path(&id).join(TICKET)).filter(|path| path.exists())?;
            let read = || {
                let ticket: Ticket = serde_json::from_slice(&files::read(&path, JSON_BYTES)?)?;
                ensure!(ticket.id == id, "it is another job's");
                Ok(Record::new(ticket, self.progress(&id)))
            };
            let complain = |error: &anyhow::Error| {
                warn!("{} is damaged ({error:#}); submit the job again to carry on", path.display())
            };
            read().inspect_err(complain).ok()
        };
        self.ids().filter_map(record).collect()
    }

    pub(crate) fn progress(&self, id: &str) -> Progress {
        job::progress(&self.job_path(id))
    }

    /// Makes these the latest submission. A job that is known keeps what it has been part of.
    pub(crate) fn number(mut tickets: Vec<Ticket>, known: &[Record]) -> Result<Vec<Ticket>> {
        let last = known.iter().map(|record| record.ticket.submission).max().unwrap_or(0);
        let mut count = known.len();
        for ticket in &mut tickets {
            ticket.submission = last + 1;
            match known.iter().find(|record| record.ticket.id == ticket.id) {
                None => count += 1,
                Some(Record { ticket: old, .. }) => {
                    let mut sweeps = old.sweeps.clone();
                    sweeps.retain(|old| ticket.sweeps.iter().all(|new| new.sweep != old.sweep));
                    sweeps.append(&mut ticket.sweeps);
                    ticket.sweeps = sweeps.split_off(sweeps.len().saturating_sub(SWEEPS_KEPT));
                    ticket.is_named_at_start |= old.is_named_at_start;
                }
            }
        }
        let limit = limits::JOBS;
        ensure!(
            count <= limit.max(known.len()),
            "that would make {count} jobs, past the limit of {limit}; `lockstep remove` makes room"
        );
        Ok(tickets)
    }

    /// With `fresh`, the results of a job that is done are moved aside.
    pub(crate) fn file(&self, ticket: Ticket, fresh: bool) -> Result<Record> {
        let path = self.job_path(&ticket.id);
        files::create_folder(&path, Access::Usual)?;
        if fresh && path.join(MODEL).exists() {
            JobFolder::open(&path, &ticket, fresh)?;
        }
        self.note(ticket)
    }

    /// Stores a ticket. A job that has failed and is to run gets another try.
    pub(crate) fn note(&self, ticket: Ticket) -> Result<Record> {
        self.write(&ticket)?;
        let mut progress = self.progress(&ticket.id);
        if ticket.wish == Wish::Run && matches!(progress.outcome, Some(Outcome::Failed { .. })) {
            std::fs::remove_file(self.job_path(&ticket.id).join(OUTCOME))?;
            progress = self.progress(&ticket.id);
        }
        Ok(Record::new(ticket, progress))
    }

    pub(crate) fn remove(&self, id: &str) -> Result<()> {
        let (path, removed) = (self.job_path(id), self.job_path(REMOVED));
        let _ = std::fs::remove_dir_all(&removed);
        // The user may have deleted it already.
        if path.exists() {
            let gone =
                std::fs::rename(&path, &removed).and_then(|()| std::fs::remove_dir_all(removed));
            gone.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    fn write(&self, ticket: &Ticket) -> Result<()> {
        let path = self.job_path(&ticket.id).join(TICKET);
        files::write(&path, &serde_json::to_vec(ticket)?, Access::Usual)
    }

    fn ids(&self) -> impl Iterator<Item = String> + use<> {
        let entries = self.path.join(JOBS).read_dir().into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }

    /// Gives a ticket to a job that release 0.1 finished. That release stored no inputs, so one that
    /// it left unfinished resumes only when it is submitted again.
    fn adopt(&self, id: &str) -> Result<()> {
        let (path, progress) = (self.job_path(id), self.progress(id));
        let Some(first) = progress.history.front().filter(|_| path.join(MODEL).exists()) else {
            return Ok(());
        };
        let text =
            |name| anyhow::Ok(String::from_utf8(files::read(&path.join(name), JSON_BYTES)?)?);
        ensure!(text(JOB_ID)?.trim() == id, "its folder holds another job");
        let ticket = Ticket {
            id: id.to_owned(),
            name: "earlier".to_owned(),
            recipe: Recipe::parse(&text(RECIPE)?, &[])?.to_toml(),
            steps: progress.step,
            steps_per_epoch: first.step / first.epoch.max(1),
            submitted_as: id.to_owned(),
            ..Ticket::default()
        };
        let fingerprint = Model::load(&path.join(MODEL))?.fingerprint();
        let progress = Progress { outcome: Some(Outcome::Done { fingerprint }), ..progress };
        JobFolder::open(&path, &ticket, false)?.end(&progress)?;
        self.write(&ticket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_coordinator_takes_only_the_jobs_that_it_knows() {
        let ticket = |number: usize| Ticket { id: number.to_string(), ..Ticket::default() };
        let known: Vec<_> =
            (1..limits::JOBS).map(|n| Record::new(ticket(n), Progress::default())).collect();
        assert!(StateFolder::number(vec![ticket(0), ticket(1)], &known).is_ok());
        let error =
            StateFolder::number(vec![ticket(0), ticket(limits::JOBS)], &known).err().unwrap();
        assert!(error.to_string().contains("1001 jobs, past the limit"), "{error}");
    }
}
