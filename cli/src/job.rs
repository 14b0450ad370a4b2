//! From a command line to a job: its recipe, its data and its starting weights.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use lockstep::datasets;
use lockstep_common::{Job, Model, Recipe, Shape, files, limits};
use lockstep_coordinator::Spread;
use serde::{Deserialize, Serialize};

use crate::recipes;

#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    pub source: Source,

    /// Which workers get shards
    #[arg(long, env = "LOCKSTEP_SPREAD", default_value = "auto")]
    spread: SpreadChoice,

    /// Also score the training and the test set every N steps, for a learning curve
    #[arg(long, value_name = "N")]
    pub eval_every: Option<NonZeroU64>,

    /// Train a finished job again, or use a folder that holds another's results. Both are kept
    #[arg(long)]
    pub fresh: bool,
}

/// All that decides a job's result.
#[derive(Args, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// A built-in recipe (see `lockstep recipes`) or a TOML file
    recipe: Option<String>,

    /// Changes one key of the recipe, as in --set epochs=20 or --set 'hidden=[256,128]'
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// mnist (the default), fashion-mnist, kmnist, or your own: IDX, CSV, npz, Parquet or pictures
    #[arg(long)]
    data: Option<PathBuf>,

    /// Takes the test set from here instead
    #[arg(long, value_name = "DATA")]
    test_data: Option<PathBuf>,

    /// The images' size, where they are flat rows and not grey squares
    #[arg(long, value_name = "HxW[x3]")]
    shape: Option<Shape>,

    /// Starts from this model's weights
    #[arg(long, value_name = "MODEL")]
    from: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpreadChoice {
    /// As many as make a step fastest, by measurement
    Auto,
    /// All of them, up to the number of shards
    All,
}

impl JobFlags {
    pub fn spread(&self) -> Spread {
        match self.spread {
            SpreadChoice::Auto => Spread::Auto,
            SpreadChoice::All => Spread::All,
        }
    }
}

impl Source {
    /// Returns the recipe's short name too.
    pub fn load(&self, default_recipe: &str) -> Result<(String, Job)> {
        let name = self.recipe.as_deref().unwrap_or(default_recipe);
        let recipe = Recipe::parse(&recipe_text(name)?, &self.set);
        let mut recipe = recipe.with_context(|| format!("in the recipe {name}"))?;
        let start = self.from.as_deref().map(Model::load).transpose()?;
        // The stored recipe must not name data that was not used.
        recipe.data.take_if(|_| self.data.is_some());
        let data = self.data.as_deref().or(recipe.data.as_ref().map(Path::new));
        let data = datasets::load(
            data.unwrap_or(datasets::MNIST.as_ref()),
            self.test_data.as_deref(),
            self.shape,
        )?;
        let job = Job::new(recipe, data, start)?;
        Ok((Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into(), job))
    }
}

fn recipe_text(name: &str) -> Result<String> {
    match recipes::built_in(name) {
        Ok(text) => Ok(text.to_owned()),
        Err(not_built_in) => {
            ensure!(Path::new(name).exists(), "there is no file {name}, and {not_built_in}");
            let bytes = files::read(Path::new(name), limits::RECIPE_BYTES)?;
            ensure!(!bytes.trim_ascii().is_empty(), "{name} is empty");
            String::from_utf8(bytes).with_context(|| format!("{name} is not saved as UTF-8"))
        }
    }
}
