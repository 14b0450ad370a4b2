//! Estimates a team's time for a round, from its members' speeds and links. It knows nothing of
//! shared cores and caches, so a team that it favours must still win a trial.

use lockstep_common::Plan;

use super::speed::Speed;
use super::worker::{WorkerId, Workers};

pub(super) struct Forecast<'a> {
    pub plan: &'a Plan,
    pub workers: &'a Workers,
    /// Stands in for the speed of a worker that has not been measured.
    pub typical: &'a Speed,
}

impl Forecast<'_> {
    pub fn round_seconds(&self, team: &[WorkerId]) -> f64 {
        let samples = self.plan.most_round_samples();
        let typical = self.typical.seconds(1.0, 0);
        let pace = |id| self.workers[id].speed.seconds_per_sample.measured().unwrap_or(typical);
        let rate: f64 = team.iter().map(|id| pace(id).recip()).sum();
        let compute = samples as f64 / rate;
        let link = self.slowest_link(team).map_or(0.0, |(_, link)| link);
        if team.len() != 1 {
            // The parameters go out, and a sum comes back.
            return compute + 2.0 * link.max(self.coordinator_link(team));
        }
        // A lease sends its state once an epoch, while it computes.
        compute.max(link * (self.plan.state_tensors() * samples) as f64 / self.plan.samples as f64)
    }

    pub fn adds_remote_worker(&self, team: &[WorkerId], challenger: &[WorkerId]) -> bool {
        challenger.iter().any(|id| !team.contains(id) && self.workers[id].is_remote())
    }

    /// A member whose transfers alone take longer than the whole round would take without it.
    pub fn slow_member(&self, team: &[WorkerId]) -> Option<WorkerId> {
        let (slowest, link) = self.slowest_link(team)?;
        let others: Vec<_> = team.iter().copied().filter(|&id| id != slowest).collect();
        (!others.is_empty() && 2.0 * link > self.round_seconds(&others)).then_some(slowest)
    }

    /// The time that the coordinator's link takes for each direction. Members that have ports can
    /// be adders for each other, and then need one tensor between them.
    fn coordinator_link(&self, team: &[WorkerId]) -> f64 {
        let (mut shared, mut separate) = (0.0, 0.0);
        for worker in team.iter().map(|id| &self.workers[id]) {
            let seconds = worker.own_link_seconds(self.plan).unwrap_or(0.0);
            match worker.contact {
                Some(_) => shared = seconds.max(shared),
                None => separate += seconds,
            }
        }
        shared + separate
    }

    /// `None` until every member's link is known.
    fn slowest_link(&self, team: &[WorkerId]) -> Option<(WorkerId, f64)> {
        let links = team.iter().map(|&id| Some((id, self.workers[&id].link_seconds()?)));
        links.collect::<Option<Vec<_>>>()?.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
