//! `lockstep train`: a coordinator in this process, and workers as its children.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use indicatif::{ProgressDrawTarget, ProgressStyle};
use lockstep_common::limits;
use lockstep_coordinator::{
    Credentials, Epoch, Handle, JobFolder, Listeners, Notice, Options, Scores, Settings, Spread,
};
use lockstep_proto::Token;
use serde_json::json;
use tokio::process::Command;
use tokio::sync::mpsc::Receiver;

use crate::children::Children;
use crate::flags::{self, Device, Engine};
use crate::job::JobFlags;
use crate::signals::StopSignals;
use crate::terminal::{self, PROGRESS};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Train on this machine, with a coordinator and local workers
#[derive(Args)]
#[command(after_help = "RECIPE defaults to `quick`. Ctrl-C saves a checkpoint, and the same \
    command resumes.\n\nExamples:\n  lockstep train\n  lockstep train accurate --workers 4\n  \
    lockstep train mine.toml --data ./fashion --set seed=1 --out runs/mine")]
pub struct Train {
    #[command(flatten)]
    job: JobFlags,

    /// [default: 2, or 1 on a GPU or where a step is too small to gain from splitting]
    #[arg(long, value_name = "N", value_parser = flags::count(limits::WORKERS))]
    workers: Option<usize>,

    /// For each worker [default: every core, or under `--spread all` an equal part of them]
    #[arg(long, value_name = "T", value_parser = flags::count(limits::THREADS))]
    threads: Option<usize>,

    /// What the workers compute on
    #[arg(long, env = "LOCKSTEP_DEVICE", default_value = "cpu")]
    device: Device,

    /// The folder for the model and the checkpoints [default: runs/RECIPE-JOB_ID]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Print a line of JSON for each epoch, and one at the end
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: Engine,
}

/// Prints what a job achieves.
struct Report {
    began: Instant,
    epochs: u64,
    model: PathBuf,
    json: bool,
}

impl Train {
    pub async fn run(self) -> Result<ExitCode> {
        let began = Instant::now();
        let (name, job) = self.job.source.load("quick")?;
        let signals = StopSignals::catch()?;
        let out = self
            .out
            .clone()
            .unwrap_or_else(|| Path::new("runs").join(format!("{name}-{}", job.id)));
        let folder = JobFolder::open(&out, &job, self.job.fresh)?;
        let cores = flags::cores();
        let splits = self.device == Device::Cpu && job.plan.is_worth_splitting();
        let workers = self.workers.unwrap_or(if splits { cores.min(2) } else { 1 });
        // Under `auto` one worker may get all the work, so it must be able to use every core.
        let spread = self.job.spread();
        let threads = self.threads.unwrap_or(match spread {
            Spread::Auto => cores,
            Spread::All => (cores / workers.min(job.plan.shards() as usize)).max(1),
        });
        let (plan, model) = (job.plan.clone(), folder.model());
        let widths: Vec<_> = plan.network.widths().iter().map(usize::to_string).collect();
        terminal::note(&format!(
            "training {name} (job {}): {} on {} images, with {workers} worker(s) of {threads} thread(s)",
            job.id,
            widths.join("-"),
            plan.samples
        ));

        let listeners = Listeners::bind((Ipv4Addr::LOCALHOST, 0).into(), None).await?;
        let (address, credentials) = (listeners.grpc_address()?, Credentials::generate()?);
        let token = credentials.token().clone();
        let kernels = self.engine.kernels();
        let settings = Settings {
            name,
            spread,
            min_workers: workers,
            workers_overlap: 2 * threads > cores,
            eval_every: self.job.eval_every,
            kernels,
        };
        let shared_memory = self.engine.shared_memory();
        let options =
            Options { settings, listeners, open_status: false, credentials, shared_memory };
        let (handle, notices) = lockstep_coordinator::start(job, folder, options).await?;
        let mut children = Children::default();
        for number in 1..=workers {
            children.spawn(self.worker_command(number, threads, address, &token)?)?;
        }

        PROGRESS.set_style(ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg:40}")?);
        PROGRESS.set_length(plan.steps());
        PROGRESS.set_draw_target(ProgressDrawTarget::stderr());
        let epochs = plan.epochs_in(plan.steps());
        let report = Report { began, epochs, model, json: self.json };
        let result =
            report.follow(&handle, notices, supervise(&handle, &mut children, signals)).await;
        PROGRESS.finish_and_clear();
        children.end().await;
        result
    }

