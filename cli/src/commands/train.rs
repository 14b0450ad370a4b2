//! `lockstep train`: runs a coordinator in this process, and workers as its children.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use lockstep::client::JobRequest;
use lockstep::local::{self, ClusterSize, LocalCoordinator, Outcome};
use lockstep_common::limits;
use lockstep_coordinator::{Ending, Handle, JobFolder, Notice};
use lockstep_jobs::{LATEST, MODEL, RESULTS, Selection, Submission, Ticket};
use lockstep_proto::{JobState, wire::JobStatus};

use crate::flags::{self, ComputeFlags, Connection, JobFlags, SweepFlags};
use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal::{self, PROGRESS};
use crate::output::{report::Report, results, sweep};
use crate::{local_workers::LocalWorkers, signals::StopSignals};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Train on this machine, with a coordinator and local workers
#[derive(Args)]
#[command(after_help = "RECIPE defaults to `quick`. Ctrl-C saves a checkpoint, and the same \
    command resumes.\n\nExamples:\n  lockstep train\n  lockstep train accurate --workers 4\n  \
    lockstep train mine.toml --data ./fashion --set seed=1 --out runs/mine\n  \
    lockstep train --sweep learning_rate=0.002,0.006 --sweep 'hidden=[100],[200,50]'")]
pub struct Train {
    #[command(flatten)]
    job: JobFlags,

    #[command(flatten)]
    sweep: SweepFlags,

    /// [default: 2, or 1 where a step is too small to gain from splitting; for a sweep or under `--spread N`, up to one per core]
    #[arg(long, value_name = "N", value_parser = flags::count(limits::WORKERS))]
    workers: Option<usize>,

    /// For each worker [default: every core, or for a sweep and under `--spread all` or N an equal part of them]
    #[arg(long, value_name = "T", value_parser = flags::count(limits::THREADS))]
    threads: Option<usize>,

    /// The folder for the results and the checkpoints. A sweep's jobs each get one inside it [default: runs/RECIPE-JOB_ID]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Print a line of JSON for each epoch, and one at the end
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: ComputeFlags,

    #[command(flatten, next_help_heading = flags::JOB_ID_HEADING)]
    connection: Connection,
}

