//! `lockstep submit`: sends jobs to a coordinator, and may wait for their results.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lockstep::client::{ClusterClient, JobRequest, Unreachable};
use lockstep_jobs::{MODEL, RESULTS, Selection, Submission};
use lockstep_proto::wire;
use serde_json::json;

use crate::flags::{Connection, JobFlags, SweepFlags};
use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal::{self, PROGRESS, note};
use crate::output::{report::Report, results, sweep};
use crate::signals::StopSignals;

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
    sweep: SweepFlags,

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
    connection: Connection,
}

impl Submit {
    pub async fn run(self) -> Result<ExitCode> {
        let report = Report::new(self.json);
        // Fails early if there is no coordinator. The connection is not kept, since it would lie
        // idle while the data is read.
        self.connection.client().await?;
        let (request, paths) =
            self.job.load("quick", &self.sweep.axes, Some(&self.connection)).await?;
        let outputs = Outputs::new(self.force.force, paths);
        if let Some(out) = &self.out {
            self.check_outputs(&outputs, out, &request).await?;
        }
        let (name, count) = (request.submission.name.clone(), request.submission.variants.len());
        let (address, token) = (&self.connection.coordinator, self.connection.token()?);
        let on_upload = || note("sending the inputs, which the coordinator lacks");
        let (mut client, id) = ClusterClient::submit(address, &token, request, on_upload).await?;
        let text = match self.sweep.is_sweep() {
            true => format!("sweep {id} is submitted, with {count} job(s)"),
            false => format!("job {id} is submitted"),
        };
        report.event("submitted", json!({"id": id}), &text)?;
        if !self.wait {
            let fetch = format!("lockstep fetch {id} --out DIR");
            note(&format!("`lockstep status` shows it; once it is done: {fetch}"));
            return Ok(ExitCode::SUCCESS);
        }

        let mut signals = StopSignals::catch()?;
        terminal::start_progress()?;
        let status = tokio::select! {
            status = wait(&mut client, &id, &report) => status,
            code = signals.next() => {
                PROGRESS.finish_and_clear();
                note(&format!("it goes on at the coordinator; to end it: lockstep cancel {id}"));
                return Ok(ExitCode::from(code));
            }
        };
        PROGRESS.finish_and_clear();

        let status = status?;
        let selection = Selection::find(&status, &id)?;
        let default_folder = || results::default_folder(&name, &id);
        let out = self.out.clone().or_else(|| selection.is_sweep().then(default_folder));
        let Some(out) = out.filter(|_| selection.best().is_ok()) else {
            return report.end(&selection, None).map(|()| ExitCode::SUCCESS);
        };
        let files = results::fetch(&mut client, &selection, None).await?;
        let saved = outputs.write_all_keeping_old(&out, &files);
        report.end(&selection, saved.is_ok().then(|| out.join(MODEL)).as_deref())?;
        match saved {
            Ok(()) => note(&results::listing(&files, &out)),
            // The user did not ask for the default folder, and a container may have no room for it.
            Err(error) if self.out.is_none() => note(&format!("{error:#}")),
            Err(error) => return Err(error),
        }
        Ok(ExitCode::SUCCESS)
    }

    /// An output file may exist already if it equals the result that the coordinator has.
    async fn check_outputs(
        &self,
        outputs: &Outputs,
        out: &Path,
        request: &JobRequest,
    ) -> Result<()> {
        let of_sweep = sweep::FILES.into_iter().filter(|_| self.sweep.is_sweep());
        let names: Vec<_> = RESULTS.into_iter().chain(of_sweep.map(|(name, _)| name)).collect();
        let mut stored = Vec::new();
        if names.iter().any(|name| out.join(name).exists()) {
            let (submission, _) = Submission::new(&request.submission, &request.inputs)?;
            let mut client = self.connection.client().await?;
            if let Ok(selection) = Selection::find(&client.status().await?, &submission.id) {
                stored = results::fetch(&mut client, &selection, None).await.unwrap_or_default();
            }
        }
        names.into_iter().try_for_each(|name| {
            let known = stored.iter().find(|(other, _)| *other == name);
            let content = known.map_or(Content::Unknown, |(_, bytes)| Content::Known(bytes));
            outputs.check(&out.join(name), content)
        })
    }
}

/// Polls until all the jobs have ended, even across a restart of the coordinator.
async fn wait(client: &mut ClusterClient, id: &str, report: &Report) -> Result<wire::Status> {
    let (mut printed, mut is_reachable) = (0, true);
    loop {
        let poll = async {
            let status = client.status().await?;
            let selection = Selection::find(&status, id)?;
            report.progress(&selection)?;
            let job = selection.jobs[0];
            if !selection.is_sweep() && (job.epoch > printed + 1 || job.state().has_ended()) {
                for epoch in client.epochs(id, printed).await? {
                    report.epoch(&epoch, job.epochs)?;
                    printed = epoch.epoch;
                }
            }
            anyhow::Ok(selection.has_ended().then_some(status))
        };
        match poll.await {
            Ok(Some(status)) => return Ok(status),
            Ok(None) => is_reachable = true,
            Err(error) if error.is::<Unreachable>() => {
                if std::mem::take(&mut is_reachable) {
                    note(&format!("{error:#}; still waiting"));
                }
            }
            Err(error) => return Err(error),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
