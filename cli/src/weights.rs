//! `lockstep import` and `lockstep export`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use lockstep_common::{Functions, Recipe, Shape};
use lockstep_formats::export::export;

use crate::flags::{self, Dial};
use crate::outputs::{Content, Force, Outputs};
use crate::{fetch, terminal};

const IMPORT_KEYS: [&str; 3] = ["activation", "output", "pixel_range"];

/// Make a model of weights that PyTorch or NumPy code has saved
#[derive(Args)]
#[command(
    after_help = "Example:\n  lockstep import weights.npz --set activation=sigmoid --out model.safetensors"
)]
pub struct Import {
    /// safetensors, npz or a pickled dict of NumPy arrays. Nothing in it is executed
    weights: PathBuf,

    /// The file to write
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,

    /// What the file does not say: activation (relu), output (softmax) or pixel_range ([0, 1])
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// The images' size, unless they are grey squares
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,

    #[command(flatten)]
    force: Force,
}

/// Write a model as ONNX or npz
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep export model.safetensors --out model.onnx")]
pub struct Export {
    /// A model.safetensors that Lockstep wrote, or a coordinator's job or sweep: its id, or `latest`
    model: PathBuf,

    /// A file that ends in .onnx or .npz
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    force: Force,

    #[command(flatten, next_help_heading = flags::FOR_A_JOB_ID)]
    dial: Dial,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let functions = Functions::of(&Recipe::parse("", &self.set)?);
        for (key, _) in self.set.iter().filter_map(|setting| setting.split_once('=')) {
            ensure!(
                IMPORT_KEYS.contains(&key.trim()),
                "`{key}` is no part of a model; there are {}",
                IMPORT_KEYS.join(", ")
            );
        }
        let outputs = Outputs::new(self.force.force, [&self.weights]);
        outputs.check(&self.out, Content::StartsWith(b""))?;
        let model = lockstep_formats::import(&self.weights, functions, self.shape)?;
        outputs.write(&self.out, &model.encode()?)?;
        let widths: Vec<_> = model.network.widths().iter().map(usize::to_string).collect();
        let functions = serde_json::to_string(&functions)?;
        terminal::print(&format!(
            "wrote {}: {} with {functions}",
            self.out.display(),
            widths.join("-")
        ))
    }
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let outputs = Outputs::new(self.force.force, [&self.model]);
        outputs.check(&self.out, Content::StartsWith(b""))?;
        let model = fetch::model(&self.model, &self.dial).await?;
        outputs.write(&self.out, &export(&model, &self.out)?)?;
        terminal::print(&format!("wrote {}", self.out.display()))
    }
}
