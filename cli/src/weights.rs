//! `lockstep import` and `lockstep export`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use lockstep_common::{Functions, Model, Recipe, Shape};
use lockstep_formats::export::export;

use crate::terminal;

const IMPORT_KEYS: [&str; 3] = ["activation", "output", "pixel_range"];

/// Make a model of weights that PyTorch or NumPy code has saved
#[derive(Args)]
#[command(
    after_help = "Example:\n  lockstep import weights.npz --set activation=sigmoid --out model.safetensors"
)]
pub struct Import {
    /// safetensors, npz or a pickled dict of NumPy arrays. Nothing in it is executed
    weights: PathBuf,

    /// A new file
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,

    /// What the file does not say: activation (relu), output (softmax) or pixel_range ([0, 1])
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// The images' size, unless they are grey squares
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,
}

/// Write a model as ONNX or npz
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep export model.safetensors --out model.onnx")]
pub struct Export {
    /// A model.safetensors that Lockstep wrote
    model: PathBuf,

    /// A new file that ends in .onnx or .npz
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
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
        check_new(&self.out)?;
        let model = lockstep_formats::import(&self.weights, functions, self.shape)?;
        model.save(&self.out)?;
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
    pub fn run(self) -> Result<()> {
        check_new(&self.out)?;
        export(&Model::load(&self.model)?, &self.out)?;
        terminal::print(&format!("wrote {}", self.out.display()))
    }
}

/// It may be the only copy of some weights.
fn check_new(path: &Path) -> Result<()> {
    ensure!(!path.exists(), "{} exists already; remove it or name another", path.display());
    Ok(())
}
