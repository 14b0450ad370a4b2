//! From a command line to a job: its recipe, its data and its starting weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use lockstep_common::data::idx::{self, Split};
use lockstep_common::{Data, Dataset, Job, Model, Recipe, files, limits};
use lockstep_coordinator::Spread;
use serde::{Deserialize, Serialize};

use crate::recipes;

/// The name of the data set inside the binary.
pub const MNIST: &str = "mnist";

#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    pub source: Source,

    /// Which workers get shards
    #[arg(long, env = "LOCKSTEP_SPREAD", default_value = "auto")]
    spread: SpreadChoice,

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

    /// A folder of IDX files [default: mnist, which is built in]
    #[arg(long)]
    data: Option<PathBuf>,

    /// Takes the test set from here instead
    #[arg(long, value_name = "DATA")]
    test_data: Option<PathBuf>,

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
        let recipe = recipe.with_context(|| format!("in the recipe {name}"))?;
        let start = self.from.as_deref().map(Model::load).transpose()?;
        let train_data = self.data.as_deref().unwrap_or(Path::new(MNIST));
        let (train, test) = rayon::join(
            || read_data(train_data, Split::Train),
            || read_data(self.test_data.as_deref().unwrap_or(train_data), Split::Test),
        );
        let job = Job::new(recipe, Data { train: train?, test: test? }, start)?;
        Ok((Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into(), job))
    }
}

pub fn read_data(data: &Path, split: Split) -> Result<Dataset> {
    macro_rules! built_in {
        ($file:literal) => {
            ($file, &include_bytes!(concat!("../../data/mnist/", $file, "-ubyte.gz"))[..])
        };
    }
    match split {
        // As text, because as paths `mnist/` and `mnist` are equal.
        _ if data.as_os_str() != MNIST => idx::read_folder(data, split),
        Split::Train => idx::read(built_in!("train-images-idx3"), built_in!("train-labels-idx1")),
        Split::Test => idx::read(built_in!("t10k-images-idx3"), built_in!("t10k-labels-idx1")),
    }
}

fn recipe_text(name: &str) -> Result<String> {
    match recipes::built_in(name) {
        Ok(text) => Ok(text.to_owned()),
        Err(not_built_in) => {
            ensure!(Path::new(name).exists(), "there is no file {name}, and {not_built_in}");
            let bytes = files::read(Path::new(name), limits::RECIPE_BYTES)?;
            String::from_utf8(bytes).with_context(|| format!("{name} is not saved as UTF-8"))
        }
    }
}
