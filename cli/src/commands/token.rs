//! `lockstep token`: prints or replaces the token in a state folder.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use lockstep_coordinator::Credentials;

use crate::{flags, output::terminal};

/// Print the token that a remote worker or client needs
#[derive(Args)]
#[command(after_help = "Example, on the other machine:\n  \
    LOCKSTEP_TOKEN=lockstep1_... lockstep worker --coordinator HOST:7420")]
pub struct Token {
    /// The coordinator's state folder
    #[arg(long, env = "LOCKSTEP_STATE", value_name = "DIR", default_value = flags::STATE_FOLDER)]
    state: PathBuf,

    /// Make the credentials if the folder has none, as a coordinator's first start would
    #[arg(long)]
    create: bool,

    /// Revoke the token and print a new one. A running coordinator follows within a second
    #[arg(long)]
    rotate: bool,
}

impl Token {
    pub fn run(self) -> Result<()> {
        if self.create {
            Credentials::open(&self.state)?;
        }
        terminal::print(Credentials::stored_token(&self.state, self.rotate)?.reveal())
    }
}
