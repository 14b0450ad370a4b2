//! From a submission to its tickets, and from a ticket to its job.

use std::num::NonZeroU64;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Job, Recipe, limits};
use lockstep_proto::wire;
use rayon::prelude::*;

use crate::machine::{Member, MemoryNeeds, Settings, Spread, Submission, Ticket};
use crate::session::printable;
use crate::storage::Inputs;

impl Submission {
    /// Checks all the jobs of a request, and finds their ids. There is at least one.
    pub fn new(request: &wire::Submission, inputs: &Inputs) -> Result<(Self, Vec<Ticket>)> {
        let (variants, limit) = (&request.variants, limits::SWEEP_JOBS);
        let count = variants.len();
        ensure!((1..=limit).contains(&count), "a submission has 1 to {limit} jobs, not {count}");
        let one = |(place, variant): (usize, &wire::Variant)| {
            let ticket = Ticket::of(request, variant, inputs).map(|new| Ticket { place, ..new });
            match &variant.settings[..] {
                [] => ticket,
                settings => ticket.with_context(|| format!("with {}", settings.join(" "))),
            }
        };
        let tickets = variants.par_iter().enumerate().map(one).collect::<Result<Vec<_>>>()?;
        if count == 1 && variants[0].settings.is_empty() {
            return Ok((Self::of_one(&tickets[0]), tickets));
        }

        let mut jobs = Vec::<Member>::new();
        for (ticket, variant) in tickets.iter().zip(variants) {
            let settings = variant.settings.iter().map(|text| text.replace(char::is_control, " "));
            let member = Member { job: ticket.id.clone(), settings: settings.collect() };
            if let Some(twin) = jobs.iter().find(|other| other.job == member.job) {
                let [twin, own] = [twin, &member].map(|one| one.settings.join(" "));
                bail!("{twin} and {own} are the same job");
            }
            jobs.push(member);
        }
        Ok((Self { id: Self::sweep_id(&jobs), jobs, ..Self::default() }, tickets))
    }
}

impl Ticket {
    /// With the usual settings, and no stored inputs.
    pub fn of_job(job: &Job) -> Self {
        Self {
            id: job.id.clone(),
            recipe: job.plan.recipe.to_toml(),
            steps: job.plan.steps(),
            steps_per_epoch: job.plan.steps_per_epoch(),
            memory: MemoryNeeds::of(job, Spread::default()),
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
        let spread = if submission.spread_all { Spread::All } else { Spread::Auto };
        Ok(Self {
            memory: MemoryNeeds::of(&job, spread),
            name: printable(&submission.name),
            data: submission.data.clone(),
            start: submission.start.clone(),
            settings: Settings {
                spread,
                eval_every: NonZeroU64::new(submission.eval_every),
                ..Settings::default()
            },
            ..Self::of_job(&job)
        })
    }
}
