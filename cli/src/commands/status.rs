//! `lockstep status`: asks a coordinator for its status, once or every second.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use lockstep::client::ClusterClient;

use crate::flags::Connection;
use crate::output::status::{Screen, render};
use crate::output::terminal;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The first line is cleared separately. Otherwise tmux would save each frame in its scrollback.
const CLEAR_SCREEN: &[u8] = b"\x1b[2;1H\x1b[J\x1b[H\x1b[K";

/// Show what the jobs and the workers are doing
#[derive(Args)]
#[command(after_help = "Examples:\n  lockstep status --watch\n  \
    lockstep status --json | jq '.jobs[0].test_accuracy'")]
pub struct Status {
    #[command(flatten)]
    connection: Connection,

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
        let token = self.connection.token()?;
        let connect = || ClusterClient::connect_for_status(&self.connection.coordinator, &token);
        let mut client = connect().await?;
        let mut answer = Ok(client.status().await?);
        loop {
            let size = console::Term::stdout().size_checked();
            let (rows, columns) =
                size.map_or((usize::MAX, usize::MAX), |size| (size.0.into(), size.1.into()));
            // The cursor takes the last row.
            let screen = Screen { rows: if self.watch { rows - 1 } else { usize::MAX }, columns };
            if self.watch && !self.json && std::io::stdout().is_terminal() {
                std::io::stdout().write_all(CLEAR_SCREEN)?;
                std::io::stdout().flush()?;
            }
            match answer {
                Ok(status) if self.json => terminal::print(&serde_json::to_string(&status)?)?,
                Ok(status) => terminal::print(&render(&status, self.all, screen))?,
                // The coordinator may be restarting.
                Err(error) => terminal::note(&format!("{error:#}")),
            }
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
            answer = client.status().await;
            // The token may have been rotated, or another coordinator may have taken the address.
            if answer.is_err() {
                client = connect().await.unwrap_or(client);
            }
        }
    }
}
