//! The jobs that a user means by a name, and the best of them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::wire::{JobStatus, Status, SweepPoint};

/// The name of the latest submission.
pub const LATEST: &str = "latest";

/// A shorter beginning of an id is too likely to be a slip.
const SHORTEST_PREFIX: usize = 4;

/// One job, or the jobs of a sweep.
pub struct Selection<'a> {
    pub id: &'a str,
    /// In the order of the grid.
    pub jobs: Vec<&'a JobStatus>,
}

impl Status {
    /// `name` is [`LATEST`], or the id of a job or of a sweep, or the beginning of one.
    pub fn select(&self, name: &str) -> Result<Selection<'_>> {
        ensure!(!self.jobs.is_empty(), "the coordinator has no jobs");
        let name = if name == LATEST { &self.latest } else { name };
        let is_meant = |id: &&str| name.len() >= SHORTEST_PREFIX && id.starts_with(name);
        let ids: BTreeSet<_> = self.jobs.iter().flat_map(JobStatus::ids).filter(is_meant).collect();
        match Vec::from_iter(ids)[..] {
            [] => bail!("there is no job or sweep {name:?}; `lockstep status --all` lists them"),
            [id] => {
                let jobs = self.jobs.iter().filter(|job| job.ids().any(|own| own == id));
                let mut jobs: Vec<_> = jobs.collect();
                jobs.sort_by_key(|job| job.point_in(id).map(|point| point.place));
                Ok(Selection { id, jobs })
            }
            ref ids => bail!("{name:?} could be {}", ids.join(" or ")),
        }
    }
}

impl JobStatus {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.state, "done" | "failed" | "cancelled")
    }

    fn point_in(&self, sweep: &str) -> Option<&SweepPoint> {
        self.sweeps.iter().find(|point| point.sweep == sweep)
    }

    fn ids(&self) -> impl Iterator<Item = &str> {
        self.sweeps.iter().map(|point| &*point.sweep).chain([&*self.id])
    }
}

impl<'a> Selection<'a> {
    pub fn is_sweep(&self) -> bool {
        self.jobs[0].id != self.id
    }

    /// Whether it is a sweep that lacks some of its jobs.
    pub fn is_partial(&self) -> bool {
        self.jobs[0].point_in(self.id).is_some_and(|point| point.is_partial)
    }

    /// What sets a job apart in this sweep, each as `KEY=VALUE`.
    pub fn settings(&self, job: &'a JobStatus) -> &'a [String] {
        job.point_in(self.id).map_or(&[], |point| &point.settings)
    }

    /// Those that are done come first, by validation accuracy. The test set has no say, not even
    /// in a tie, or its accuracy would flatter the winner.
    pub fn ranked(&self) -> Vec<&'a JobStatus> {
        let merit = |job: &JobStatus| {
            job.fingerprint.as_ref().map_or(-1.0, |_| job.validation_accuracy.unwrap_or(0.0))
        };
        let mut jobs = self.jobs.clone();
        jobs.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
        jobs
    }

    /// The job whose model stands for all of them.
    pub fn best(&self) -> Result<&'a JobStatus> {
        let (id, best) = (self.id, self.ranked()[0]);
        Some(best).filter(|best| best.fingerprint.is_some()).with_context(|| {
            match self.is_sweep() {
                true => format!("no job of sweep {id} is done, so it has no model"),
                false => format!("job {id} has no model: its state is {}", best.state),
            }
        })
    }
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
        assert_eq!(status().select(LATEST).unwrap().best().unwrap().id, "bbbb00");
    }

    #[test]
    fn a_name_must_mean_one_thing() {
        let status = status();
        assert_eq!(status.select("aaaa1").unwrap().id, "aaaa11");
        for (name, message) in [("aaaa", "aaaa00 or aaaa11"), ("c", "no job"), ("", "no job")] {
            assert!(status.select(name).err().unwrap().to_string().contains(message), "{name}");
        }
    }
}
