//! What one `submit` or `train` asks for: a job, or the jobs of a sweep.

use std::num::NonZeroU64;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::{Job, Recipe, limits};
use lockstep_proto::{one_line, printable, wire};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::inputs::{Inputs, sha256};
use crate::spread::Spread;
use crate::ticket::{Settings, Ticket};

/// One job that was submitted by itself, or a sweep. A job may be in several.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Submission {
    /// The job's id, or the sweep's.
    pub id: String,
    /// A coordinator counts its submissions, so the latest has the highest.
    pub number: u64,
    /// In the order of the grid.
    pub jobs: Vec<SubmittedJob>,
    /// Whether it was migrated from release 0.2, and may have had more jobs than it lists.
    pub is_partial: bool,
}

/// One job of a submission.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SubmittedJob {
    pub job: String,
    /// What sets it apart in its sweep, each as `KEY=VALUE`.
    pub settings: Vec<String>,
}

impl Submission {
    /// Checks all the jobs of a request, and finds their ids. There is at least one.
    pub fn new(request: &wire::Submission, inputs: &Inputs) -> Result<(Self, Vec<Ticket>)> {
        let (variants, limit) = (&request.variants, limits::SWEEP_JOBS);
        let count = variants.len();
        ensure!((1..=limit).contains(&count), "a submission has 1 to {limit} jobs, not {count}");
        let one = |(place, variant): (usize, &wire::Variant)| {
            let ticket = check_variant(request, variant, inputs).map(|new| Ticket { place, ..new });
            match &variant.settings[..] {
                [] => ticket,
                settings => ticket.with_context(|| format!("with {}", settings.join(" "))),
            }
        };
        let tickets = variants.par_iter().enumerate().map(one).collect::<Result<Vec<_>>>()?;
        if count == 1 && variants[0].settings.is_empty() {
            return Ok((Self::of_one(&tickets[0]), tickets));
        }

        let mut jobs = Vec::<SubmittedJob>::new();
        for (ticket, variant) in tickets.iter().zip(variants) {
            let settings = variant.settings.iter().map(|text| one_line(text));
            let member = SubmittedJob { job: ticket.id.clone(), settings: settings.collect() };
            if let Some(twin) = jobs.iter().find(|other| other.job == member.job) {
                let [twin, own] = [twin, &member].map(|one| one.settings.join(" "));
                bail!("{twin} and {own} are the same job");
            }
            jobs.push(member);
        }
        Ok((Self { id: Self::sweep_id(&jobs), jobs, ..Self::default() }, tickets))
    }

    pub fn of_one(ticket: &Ticket) -> Self {
        let jobs = vec![SubmittedJob { job: ticket.id.clone(), settings: Vec::new() }];
        Self { id: ticket.id.clone(), number: ticket.submission, jobs, is_partial: false }
    }

    pub fn sweep_id(jobs: &[SubmittedJob]) -> String {
        let ids: String = jobs.iter().map(|member| &*member.job).collect();
        sha256(ids)[..12].to_owned()
    }

    pub fn is_sweep(&self) -> bool {
        self.job_ids().any(|job| job != self.id)
    }

    pub fn job_ids(&self) -> impl Iterator<Item = &str> {
        self.jobs.iter().map(|member| &*member.job)
    }

    pub fn has_job(&self, id: &str) -> bool {
        self.job_ids().any(|job| job == id)
    }
}

fn check_variant(
    request: &wire::Submission,
    variant: &wire::Variant,
    inputs: &Inputs,
) -> Result<Ticket> {
    let labels = variant.settings.iter().chain(&variant.changes);
    let length = variant.recipe.len() + labels.map(|label| label.len() + 1).sum::<usize>();
    let limit = limits::RECIPE_BYTES;
    ensure!(length as u64 <= limit, "the recipe is past the limit of {limit} bytes");
    let recipe = Recipe::parse(&variant.recipe, &[])?;
    let job = Job::new(recipe, (*inputs.data).clone(), inputs.start.clone())?;
    ensure!(
        variant.settings.is_empty() || job.validation.is_some(),
        "a sweep is ranked by validation accuracy, and `validation` holds out no sample"
    );
    let settings = Settings {
        spread: Spread::of_request(request),
        eval_every: NonZeroU64::new(request.eval_every),
        ..Settings::default()
    };
    Ok(Ticket {
        name: printable(&request.name),
        data: request.data.clone(),
        start: request.start.clone(),
        changes: variant.changes.iter().map(|text| one_line(text)).collect(),
        ..Ticket::new(&job, settings)
    })
}
