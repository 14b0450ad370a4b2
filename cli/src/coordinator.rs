//! `lockstep coordinator`

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use lockstep_common::files::{self, Access};
use lockstep_common::limits;
use lockstep_coordinator::{Listeners, Notice, Options, Settings, StateFolder};
use lockstep_proto::{Address, published_token_path};
use tracing::{error, info, warn};

use crate::flags::{self, Engine};
use crate::job::{JobFlags, Source};
use crate::signals::StopSignals;
use crate::terminal;

/// In the state folder. The name carries the format's version.
const LAST_JOB: &str = "last-job.v1.json";

/// Run a job on whichever workers join, and answer status requests
#[derive(Args)]
#[command(after_help = "If no job is named, it carries on with the state folder's last one, \
    or else trains `accurate`.\n\nExample:\n  lockstep coordinator quick --listen 0.0.0.0:7420")]
pub struct Coordinator {
    #[command(flatten)]
    job: JobFlags,

    /// For workers and clients, over gRPC
    #[arg(long, env = "LOCKSTEP_LISTEN", value_name = "ADDR", default_value = flags::GRPC_ADDRESS)]
    listen: Address,

    /// For /status and /health
    #[arg(long, env = "LOCKSTEP_HTTP", value_name = "ADDR", default_value = "127.0.0.1:7421")]
    http: Address,

    /// The folder for credentials, checkpoints and models
    #[arg(long, env = "LOCKSTEP_STATE", value_name = "DIR", default_value = flags::STATE_FOLDER)]
    state: PathBuf,

    /// Start once this many workers have joined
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
        let state = StateFolder::open(&self.state)?;
        let listeners = Listeners::bind(resolve(&self.listen)?, Some(resolve(&self.http)?)).await?;
        let (last_job, spread) = (self.state.join(LAST_JOB), self.job.spread());
        let source = named_or_last(self.job.source, &last_job)?;
        let (name, job) = source.load("accurate")?;
        let folder = state.job_folder(&job, self.job.fresh)?;
        let noted = serde_json::to_vec(&source).map_err(Into::into);
        if let Err(error) = noted.and_then(|json| files::write(&last_job, &json, Access::Usual)) {
            warn!("{error:#}");
        }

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

        let (id, epochs, model) =
            (job.id.clone(), job.plan.epochs_in(job.plan.steps()), folder.model());
        info!(
            "job {id} ({}): {epochs} epoch(s) on {} shard(s)",
            terminal::one_line(&name),
            job.plan.shards()
        );
        let kernels = self.engine.kernels();
        let settings = Settings {
            name,
            spread,
            min_workers: self.min_workers,
            workers_overlap: false,
            eval_every: self.job.eval_every,
            kernels,
        };
        let (open_status, shared_memory) = (self.open_status, self.engine.shared_memory());
        let options = Options { settings, listeners, open_status, credentials, shared_memory };
        let (handle, mut notices) = lockstep_coordinator::start(job, folder, options).await?;
        http.inspect(|http| info!("listening for gRPC on {grpc} and for HTTP on {http}"));
        tokio::spawn(async move {
            signals.next().await;
            handle.stop();
        });

        while let Some(notice) = notices.recv().await {
            log(notice, epochs, &model);
        }
        own_token_file.map(std::fs::remove_file);
        Ok(())
    }
}

/// Compose restarts a coordinator whose variables have changed, as when a scaling command lacks
/// the `RECIPE=` that the first one had. That must not replace the job.
fn named_or_last(named: Source, last_job: &Path) -> Result<Source> {
    if named != Source::default() || !last_job.exists() {
        return Ok(named);
    }
    info!("no job is named, so it is the state folder's last one");
    let stored = serde_json::from_slice(&files::read(last_job, limits::RECIPE_BYTES)?);
    stored.with_context(|| format!("{} is damaged; name the recipe", last_job.display()))
}

fn log(notice: Notice, epochs: u64, model: &Path) {
    match notice {
        Notice::Epoch(epoch) => info!(
            "{}  longest stall {:.3} s",
            terminal::epoch_line(&epoch, epochs),
            epoch.longest_stall_seconds
        ),
        Notice::Point { step, scores } => info!("step {step}  {}", terminal::accuracies(&scores)),
        Notice::Done { scores, fingerprint } => {
            info!("done: {}, fingerprint {fingerprint}", terminal::accuracies(&scores));
            info!("model: {}", model.display());
            info!(
                "to train again, start with another recipe or with --set seed=1; \
                 under Compose, set RECIPE or JOB_FLAGS in .env and run `docker compose up -d`"
            );
        }
        Notice::Failed(reason) => error!("{reason}"),
        Notice::Declined => info!("the job waits for a worker that has room for it"),
        Notice::Stopped { saved_steps } => info!("stopped, with {saved_steps} step(s) saved"),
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
