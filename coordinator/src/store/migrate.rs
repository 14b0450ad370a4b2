//! Reads version 1 of the ticket and of the outcome, which release 0.2 wrote.
//!
//! That release had no record of a sweep. Each ticket named the last eight sweeps that it was in,
//! and its place in only the last one. A sweep's id is the hash of its jobs' ids in their order, so
//! a guess at the rest can be checked.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use lockstep_common::{Recipe, natural_order};
use lockstep_files as files;
use lockstep_jobs::{Submission, SubmittedJob, Ticket, recipe_entries};
use serde::Deserialize;
use tracing::warn;

use super::job::{OUTCOME, OUTCOME_V1, StoredOutcome};
use super::sealed::{self, JSON_BYTES};

const TICKET_V1: &str = "ticket.v1.json";
const SWEEPS_IN_A_TICKET: usize = 8;
/// Enough for every order of eight jobs.
const MAX_GUESSES: usize = 50_000;

#[derive(Deserialize)]
struct TicketV1 {
    #[serde(flatten)]
    ticket: Ticket,
    /// Its own id, or that of the sweep in which it was last submitted.
    submitted_as: String,
    sweeps: Vec<SweepPointV1>,
}

#[derive(Deserialize)]
struct SweepPointV1 {
    sweep: String,
    settings: Vec<String>,
}

/// The old tickets in these jobs' folders, and the submissions that they came from.
pub(super) fn read_tickets(folders: &[PathBuf]) -> Result<(Vec<Ticket>, Vec<Submission>)> {
    let mut old = Vec::new();
    for folder in folders {
        let path = folder.join(TICKET_V1);
        let Some(bytes) = files::read_if_exists(&path, JSON_BYTES)? else { continue };
        match serde_json::from_slice::<TicketV1>(&bytes) {
            Ok(job) if folder.ends_with(&job.ticket.id) => old.push(job),
            _ => {
                warn!("{} is damaged; submit the job again to carry on", path.display());
                files::set_aside(folder, &[TICKET_V1])?;
            }
        }
    }
    old.sort_by_key(|job| (job.ticket.submission, job.ticket.place));
    let submissions = submissions(&old);
    let with_data_name = |TicketV1 { mut ticket, .. }| {
        let recipe = Recipe::parse(&ticket.recipe, &[]);
        ticket.data_summary.name = recipe.as_ref().map(Ticket::data_name).unwrap_or_default();
        ticket
    };
    Ok((old.into_iter().map(with_data_name).collect(), submissions))
}

/// A damaged one is passed over, since the job's checkpoint brings it back.
pub(super) fn convert_outcome(folder: &Path) -> Result<()> {
    let bytes = files::read_if_exists(&folder.join(OUTCOME_V1), JSON_BYTES)?.unwrap_or_default();
    let Ok(progress) = serde_json::from_slice(&bytes) else { return Ok(()) };
    sealed::write(&folder.join(OUTCOME), &StoredOutcome { progress, model_sha256: None })
}

pub(super) fn remove_old(folder: &Path) -> Result<()> {
    [OUTCOME_V1, TICKET_V1].iter().try_for_each(|name| files::remove(&folder.join(name)))
}

fn submissions(old: &[TicketV1]) -> Vec<Submission> {
    let is_alone = |job: &&TicketV1| job.submitted_as == job.ticket.id;
    let alone = old.iter().filter(is_alone).map(|job| Submission::of_one(&job.ticket));
    let named = old.iter().filter(|job| job.ticket.is_named_at_start && !is_alone(job));
    let named = named.map(|job| Submission { number: 0, ..Submission::of_one(&job.ticket) });
    let ids: BTreeSet<_> = old.iter().flat_map(|job| &job.sweeps).map(|at| &*at.sweep).collect();
    alone.chain(named).chain(ids.into_iter().map(|id| sweep(id, old))).collect()
}

