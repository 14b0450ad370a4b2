//! The flags that describe a job, and how they become a request to a coordinator.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use lockstep::{client::JobRequest, datasets, grid};
use lockstep_common::{Recipe, Shape, limits, recipe::BUILT_IN};
use lockstep_jobs::{InputFile, Inputs, MODEL, Spread, changes};
use lockstep_proto::wire;

use super::{connection::Connection, model};
use crate::stdin::{STANDARD_STREAM, read_file_or_stdin};

#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    definition: JobDefinition,

    /// How many workers get shards: as many as make a step fastest, all of them, or up to N
    #[arg(long, env = "LOCKSTEP_SPREAD", value_name = "auto|all|N", default_value = "auto")]
    pub spread: Spread,

    /// Also score the training and the test set every N steps, for a learning curve
    #[arg(long, value_name = "N")]
    pub eval_every: Option<NonZeroU64>,

    /// Train a finished job again, or use a folder that holds another's results. Both are kept
    #[arg(long)]
    pub fresh: bool,
}

/// All that decides a job's result.
#[derive(Args, Default, PartialEq)]
pub struct JobDefinition {
    /// A built-in recipe (see `lockstep recipes`) or a TOML file; - reads stdin
    recipe: Option<String>,

    /// Changes one key of the recipe, as in --set epochs=20 or --set 'hidden=[256,128]'
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// mnist (the default), fashion-mnist, kmnist, cifar-10, or your own: IDX, CSV, npz, Parquet or pictures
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

#[derive(Args)]
pub struct SweepFlags {
    /// Runs a job for each of these values. Several --sweep run every combination
    #[arg(long = "sweep", value_name = "KEY=A,B,C")]
    pub axes: Vec<String>,
}

impl SweepFlags {
    pub fn is_sweep(&self) -> bool {
        !self.axes.is_empty()
    }
}

impl JobFlags {
    /// Whether any flag says what to train.
    pub fn names_a_job(&self) -> bool {
        self.definition != JobDefinition::default()
    }

    /// As [`JobDefinition::load`], with the flags that say how the job is run.
    pub async fn load(
        &self,
        default_recipe: &str,
        sweep_axes: &[String],
        connection: Option<&Connection>,
    ) -> Result<(JobRequest, Vec<PathBuf>)> {
        let (mut request, paths) =
            self.definition.load(default_recipe, sweep_axes, connection).await?;
        self.spread.write_to(&mut request.submission);
        request.submission.eval_every = self.eval_every.map_or(0, NonZeroU64::get);
        request.submission.fresh = self.fresh;
        Ok((request, paths))
    }
}

impl JobDefinition {
    /// Reads the recipe, the data and any starting model. With a `connection`, `--from` may name a
    /// coordinator's job. Also returns the files and folders that it has read.
    pub async fn load(
        &self,
        default_recipe: &str,
        sweep_axes: &[String],
        connection: Option<&Connection>,
    ) -> Result<(JobRequest, Vec<PathBuf>)> {
        let Self { recipe, set, data, test_data, shape, from } = self;
        let name = recipe.as_deref().unwrap_or(default_recipe);
        let (text, points) = (recipe_text(name)?, grid::points(sweep_axes, set)?);
        let parse = |point: &Vec<String>| {
            let with = if point.is_empty() { "" } else { ", with " };
            Recipe::parse(&text, &[&set[..], point].concat())
                .with_context(|| format!("in the recipe {name}{with}{}", point.join(" ")))
        };
        let recipes = points.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let (mut start, mut start_file) = (None, None);
        if let Some(from) = from {
            let bytes = model::read_result(from, MODEL, connection).await?;
            (start, start_file) = (Some(model::decode(from, &bytes)?), Some(InputFile::new(bytes)));
        }
        let data = data.clone().or(recipes[0].data.clone().map(PathBuf::from));
        let data_name = data.as_deref().unwrap_or(datasets::MNIST.as_ref());
        let loaded = datasets::load(data_name, test_data.as_deref(), *shape)?;

        let base = Recipe::parse(&text, &[]);
        let variants = recipes.into_iter().zip(points).map(|(mut recipe, settings)| {
            // The stored recipe names the data that was used, so that it alone runs the job again.
            recipe.data = data.as_ref().map(|data| data.to_string_lossy().into());
            if !sweep_axes.is_empty() && recipe.validation == 0.0 {
                recipe.validation = grid::DEFAULT_VALIDATION;
            }
            // A recipe may be valid only with its settings, which then all count as changes.
            let as_given = |_| [&set[..], &settings].concat();
            let changes = base.as_ref().map_or_else(as_given, |base| changes(base, &recipe));
            wire::Variant { recipe: recipe.to_toml(), settings, changes }
        });
        let submission = wire::Submission {
            name: job_name(name),
            variants: variants.collect(),
            ..wire::Submission::default()
        };
        let inputs = Inputs { data: loaded.into(), start };
        let paths = [Some(name.into()), data, test_data.clone(), from.clone()];
        Ok((JobRequest { submission, inputs, start_file }, paths.into_iter().flatten().collect()))
    }
}

pub fn built_in_recipe(name: &str) -> Result<&'static str> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name).map(|(_, text)| *text);
    let names = BUILT_IN.iter().map(|(name, _)| name).join(", ");
    found.with_context(|| format!("no built-in recipe is named {name}; there are {names}"))
}

/// A job is named after its recipe. That goes into a folder's name, so it must be printable.
fn job_name(recipe: &str) -> String {
    let recipe = Path::new(if recipe == STANDARD_STREAM { "stdin" } else { recipe });
    let stem = recipe.file_stem().unwrap_or_default().to_string_lossy();
    let is_unprintable =
        |character: char| !"'\"\\".contains(character) && character.escape_debug().len() > 1;
    let characters = stem.chars().take(limits::NAME_CHARACTERS);
    characters.map(|character| if is_unprintable(character) { '_' } else { character }).collect()
}

fn recipe_text(name: &str) -> Result<String> {
    let not_built_in = match built_in_recipe(name) {
        Ok(text) => return Ok(text.to_owned()),
        Err(error) => error,
    };
    let is_there = name == STANDARD_STREAM || Path::new(name).exists();
    ensure!(is_there, "there is no file {name}, and {not_built_in}");
    let bytes = read_file_or_stdin(name.as_ref(), limits::RECIPE_BYTES)?;
    ensure!(!bytes.trim_ascii().is_empty(), "{name} is empty");
    String::from_utf8(bytes).with_context(|| format!("{name} is not saved as UTF-8"))
}
