//! `lockstep import`: makes a model of weights that other code has saved.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use lockstep_common::{Recipe, Shape};

use crate::output::files::{Content, Force, Outputs};
use crate::output::terminal;

const IMPORT_KEYS: [&str; 4] = ["layers", "activation", "output", "pixel_range"];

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

    /// What the file does not say: layers, or else activation (relu); output (softmax) or pixel_range ([0, 1])
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// The images' size. Without `layers`, grey squares need none
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,

    /// The names of the outputs, in their order. They are 0, 1, 2 and so on otherwise
    #[arg(long, value_name = "A,B,C", value_delimiter = ',')]
    classes: Vec<String>,

    #[command(flatten)]
    force: Force,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let recipe = Recipe::parse("", &self.set)?;
        for (key, _) in self.set.iter().filter_map(|setting| setting.split_once('=')) {
            let (is_known, known) = (IMPORT_KEYS.contains(&key.trim()), IMPORT_KEYS.join(", "));
            ensure!(is_known, "`{key}` is no part of a model; there are {known}");
        }
        let outputs = Outputs::new(self.force.force, [&self.weights]);
        outputs.check(&self.out, Content::StartsWith(b""))?;
        let mut model = lockstep_formats::import(&self.weights, &recipe, self.shape)?;
        if !self.classes.is_empty() {
            let (names, outputs) = (self.classes.len(), model.classes.len());
            ensure!(
                names == outputs,
                "--classes has {names} names, but there are {outputs} outputs"
            );
            model.classes = self.classes.iter().map(|name| name.trim().to_owned()).collect();
            ensure!(model.classes.iter().all_unique(), "--classes has a name twice");
        }
        outputs.write(&self.out, &model.encode()?)?;
        let mut functions = serde_json::json!(model.network.functions);
        if recipe.layers.is_empty() {
            functions["activation"] = serde_json::json!(recipe.activation);
        }
        terminal::print(&format!(
            "wrote {}: {} with {functions}",
            self.out.display(),
            model.network
        ))
    }
}
