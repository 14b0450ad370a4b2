//! One job's folder: its recipe, its checkpoints and its results.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::files::{self, Access};
use lockstep_common::{Job, Model, limits};
use tracing::{info, warn};

use super::checkpoint::{self, Unusable};
use super::{JSON_BYTES, curves, lock};
use crate::machine::{Checkpoint, Outcome, Progress, Ticket};

pub const MODEL: &str = "model.safetensors";
pub(super) const RECIPE: &str = "full-recipe.toml";
const EPOCHS: &str = "epochs.csv";
const CURVES: &str = "curves.svg";
/// What a job that is done leaves for its user.
pub const RESULTS: [&str; 4] = [MODEL, RECIPE, EPOCHS, CURVES];

pub(super) const JOB_ID: &str = "job-id";
/// The name carries the format's version.
pub(super) const OUTCOME: &str = "outcome.v1.json";
const CHECKPOINTS: &str = "checkpoints";

/// The newest, and one to fall back on.
const CHECKPOINTS_KEPT: usize = 2;

/// One job's recipe, checkpoints and model. Only one process can have it open.
pub struct JobFolder {
    path: PathBuf,
    _lock: File,
}

impl JobFolder {
    /// With `fresh`, this job's finished results or another job's are moved aside. Without it,
    /// another job's are an error. An unfinished job is resumed either way.
    pub fn open(path: &Path, job: &Ticket, fresh: bool) -> Result<Self> {
        files::create_folder(path, Access::Usual)?;
        let folder = Self { _lock: lock(path)?, path: path.to_owned() };
        let stored_id = files::read(&path.join(JOB_ID), 64).unwrap_or_default();
        let is_this_job = stored_id.trim_ascii() == job.id.as_bytes();
        let has_results = folder.model().exists() || !checkpoints(path).is_empty();
        if has_results && fresh && (!is_this_job || folder.model().exists()) {
            // The id goes last: if this is cut short, what remains is still known to be that job's.
            folder.move_aside(&[OUTCOME, CHECKPOINTS, MODEL, RECIPE, EPOCHS, CURVES, JOB_ID])?;
        } else if has_results {
            ensure!(
                is_this_job,
                "{} holds the results of a different run; name another folder, or pass --fresh \
                 to move them to a folder inside it",
                path.display()
            );
        }
        files::create_folder(&path.join(CHECKPOINTS), Access::Usual)?;
        for folder in [path, &path.join(CHECKPOINTS)] {
            files::remove_unfinished(folder);
        }
        if !is_this_job || !path.join(JOB_ID).exists() {
            // They may be the user's own, or those of a job that failed before it saved anything.
            if [OUTCOME, EPOCHS, CURVES].iter().any(|name| path.join(name).exists()) {
                folder.move_aside(&[OUTCOME, EPOCHS, CURVES])?;
            }
            files::write(&path.join(RECIPE), job.recipe.as_bytes(), Access::Usual)?;
            files::write(&path.join(JOB_ID), format!("{}\n", job.id).as_bytes(), Access::Usual)?;
        }
        Ok(folder)
    }

    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// The newest whole checkpoint, or the job's beginning.
    pub(crate) fn resume(&self, job: &Job) -> Result<Checkpoint> {
        for path in checkpoints(&self.path) {
            // Being locked out is no damage, and falling back would not help.
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let bytes = files::read(&path, limits::CHECKPOINT_BYTES).unwrap_or_default();
            match checkpoint::decode(job, &bytes) {
                Ok(checkpoint) => {
                    match (checkpoint.state.step, job.plan.steps()) {
                        (step, steps) if step < steps => {
                            info!("job {}: resuming after step {step} of {steps}", job.id)
                        }
                        _ => info!(
                            "job {} has been trained already; --fresh trains it again",
                            job.id
                        ),
                    }
                    return Ok(checkpoint);
                }
                Err(Unusable::Damaged) => {
                    warn!("{} is damaged; falling back to what came before", path.display());
                    // It must not count as one of those that are kept.
                    let _ = std::fs::rename(&path, path.with_file_name("damaged"));
                }
                Err(Unusable::Foreign(reason)) => {
                    bail!(
                        "cannot resume from {}: {reason}; move that folder away to start anew",
                        path.display()
                    )
                }
            }
        }
        Ok(Checkpoint { state: job.first_state(), history: Default::default() })
    }

