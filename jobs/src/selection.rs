//! The jobs that a user means by a name, and the best of them.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use lockstep_proto::wire::{JobStatus, Status, SweepPoint};

/// The name of the latest submission.
pub const LATEST: &str = "latest";

/// A shorter prefix of an id is too likely to be a typing mistake.
const MIN_PREFIX_LENGTH: usize = 4;

/// One job, or the jobs of a sweep.
pub struct Selection<'a> {
    pub id: &'a str,
    /// In the order of the grid.
    pub jobs: Vec<&'a JobStatus>,
}

impl<'a> Selection<'a> {
    /// `name` is [`LATEST`], or the id of a job or of a sweep, or the beginning of one.
    pub fn find(status: &'a Status, name: &str) -> Result<Self> {
        ensure!(!status.jobs.is_empty(), "the coordinator has no jobs");
        let name = if name == LATEST { &status.latest } else { name };
        let is_meant = |id: &&str| name.len() >= MIN_PREFIX_LENGTH && id.starts_with(name);
        let ids: BTreeSet<_> = status.jobs.iter().flat_map(names).filter(is_meant).collect();
        match Vec::from_iter(ids)[..] {
            [] => bail!("there is no job or sweep {name:?}; `lockstep status --all` lists them"),
            [id] => {
                let is_selected = |job: &&JobStatus| names(job).any(|own| own == id);
                let mut jobs: Vec<_> = status.jobs.iter().filter(is_selected).collect();
                jobs.sort_by_key(|job| point_in(job, id).map(|point| point.place));
                Ok(Self { id, jobs })
            }
            ref ids => bail!("{name:?} could be {}", ids.join(" or ")),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.jobs.iter().all(|job| job.state().has_ended())
    }

    pub fn is_sweep(&self) -> bool {
        self.jobs[0].id != self.id
    }

    /// Whether it is a sweep that may lack some of its jobs.
    pub fn is_partial(&self) -> bool {
        point_in(self.jobs[0], self.id).is_some_and(|point| point.is_partial)
    }

    /// What sets a job apart in this sweep, each as `KEY=VALUE`.
    pub fn settings(&self, job: &'a JobStatus) -> &'a [String] {
        point_in(job, self.id).map_or(&[], |point| &point.settings)
    }

    /// Those that are done come first, by validation accuracy. A tie goes to the earlier in
    /// the grid: choosing by the test set would make the winner's test accuracy too high.
    pub fn ranked(&self) -> Vec<&'a JobStatus> {
        let score = |job: &JobStatus| {
            job.fingerprint.as_ref().map_or(-1.0, |_| job.validation_accuracy.unwrap_or(0.0))
        };
        let mut jobs = self.jobs.clone();
        jobs.sort_by(|a, b| score(b).total_cmp(&score(a)));
        jobs
    }

    /// The first of [`Selection::ranked`], if it is done.
    pub fn best(&self) -> Result<&'a JobStatus> {
        let (id, best) = (self.id, self.ranked()[0]);
        match best.fingerprint {
            Some(_) => Ok(best),
            None if self.is_sweep() => bail!("no job of sweep {id} is done, so it has no model"),
            None => bail!("job {id} has no model: its state is {}", best.state),
        }
    }
}

/// The ids by which a job can be selected: its sweeps' and its own.
fn names(job: &JobStatus) -> impl Iterator<Item = &str> {
    job.sweeps.iter().map(|point| &*point.sweep).chain([&*job.id])
}

fn point_in<'a>(job: &'a JobStatus, sweep: &str) -> Option<&'a SweepPoint> {
    job.sweeps.iter().find(|point| point.sweep == sweep)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status() -> Status {
        let job = |id: &str, is_done: bool, validation, test| JobStatus {
            id: id.to_owned(),
            fingerprint: is_done.then(String::new),
            validation_accuracy: Some(validation),
            test_accuracy: Some(test),
            sweeps: vec![SweepPoint { sweep: "cccc00".to_owned(), ..SweepPoint::default() }],
            ..JobStatus::default()
        };
        let jobs = vec![
            job("aaaa00", false, 0.99, 0.99),
            job("aaaa11", true, 0.8, 0.99),
            job("bbbb00", true, 0.9, 0.5),
            job("bbbb11", true, 0.9, 0.6),
        ];
        Status { jobs, latest: "cccc00".to_owned(), ..Status::default() }
    }

    #[test]
    fn the_best_is_done_and_chosen_without_the_test_set() {
        assert_eq!(Selection::find(&status(), LATEST).unwrap().best().unwrap().id, "bbbb00");
    }

    #[test]
    fn a_name_must_mean_one_thing() {
        let status = status();
        assert_eq!(Selection::find(&status, "aaaa1").unwrap().id, "aaaa11");
        for (name, message) in [("aaaa", "aaaa00 or aaaa11"), ("c", "no job"), ("", "no job")] {
            assert!(
                Selection::find(&status, name).err().unwrap().to_string().contains(message),
                "{name}"
            );
        }
    }
}
