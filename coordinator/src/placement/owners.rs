//! Which worker computes which shards, and which shards each should have loaded.
//!
//! A new placement is only *wanted* until its workers have loaded their shards. The old owners
//! carry on meanwhile, so nobody waits for a worker that has just joined.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::{Itertools, chain};
use lockstep_common::Plan;

use super::worker::{Worker, WorkerId, Workers};
use crate::time::Time;

/// How often the shares are compared with the workers' speeds.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// Equal shares, or else the present ones, are kept while a round takes at most this many times as
/// long with them as with the best. Uneven shares need more sums, which that estimate leaves out.
const TOLERANCE: f64 = 1.2;

#[derive(Default)]
pub(super) struct Owners {
    /// For each shard, a worker that has it and is not late.
    owners: Vec<Option<WorkerId>>,
    /// For each shard, the worker that is to own it.
    wanted: Vec<Option<WorkerId>>,
    members: Vec<WorkerId>,
    /// Loads the data too, so that it can take over at once.
    standby: Option<WorkerId>,
    /// The number of shards that each member is to have.
    shares: Vec<usize>,
    review_at: Time,
    has_newcomer: bool,
    samples_per_shard: f64,
    shard_bytes: u64,
}

impl Owners {
    pub fn new(plan: &Plan) -> Self {
        let nobody = vec![None; plan.shards() as usize];
        Self {
            owners: nobody.clone(),
            wanted: nobody,
            samples_per_shard: plan.most_round_samples() as f64 / f64::from(plan.shards()),
            shard_bytes: plan.shard_bytes(0) as u64,
            ..Self::default()
        }
    }

    /// A worker that joins must be told what to hold, even if the placement stays the same.
    pub fn note_newcomer(&mut self) {
        self.has_newcomer = true;
    }

    /// Returns whether the shards that a worker should load may have changed.
    pub fn update(
        &mut self,
        now: Time,
        (members, standby): (Vec<WorkerId>, Option<WorkerId>),
        workers: &Workers,
    ) -> bool {
        let mut has_changed = std::mem::replace(&mut self.standby, standby) != standby;
        has_changed |= std::mem::take(&mut self.has_newcomer);
        if members != self.members {
            (self.members, self.review_at) = (members, now);
            self.shares.clear();
        }
        if now >= self.review_at {
            self.review_at = now + REVIEW_INTERVAL;
            self.shares = self.best_shares(workers);
            let wanted = self.lay_out(workers);
            has_changed |= wanted != self.wanted;
            self.wanted = wanted;
        }
        let owners = self.find_owners(workers);
        has_changed |= owners != self.owners;
        self.owners = owners;
        has_changed
    }

    /// Each shard's owner, unless one has none.
    pub fn all(&self) -> Option<Vec<WorkerId>> {
        self.owners.iter().copied().collect()
    }

    /// Whether every shard is with the worker that is to own it.
    pub fn is_settled(&self) -> bool {
        self.owners == self.wanted
    }

    /// The workers that own shards or may soon. Some come more than once.
    pub fn involved(&self) -> impl Iterator<Item = WorkerId> {
        chain!(
            self.members.iter().copied(),
            self.standby,
            self.owners.iter().flatten().copied().dedup()
        )
    }

    pub fn owned_by(&self, id: WorkerId) -> impl Iterator<Item = u32> {
        shards_of(&self.owners, Some(id))
    }

    pub fn wanted_of(&self, id: WorkerId) -> impl Iterator<Item = u32> {
        shards_of(&self.wanted, Some(id))
    }

    /// The shards that a worker should hold, the most urgent first. Its own are always included.
    /// Its cache is then filled up with those that it has already, and then their neighbours.
    pub fn to_hold(&self, worker: &Worker) -> Vec<u32> {
        let own = self.wanted_of(worker.id).chain(self.owned_by(worker.id)).unique().collect_vec();
        let preloads = !own.is_empty() || self.standby == Some(worker.id);
        // XOR orders the shards by their distance from the first in the tree of sums.
        let first = own.first().copied().unwrap_or(0);
        let neighbours = (0..self.owners.len() as u32).map(|n| first ^ n).filter(|_| preloads);
        let count = own.len().max((worker.profile.cache_bytes / self.shard_bytes) as usize);
        chain!(own, worker.held.iter().copied(), neighbours).unique().take(count).collect()
    }

