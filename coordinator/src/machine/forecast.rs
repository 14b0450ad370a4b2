//! What a team would cost, from its members' speeds and links. It knows nothing of shared cores and
//! caches, so it only keeps out what is sure to lose; trials decide the rest.

use lockstep_common::Plan;

use super::speed::Speed;
use super::{WorkerId, Workers};

pub(super) struct Forecast<'a> {
    pub plan: &'a Plan,
    pub workers: &'a Workers,
    /// Stands in for the speed of a worker that has not been measured.
    pub typical: &'a Speed,
}

impl Forecast<'_> {
    pub fn round_seconds(&self, team: &[WorkerId]) -> f64 {
        let samples = self.plan.most_round_samples();
        let pace = |id| {
            self.workers[id]
                .speed
                .seconds_per_sample
                .measured()
                .unwrap_or(self.typical.seconds(1.0, 0))
        };
        let rate: f64 = team.iter().map(|id| pace(id).recip()).sum();
        let (compute, link) =
            (samples as f64 / rate, self.slowest_link(team).map_or(0.0, |(_, link)| link));
        match team {
            // A lease sends its state once an epoch, while it computes.
            [_] => compute.max(
                link * (self.plan.state_tensors() * samples) as f64 / self.plan.samples as f64,
            ),
            _ => compute + 2.0 * link,
        }
    }

    /// The time that is lost if a challenger is given so many rounds and does no better than foreseen.
    pub fn trial_seconds(&self, team: &[WorkerId], challenger: &[WorkerId], rounds: usize) -> f64 {
        let newcomers: Vec<_> =
            challenger.iter().copied().filter(|id| !team.contains(id)).collect();
        let link = self.slowest_link(&newcomers).map_or(0.0, |(_, link)| link);
        let handovers = if challenger.len() == 1 { 2 * self.plan.state_tensors() } else { 0 };
        (self.round_seconds(challenger) - self.round_seconds(team)) * rounds as f64
            + link * handovers as f64
    }

    /// A member whose transfers alone take longer than the whole round would take without it.
    pub fn drag(&self, team: &[WorkerId]) -> Option<WorkerId> {
        let (slowest, link) = self.slowest_link(team)?;
        let others: Vec<_> = team.iter().copied().filter(|&id| id != slowest).collect();
        (!others.is_empty() && 2.0 * link > self.round_seconds(&others)).then_some(slowest)
    }

    fn slowest_link(&self, team: &[WorkerId]) -> Option<(WorkerId, f64)> {
        team.iter()
            .map(|&id| (id, self.workers[&id].link_seconds()))
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
