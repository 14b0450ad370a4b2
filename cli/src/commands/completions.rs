//! `lockstep completions`: prints a script for a shell.

use anyhow::Result;
use clap::{Args, Command};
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
    pub fn run(self, command: Command) -> Result<()> {
        let mut command = command.bin_name("lockstep");
        command.build();
        Ok(self.shell.try_generate(&command, &mut std::io::stdout())?)
    }
}
