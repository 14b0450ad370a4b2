//! One job's folder: its recipe, its checkpoints and its results.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use lockstep_common::{Job, limits};
use lockstep_files::{self as files, Access};
use lockstep_jobs::{CURVES, EPOCHS, MODEL, RECIPE, Ticket, sha256};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::checkpoint::{self, Header, Unusable};
use super::lock::{FolderTaken, Lock};
use super::{curves, sealed};
use crate::record::{Checkpoint, Outcome, Progress};

pub(super) const JOB_ID: &str = "job-id";
/// The name carries the format's version.
pub(super) const OUTCOME: &str = "outcome.v2.json";
pub(super) const OUTCOME_V1: &str = "outcome.v1.json";
const CHECKPOINTS: &str = "checkpoints";

/// The id comes last: if moving them is cut short, what remains is still known to be that job's.
const ALL_FILES: [&str; 8] =
    [OUTCOME, OUTCOME_V1, CHECKPOINTS, MODEL, RECIPE, EPOCHS, CURVES, JOB_ID];

/// The newest, and one to fall back on.
const CHECKPOINTS_KEPT: usize = 2;

/// Only one process can have it open. It never overwrites a file that has other content, but first
/// moves that file to a subfolder.
pub struct JobFolder {
    path: PathBuf,
    id: String,
    recipe: String,
    lock: Mutex<Lock>,
}

/// The content of [`OUTCOME`].
#[derive(Serialize, Deserialize)]
pub(super) struct StoredOutcome {
    #[serde(flatten)]
    pub progress: Progress,
    /// The checksum of the model's file. The fingerprint covers only its parameters.
    pub model_sha256: Option<String>,
}

impl JobFolder {
    /// With `fresh`, this job's finished results or another job's are moved aside. Without it,
    /// another job's are an error. An unfinished job is resumed either way.
    pub fn open(path: &Path, ticket: &Ticket, fresh: bool) -> Result<Self> {
        files::create_folder(path, Access::Usual)?;
        let (id, recipe) = (ticket.id.clone(), ticket.recipe.clone());
        let folder = Self { lock: Lock::take(path)?.into(), path: path.to_owned(), id, recipe };
        folder.claim(fresh)?;
        [path, &path.join(CHECKPOINTS)].into_iter().for_each(files::remove_unfinished);
        Ok(folder)
    }

    /// Whether some job has been run in this folder.
    pub fn is_used(path: &Path) -> Result<bool> {
        Ok(path.join(JOB_ID).exists() || (path.is_dir() && !checkpoints(path)?.is_empty()))
    }

    /// Whether the files in this folder are those of the job `id`.
    pub fn belongs_to(path: &Path, id: &str) -> Result<bool> {
        let stored = files::read_if_exists(&path.join(JOB_ID), limits::RECIPE_BYTES)?;
        // Where the id's file is lost or damaged, the folder's name or a checkpoint still tells.
        Ok(stored.is_some_and(|stored| stored.trim_ascii() == id.as_bytes())
            || path.file_name().is_some_and(|name| name == id)
            || newest_header(path)?.is_some_and(|header| header.job == id))
    }

    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// The newest whole checkpoint, or the job's beginning.
    pub(crate) fn resume(&self, job: &Job) -> Result<Checkpoint> {
        let Some(checkpoint) = self.newest_checkpoint(job)? else {
            return Ok(Checkpoint::first(job));
        };
        let (id, step, steps) = (&job.id, checkpoint.state.step, job.plan.steps());
        match step < steps {
            true => info!("job {id}: resuming after step {step} of {steps}"),
            false => info!("job {id} has been trained already; --fresh trains it again"),
        }
        Ok(checkpoint)
    }

    /// A damaged checkpoint is skipped. One that cannot be read is an error, since it may be whole.
    pub(super) fn newest_checkpoint(&self, job: &Job) -> Result<Option<Checkpoint>> {
        for path in checkpoints(&self.path)? {
            let decoded = match path.metadata() {
                Ok(file) if file.len() > limits::CHECKPOINT_BYTES => Err(Unusable::Damaged),
                _ => checkpoint::decode(job, &files::read(&path, limits::CHECKPOINT_BYTES)?),
            };
            match decoded {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(Unusable::Damaged) => {
                    warn!("{} is damaged; falling back to what came before", path.display());
                    // It must not count as one of those that are kept.
                    let _ = std::fs::rename(&path, path.with_file_name("damaged"));
                }
                Err(Unusable::Incompatible(reason)) => bail!(
                    "cannot resume from {}: {reason}; move that folder away to start anew",
                    path.display()
                ),
            }
        }
        Ok(None)
    }

    /// At the job's end it writes the results too, and returns the model's fingerprint.
    pub(crate) fn save(&self, job: &Job, checkpoint: &Checkpoint) -> Result<Option<String>> {
        self.restore()?;
        let step = checkpoint.state.step;
        if step < job.plan.steps() {
            return self.write_checkpoint(job, checkpoint).map(|()| None);
        }
        // The model comes first: if the disk has room for only one file, it should be that.
        let (fingerprint, model_sha256) = {
            let model = job.model(&checkpoint.state);
            let bytes = model.encode()?;
            self.write_results(&[(MODEL, &bytes)])?;
            (model.fingerprint(), Some(sha256(bytes)))
        };
        self.write_checkpoint(job, checkpoint)?;
        let outcome = Some(Outcome::Done { fingerprint: fingerprint.clone() });
        let Checkpoint { history, curve, .. } = checkpoint.clone();
        let progress = Progress { outcome, step, history, curve };
        self.write_outcome(&StoredOutcome { progress, model_sha256 })?;
        Ok(Some(fingerprint))
    }