    fn worker_command(
        &self,
        number: usize,
        threads: usize,
        address: SocketAddr,
        token: &Token,
    ) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["worker", "--exit-with-stdin", "--coordinator", &address.to_string()])
            .args(["--name", &format!("local-{number}"), "--threads", &threads.to_string()])
            .args(["--device", if self.device == Device::Cuda { "cuda" } else { "cpu" }])
            .env(flags::TOKEN_VARIABLE, token.reveal())
            .env("LOCKSTEP_LOG", "error")
            // Out of reach of Ctrl-C, so that they can still hand back a lease.
            .process_group(0);
        self.engine.pass_to(&mut command);
        Ok(command)
    }
}

impl Report {
    /// Reports until the job ends or `interruption` completes, and then stops the coordinator.
    /// Nothing here may wait for the coordinator, which may be waiting for its notices to be read.
    async fn follow(
        &self,
        handle: &Handle,
        mut notices: Receiver<Notice>,
        interruption: impl Future<Output = Result<ExitCode>>,
    ) -> Result<ExitCode> {
        let (mut interruption, mut ending, mut is_resumable) = (pin!(interruption), None, true);
        loop {
            let reason_to_stop = tokio::select! {
                notice = notices.recv() => match notice.context("the coordinator has ended")? {
                    Notice::Stopped { saved_steps } => {
                        if is_resumable {
                            let resumes = format!("the same command resumes after step {saved_steps}");
                            terminal::note(&format!("stopped; {resumes}"));
                        }
                        return ending.context("the coordinator has stopped by itself")?;
                    }
                    Notice::Epoch(epoch) => self.print_epoch(&epoch).err().map(Err),
                    Notice::Point { step, scores } => self.print_point(step, &scores).err().map(Err),
                    Notice::Done { scores, fingerprint } => {
                        is_resumable = false;
                        Some(self.print_result(&scores, &fingerprint).map(|()| ExitCode::SUCCESS))
                    }
                    Notice::Declined => Some(Err(anyhow!("no worker has room for the job"))),
                    Notice::Failed(reason) => {
                        is_resumable = false;
                        Some(Err(anyhow!(reason)))
                    }
                },
                reason = &mut interruption, if ending.is_none() => Some(reason),
            };
            if ending.is_none() && reason_to_stop.is_some() {
                ending = reason_to_stop;
                handle.stop();
            }
        }
    }

    fn print_epoch(&self, epoch: &Epoch) -> Result<()> {
        let mut fields = json!(epoch);
        fields["event"] = "epoch".into();
        let line = terminal::epoch_line(epoch, self.epochs);
        terminal::print(&if self.json { fields.to_string() } else { line })
    }

    fn print_point(&self, step: u64, scores: &Scores) -> Result<()> {
        let mut fields = json!(scores);
        (fields["event"], fields["step"]) = ("eval".into(), step.into());
        let line = format!("step {step}  {}", terminal::accuracies(scores));
        terminal::print(&if self.json { fields.to_string() } else { line })
    }

    fn print_result(&self, scores: &Scores, fingerprint: &str) -> Result<()> {
        let (model, seconds) = (self.model.display(), self.began.elapsed().as_secs_f64());
        let mut fields = json!(scores);
        fields["event"] = "done".into();
        fields["fingerprint"] = fingerprint.into();
        fields["model"] = model.to_string().into();
        fields["seconds"] = seconds.into();
        let accuracies = terminal::accuracies(scores);
        let lines = format!(
            "done in {seconds:.1} s: {accuracies}, fingerprint {fingerprint}\nmodel: {model}"
        );
        terminal::print(&if self.json { fields.to_string() } else { lines })
    }
}

/// Shows the progress, and returns once a signal or the workers' end keeps the job from going on.
async fn supervise(
    handle: &Handle,
    children: &mut Children,
    mut signals: StopSignals,
) -> Result<ExitCode> {
    let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
    loop {
        tokio::select! {
            code = signals.next() => return Ok(ExitCode::from(code)),
            Some(exit) = children.next_exit() => {
                let (exit, status) = (exit?, handle.status().await.unwrap_or_default());
                let has_begun = status.jobs.iter().any(|job| job.state != "waiting" || job.step > 0);
                if status.jobs.iter().any(|job| job.step < job.steps) {
                    ensure!(!children.is_empty(), "the last worker has ended ({exit})");
                    // The job can do without a worker, but it would not start without it.
                    ensure!(has_begun, "a worker ended before the job began ({exit})");
                }
            }
            _ = ticks.tick(), if !PROGRESS.is_hidden() => {
                for job in handle.status().await.unwrap_or_default().jobs {
                    PROGRESS.set_position(job.step);
                    PROGRESS.set_message(crate::status::pace(&job).unwrap_or(job.reason));
                }
            }
        }
    }
}
