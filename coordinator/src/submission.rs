//! From a submission to its tickets, and from a ticket to its job.

use std::num::NonZeroU64;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Job, Recipe, limits};
use lockstep_proto::wire;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::machine::{Settings, Spread, Ticket};
use crate::session::printable;
use crate::storage::Inputs;

impl Ticket {
    /// Checks all the jobs of a submission, and finds their ids. There is at least one.
    pub fn all(submission: &wire::Submission, inputs: &Inputs) -> Result<Vec<Self>> {
        let (variants, limit) = (&submission.variants, limits::SWEEP_JOBS);
        let count = variants.len();
        ensure!((1..=limit).contains(&count), "a submission has 1 to {limit} jobs, not {count}");
        let one = |(place, variant): (usize, &wire::Variant)| {
            let ticket = Self::of(submission, variant, inputs).map(|new| Self { place, ..new });
            match &variant.settings[..] {
                [] => ticket,
                settings => ticket.with_context(|| format!("with {}", settings.join(" "))),
            }
        };
        let mut tickets = variants.par_iter().enumerate().map(one).collect::<Result<Vec<_>>>()?;
        if count == 1 && variants[0].settings.is_empty() {
            return Ok(tickets);
        }

        let ids: Vec<_> = tickets.iter().map(|ticket| ticket.id.clone()).collect();
        let sweep = format!("{:.12x}", Sha256::digest(ids.concat()));
        for (ticket, variant) in tickets.iter_mut().zip(variants) {
            if let Some(twin) = ids[..ticket.place].iter().position(|id| *id == ticket.id) {
                let [twin, own] = [&variants[twin], variant].map(|one| one.settings.join(" "));
                bail!("{twin} and {own} are the same job");
            }
            let settings = variant.settings.iter().map(|text| text.replace(char::is_control, " "));
            ticket
                .sweeps
                .push(wire::SweepPoint { sweep: sweep.clone(), settings: settings.collect() });
            ticket.submitted_as = sweep.clone();
        }
        Ok(tickets)
    }

    /// With the usual settings, and no stored inputs.
    pub fn of_job(Job { id, plan, .. }: &Job) -> Self {
        Self {
            id: id.clone(),
            recipe: plan.recipe.to_toml(),
            steps: plan.steps(),
            steps_per_epoch: plan.steps_per_epoch(),
            submitted_as: id.clone(),
            ..Self::default()
        }
    }

    pub fn job(&self, Inputs { data, start }: &Inputs) -> Result<Job> {
        let recipe = Recipe::parse(&self.recipe, &[])?;
        Job::with_id(self.id.clone(), recipe, (**data).clone(), start.clone())
    }

    fn of(submission: &wire::Submission, variant: &wire::Variant, inputs: &Inputs) -> Result<Self> {
        let length = variant.recipe.len() + variant.settings.iter().map(String::len).sum::<usize>();
        let limit = limits::RECIPE_BYTES;
        ensure!(length as u64 <= limit, "the recipe is past the limit of {limit} bytes");
        let recipe = Recipe::parse(&variant.recipe, &[])?;
        let job = Job::new(recipe, (*inputs.data).clone(), inputs.start.clone())?;
        ensure!(
            variant.settings.is_empty() || job.validation.is_some(),
            "a sweep is ranked by validation accuracy, and `validation` holds out no sample"
        );
        Ok(Self {
            name: printable(&submission.name),
            data: submission.data.clone(),
            start: submission.start.clone(),
            settings: Settings {
                spread: if submission.spread_all { Spread::All } else { Spread::Auto },
                eval_every: NonZeroU64::new(submission.eval_every),
                ..Settings::default()
            },
            ..Self::of_job(&job)
        })
    }
}