/// Rebuilds a sweep. Its jobs are *placed* if it was their last submission, so that their place is
/// known, and *moved* if they were submitted again later. *Lookalikes* are jobs that may have been
/// in it, but have since been in eight other sweeps and no longer name it.
fn sweep(id: &str, old: &[TicketV1]) -> Submission {
    let member = |job: &TicketV1| {
        let point = job.sweeps.iter().find(|point| point.sweep == id)?;
        Some(SubmittedJob { job: job.ticket.id.clone(), settings: point.settings.clone() })
    };
    let known: Vec<_> = old.iter().filter_map(|job| Some((job, member(job)?))).collect();
    let (placed, moved): (Vec<_>, Vec<_>) =
        known.iter().partition(|(job, _)| job.submitted_as == id);
    let has_forgotten =
        |job: &&TicketV1| job.sweeps.len() == SWEEPS_IN_A_TICKET && member(job).is_none();
    let (example, SubmittedJob { settings, .. }) = &known[0];
    let lookalikes = old.iter().filter(has_forgotten);
    let lookalikes = lookalikes.filter_map(|job| lookalike(&job.ticket, &example.ticket, settings));
    let unplaced: Vec<_> = moved.iter().map(|(_, job)| job.clone()).chain(lookalikes).collect();

    let with_placed = |unplaced: Vec<&SubmittedJob>| {
        let mut jobs: Vec<SubmittedJob> = unplaced.into_iter().cloned().collect();
        for (job, member) in &placed {
            jobs.insert(job.ticket.place.min(jobs.len()), member.clone());
        }
        jobs
    };
    // The likeliest guesses come first. Jobs that moved to a later sweep together are mostly still
    // in their order, and a grid's values mostly rise.
    let (moved, lookalikes) = unplaced.split_at(moved.len());
    let by_value = unplaced.iter().sorted_by_key(|job| natural_order(&job.settings.concat()));
    let with_lookalikes = (0..=lookalikes.len()).flat_map(|count| {
        let places = (0..moved.len() + count).combinations(count);
        lookalikes.iter().permutations(count).cartesian_product(places).map(|(jobs, places)| {
            let mut guess = Vec::from_iter(moved);
            places.into_iter().zip(jobs).for_each(|(place, job)| guess.insert(place, job));
            guess
        })
    });
    let any_order =
        (moved.len()..=unplaced.len()).flat_map(|count| unplaced.iter().permutations(count));
    let guesses = std::iter::once(by_value.collect())
        .chain(with_lookalikes.take(MAX_GUESSES))
        .chain(any_order.take(MAX_GUESSES));
    let found = guesses.map(with_placed).find(|jobs| Submission::sweep_id(jobs) == id);
    Submission {
        id: id.to_owned(),
        number: placed.first().map_or(0, |(job, _)| job.ticket.submission),
        is_partial: found.is_none(),
        jobs: found.unwrap_or_else(|| with_placed(moved.iter().collect())),
    }
}

/// The job as a member of a sweep, if it differs from `member` only in the keys of `settings`.
fn lookalike(job: &Ticket, member: &Ticket, settings: &[String]) -> Option<SubmittedJob> {
    let [own, members] = [job, member].map(|ticket| || recipe_entries(&ticket.recipe));
    let keys: Vec<_> = settings.iter().filter_map(|text| Some(text.split_once('=')?.0)).collect();
    // The data's path is no part of a job, and the shards follow from a batch size that is swept.
    let is_fixed = |(key, _): &(&str, _)| !keys.contains(key) && !["data", "shards"].contains(key);
    let is_alike = (&job.data, &job.start) == (&member.data, &member.start)
        && own().filter(is_fixed).eq(members().filter(is_fixed));
    let setting = |key: &&str| {
        let (_, value) = own().find(|(other, _)| other == key)?;
        Some(format!("{key}={value}"))
    };
    let settings = keys.iter().map(setting).collect::<Option<_>>()?;
    is_alike.then(|| SubmittedJob { job: job.id.clone(), settings })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(seeds: &[u32]) -> Vec<SubmittedJob> {
        let member = |seed| SubmittedJob {
            job: format!("{seed:012}"),
            settings: vec![format!("seed={seed}")],
        };
        seeds.iter().map(member).collect()
    }

    /// Stores the first `count` jobs of a sweep over these seeds, as release 0.2 did.
    fn submit(old: &mut Vec<TicketV1>, seeds: &[u32], count: usize) {
        let id = Submission::sweep_id(&members(seeds));
        let submission = old.last().map_or(1, |job| job.ticket.submission + 1);
        for (place, SubmittedJob { job, settings }) in
            members(seeds).into_iter().enumerate().take(count)
        {
            let before = old.iter().position(|old| old.ticket.id == job).map(|at| old.remove(at));
            let mut sweeps = before.map(|job| job.sweeps).unwrap_or_default();
            sweeps.push(SweepPointV1 { sweep: id.clone(), settings });
            let sweeps = sweeps.split_off(sweeps.len().saturating_sub(SWEEPS_IN_A_TICKET));
            let recipe = format!("epochs = 2\nseed = {}\n", seeds[place]);
            let ticket = Ticket { id: job, recipe, submission, place, ..Ticket::default() };
            old.push(TicketV1 { ticket, submitted_as: id.clone(), sweeps });
        }
    }

    #[test]
    fn sweeps_get_back_their_order_and_the_jobs_that_forgot_them() {
        let mut grids = vec![vec![5, 1, 9, 3], vec![3, 9], (30..60).rev().collect()];
        grids.push((29..60).rev().collect());
        grids.extend((10..19).map(|other| vec![other, 1]));
        let shuffled = vec![109, 101, 108, 102, 107, 103, 106, 104, 105];
        grids.push([&[100], &shuffled[..]].concat());
        grids.extend((110..118).map(|other| vec![100, other]));
        grids.push([&shuffled[..], &[120]].concat());
        let mut old = Vec::new();
        grids.iter().for_each(|seeds| submit(&mut old, seeds, seeds.len()));
        submit(&mut old, &[70, 71, 72], 2);

        for seeds in grids {
            let found = sweep(&Submission::sweep_id(&members(&seeds)), &old);
            assert!(found.jobs == members(&seeds) && !found.is_partial, "{seeds:?}");
        }
        let cut = sweep(&Submission::sweep_id(&members(&[70, 71, 72])), &old);
        assert!(cut.jobs == members(&[70, 71]) && cut.is_partial);
    }
}
