//! `lockstep train`: a coordinator in this process, and workers as its children.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use lockstep::local::{Ending, Local, coordinator_memory};
use lockstep_common::{Plan, limits};
use lockstep_coordinator::{Handle, JobFolder, Notice};
use lockstep_jobs::LATEST;
use lockstep_jobs::{MODEL, RESULTS, Spread, Submission, Ticket};
use lockstep_proto::wire;
use tokio::process::Command;

use crate::children::Children;
use crate::fetch;
use crate::flags::{self, Dial, Engine};
use crate::job::{JobFlags, Order};
use crate::outputs::{Content, Force, Outputs};
use crate::report::Report;
use crate::signals::StopSignals;
use crate::sweep::{self, Grid};
use crate::terminal::{self, PROGRESS};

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
    grid: Grid,

    /// [default: 2, or 1 where a step is too small to gain from splitting; for a sweep, one per core]
    #[arg(long, value_name = "N", value_parser = flags::count(limits::WORKERS))]
    workers: Option<usize>,

    /// For each worker [default: every core, or for a sweep and under `--spread all` an equal part of them]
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
    engine: Engine,

    #[command(flatten, next_help_heading = flags::FOR_A_JOB_ID)]
    dial: Dial,
}

impl Train {
    pub async fn run(self) -> Result<ExitCode> {
        let report = Report::new(self.json);
        let Order { submission, inputs, paths, .. } =
            self.job.load("quick", &self.grid, Some(&self.dial)).await?;
        let (submission, tickets) = Submission::new(&submission, &inputs)?;
        let signals = StopSignals::catch()?;
        let (name, id) = (&tickets[0].name, &submission.id);
        let out = self.out.clone().unwrap_or_else(|| default_folder(name, id));
        let plan = tickets[0].job(&inputs)?.plan;
        let (workers, threads, memory_bytes) = self.cluster_size(&plan, &tickets)?;
        self.check_outputs(&out, &tickets, &paths)?;
        let widths: Vec<_> = plan.network.widths().iter().map(usize::to_string).collect();
        let what = match self.grid.is_sweep() {
            true => format!("(sweep {id}): {} job(s)", tickets.len()),
            false => format!("(job {id}): {}", widths.join("-")),
        };
        let heading = format!(
            "training {name} {what} on {} images, with {workers} worker(s) of {threads} thread(s)",
            plan.samples
        );

        let open = |mut ticket: Ticket| {
            ticket.settings.min_workers = if self.grid.is_sweep() { 1 } else { workers };
            ticket.settings.workers_overlap = 2 * threads > flags::cores();
            let path = self.folder(&out, &ticket.id);
            let is_forced = self.force.force && !JobFolder::belongs_to(&path, &ticket.id)?;
            let folder = JobFolder::open(&path, &ticket, self.job.fresh || is_forced)?;
            Ok((ticket, folder))
        };
        let jobs = tickets.into_iter().map(open).collect::<Result<_>>()?;
        terminal::note(&heading);
        let (kernels, shared_memory) = (self.engine.kernels(), self.engine.shared_memory());
        let local =
            Local::start(inputs, submission, jobs, kernels, memory_bytes, shared_memory).await?;
        let mut children = Children::default();
        for number in 1..=workers {
            children.spawn(self.worker_command(number, threads, &local)?)?;
        }

        terminal::start_progress()?;
        let handle = local.handle.clone();
        let supervision = self.supervise(&handle, &mut children, signals, &report);
        let ending =
            local.follow(|ticket, notice| self.print(&report, ticket, notice), supervision).await;
        PROGRESS.finish_and_clear();
        children.end().await;
        match ending? {
            Ending::Interrupted(code) => Ok(code),
            Ending::Over(status) => self
                .finish(&report, &status, &out, &Outputs::new(self.force.force, paths))
                .map(|()| ExitCode::SUCCESS),
        }
    }