impl Train {
    pub async fn run(self) -> Result<ExitCode> {
        let report = Report::new(self.json);
        let (JobRequest { submission, inputs, .. }, paths) =
            self.job.load("quick", &self.sweep.axes, Some(&self.connection)).await?;
        let (submission, tickets) = Submission::new(&submission, &inputs)?;
        let signals = StopSignals::catch()?;
        let (name, id) = (&tickets[0].name, &submission.id);
        let out = self.out.clone().unwrap_or_else(|| results::default_folder(name, id));
        let plan = tickets[0].job(&inputs)?.plan;
        let memory = self.compute.memory_bytes();
        let size = ClusterSize::choose(&plan, &tickets, self.workers, self.threads, memory)?;
        let ClusterSize { workers, threads, coordinator_bytes: memory } = size;
        self.check_outputs(&out, &tickets, &paths)?;
        let what = match self.sweep.is_sweep() {
            true => format!("(sweep {id}): {} job(s)", tickets.len()),
            false => format!("(job {id}): {}", plan.network),
        };
        let cluster = format!("{workers} worker(s) of {threads} thread(s)");
        let heading = format!("training {name} {what} on {} images, with {cluster}", plan.samples);

        let open = |mut ticket: Ticket| {
            ticket.settings.min_workers = if self.sweep.is_sweep() { 1 } else { workers };
            ticket.settings.workers_overlap = 2 * threads > local::cores();
            let path = self.folder(&out, &ticket.id);
            let is_forced = self.force.force && !JobFolder::belongs_to(&path, &ticket.id)?;
            let folder = JobFolder::open(&path, &ticket, self.job.fresh || is_forced)?;
            Ok((ticket, folder))
        };
        let jobs = tickets.into_iter().map(open).collect::<Result<_>>()?;
        terminal::note(&heading);
        let (kernels, shared) = (self.compute.kernels(), self.compute.shared_memory());
        let local =
            LocalCoordinator::start(inputs, submission, jobs, kernels, memory, shared).await?;
        let mut children = LocalWorkers::start(&local, &size, &self.compute, &[])?;

        terminal::start_progress()?;
        let handle = local.handle.clone();
        let supervision = self.supervise(&handle, &mut children, signals, &report);
        let outcome =
            local.follow(|ticket, notice| self.print(&report, ticket, notice), supervision).await;
        PROGRESS.finish_and_clear();
        children.end().await;
        let status = match outcome? {
            Outcome::Ended(status) => status,
            Outcome::Interrupted(code) => return Ok(code),
        };

        let selection = Selection::find(&status, LATEST)?;
        let model = selection.best().ok().map(|best| self.folder(&out, &best.id).join(MODEL));
        report.end(&selection, model.as_deref())?;
        if selection.is_sweep() {
            let files = sweep::files(&selection)?;
            Outputs::new(self.force.force, paths).write_all_keeping_old(&out, &files)?;
            terminal::note(&results::listing(&files, &out));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// `--fresh` counts as `--force` here, since it moves the old files aside.
    fn check_outputs(&self, out: &Path, tickets: &[Ticket], inputs: &[PathBuf]) -> Result<()> {
        let outputs = Outputs::new(self.force.force || self.job.fresh, inputs);
        for ticket in tickets {
            let folder = self.folder(out, &ticket.id);
            if !folder.is_dir() || JobFolder::belongs_to(&folder, &ticket.id)? {
                continue;
            }
            for path in RESULTS.map(|name| folder.join(name)) {
                match JobFolder::is_used(&folder)? {
                    true => outputs.check_not_input(&path)?,
                    false => outputs.check(&path, Content::Unknown)?,
                }
            }
        }
        for (name, start) in sweep::FILES.into_iter().filter(|_| self.sweep.is_sweep()) {
            outputs.check(&out.join(name), Content::StartsWith(start))?;
        }
        Ok(())
    }

    fn folder(&self, out: &Path, job: &str) -> PathBuf {
        if self.sweep.is_sweep() { out.join(job) } else { out.to_owned() }
    }

    fn print(&self, report: &Report, ticket: &Ticket, notice: &Notice) -> Result<()> {
        match notice {
            Notice::Ended(Ending::Stopped { saved_steps }) => {
                let resumes = format!("the same command resumes after step {saved_steps}");
                terminal::note(&format!("job {} is stopped; {resumes}", ticket.id));
                Ok(())
            }
            _ if self.sweep.is_sweep() => Ok(()),
            Notice::Epoch(epoch) => report.epoch(epoch, ticket.epochs()),
            Notice::Point { step, scores } => report.evaluation(*step, scores),
            _ => Ok(()),
        }
    }

    /// Shows the progress. Returns when a signal comes, or when too many workers have exited.
    async fn supervise(
        &self,
        handle: &Handle,
        children: &mut LocalWorkers,
        mut signals: StopSignals,
        report: &Report,
    ) -> Result<ExitCode> {
        let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
        loop {
            tokio::select! {
                code = signals.next() => return Ok(ExitCode::from(code)),
                Some(exit) = children.next_exit() => {
                    check_worker_exit(exit?, children, &handle.status().await?.jobs)?;
                }
                _ = ticks.tick(), if self.sweep.is_sweep() || !PROGRESS.is_hidden() => {
                    report.progress(&Selection::find(&handle.status().await?, LATEST)?)?;
                }
            }
        }
    }
}

/// A job that has begun can do without a worker, but it starts only with all of them.
fn check_worker_exit(exit: ExitStatus, children: &LocalWorkers, jobs: &[JobStatus]) -> Result<()> {
    if jobs.iter().any(|job| job.step < job.steps && !job.state().has_ended()) {
        ensure!(!children.is_empty(), "the last worker has ended ({exit})");
        let has_begun = jobs.iter().any(|job| job.state() != JobState::Waiting || job.step > 0);
        ensure!(has_begun, "a worker ended before the job began ({exit})");
    }
    Ok(())
}
