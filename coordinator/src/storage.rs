//! The folders that a coordinator keeps. `docs/files.md` describes what is in them.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::files::{self, Access};
use lockstep_common::{Job, Model, limits};
use tracing::{info, warn};

use crate::checkpoint::{self, Unusable};
use crate::credentials::Credentials;
use crate::machine::Checkpoint;

const JOB_ID: &str = "job-id";
const RECIPE: &str = "full-recipe.toml";
const MODEL: &str = "model.safetensors";
const CHECKPOINTS: &str = "checkpoints";

/// The newest, and one to fall back on.
const CHECKPOINTS_KEPT: usize = 2;

/// A coordinator's credentials and all its jobs. Only one process can have it open.
pub struct StateFolder {
    path: PathBuf,
    _lock: File,
}

/// One job's recipe, checkpoints and model. Only one process can have it open.
pub struct JobFolder {
    path: PathBuf,
    _lock: File,
}

impl StateFolder {
    pub fn open(path: &Path) -> Result<Self> {
        files::create_folder(path, Access::Owner)?;
        Ok(Self { _lock: lock(path)?, path: path.to_owned() })
    }

    pub fn credentials(&self) -> Result<Credentials> {
        Credentials::open(&self.path)
    }

    pub fn job_folder(&self, job: &Job, fresh: bool) -> Result<JobFolder> {
        JobFolder::open(&self.path.join("jobs").join(&job.id), job, fresh)
    }
}

impl JobFolder {
    /// With `fresh`, this job's finished results or another job's are moved aside. Without it,
    /// another job's are an error. An unfinished job is resumed either way.
    pub fn open(path: &Path, job: &Job, fresh: bool) -> Result<Self> {
        files::create_folder(path, Access::Usual)?;
        let folder = Self { _lock: lock(path)?, path: path.to_owned() };
        let stored_id = files::read(&path.join(JOB_ID), 64).unwrap_or_default();
        let is_this_job = stored_id.trim_ascii() == job.id.as_bytes();
        let has_results = folder.model().exists() || !folder.checkpoints().is_empty();
        if has_results && fresh && (!is_this_job || folder.model().exists()) {
            // The id goes last: if this is cut short, what remains is still known to be that job's.
            folder.move_aside(&[CHECKPOINTS, MODEL, RECIPE, JOB_ID])?;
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
            files::write(&path.join(RECIPE), job.plan.recipe.to_toml().as_bytes(), Access::Usual)?;
            files::write(&path.join(JOB_ID), format!("{}\n", job.id).as_bytes(), Access::Usual)?;
        }
        Ok(folder)
    }

    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// The newest whole checkpoint, or the job's beginning.
    pub(crate) fn resume(&self, job: &Job) -> Result<Checkpoint> {
        for path in self.checkpoints() {
            // Being locked out is no damage, and falling back would not help.
            File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let bytes = files::read(&path, limits::CHECKPOINT_BYTES).unwrap_or_default();
            match checkpoint::decode(job, &bytes) {
                Ok(checkpoint) => {
                    match (checkpoint.state.step, job.plan.steps()) {
                        (step, steps) if step < steps => {
                            info!("resuming after step {step} of {steps}")
                        }
                        _ => info!("this job has been trained already; --fresh trains it again"),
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

    /// At the job's end it writes the model too, and returns its fingerprint.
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
            self.checkpoints().iter().skip(if written.is_ok() { CHECKPOINTS_KEPT } else { 1 })
        {
            std::fs::remove_file(old)
                .with_context(|| format!("cannot remove {}", old.display()))?;
        }
        written.map(|()| model.map(|model| model.fingerprint()))
    }

    /// The newest first.
    fn checkpoints(&self) -> Vec<PathBuf> {
        let entries = self.path.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
        let step = |name: &str| name.strip_prefix("step-")?.parse::<u64>().ok();
        let mut found: Vec<_> = entries
            .filter_map(|entry| Some((step(entry.file_name().to_str()?)?, entry.path())))
            .collect();
        found.sort();
        found.into_iter().rev().map(|(_, path)| path).collect()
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

/// The system drops the lock with the process, however that ends.
fn lock(folder: &Path) -> Result<File> {
    let cannot_lock = || format!("cannot lock {}", folder.display());
    let file = File::options().create(true).append(true).open(folder.join(".lock"));
    let file = file.with_context(cannot_lock)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another coordinator is using {}", folder.display()),
        Err(TryLockError::Error(error)) => Err(error).with_context(cannot_lock),
    }
}