    pub(crate) fn save_failure(&self, progress: Progress) -> Result<()> {
        self.restore()?;
        self.write_outcome(&StoredOutcome { progress, model_sha256: None })
    }

    /// Makes the folder this job's, and writes its id and its recipe if they are missing.
    fn claim(&self, fresh: bool) -> Result<()> {
        let path = &self.path;
        if !Self::belongs_to(path, &self.id)? {
            let has_checkpoints = !checkpoints(path)?.is_empty();
            ensure!(
                fresh || !(has_checkpoints || self.model().exists()),
                FolderTaken(format!(
                    "{} holds the results of a different run; name another folder, or pass \
                     --fresh to move them to a folder inside it",
                    path.display()
                ))
            );
            // A `checkpoints` folder that has none of ours is the user's own, so it stays.
            let mut names = ALL_FILES.to_vec();
            names.retain(|&name| name != CHECKPOINTS || has_checkpoints);
            self.set_aside(&names)?;
        } else if fresh && (self.model().exists() || is_done(path)) {
            self.set_aside(&ALL_FILES)?;
        }
        files::write_if_changed(&path.join(JOB_ID), format!("{}\n", self.id).as_bytes())?;
        if !path.join(RECIPE).exists() {
            files::write(&path.join(RECIPE), self.recipe.as_bytes(), Access::Usual)?;
        }
        files::create_folder(&path.join(CHECKPOINTS), Access::Usual)
    }

    /// Makes again whatever has been deleted while the job runs.
    fn restore(&self) -> Result<()> {
        let mut lock = self.lock.lock().expect("nothing panics while it holds the lock");
        if lock.is_lost() {
            files::create_folder(&self.path, Access::Usual)?;
            *lock = Lock::take(&self.path)?;
            warn!("{} has been deleted or moved, and is made again", self.path.display());
        }
        self.claim(false)
    }

    fn write_checkpoint(&self, job: &Job, checkpoint: &Checkpoint) -> Result<()> {
        let path = self.path.join(CHECKPOINTS).join(format!("step-{:010}", checkpoint.state.step));
        let written = match path.exists() {
            true => Ok(()),
            false => files::write(&path, &checkpoint::encode(job, checkpoint), Access::Usual),
        };
        // If the disk is full, removing the older checkpoint makes room for the next try.
        let kept = if written.is_ok() { CHECKPOINTS_KEPT } else { 1 };
        checkpoints(&self.path)?.iter().skip(kept).try_for_each(|old| files::remove(old))?;
        written
    }

    /// The file that says how the job has ended comes last, when all else is there.
    fn write_outcome(&self, outcome: &StoredOutcome) -> Result<()> {
        let history = &outcome.progress.history;
        let (table, picture) = (curves::csv(history)?, curves::svg(history)?);
        self.write_results(&[(EPOCHS, &table), (CURVES, picture.as_bytes())])?;
        sealed::write(&self.path.join(OUTCOME), outcome)?;
        files::remove(&self.path.join(OUTCOME_V1))
    }

    /// Leaves alone those that are there already, so that a finished job needs no room on the disk.
    fn write_results(&self, results: &[(&str, &[u8])]) -> Result<()> {
        let mut changed = Vec::new();
        for &(name, bytes) in results {
            changed.extend((!files::holds(&self.path.join(name), bytes)?).then_some((name, bytes)));
        }
        self.set_aside(&Vec::from_iter(changed.iter().map(|&(name, _)| name)))?;
        let write = |(name, bytes)| files::write(&self.path.join(name), bytes, Access::Usual);
        changed.into_iter().try_for_each(write)
    }

    fn set_aside(&self, names: &[&str]) -> Result<()> {
        if let Some(aside) = files::set_aside(&self.path, names)? {
            info!("the earlier files are now in {}", aside.display());
        }
        Ok(())
    }
}

/// How far the job in a folder has got. A job whose outcome or model is unusable counts as
/// unfinished, because opening it again brings both back.
pub(super) fn progress(folder: &Path) -> Progress {
    let outcome = read_outcome(folder).inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
    let progress = outcome.map(|stored| stored.progress);
    let progress = progress.filter(|ended| !ended.is_done() || folder.join(MODEL).exists());
    let of_checkpoint = || {
        let Header { step, history, curve, .. } = newest_header(folder).ok()??;
        Some(Progress { outcome: None, step, history, curve })
    };
    progress.or_else(of_checkpoint).unwrap_or_default()
}

pub(super) fn read_outcome(folder: &Path) -> Result<Option<StoredOutcome>> {
    sealed::read(&folder.join(OUTCOME))
}

fn is_done(folder: &Path) -> bool {
    matches!(read_outcome(folder), Ok(Some(stored)) if stored.progress.is_done())
}

fn newest_header(folder: &Path) -> Result<Option<Header>> {
    let read = |path: &PathBuf| {
        checkpoint::read_header(path).with_context(|| format!("cannot read {}", path.display()))
    };
    checkpoints(folder)?.iter().find_map(|path| read(path).transpose()).transpose()
}

/// The newest first.
fn checkpoints(folder: &Path) -> Result<Vec<PathBuf>> {
    let folder = folder.join(CHECKPOINTS);
    let step = |name: &String| name.strip_prefix("step-")?.parse::<u64>().ok();
    let names = files::list(&folder)?.into_iter().filter(|name| step(name).is_some());
    Ok(names.sorted_by_key(step).rev().map(|name| folder.join(name)).collect())
}
