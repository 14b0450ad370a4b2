//! `lockstep fetch`

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_common::{Model, limits};
use lockstep_files as files;
use lockstep_jobs::{LATEST, Selection};
use lockstep_jobs::{MODEL, RESULTS};
use lockstep_proto::wire::JobStatus;

use crate::flags::{Dial, STANDARD_STREAM};
use crate::outputs::{Force, NamedFile, Outputs};
use crate::remote::Remote;
use crate::{sweep, terminal};

/// Copy a job's model, recipe, epochs and curves from the coordinator
#[derive(Args)]
#[command(after_help = "For a sweep they are the best job's, with sweep.csv and sweep.svg.\n\n\
    Examples:\n  lockstep fetch latest --out best\n  \
    lockstep fetch 3f9a --out - > model.safetensors\n  \
    lockstep fetch latest --only sweep.csv --out -")]
pub struct Fetch {
    /// A job's or a sweep's id, its first four digits or more, or `latest`
    #[arg(value_name = "JOB_ID")]
    job: String,

    /// A folder, or - to write the model to stdout
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Only the file of this name
    #[arg(long, value_name = "NAME")]
    only: Option<String>,

    #[command(flatten)]
    force: Force,

    #[command(flatten)]
    dial: Dial,
}

impl Fetch {
    pub async fn run(self) -> Result<()> {
        let to_stdout = self.out == Path::new(STANDARD_STREAM);
        let only = self.only.as_deref().or(to_stdout.then_some(MODEL));
        let is_unreadable = to_stdout && only == Some(MODEL) && std::io::stdout().is_terminal();
        ensure!(
            !is_unreadable,
            "a model is not for a terminal; add `> model.safetensors`, and give `docker compose exec` the flag -T"
        );

        let mut remote = Remote::new(&self.dial).await?;
        let status = remote.status().await?;
        let selection = lockstep_jobs::Selection::find(&status, &self.job)?;
        let found = results(&mut remote, &selection, only).await?;
        if to_stdout {
            std::io::stdout().write_all(&found[0].1)?;
            return Ok(std::io::stdout().flush()?);
        }
        Outputs::new(self.force.force, [""; 0]).write_all(&self.out, &found)?;
        terminal::print(&listing(&found, &self.out))
    }
}

/// The files of the job, or of the sweep's best job and of the sweep itself. There is at least one.
pub async fn results(
    remote: &mut Remote,
    selection: &Selection<'_>,
    only: Option<&str>,
) -> Result<Vec<NamedFile>> {
    let is_wanted = |name: &str| only.is_none_or(|only| only == name);
    let mut found = if selection.is_sweep() { sweep::files(selection)?.into() } else { Vec::new() };
    let known: Vec<_> = RESULTS.into_iter().chain(found.iter().map(|(name, _)| *name)).collect();
    found.retain(|(name, _)| is_wanted(name));
    if RESULTS.into_iter().any(is_wanted) {
        let job = best(selection)?;
        for name in RESULTS.into_iter().filter(|name| is_wanted(name)) {
            found.push((name, remote.result(job, name).await?));
        }
    }
    ensure!(!found.is_empty(), "there is no such file, only {}", known.join(", "));
    Ok(found)
}

pub fn listing(found: &[NamedFile], folder: &Path) -> String {
    let names: Vec<_> = found.iter().map(|(name, _)| *name).collect();
    format!("in {}: {}", folder.display(), names.join(", "))
}

/// The model in a file, or else that of a coordinator's job of this name.
pub async fn model(name: &Path, dial: &Dial) -> Result<Model> {
    decode(name, &result_of(name, MODEL, dial).await?)
}

pub fn decode(name: &Path, bytes: &[u8]) -> Result<Model> {
    Model::decode(bytes)
        .with_context(|| format!("{} is not a usable Lockstep model", name.display()))
}

/// One of the results that go with a model: a file beside it, or one of the job that it names.
pub async fn result_of(model: &Path, file: &str, dial: &Dial) -> Result<Vec<u8>> {
    let is_id = |name: &&str| *name == LATEST || name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let Some(id) = model.to_str().filter(is_id).filter(|_| !model.is_file()) else {
        let path = if file == MODEL { model.to_owned() } else { model.with_file_name(file) };
        return files::read(&path, limits::MODEL_BYTES);
    };
    let mut remote = Remote::new(dial).await.with_context(|| format!("there is no file {id}"))?;
    let status = remote.status().await?;
    remote.result(best(&lockstep_jobs::Selection::find(&status, id)?)?, file).await
}

/// Says which it is, if there was a choice.
fn best<'a>(selection: &Selection<'a>) -> Result<&'a JobStatus> {
    let best = selection.best()?;
    if selection.is_partial() {
        terminal::note(&format!(
            "sweep {} lacks some of its jobs; submit it again to have them all",
            selection.id
        ));
    }
    if selection.is_sweep() {
        let is_over =
            selection.jobs.iter().all(|job| job.state().has_ended()) && !selection.is_partial();
        let (when, settings) = (if is_over { "" } else { " so far" }, selection.settings(best));
        terminal::note(&format!(
            "the best job{when} is {} ({} {})",
            best.id,
            best.name,
            settings.join(" ")
        ));
    }
    Ok(best)
}