    /// The number of shards for each member, so that they all finish at about the same time.
    fn best_shares(&self, workers: &Workers) -> Vec<usize> {
        let (shards, count) = (self.owners.len(), self.members.len());
        let speeds: Vec<_> = self.members.iter().map(|id| &workers[id].speed).collect();
        let seconds = |member: usize, share: usize| {
            speeds[member].seconds(share as f64 * self.samples_per_shard, 2)
        };
        // Each further shard goes to the member that would finish it first.
        let mut fastest = vec![1; count];
        for _ in count..shards {
            let next = |&member: &usize| seconds(member, fastest[member] + 1);
            let soonest = (0..count).min_by(|a, b| next(a).total_cmp(&next(b)));
            soonest.into_iter().for_each(|member| fastest[member] += 1);
        }
        let slowest = |shares: &[usize]| {
            (0..count).map(|member| seconds(member, shares[member])).fold(0.0, f64::max)
        };
        let limit = TOLERANCE * slowest(&fastest);
        let equal = (0..count).map(|member| (shards + member) / count).collect();
        let is_good = |shares: &Vec<usize>| shares.len() == count && slowest(shares) <= limit;
        [equal, self.shares.clone()].into_iter().find(is_good).unwrap_or(fastest)
    }

    /// Turns the shares into each shard's wanted owner. Each share is cut into powers of two, and
    /// the largest parts are placed first, so that each is a whole subtree and needs only one sum.
    /// Workers that have peers lie side by side, so that their adders can add their sums up further.
    fn lay_out(&self, workers: &Workers) -> Vec<Option<WorkerId>> {
        let mut shares: Vec<_> = self.members.iter().zip(&self.shares).collect();
        shares.sort_by_key(|(id, _)| workers[id].contact.is_none());
        let mut wanted = Vec::new();
        for size in (0..=self.owners.len().ilog2()).rev().map(|level| 1 << level) {
            for &(&id, _) in shares.iter().filter(|(_, share)| **share & size != 0) {
                wanted.extend(std::iter::repeat_n(Some(id), size));
            }
        }
        wanted.resize(self.owners.len(), None);
        wanted
    }

    /// The wanted owners once they are all ready. Until then a shard stays where it is, or goes to
    /// the least loaded worker that has it.
    fn find_owners(&self, workers: &Workers) -> Vec<Option<WorkerId>> {
        let if_able = |shard: usize, id: Option<WorkerId>| {
            id.filter(|id| workers.get(id).is_some_and(|worker| worker.can_compute(shard as u32)))
        };
        let shards = 0..self.owners.len();
        if shards.clone().all(|shard| if_able(shard, self.wanted[shard]).is_some()) {
            return self.wanted.clone();
        }
        let keep =
            |shard| if_able(shard, self.owners[shard]).or(if_able(shard, self.wanted[shard]));
        let mut owners: Vec<_> = shards.map(keep).collect();
        let mut loads = owners.iter().flatten().copied().counts();
        let unowned: BTreeSet<u32> = shards_of(&owners, None).collect();
        let mut holders: BTreeMap<u32, Vec<WorkerId>> = BTreeMap::new();
        for (&id, worker) in workers.iter().filter(|(_, worker)| !worker.is_late) {
            let held = worker.held.intersection(&unowned);
            held.for_each(|&shard| holders.entry(shard).or_default().push(id));
        }
        for (shard, holders) in holders {
            let owner = holders.into_iter().min_by_key(|id| loads.get(id).copied());
            owner.iter().for_each(|&id| *loads.entry(id).or_default() += 1);
            owners[shard as usize] = owner;
        }
        owners
    }
}

fn shards_of(table: &[Option<WorkerId>], id: Option<WorkerId>) -> impl Iterator<Item = u32> {
    (0..).zip(table).filter(move |(_, entry)| **entry == id).map(|(shard, _)| shard)
}
