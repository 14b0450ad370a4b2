//! `lockstep worker`: computes for a coordinator, until it is stopped.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lockstep_common::limits;
use lockstep_worker::Options;

use crate::flags::{self, ComputeFlags, Connection};
use crate::signals::StopSignals;

/// Join a coordinator and compute for it
#[derive(Args)]
#[command(after_help = "Example:\n  \
    LOCKSTEP_TOKEN=lockstep1_... lockstep worker --coordinator HOST:7420")]
pub struct Worker {
    #[command(flatten)]
    connection: Connection,

    /// What the status calls it [default: the host's name and the process id]
    #[arg(long, env = "LOCKSTEP_NAME")]
    name: Option<String>,

    /// [default: one per core]
    #[arg(long, env = "LOCKSTEP_THREADS", value_name = "T", value_parser = flags::count(limits::THREADS))]
    threads: Option<usize>,

    /// How much data to keep, if its own shards are less than that
    #[arg(long, env = "LOCKSTEP_CACHE_MIB", value_name = "MIB", default_value_t = 1024)]
    cache_mib: u32,

    /// Where the other workers of its team reach it. 0.0.0.0 is the address from which it reaches
    /// the coordinator, and opens no port if that is on this host
    #[arg(
        long,
        env = "LOCKSTEP_PEER_ADDRESS",
        value_name = "IP:PORT",
        default_value = "0.0.0.0:0"
    )]
    peer_address: SocketAddr,

    /// How long to try for the first connection. A lost one is tried for ever
    #[arg(long, env = "LOCKSTEP_JOIN_TIMEOUT", value_name = "SECONDS", default_value_t = 60)]
    join_timeout: u32,

    #[command(flatten)]
    compute: ComputeFlags,

    /// Exit when stdin closes. This ends the workers of `train` even if that is killed
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
}

impl Worker {
    pub async fn run(self) -> Result<()> {
        let mut signals = StopSignals::catch()?;
        #[cfg(target_os = "linux")]
        stop_preempting();
        if self.exit_with_stdin {
            std::thread::spawn(|| {
                let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                std::process::exit(0);
            });
        }
        let options = Options {
            token: self.connection.token()?,
            coordinator: self.connection.coordinator,
            name: self.name.unwrap_or_else(|| {
                format!("{}-{}", gethostname::gethostname().display(), std::process::id())
            }),
            threads: self.threads.unwrap_or_else(lockstep::local::cores),
            kernels: self.compute.kernels(),
            cache_bytes: u64::from(self.cache_mib) << 20,
            memory_bytes: self.compute.memory_bytes(),
            shared_memory: self.compute.shared_memory(),
            peer_address: self.peer_address,
            join_timeout: Duration::from_secs(self.join_timeout.into()),
        };
        lockstep_worker::run(options, async move { _ = signals.next().await }).await
    }
}

/// By default, a worker that is woken by a message takes the coordinator's core before the other
/// workers' messages are sent. Linux's SCHED_BATCH policy prevents that, and leaves the worker's
/// share of the processor the same. New threads inherit the policy.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn stop_preempting() {
    // SAFETY: zeros are a valid `sched_param`, and it outlives the call. Failing costs only speed.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}
