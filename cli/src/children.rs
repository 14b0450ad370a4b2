//! Child processes that end with this one, however it ends: each exits when its stdin closes.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::{ChildStdin, Command};
use tokio::task::JoinSet;

/// A child that has not exited after this long is taken to be frozen, and is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Children {
    pipes: Vec<ChildStdin>,
    exits: JoinSet<std::io::Result<ExitStatus>>,
}

impl Children {
    pub fn spawn(&mut self, mut command: Command) -> Result<()> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true).spawn();
        let mut child = child.context("cannot start a worker process")?;
        self.pipes.extend(child.stdin.take());
        self.exits.spawn(async move { child.wait().await });
        Ok(())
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
