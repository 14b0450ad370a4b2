//! `lockstep coordinator`: serves a state folder and its jobs, until it is stopped.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_common::limits;
use lockstep_coordinator::{Ending, Jobs, Listeners, Notice, Options, StateFolder};
use lockstep_jobs::{MODEL, Settings, Submission, Ticket};
use lockstep_proto::{Address, published_token_path};
use signal_hook::consts::SIGABRT;
use tokio::time::timeout;
use tracing::{error, info, info_span, warn};

use crate::flags::{self, ComputeFlags, JobFlags};
use crate::output::terminal;
use crate::signals::StopSignals;

/// How soon it notices that its state folder is gone.
const FOLDER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Run jobs on whichever workers join, and serve the status and the dashboard
#[derive(Args)]
#[command(after_help = "It carries on with the jobs in its state folder. If there has never been \
    one and none is named, it trains `accurate`.\n\nExamples:\n  \
    lockstep coordinator --no-job\n  lockstep coordinator quick --listen 0.0.0.0:7420")]
pub struct Coordinator {
    #[command(flatten)]
    job: JobFlags,

    /// Start no job of its own, and wait for `lockstep submit`
    #[arg(long, env = "LOCKSTEP_NO_JOB", value_parser = clap::builder::BoolishValueParser::new())]
    no_job: bool,

    /// The recipe to train if none is named
    #[arg(
        long,
        env = "LOCKSTEP_DEFAULT_RECIPE",
        value_name = "RECIPE",
        default_value = "accurate"
    )]
    default_recipe: String,

    /// For workers and clients, over gRPC
    #[arg(long, env = "LOCKSTEP_LISTEN", value_name = "ADDR", default_value = flags::GRPC_ADDRESS)]
    listen: Address,

    /// For the dashboard, /status, /metrics and /predict
    #[arg(long, env = "LOCKSTEP_HTTP", value_name = "ADDR", default_value = flags::HTTP_ADDRESS)]
    http: Address,

    /// The folder for credentials, jobs and their data
    #[arg(long, env = "LOCKSTEP_STATE", value_name = "DIR", default_value = flags::STATE_FOLDER)]
    state: PathBuf,

    /// Start its own job once this many workers have joined
    #[arg(long, env = "LOCKSTEP_MIN_WORKERS", value_name = "N", default_value_t = 1, value_parser = flags::count(limits::WORKERS))]
    min_workers: usize,

    /// Show the status without the token even where the address is not loopback
    #[arg(long, env = "LOCKSTEP_OPEN_STATUS", value_parser = clap::builder::BoolishValueParser::new())]
    open_status: bool,

    /// Where to leave a copy of the token for workers [default: where this user's workers look]
    #[arg(long, env = "LOCKSTEP_PUBLISH_TOKEN", value_name = "FILE")]
    publish_token: Option<PathBuf>,

    #[command(flatten)]
    compute: ComputeFlags,
}

impl Coordinator {
    pub async fn run(self) -> Result<()> {
        let mut signals = StopSignals::catch()?;
        let state = Arc::new(StateFolder::open(&self.state)?);
        // On SIGABRT a byte is written to this file, which tells the next start of the crash.
        match state.abort_file() {
            Ok(file) => {
                signal_hook::low_level::pipe::register(SIGABRT, file)?;
                signal_hook::flag::register_conditional_default(SIGABRT, Arc::new(true.into()))?;
            }
            Err(error) => warn!("{error:#}"),
        }
        let listeners = Listeners::bind(resolve(&self.listen)?, Some(resolve(&self.http)?)).await?;
        self.store_own_job(&state).await?;

        let (grpc, http) = (listeners.grpc_address()?, listeners.http_address()?);
        let mut credentials = state.credentials()?;
        let usual_file = published_token_path(grpc.port()).filter(|_| self.publish_token.is_none());
        if let Some(file) = self.publish_token {
            credentials.publish(file)?;
        } else if let Some(Err(error)) = usual_file.clone().map(|file| credentials.publish(file)) {
            warn!("{error:#}; workers on this machine will need the token too");
        }

        let options = Options {
            kernels: self.compute.kernels(),
            memory_bytes: self.compute.memory_bytes(),
            listeners,
            open_status: self.open_status,
            credentials,
            shared_memory: self.compute.shared_memory(),
        };
        let (handle, mut notices) =
            lockstep_coordinator::start(Jobs::Stored(state.clone()), options).await?;
        http.inspect(|http| info!("listening for gRPC on {grpc} and for HTTP on {http}"));
        info!("`lockstep dashboard` prints a link that signs a browser in");
        let watched = state.clone();
        tokio::spawn(async move {
            let mut has_signal = false;
            while !has_signal && watched.check_exists().is_ok() {
                has_signal = timeout(FOLDER_CHECK_INTERVAL, signals.next()).await.is_ok();
            }
            handle.stop();
        });

        while let Some((ticket, notice)) = notices.recv().await {
            info_span!("job", id = %ticket.id).in_scope(|| log(&ticket, notice, &state));
        }
        usual_file.map(std::fs::remove_file);
        state.check_exists()
    }

    /// Stores the job that the command line names. Naming none must leave the jobs as they are,
    /// because Compose restarts the coordinator when a later command lacks the first one's `RECIPE=`.
    async fn store_own_job(&self, state: &StateFolder) -> Result<()> {
        let is_named = self.job.names_a_job();
        ensure!(!(is_named && self.no_job), "a job is named, and so is --no-job");
        if self.no_job {
            return Ok(());
        }
        let mut ticket = None;
        if is_named || state.is_new() {
            let (mut request, _) = self.job.load(&self.default_recipe, &[], None).await?;
            let (data, start) = request.pack();
            let own = Submission::new(&request.submission, &request.inputs)?.1.remove(0);
            [data].iter().chain(&start).try_for_each(|file| state.store(file))?;
            info!("job {} ({}): {} epoch(s)", own.id, own.name, own.epochs());
            ticket = Some(own);
        }
        let settings = Settings {
            spread: self.job.spread,
            min_workers: self.min_workers,
            workers_overlap: false,
            eval_every: self.job.eval_every,
        };
        state.name_at_start(ticket, settings, self.job.fresh)
    }
}

fn log(ticket: &Ticket, notice: Notice, state: &StateFolder) {
    match notice {
        Notice::Epoch(epoch) => {
            let line = terminal::epoch_line(&epoch, ticket.epochs());
            info!("{line}  longest stall {:.3} s", epoch.longest_stall_seconds)
        }
        Notice::Point { step, scores } => info!("step {step}  {}", terminal::accuracies(&scores)),
        Notice::Ended(Ending::Done { scores, fingerprint }) => {
            info!("done: {}, fingerprint {fingerprint}", terminal::accuracies(&scores));
            info!("model: {}", state.job_path(&ticket.id).join(MODEL).display());
            if ticket.is_named_at_start {
                let how = "`lockstep submit` another recipe, or this one with --set seed=1";
                info!("to train again, {how}");
            }
        }
        Notice::Ended(Ending::Failed(reason)) => error!("{reason}"),
        Notice::Ended(Ending::Stopped { saved_steps }) => {
            info!("stopped, with {saved_steps} step(s) saved")
        }
    }
}

fn resolve(address: &Address) -> Result<SocketAddr> {
    let cannot_resolve = || format!("cannot find the address of {address}");
    let mut found = address.to_string().to_socket_addrs().with_context(cannot_resolve)?;
    found.next().with_context(cannot_resolve)
}
