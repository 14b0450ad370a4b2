//! `lockstep export`: writes a model for other libraries to read.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use lockstep_formats::export;

use crate::flags::ModelFlags;
use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal;

/// Write a model as ONNX or npz
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep export model.safetensors --out model.onnx")]
pub struct Export {
    /// A file that ends in .onnx or .npz
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    force: Force,

    #[command(flatten)]
    model: ModelFlags,
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let outputs = Outputs::new(self.force.force, [&self.model.name]);
        outputs.check(&self.out, Content::StartsWith(b""))?;
        let model = self.model.load().await?;
        outputs.write(&self.out, &export(&model, &self.out)?)?;
        terminal::print(&format!("wrote {}", self.out.display()))
    }
}
