//! `lockstep submit`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lockstep_jobs::{MODEL, RESULTS, Submission};
use lockstep_proto::wire;
use serde_json::json;

use crate::fetch;
use crate::flags::Dial;
use crate::job::{JobFlags, Order};
use crate::outputs::{Content, Force, Outputs};
use crate::remote::{Remote, Unreachable};
use crate::report::Report;
use crate::signals::StopSignals;
use crate::sweep::{self, Grid};
use crate::terminal::{self, PROGRESS};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Send a job or a sweep to a coordinator, with its data if the coordinator lacks that
#[derive(Args)]
#[command(mut_arg("recipe", |recipe| recipe.required(true)))]
#[command(
    after_help = "A job that the coordinator knows carries on, or has its result at once.\n\n\
    Examples:\n  lockstep submit quick --wait\n  \
    lockstep submit mine.toml --data ./digits --wait --out results\n  \
    lockstep submit quick --sweep learning_rate=0.002,0.006 --sweep 'hidden=[100],[200,50]' --wait"
)]
pub struct Submit {
    #[command(flatten)]
    job: JobFlags,

    #[command(flatten)]
    grid: Grid,

    /// Show the progress, and exit with the result. Ctrl-C leaves the jobs running
    #[arg(long)]
    wait: bool,

    /// Copy the results here at the end, as `fetch` does [default for a sweep: runs/RECIPE-SWEEP_ID]
    #[arg(long, value_name = "DIR", requires = "wait")]
    out: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Print lines of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    dial: Dial,
}

impl Submit {
    pub async fn run(self) -> Result<ExitCode> {
        let report = Report::new(self.json);
        // The connection must not lie idle while the data is read, so this only finds it missing.
        Remote::new(&self.dial).await?;
        let order = self.job.load("quick", &self.grid, Some(&self.dial)).await?;
        let outputs = Outputs::new(self.force.force, &order.paths);
        if let Some(out) = &self.out {
            self.check_outputs(&outputs, out, &order).await?;
        }
        let (name, count) = (order.submission.name.clone(), order.submission.variants.len());
        let (mut remote, id) = Remote::submit(&self.dial, order).await?;
        let text = match self.grid.is_sweep() {
            true => format!("sweep {id} is submitted, with {count} job(s)"),
            false => format!("job {id} is submitted"),
        };
        report.event("submitted", json!({"id": id}), &text)?;
        if !self.wait {
            terminal::note(&format!(
                "`lockstep status` shows it; once it is done: lockstep fetch {id} --out DIR"
            ));
            return Ok(ExitCode::SUCCESS);
        }

        let mut signals = StopSignals::catch()?;
        terminal::start_progress()?;
        let ended = tokio::select! {
            status = wait(&mut remote, &id, &report) => Ok(status),
            code = signals.next() => Err(code),
        };
        PROGRESS.finish_and_clear();
        let status = match ended {
            Ok(status) => status?,
            Err(code) => {
                terminal::note(&format!(
                    "it goes on at the coordinator; to end it: lockstep cancel {id}"
                ));
                return Ok(ExitCode::from(code));
            }
        };

        let selection = lockstep_jobs::Selection::find(&status, &id)?;
        let usual = || crate::train::default_folder(&name, &id);
        let out = self.out.clone().or_else(|| selection.is_sweep().then(usual));
        let Some(out) = out.filter(|_| selection.best().is_ok()) else {
            return report.end(&selection, None).map(|()| ExitCode::SUCCESS);
        };
        let found = fetch::results(&mut remote, &selection, None).await?;
        let saved = outputs.write_all_keeping_old(&out, &found);
        report.end(&selection, saved.is_ok().then(|| out.join(MODEL)).as_deref())?;
        match saved {
            Ok(()) => terminal::note(&fetch::listing(&found, &out)),
            // Nobody asked for that folder, and a container may have no room for it.
            Err(error) if self.out.is_none() => terminal::note(&format!("{error:#}")),
            Err(error) => return Err(error),
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Files that are there already pass if they are the results that this submission has now.
    async fn check_outputs(&self, outputs: &Outputs, out: &Path, order: &Order) -> Result<()> {
        let of_sweep =
            sweep::FILES.map(|(name, _)| name).into_iter().filter(|_| self.grid.is_sweep());
        let names: Vec<_> = RESULTS.into_iter().chain(of_sweep).collect();
        let mut present = Vec::new();
        if names.iter().any(|name| out.join(name).exists()) {
            let (submission, _) = Submission::new(&order.submission, &order.inputs)?;
            let mut remote = Remote::new(&self.dial).await?;
            if let Ok(selection) =
                lockstep_jobs::Selection::find(&remote.status().await?, &submission.id)
            {
                present = fetch::results(&mut remote, &selection, None).await.unwrap_or_default();
            }
        }
        names.into_iter().try_for_each(|name| {
            let known = present.iter().find(|(other, _)| *other == name);
            outputs.check(
                &out.join(name),
                known.map_or(Content::Unknown, |(_, bytes)| Content::Known(bytes)),
            )
        })
    }
}

/// Returns the status in which all the jobs have ended. It outlasts a restart of the coordinator.
async fn wait(remote: &mut Remote, id: &str, report: &Report) -> Result<wire::Status> {
    let (mut printed, mut is_reachable) = (0, true);
    loop {
        let look = async {
            let status = remote.status().await?;
            let selection = lockstep_jobs::Selection::find(&status, id)?;
            report.progress(&selection)?;
            let job = selection.jobs[0];
            if !selection.is_sweep() && (job.epoch > printed + 1 || job.state().has_ended()) {
                for epoch in remote.epochs(id, printed).await? {
                    report.epoch(&epoch, job.epochs)?;
                    printed = epoch.epoch;
                }
            }
            let is_over = selection.jobs.iter().all(|job| job.state().has_ended());
            anyhow::Ok(is_over.then_some(status))
        };
        match look.await {
            Ok(Some(status)) => return Ok(status),
            Ok(None) => is_reachable = true,
            Err(error) if error.is::<Unreachable>() => {
                if std::mem::take(&mut is_reachable) {
                    terminal::note(&format!("{error:#}; still waiting"));
                }
            }
            Err(error) => return Err(error),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
