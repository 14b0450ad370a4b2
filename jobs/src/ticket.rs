//! What a user has asked of one job, in the form in which a coordinator stores it.

use std::num::NonZeroU64;

use anyhow::Result;
use lockstep_common::{Job, Recipe};
use lockstep_proto::{one_line, wire};
use serde::{Deserialize, Serialize};

use crate::inputs::{Inputs, MNIST, all_samples};
use crate::memory::MemoryNeeds;
use crate::spread::Spread;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ticket {
    pub id: String,
    /// The name of the recipe or of its file. Safe to print.
    pub name: String,
    /// As TOML, with every key filled in.
    pub recipe: String,
    /// The SHA-256 of its data's file, and of its starting model's.
    pub data: String,
    pub start: Option<String>,
    /// For the status: its data, and each `KEY=VALUE` in which it differs from the named recipe.
    #[serde(default)]
    pub data_summary: wire::DataSummary,
    #[serde(default)]
    pub changes: Vec<String>,
    pub steps: u64,
    pub steps_per_epoch: u64,
    pub settings: Settings,
    /// The number of its latest submission, and its place in that. They order the queue.
    pub submission: u64,
    pub place: usize,
    /// Whether it is the job that the coordinator's own command line last named.
    pub is_named_at_start: bool,
    #[serde(rename = "wish")]
    pub desired: DesiredState,
    /// All 0 if they are not known.
    #[serde(default)]
    pub memory: MemoryNeeds,
    /// How often it has crashed the coordinator since a user last asked for it.
    #[serde(default)]
    pub crashes: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DesiredState {
    #[default]
    Run,
    Pause,
    Cancel,
}

/// How a job is run. None of it changes a bit of the result.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub spread: Spread,
    /// The job does not start with fewer. Once it has, it goes on with any number.
    pub min_workers: usize,
    /// Whether the workers all compute on the same cores, so that one is as fast as several.
    pub workers_overlap: bool,
    /// Every so many steps the job is also scored on its training set, for a learning curve.
    pub eval_every: Option<NonZeroU64>,
}

impl Ticket {
    /// The caller fills in `name`, `data`, `start` and `changes`.
    pub fn new(job: &Job, settings: Settings) -> Self {
        let samples = all_samples(job);
        Self {
            id: job.id.clone(),
            recipe: job.plan.recipe.to_toml(),
            data_summary: wire::DataSummary {
                name: Self::data_name(&job.plan.recipe),
                samples: Some(samples as u64),
                bytes: Some((samples * job.plan.shape.pixels()) as u64),
            },
            steps: job.plan.steps(),
            steps_per_epoch: job.plan.steps_per_epoch(),
            settings,
            memory: MemoryNeeds::of(job, settings.spread),
            ..Self::default()
        }
    }

    pub fn data_name(recipe: &Recipe) -> String {
        one_line(recipe.data.as_deref().unwrap_or(MNIST))
    }

    pub fn job(&self, Inputs { data, start }: &Inputs) -> Result<Job> {
        let recipe = Recipe::parse(&self.recipe, &[])?;
        Job::with_id(self.id.clone(), recipe, (**data).clone(), start.clone())
    }

    pub fn epochs(&self) -> u64 {
        self.epochs_in(self.steps)
    }

    /// The number of epochs that have begun once `steps` steps are done.
    pub fn epochs_in(&self, steps: u64) -> u64 {
        steps.div_ceil(self.steps_per_epoch.max(1))
    }
}
