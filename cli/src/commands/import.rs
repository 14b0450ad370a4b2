//! `lockstep import`: makes a model of weights that other code has saved.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use lockstep_common::{Functions, Recipe, Shape};

use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal;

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

impl Import {
    pub fn run(self) -> Result<()> {
        let functions = Functions::of(&Recipe::parse("", &self.set)?);
        for (key, _) in self.set.iter().filter_map(|setting| setting.split_once('=')) {
            let (is_known, known) = (IMPORT_KEYS.contains(&key.trim()), IMPORT_KEYS.join(", "));
            ensure!(is_known, "`{key}` is no part of a model; there are {known}");
        }
        let outputs = Outputs::new(self.force.force, [&self.weights]);
        outputs.check(&self.out, Content::StartsWith(b""))?;
        let model = lockstep_formats::import(&self.weights, functions, self.shape)?;
        outputs.write(&self.out, &model.encode()?)?;
        let widths = terminal::widths(&model.network);
        let functions = serde_json::to_string(&functions)?;
        terminal::print(&format!("wrote {}: {widths} with {functions}", self.out.display()))
    }
}