    /// The number of workers, the threads of each, and the memory that they leave the coordinator.
    fn cluster_size(&self, plan: &Plan, tickets: &[Ticket]) -> Result<(usize, usize, u64)> {
        let (cores, jobs) = (flags::cores(), tickets.len());
        // Under `auto` one worker may get all of a job, so it must be able to use that job's cores.
        let at_once = match self.job.spread() {
            Spread::Auto => jobs,
            Spread::All => jobs * plan.shards() as usize,
        };
        let memory_bytes = self.engine.memory_bytes();
        let memory =
            |workers: usize| coordinator_memory(tickets, workers.min(at_once), memory_bytes);
        let most = match jobs {
            1 if lockstep_coordinator::is_worth_splitting(plan) => cores.min(2),
            _ => cores.min(jobs),
        };
        let fitting = || (1..=most).rfind(|&workers| memory(workers).is_ok()).unwrap_or(1);
        let workers = self.workers.unwrap_or_else(fitting);
        Ok((
            workers,
            self.threads.unwrap_or((cores / workers.min(at_once)).max(1)),
            memory(workers)?,
        ))
    }

    /// A job's folder moves what is in its way aside, so `--fresh` allows as much as `--force`.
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
        for (name, start) in sweep::FILES.into_iter().filter(|_| self.grid.is_sweep()) {
            outputs.check(&out.join(name), Content::StartsWith(start))?;
        }
        Ok(())
    }

    fn folder(&self, out: &Path, job: &str) -> PathBuf {
        if self.grid.is_sweep() { out.join(job) } else { out.to_owned() }
    }

    fn print(&self, report: &Report, ticket: &Ticket, notice: &Notice) -> Result<()> {
        match notice {
            Notice::Ended(lockstep_coordinator::Ending::Stopped { saved_steps }) => {
                let resumes = format!("the same command resumes after step {saved_steps}");
                terminal::note(&format!("job {} is stopped; {resumes}", ticket.id));
                Ok(())
            }
            _ if self.grid.is_sweep() => Ok(()),
            Notice::Epoch(epoch) => report.epoch(epoch, ticket.epochs()),
            Notice::Point { step, scores } => report.point(*step, scores),
            _ => Ok(()),
        }
    }

    fn finish(
        &self,
        report: &Report,
        status: &wire::Status,
        out: &Path,
        outputs: &Outputs,
    ) -> Result<()> {
        let selection = lockstep_jobs::Selection::find(&status, LATEST)?;
        let model = selection.best().ok().map(|best| self.folder(out, &best.id).join(MODEL));
        report.end(&selection, model.as_deref())?;
        if selection.is_sweep() {
            let files = sweep::files(&selection)?;
            outputs.write_all_keeping_old(out, &files)?;
            terminal::note(&fetch::listing(&files, out));
        }
        Ok(())
    }

    /// Shows the progress, and returns once a signal or the workers' end keeps the jobs from going on.
    async fn supervise(
        &self,
        handle: &Handle,
        children: &mut Children,
        mut signals: StopSignals,
        report: &Report,
    ) -> Result<ExitCode> {
        let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
        loop {
            tokio::select! {
                code = signals.next() => return Ok(ExitCode::from(code)),
                Some(exit) = children.next_exit() => {
                    let (exit, status) = (exit?, handle.status().await?);
                    let has_begun = status.jobs.iter().any(|job| job.state != "waiting" || job.step > 0);
                    if status.jobs.iter().any(|job| job.step < job.steps && !job.state().has_ended()) {
                        ensure!(!children.is_empty(), "the last worker has ended ({exit})");
                        // The job can do without a worker, but it would not start without it.
                        ensure!(has_begun, "a worker ended before the job began ({exit})");
                    }
                }
                _ = ticks.tick(), if self.grid.is_sweep() || !PROGRESS.is_hidden() => {
                    report.progress(&lockstep_jobs::Selection::find(&handle.status().await?, LATEST)?)?;
                }
            }
        }
    }

    fn worker_command(&self, number: usize, threads: usize, local: &Local) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["worker", "--exit-with-stdin", "--coordinator", &local.address.to_string()])
            .args(["--name", &format!("local-{number}"), "--threads", &threads.to_string()])
            .env(flags::TOKEN_VARIABLE, local.token.reveal())
            .env("LOCKSTEP_LOG", "error")
            // Out of reach of Ctrl-C, so that they can still hand back a lease.
            .process_group(0);
        self.engine.pass_to(&mut command);
        Ok(command)
    }
}

pub fn default_folder(name: &str, id: &str) -> PathBuf {
    Path::new("runs").join(format!("{name}-{id}"))
}
