//! `lockstep completions`

use anyhow::Result;
use clap::{Args, CommandFactory};
use clap_complete::{Generator, Shell};

/// Print a script that lets a shell complete commands and flags
#[derive(Args)]
#[command(after_help = "Examples:\n  source <(lockstep completions bash)\n  \
    lockstep completions zsh > \"${fpath[1]}/_lockstep\"\n  \
    lockstep completions fish > ~/.config/fish/completions/lockstep.fish")]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        let mut command = crate::Lockstep::command().bin_name("lockstep");
        command.build();
        Ok(self.shell.try_generate(&command, &mut std::io::stdout())?)
    }
}
