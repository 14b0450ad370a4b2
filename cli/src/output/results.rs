//! The result files of a job or a sweep: fetching them, and saying where they are.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::{Itertools, chain};
use lockstep::client::ClusterClient;
use lockstep_jobs::{RESULTS, Selection};
use lockstep_proto::wire::JobStatus;

use super::{files::NamedFile, sweep, terminal::note};

pub fn default_folder(name: &str, id: &str) -> PathBuf {
    Path::new("runs").join(format!("{name}-{id}"))
}

/// The files of the job, or of the sweep's best job and of the sweep itself. There is at least one.
pub async fn fetch(
    client: &mut ClusterClient,
    selection: &Selection<'_>,
    only: Option<&str>,
) -> Result<Vec<NamedFile>> {
    let is_wanted = |name: &str| only.is_none_or(|only| only == name);
    let mut files = if selection.is_sweep() { sweep::files(selection)?.into() } else { Vec::new() };
    let names = chain!(RESULTS, files.iter().map(|(name, _)| *name)).join(", ");
    files.retain(|(name, _)| is_wanted(name));
    if RESULTS.into_iter().any(is_wanted) {
        let job = best_job(selection)?;
        for name in RESULTS.into_iter().filter(|name| is_wanted(name)) {
            files.push((name, client.result(job, name).await?));
        }
    }
    ensure!(!files.is_empty(), "there is no such file, only {names}");
    Ok(files)
}

pub fn listing(files: &[NamedFile], folder: &Path) -> String {
    format!("in {}: {}", folder.display(), files.iter().map(|(name, _)| name).join(", "))
}

/// The job whose model to use. For a sweep, it also tells the user which job that is.
pub fn best_job<'a>(selection: &Selection<'a>) -> Result<&'a JobStatus> {
    let (best, id) = (selection.best()?, selection.id);
    if selection.is_partial() {
        note(&format!("sweep {id} may lack some of its jobs; submit it again to have them all"));
    }
    if selection.is_sweep() {
        let when = if selection.has_ended() && !selection.is_partial() { "" } else { " so far" };
        let settings = selection.settings(best).join(" ");
        note(&format!("the best job{when} is {} ({} {settings})", best.id, best.name));
    }
    Ok(best)
}
