//! How to reach a coordinator.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use lockstep::client::ClusterClient;
use lockstep_proto::{Address, TokenSource};

pub const GRPC_ADDRESS: &str = "127.0.0.1:7420";
pub const HTTP_ADDRESS: &str = "127.0.0.1:7421";
pub const TOKEN_VARIABLE: &str = "LOCKSTEP_TOKEN";

/// The token itself has no flag, since other users can read flags.
#[derive(Args)]
pub struct Connection {
    /// The coordinator's gRPC address
    #[arg(long, env = "LOCKSTEP_COORDINATOR", value_name = "ADDR", default_value = GRPC_ADDRESS)]
    pub coordinator: Address,

    /// A file that holds the token, unless LOCKSTEP_TOKEN does. The coordinator's user needs
    /// neither on the coordinator's machine
    #[arg(long, env = "LOCKSTEP_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Connection {
    pub async fn client(&self) -> Result<ClusterClient> {
        ClusterClient::connect(&self.coordinator, &self.token()?).await
    }

    pub fn token(&self) -> Result<TokenSource> {
        let text = std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty());
        if let Some(text) = text {
            let token = text.to_string_lossy().parse().context("in LOCKSTEP_TOKEN")?;
            return Ok(TokenSource::Given(token));
        }
        Ok(self.token_file.clone().map_or(TokenSource::Published, TokenSource::File))
    }
}
