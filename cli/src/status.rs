//! `lockstep status`

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use indicatif::{HumanCount, HumanDuration};
use lockstep_proto::wire::{self, JobStatus, StepSeconds, WorkerStatus};
use lockstep_proto::{TokenSource, WrongCertificate, connect, describe};

use crate::flags::Dial;
use crate::terminal::{self, one_line, percent};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";

/// Show what the job and each worker are doing
#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    dial: Dial,

    /// Keep it up to date, until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let mut answer = Ok(self.ask().await?);
        loop {
            if self.watch && !self.json && std::io::stdout().is_terminal() {
                std::io::stdout().write_all(CLEAR_SCREEN)?;
                std::io::stdout().flush()?;
            }
            match answer {
                Ok(status) if self.json => terminal::print(&serde_json::to_string(&status)?)?,
                Ok(status) => terminal::print(&render(&status))?,
                // The coordinator may be restarting.
                Err(error) => terminal::note(&format!("{error:#}")),
            }
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
            answer = self.ask().await;
        }
    }

    async fn ask(&self) -> Result<wire::Status> {
        let (address, source) = (&self.dial.coordinator, self.dial.token()?);
        let mut client = match connect(address, source.load(address)?.as_ref()).await {
            // The user named no token, and the one found was for another coordinator on this port.
            Err(error)
                if error.is::<WrongCertificate>() && matches!(source, TokenSource::Published) =>
            {
                connect(address, None).await?
            }
            client => client?,
        };
        let answer = tokio::time::timeout(TIMEOUT, client.get_status(wire::StatusRequest {})).await;
        let answer =
            answer.ok().with_context(|| format!("the coordinator at {address} does not answer"))?;
        Ok(answer.map_err(|status| anyhow!("{address}: {}", describe(&status)))?.into_inner())
    }
}

/// How fast a running job goes.
pub fn pace(job: &JobStatus) -> Option<String> {
    let left = Duration::try_from_secs_f64(job.seconds_left?).ok()?;
    Some(format!(
        "{} samples/s, {} left",
        HumanCount(job.samples_per_second? as u64),
        HumanDuration(left)
    ))
}

fn render(status: &wire::Status) -> String {
    let header = ["WORKER", "STATE", "SHARDS", "SAMPLES", "SAMPLES/S", "THREADS", "TRANSPORT", ""];
    let rows = [header.map(String::from)].into_iter().chain(status.workers.iter().map(worker_row));
    let workers =
        if status.workers.is_empty() { "no workers".to_owned() } else { terminal::table(rows) };
    status.jobs.iter().map(job_lines).chain([workers]).collect::<Vec<_>>().join("\n\n")
}

fn job_lines(job: &JobStatus) -> String {
    let JobStatus { id, name, state, reason, epoch, epochs, step, steps, .. } = job;
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let join =
        |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    let step_parts = |StepSeconds { compute, transfer, update, waiting }| {
        let [compute, transfer, update, waiting] =
            [compute, transfer, update, waiting].map(|s| s * 1e3);
        format!(
            "a step: compute {compute:.2} ms, transfer {transfer:.2} ms, update {update:.2} ms, \
             waiting {waiting:.2} ms"
        )
    };
    let lines = [
        format!("job {id} ({name}): {state}{reason}"),
        join(&[Some(format!("epoch {epoch} of {epochs}, step {step} of {steps}")), pace(job)]),
        join(&[
            job.loss.map(|loss| format!("loss {loss:.4}")),
            job.validation_accuracy.map(|share| format!("validation {}", percent(share))),
            job.test_accuracy.map(|share| format!("test accuracy {}", percent(share))),
            job.fingerprint.as_ref().map(|fingerprint| format!("fingerprint {fingerprint}")),
        ]),
        job.step_seconds.map(step_parts).unwrap_or_default(),
    ];
    let lines = lines.iter().filter(|line| !line.is_empty()).map(|line| one_line(line));
    lines.collect::<Vec<_>>().join("\n  ")
}

fn worker_row(worker: &WorkerStatus) -> [String; 8] {
    let runs = worker.shards.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    [
        worker.name.clone(),
        worker.state.clone(),
        runs.collect::<Vec<_>>().join(","),
        HumanCount(worker.samples).to_string(),
        worker
            .samples_per_second
            .map(|rate| HumanCount(rate as u64).to_string())
            .unwrap_or_default(),
        worker.threads.to_string(),
        worker.transport.clone(),
        worker.reason.clone(),
    ]
}
