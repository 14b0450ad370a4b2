//! `lockstep fetch`: copies a job's results from its coordinator.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use lockstep_jobs::{MODEL, Selection};

use crate::flags::Connection;
use crate::output::files::{Force, Outputs};
use crate::output::{results, terminal};
use crate::stdin::STANDARD_STREAM;

/// Copy a job's model, recipe, epochs and curves from the coordinator
#[derive(Args)]
#[command(after_help = "For a sweep they are the best job's, with sweep.csv and sweep.svg.\n\n\
    Examples:\n  lockstep fetch latest --out best\n  \
    lockstep fetch 3f9a --out - > model.safetensors\n  \
    lockstep fetch latest --only sweep.csv --out -")]
pub struct Fetch {
    /// A job's or a sweep's id, its first four digits or more, or `latest`
    #[arg(value_name = "JOB_ID")]
    job: String,

    /// A folder, or - to write the model to stdout
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Only the file of this name
    #[arg(long, value_name = "NAME")]
    only: Option<String>,

    #[command(flatten)]
    force: Force,

    #[command(flatten)]
    connection: Connection,
}

impl Fetch {
    pub async fn run(self) -> Result<()> {
        let to_stdout = self.out == Path::new(STANDARD_STREAM);
        let only = self.only.as_deref().or(to_stdout.then_some(MODEL));
        if to_stdout && only == Some(MODEL) && std::io::stdout().is_terminal() {
            let advice = "add `> model.safetensors`, and give `docker compose exec` the flag -T";
            bail!("a model is not for a terminal; {advice}");
        }

        let mut client = self.connection.client().await?;
        let status = client.status().await?;
        let selection = Selection::find(&status, &self.job)?;
        let files = results::fetch(&mut client, &selection, only).await?;
        if to_stdout {
            std::io::stdout().write_all(&files[0].1)?;
            return Ok(std::io::stdout().flush()?);
        }
        Outputs::new(self.force.force, Vec::<PathBuf>::new()).write_all(&self.out, &files)?;
        terminal::print(&results::listing(&files, &self.out))
    }
}
