//! `lockstep coordinator`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lockstep_common::limits;
use lockstep_coordinator::{Jobs, Listeners, Notice, Options, StateFolder};
use lockstep_jobs::{MODEL, Settings, Submission, Ticket};
use lockstep_proto::{Address, published_token_path};
use signal_hook::consts::SIGABRT;
use tracing::{error, info, info_span, warn};

use crate::flags::{self, Engine};
use crate::job::{JobFlags, Source};
use crate::signals::StopSignals;
use crate::sweep::Grid;
use crate::terminal;

/// How soon it notices that its state folder is gone.
const FOLDER_CHECK: Duration = Duration::from_secs(1);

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
    engine: Engine,
}

impl Coordinator {
    pub async fn run(self) -> Result<()> {
        let mut signals = StopSignals::catch()?;
        let state = Arc::new(StateFolder::open(&self.state)?);
        match state.abort_file() {
            Ok(file) => {
                signal_hook::low_level::pipe::register(SIGABRT, file)?;
                signal_hook::flag::register_conditional_default(SIGABRT, Arc::new(true.into()))?;
            }
            Err(error) => warn!("{error:#}"),
        }
        let listeners = Listeners::bind(resolve(&self.listen)?, Some(resolve(&self.http)?)).await?;
        self.file_own_job(&state).await?;

        let (grpc, http) = (listeners.grpc_address()?, listeners.http_address()?);
        let mut credentials = state.credentials()?;
        let own_token_file =
            published_token_path(grpc.port()).filter(|_| self.publish_token.is_none());
        if let Some(file) = self.publish_token {
            credentials.publish(file)?;
        } else if let Some(Err(error)) =
            own_token_file.clone().map(|file| credentials.publish(file))
        {
            warn!("{error:#}; workers on this machine will need the token too");
        }

        let (kernels, shared_memory) = (self.engine.kernels(), self.engine.shared_memory());
        let options = Options {
            kernels,
            memory_bytes: self.engine.memory_bytes(),
            listeners,
            open_status: self.open_status,
            credentials,
            shared_memory,
        };
        let jobs = state.job_path("");
        let (handle, mut news) =
            lockstep_coordinator::start(Jobs::Stored(state.clone()), options).await?;
        http.inspect(|http| info!("listening for gRPC on {grpc} and for HTTP on {http}"));
        info!("`lockstep dashboard` prints a link that signs a browser in");
        let watched = state.clone();
        tokio::spawn(async move {
            while watched.check_exists().is_ok()
                && tokio::time::timeout(FOLDER_CHECK, signals.next()).await.is_err()
            {}
            handle.stop();
        });

        while let Some((ticket, notice)) = news.recv().await {
            info_span!("job", id = %ticket.id).in_scope(|| log(&ticket, notice, &jobs));
        }
        own_token_file.map(std::fs::remove_file);
        state.check_exists()
    }

    /// Compose restarts a coordinator whose variables have changed, as when a scaling command lacks
    /// the `RECIPE=` that the first one had. So naming no job must leave the jobs as they are.
    async fn file_own_job(&self, state: &StateFolder) -> Result<()> {
        let is_named = self.job.source != Source::default();
        ensure!(!(is_named && self.no_job), "a job is named, and so is --no-job");
        if self.no_job {
            return Ok(());
        }
        let mut ticket = None;
        if is_named || state.is_new() {
            let mut order = self.job.load("accurate", &Grid::default(), None).await?;
            let (data, start) = order.pack();
            ticket = Submission::new(&order.submission, &order.inputs)?.1.pop();
            [data].iter().chain(&start).try_for_each(|file| state.store(file))?;
        }
        if let Some(ticket) = &ticket {
            info!("job {} ({}): {} epoch(s)", ticket.id, ticket.name, ticket.epochs());
        }
        let settings = Settings {
            spread: self.job.spread(),
            min_workers: self.min_workers,
            workers_overlap: false,
            eval_every: self.job.eval_every,
        };
        state.name_at_start(ticket, settings, self.job.fresh)
    }
}

fn log(ticket: &Ticket, notice: Notice, jobs: &Path) {
    match notice {
        Notice::Epoch(epoch) => info!(
            "{}  longest stall {:.3} s",
            terminal::epoch_line(&epoch, ticket.epochs()),
            epoch.longest_stall_seconds
        ),
        Notice::Point { step, scores } => info!("step {step}  {}", terminal::accuracies(&scores)),
        Notice::Ended(lockstep_coordinator::Ending::Done { scores, fingerprint }) => {
            info!("done: {}, fingerprint {fingerprint}", terminal::accuracies(&scores));
            info!("model: {}", jobs.join(&ticket.id).join(MODEL).display());
            if ticket.is_named_at_start {
                info!(
                    "to train again, `lockstep submit` another recipe, or this one with --set seed=1"
                );
            }
        }
        Notice::Ended(lockstep_coordinator::Ending::Failed(reason)) => error!("{reason}"),
        Notice::Ended(lockstep_coordinator::Ending::Stopped { saved_steps }) => {
            info!("stopped, with {saved_steps} step(s) saved")
        }
    }
}

fn resolve(address: &Address) -> Result<SocketAddr> {
    let cannot_resolve = || format!("cannot find the address of {address}");
    address
        .to_string()
        .to_socket_addrs()
        .with_context(cannot_resolve)?
        .next()
        .with_context(cannot_resolve)
}
