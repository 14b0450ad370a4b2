//! `lockstep status`

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use indicatif::{HumanCount, HumanDuration};
use lockstep_proto::wire::{self, JobStatus, StepSeconds, WorkerStatus};

use crate::flags::Dial;
use crate::remote::Remote;
use crate::terminal::{self, one_line, percent};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";
/// So that it fits a screen. Running jobs are always shown.
const JOBS_LISTED: usize = 10;
const EVENTS_LISTED: usize = 5;

/// Show what the jobs and the workers are doing
#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep status --watch\n  \
    lockstep status --json | jq '.jobs[0].test_accuracy'")]
pub struct Status {
    #[command(flatten)]
    dial: Dial,

    /// Keep it up to date, until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// List every job and event, not only the latest
    #[arg(long)]
    all: bool,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let mut remote = Remote::for_status(&self.dial).await?;
        let mut answer = Ok(remote.status().await?);
        loop {
            if self.watch && !self.json && std::io::stdout().is_terminal() {
                std::io::stdout().write_all(CLEAR_SCREEN)?;
                std::io::stdout().flush()?;
            }
            match answer {
                Ok(status) if self.json => terminal::print(&serde_json::to_string(&status)?)?,
                Ok(status) => terminal::print(&render(&status, self.all))?,
                // The coordinator may be restarting.
                Err(error) => terminal::note(&format!("{error:#}")),
            }
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
            answer = remote.status().await;
            // The token may have changed, or the coordinator.
            if answer.is_err() {
                remote = Remote::for_status(&self.dial).await.unwrap_or(remote);
            }
        }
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

fn render(status: &wire::Status, all: bool) -> String {
    let (running, others): (Vec<_>, Vec<_>) =
        status.jobs.iter().partition(|job| job.state == "running");
    let mut parts: Vec<_> = running.into_iter().map(job_lines).collect();
    if !others.is_empty() {
        let listed = if all { others.len() } else { others.len().min(JOBS_LISTED) };
        let header = ["JOB", "NAME", "STATE", "EPOCH", "VALIDATION", "TEST", "FINGERPRINT"];
        let rows = others[..listed].iter().map(|job| job_row(job));
        let table = terminal::table([header.map(String::from)].into_iter().chain(rows));
        parts.push(match others.len() - listed {
            0 => table,
            more => format!("{table}\nand {more} more, which --all lists"),
        });
    } else if parts.is_empty() {
        parts.push("no jobs; `lockstep submit quick` starts one".to_owned());
    }

    let header =
        ["WORKER", "STATE", "JOB", "SHARDS", "SAMPLES", "SAMPLES/S", "THREADS", "TRANSPORT", ""];
    let rows = [header.map(String::from)].into_iter().chain(status.workers.iter().map(worker_row));
    parts.push(if status.workers.is_empty() {
        "no workers".to_owned()
    } else {
        terminal::table(rows)
    });

    let events = status.events.iter().rev().take(if all { usize::MAX } else { EVENTS_LISTED });
    let events = events.map(|event| {
        let age = Duration::try_from_secs_f64(event.seconds_ago).unwrap_or_default();
        [format!("{} ago", HumanDuration(age)), event.to_string()]
    });
    parts.extend((!status.events.is_empty()).then(|| terminal::table(events)));
    parts.join("\n\n")
}

/// Its recipe's name, and what sets it apart in its latest sweep.
pub fn title(job: &JobStatus) -> String {
    let settings = job.sweeps.last().into_iter().flat_map(|point| &point.settings);
    settings.fold(job.name.clone(), |title, setting| format!("{title} {setting}"))
}

fn job_row(job: &JobStatus) -> [String; 7] {
    [
        job.id.clone(),
        title(job),
        job.state.clone(),
        format!("{}/{}", if job.step == 0 { 0 } else { job.epoch }, job.epochs),
        job.validation_accuracy.map(percent).unwrap_or_default(),
        job.test_accuracy.map(percent).unwrap_or_default(),
        job.fingerprint.clone().unwrap_or_else(|| match &*job.reason {
            "" => String::new(),
            reason => format!("({reason})"),
        }),
    ]
}

fn job_lines(job: &JobStatus) -> String {
    let JobStatus { id, state, reason, epoch, epochs, step, steps, .. } = job;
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
        format!("job {id} ({}): {state}{reason}", title(job)),
        join(&[Some(format!("epoch {epoch} of {epochs}, step {step} of {steps}")), pace(job)]),
        join(&[
            job.loss.map(|loss| format!("loss {loss:.4}")),
            job.validation_accuracy.map(|share| format!("validation {}", percent(share))),
            job.test_accuracy.map(|share| format!("test accuracy {}", percent(share))),
        ]),
        job.step_seconds.map(step_parts).unwrap_or_default(),
    ];
    let lines = lines.iter().filter(|line| !line.is_empty()).map(|line| one_line(line));
    lines.collect::<Vec<_>>().join("\n  ")
}

fn worker_row(worker: &WorkerStatus) -> [String; 9] {
    let runs = worker.shards.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    [
        worker.name.clone(),
        worker.state.clone(),
        worker.job.clone(),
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
