//! Whether a round goes through adders, and how long that should take.

use std::time::Duration;

use lockstep_common::Plan;

use super::links::Group;
use super::speed::Estimate;
use super::worker::{Worker, Workers};
use crate::time::Time;

/// Each failure in a row doubles the time that the next route is given, up to so many doublings.
const MAX_PATIENCE: u32 = 3;
/// From the second on, rounds go without a route for so many times what the failed one cost, which
/// also doubles. So a job never depends on a route, and loses less and less to one that cannot work.
const MAX_REST: u32 = 10;

/// A member's few direct transfers may include one in which it was frozen or cut off. So a route's
/// first guess is at most so many times what the members' fetches of shards have shown.
const MAX_GUESS_PER_FETCH: f64 = 4.0;

/// The last group that had a route, and its time for each of [`Group::tensors`].
#[derive(Default)]
pub(super) struct Routing {
    group: Group,
    seconds_per_tensor: Estimate,
    is_in_use: bool,
    failures: u32,
    rests_until: Time,
}

/// A group, and what is expected of its links.
pub(crate) struct RoutePlan {
    pub group: Group,
    pub seconds_per_tensor: f64,
    pub round_trip: Duration,
}

impl Routing {
    /// Without adders, every member's tensors cross the coordinator's link. With them, each tensor
    /// makes two hops instead of one, which a small model on a long link cannot make up for.
    pub fn choose(
        &mut self,
        now: Time,
        plan: &Plan,
        group: Option<Group>,
        workers: &Workers,
    ) -> Option<RoutePlan> {
        self.is_in_use = false;
        let group = group.filter(|_| now >= self.rests_until)?;
        let members = || group.members.iter().map(|id| &workers[id]);
        // Until a route has timed them, some round trips may be those of a link busy with shards.
        let round_trips = members().filter_map(|worker| worker.round_trip);
        let round_trip = if self.group == group { round_trips.max() } else { round_trips.min() };
        let round_trip = round_trip.unwrap_or_default();
        let link = members().map(|worker| worker.speed.seconds(0.0, 1)).fold(0.0, f64::max);
        let tensors_saved = 2 * group.members.len() - group.tensors();
        let latency = round_trip.as_secs_f64();
        if tensors_saved as f64 * (link - latency) <= 2.0 * latency {
            return None;
        }
        if self.group != group {
            (self.group, self.seconds_per_tensor) = (group.clone(), Estimate::default());
        }
        self.is_in_use = true;
        let patience = f64::from(1 << self.failures.min(MAX_PATIENCE));
        let own_link = |worker: &Worker| worker.own_link_seconds(plan).unwrap_or(link);
        let guess = link.min(MAX_GUESS_PER_FETCH * members().map(own_link).fold(0.0, f64::max));
        let seconds_per_tensor = patience * self.seconds_per_tensor.measured().unwrap_or(guess);
        Some(RoutePlan { group, seconds_per_tensor, round_trip })
    }

    /// The group of the latest round, if that had a route.
    pub fn group(&self) -> Option<&Group> {
        self.is_in_use.then_some(&self.group)
    }

    pub fn record(&mut self, transfer: Duration) {
        // If more patience was all that it needed, the earlier measurements no longer hold.
        if std::mem::take(&mut self.failures) > 0 {
            self.seconds_per_tensor = Estimate::default();
        }
        self.seconds_per_tensor.record(transfer, self.group.tensors() as u64);
    }

    /// One failure is usually a member's, and the others can go on without it.
    pub fn record_failure(&mut self, now: Time, lost: Duration) {
        self.failures = MAX_REST.min(self.failures + 1);
        if self.failures > 1 {
            self.rests_until = now + lost * (1 << self.failures);
        }
    }

    /// What a tensor will take at least, if the last group must share the coordinator's link. Their
    /// own measurements may be from when they were fewer.
    pub fn crowded_seconds_per_tensor(&self) -> f64 {
        let alone = self.seconds_per_tensor.measured().filter(|_| !self.is_in_use);
        alone.unwrap_or(0.0) * self.group.members.len() as f64
    }
}
