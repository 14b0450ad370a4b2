//! Workers as child processes. They end with this one, however it ends, since their stdin closes.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep::local::{ClusterSize, LocalCoordinator};
use tokio::process::{ChildStdin, Command};
use tokio::task::JoinSet;

use crate::flags::{self, ComputeFlags};

/// A child that has not exited after this long is taken to be frozen, and is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LocalWorkers {
    pipes: Vec<ChildStdin>,
    exits: JoinSet<std::io::Result<ExitStatus>>,
}

impl LocalWorkers {
    /// `more_flags` are for `lockstep worker`.
    pub fn start(
        coordinator: &LocalCoordinator,
        size: &ClusterSize,
        compute: &ComputeFlags,
        more_flags: &[&str],
    ) -> Result<Self> {
        let (address, threads) = (coordinator.address.to_string(), size.threads.to_string());
        let mut workers = Self::default();
        for number in 1..=size.workers {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(["worker", "--exit-with-stdin", "--coordinator", &address])
                .args(["--name", &format!("local-{number}"), "--threads", &threads])
                .args(more_flags)
                .env(flags::TOKEN_VARIABLE, coordinator.token.reveal())
                .env("LOCKSTEP_LOG", "error")
                // Its own process group keeps Ctrl-C from it, so it can still hand back a lease.
                .process_group(0);
            compute.pass_to(&mut command);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true);
            let mut child = command.spawn().context("cannot start a worker process")?;
            workers.pipes.extend(child.stdin.take());
            workers.exits.spawn(async move { child.wait().await });
        }
        Ok(workers)
    }

    pub fn is_empty(&self) -> bool {
        self.exits.is_empty()
    }

    /// `None` if no child is left.
    pub async fn next_exit(&mut self) -> Option<Result<ExitStatus>> {
        self.exits.join_next().await.map(|exit| Ok(exit??))
    }

    pub async fn end(mut self) {
        self.pipes.clear();
        let all_exits = async { while self.next_exit().await.is_some() {} };
        let _ = tokio::time::timeout(EXIT_TIMEOUT, all_exits).await;
        self.exits.shutdown().await;
    }
}
