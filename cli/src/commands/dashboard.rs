//! `lockstep dashboard`: prints a link that signs a browser in.

use anyhow::{Context, Result};
use clap::Args;
use lockstep_proto::Address;

use crate::flags::{self, Connection};
use crate::output::terminal;

/// Print a link that opens the dashboard, signed in
#[derive(Args)]
#[command(after_help = "Whoever has the link can see the images and download the models, until \
    `lockstep token --rotate`. It lets nobody change a job or join as a worker.\n\nExamples:\n  \
    lockstep dashboard\n  docker compose exec coordinator lockstep dashboard")]
pub struct Dashboard {
    #[command(flatten)]
    connection: Connection,

    /// The coordinator's HTTP address, as the browser reaches it
    #[arg(long, env = "LOCKSTEP_HTTP", value_name = "ADDR", default_value = flags::HTTP_ADDRESS)]
    http: Address,
}

impl Dashboard {
    pub fn run(self) -> Result<()> {
        let address = &self.connection.coordinator;
        let token = self.connection.token()?.load(address)?.context(format!(
            "no coordinator of this user runs at {address}, and no token is given; under Compose, \
             run `docker compose exec coordinator lockstep dashboard`"
        ))?;
        // A browser stores the key by host name, so the link must have the name that people type.
        let host = match self.http.host() {
            "0.0.0.0" | "[::]" | "127.0.0.1" => "localhost",
            host => host,
        };
        terminal::print(&format!("http://{host}:{}/#key={}", self.http.port(), token.viewer_key()))
    }
}
