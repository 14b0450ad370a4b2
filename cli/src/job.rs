//! From a command line to a submission: its recipes, its data and its starting weights.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use lockstep::datasets;
use lockstep_common::{Recipe, Shape, limits};
use lockstep_files as files;
use lockstep_jobs::{InputFile, Inputs, MODEL, Spread};
use lockstep_proto::wire;

use crate::flags::{self, Dial, STANDARD_STREAM};
use crate::sweep::Grid;
use crate::{fetch, recipes};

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
#[derive(Args, Default, PartialEq)]
pub struct Source {
    /// A built-in recipe (see `lockstep recipes`) or a TOML file; - reads stdin
    pub recipe: Option<String>,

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

    /// Starts from the weights in this file. `train` and `submit` also take a job's id, or `latest`
    #[arg(long, value_name = "MODEL")]
    from: Option<PathBuf>,
}

/// Jobs as they are handed to a coordinator.
pub struct Order {
    pub submission: wire::Submission,
    pub inputs: Inputs,
    /// The files and folders that it was read from.
    pub paths: Vec<PathBuf>,
    start: Option<InputFile>,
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

    /// With `dial`, the starting model may be that of a coordinator's job.
    pub async fn load(
        &self,
        default_recipe: &str,
        grid: &Grid,
        dial: Option<&Dial>,
    ) -> Result<Order> {
        let Source { recipe, set, data, test_data, shape, from } = &self.source;
        let name = recipe.as_deref().unwrap_or(default_recipe);
        let (text, points) = (recipe_text(name)?, grid.points(set)?);
        let parse = |point: &Vec<String>| {
            let settings = [&set[..], point].concat();
            let with = if point.is_empty() {
                String::new()
            } else {
                format!(", with {}", point.join(" "))
            };
            Recipe::parse(&text, &settings).with_context(|| format!("in the recipe {name}{with}"))
        };
        let recipes = points.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let start = match (from, dial) {
            (Some(from), Some(dial)) => Some(fetch::result_of(from, MODEL, dial).await?),
            _ => from.as_ref().map(|from| files::read(from, limits::MODEL_BYTES)).transpose()?,
        };
        let model =
            from.as_ref().zip(start.as_ref()).map(|(from, bytes)| fetch::decode(from, bytes));
        let model = model.transpose()?;
        let data = data.clone().or(recipes[0].data.clone().map(PathBuf::from));
        let loaded = data.as_deref().unwrap_or(datasets::MNIST.as_ref());
        let loaded = datasets::load(loaded, test_data.as_deref(), *shape)?;

        let variants = recipes.into_iter().zip(points).map(|(mut recipe, settings)| {
            // The stored recipe names the data that was used, so that it alone runs the job again.
            recipe.data = data.as_ref().map(|data| data.to_string_lossy().into());
            grid.hold_out_validation(&mut recipe);
            wire::Variant { recipe: recipe.to_toml(), settings }
        });
        let paths = [Some(name.into()), data.clone(), test_data.clone(), from.clone()];
        let submission = wire::Submission {
            name: job_name(name),
            variants: variants.collect(),
            spread_all: self.spread() == Spread::All,
            eval_every: self.eval_every.map_or(0, NonZeroU64::get),
            fresh: self.fresh,
            ..wire::Submission::default()
        };
        Ok(Order {
            submission,
            inputs: Inputs { data: loaded.into(), start: model },
            paths: paths.into_iter().flatten().collect(),
            start: start.map(InputFile::new),
        })
    }
}

impl Order {
    /// The files of the data and of any starting model, which the submission names from now on.
    pub fn pack(&mut self) -> (InputFile, Option<InputFile>) {
        let (data, start) = (InputFile::of_data(&self.inputs.data), self.start.take());
        self.submission.data = data.hash.clone();
        self.submission.start = start.as_ref().map(|start| start.hash.clone());
        (data, start)
    }
}

/// It becomes part of a folder's name, so it has nothing that a terminal would act on.
fn job_name(recipe: &str) -> String {
    let recipe = Path::new(if recipe == STANDARD_STREAM { "stdin" } else { recipe });
    let stem = recipe.file_stem().unwrap_or_default().to_string_lossy();
    let is_unprintable =
        |character: char| !"'\"\\".contains(character) && character.escape_debug().len() > 1;
    let characters = stem.chars().take(limits::NAME_CHARACTERS);
    characters.map(|character| if is_unprintable(character) { '_' } else { character }).collect()
}

fn recipe_text(name: &str) -> Result<String> {
    match recipes::built_in(name) {
        Ok(text) => Ok(text.to_owned()),
        Err(not_built_in) => {
            let is_there = name == STANDARD_STREAM || Path::new(name).exists();
            ensure!(is_there, "there is no file {name}, and {not_built_in}");
            let bytes = flags::read_file_or_stdin(name.as_ref(), limits::RECIPE_BYTES)?;
            ensure!(!bytes.trim_ascii().is_empty(), "{name} is empty");
            String::from_utf8(bytes).with_context(|| format!("{name} is not saved as UTF-8"))
        }
    }
}