    /// At the job's end it writes the results too, and returns the model's fingerprint.
    pub(crate) fn save(&self, job: &Job, checkpoint: &Checkpoint) -> Result<Option<String>> {
        let step = checkpoint.state.step;
        // It comes first, as the smaller and the dearer of the two.
        let model = (step == job.plan.steps()).then(|| job.model(&checkpoint.state));
        if let Some(model) = &model
            && !Model::load(&self.model()).is_ok_and(|stored| stored == *model)
        {
            if self.model().exists() {
                self.move_aside(&[MODEL])?;
            }
            model.save(&self.model())?;
        }

        let path = self.path.join(CHECKPOINTS).join(format!("step-{step:010}"));
        let written = match path.exists() {
            true => Ok(()),
            false => files::write(&path, &checkpoint::encode(job, checkpoint), Access::Usual),
        };
        // On a full disk the spare one makes room for the next try.
        for old in
            checkpoints(&self.path).iter().skip(if written.is_ok() { CHECKPOINTS_KEPT } else { 1 })
        {
            std::fs::remove_file(old)
                .with_context(|| format!("cannot remove {}", old.display()))?;
        }
        written?;
        let fingerprint = model.map(|model| model.fingerprint());
        if let Some(fingerprint) = fingerprint.clone() {
            let outcome = Some(Outcome::Done { fingerprint });
            self.end(&Progress { outcome, step, history: checkpoint.history.clone() })?;
        }
        Ok(fingerprint)
    }

    /// Writes the epochs and their curves, and last the file that says how the job has ended.
    pub(crate) fn end(&self, progress: &Progress) -> Result<()> {
        for (name, bytes) in [
            (EPOCHS, curves::csv(&progress.history)?),
            (CURVES, curves::svg(&progress.history)?.into()),
            (OUTCOME, serde_json::to_vec(progress)?),
        ] {
            // A job that is only looked at again must not need room on the disk.
            let path = self.path.join(name);
            if !files::read(&path, JSON_BYTES).is_ok_and(|stored| stored == bytes) {
                files::write(&path, &bytes, Access::Usual)?;
            }
        }
        Ok(())
    }

    fn move_aside(&self, names: &[&str]) -> Result<()> {
        let mut folders = (1..).map(|number| self.path.join(format!("previous-{number}")));
        let aside = folders.find(|path| !path.exists()).expect("there is no last number");
        files::create_folder(&aside, Access::Usual)?;
        for name in names {
            let path = self.path.join(name);
            if path.exists() {
                std::fs::rename(&path, aside.join(name))
                    .with_context(|| format!("cannot move {}", path.display()))?;
            }
        }
        info!("the earlier results are now in {}", aside.display());
        Ok(())
    }
}

/// How far the job in a folder has got, without reading any tensor.
pub(super) fn progress(folder: &Path) -> Progress {
    let ended = || {
        let bytes = files::read(&folder.join(OUTCOME), JSON_BYTES).ok()?;
        let progress: Progress = serde_json::from_slice(&bytes).ok()?;
        // Opening the job again brings back a model that is gone.
        let is_done = matches!(progress.outcome, Some(Outcome::Done { .. }));
        (!is_done || folder.join(MODEL).exists()).then_some(progress)
    };
    let header = |path: &PathBuf| {
        let mut lines = BufReader::new(File::open(path).ok()?.take(JSON_BYTES)).lines();
        serde_json::from_str(&lines.nth(1)?.ok()?).ok()
    };
    ended().or_else(|| checkpoints(folder).iter().find_map(header)).unwrap_or_default()
}

/// The newest first.
fn checkpoints(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
    let step = |name: &str| name.strip_prefix("step-")?.parse::<u64>().ok();
    let mut found: Vec<_> = entries
        .filter_map(|entry| Some((step(entry.file_name().to_str()?)?, entry.path())))
        .collect();
    found.sort();
    found.into_iter().rev().map(|(_, path)| path).collect()
}
