//! The results of a job that is done, checked before anyone gets them.

use std::fs::File;
use std::io::Seek;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::Model;
use lockstep_files as files;
use lockstep_jobs::{CURVES, EPOCHS, MODEL, RECIPE, RESULTS, Ticket};
use sha2::{Digest, Sha256};

use super::curves;
use super::job::{self, StoredOutcome};
use super::state::StateFolder;
use crate::record::Outcome;

/// Makes any result but the model anew from the ticket and the outcome, which have checksums.
pub(crate) fn render(state: &StateFolder, ticket: &Ticket, name: &str) -> Result<Vec<u8>> {
    let history = || outcome(state, ticket).map(|stored| stored.progress.history);
    match name {
        RECIPE => Ok(ticket.recipe.clone().into()),
        EPOCHS => curves::csv(&history()?),
        CURVES => Ok(curves::svg(&history()?)?.into()),
        _ => bail!("a job leaves {}, and no other file", RESULTS.join(", ")),
    }
}

/// The model's file, or `None` if it is missing or does not have the checksum in the outcome.
pub(crate) fn open_model(state: &StateFolder, ticket: &Ticket) -> Result<Option<File>> {
    let (path, expected) = (state.job_path(&ticket.id).join(MODEL), outcome(state, ticket)?);
    let open = || {
        let (mut file, mut hasher) = (File::open(&path)?, Sha256::new());
        std::io::copy(&mut file, &mut hasher)?;
        file.rewind()?;
        Ok((expected.model_sha256 == Some(format!("{:x}", hasher.finalize()))).then_some(file))
    };
    Ok(files::if_exists(open(), "read", &path)?.flatten())
}

/// Writes the model's file again from the job's final checkpoint, and opens it.
pub(crate) fn rebuild_model(state: &StateFolder, ticket: &Ticket) -> Result<File> {
    // Another caller may have been here first.
    if let Some(file) = open_model(state, ticket)? {
        return Ok(file);
    }
    let (path, stored) = (state.job_path(&ticket.id), outcome(state, ticket)?);
    let has_fingerprint = |model: &Model| {
        stored.progress.outcome == Some(Outcome::Done { fingerprint: model.fingerprint() })
    };
    let rebuild = || {
        let job = ticket.job(&state.load_inputs(ticket)?)?;
        let folder = state.open_job(ticket)?;
        let last = folder.newest_checkpoint(&job)?;
        let last = last.filter(|last| has_fingerprint(&job.model(&last.state)));
        folder.save(&job, &last.context("its final checkpoint is missing or damaged")?)
    };
    if let Err(error) = rebuild() {
        // An outcome that was migrated from version 1 has only the fingerprint to check it by.
        let is_whole = stored.model_sha256.is_none()
            && Model::load(&path.join(MODEL)).is_ok_and(|model| has_fingerprint(&model));
        ensure!(
            is_whole,
            "the model of job {} is damaged, and cannot be rebuilt: {error:#}; submit the job \
             with --fresh to train it again",
            ticket.id
        );
    }
    Ok(File::open(path.join(MODEL))?)
}

fn outcome(state: &StateFolder, ticket: &Ticket) -> Result<StoredOutcome> {
    let stored = job::read_outcome(&state.job_path(&ticket.id));
    let stored = stored.and_then(|stored| stored.context("its outcome is missing"));
    stored.with_context(|| format!("submit job {} again to restore its results", ticket.id))
}
