//! Which of a job's workers can reach each other, and so which of them can be adders.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_proto::wire::{self, order};

use super::worker::{WorkerId, Workers};
use crate::messages::Action;

/// An adder's link and memory take every member's share, so there must be one for so many members.
const MAX_MEMBERS_PER_ADDER: usize = 4;

#[derive(Default)]
pub(super) struct Links {
    /// The workers that have been told of each other, each with those that it has dialled.
    reaches: BTreeMap<WorkerId, BTreeSet<WorkerId>>,
    /// A team and its group, until a link changes. Finding a group looks at every pair of workers,
    /// which is too slow for each round of a large team.
    last_group: Option<(BTreeSet<WorkerId>, Option<Group>)>,
}

/// The workers that exchange their tensors among themselves.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Group {
    /// The adders come first.
    pub members: Vec<WorkerId>,
    pub adders: usize,
}

impl Links {
    /// Returns the orders after which exactly the `team` know each other. They must all have ports.
    pub fn introduce(&mut self, team: BTreeSet<WorkerId>, workers: &mut Workers) -> Vec<Action> {
        // A worker that has been with another job meanwhile has forgotten its peers.
        let stays = |id: &WorkerId| team.contains(id) && workers[id].has_peers;
        let removed: Vec<_> = self.reaches.keys().copied().filter(|id| !stays(id)).collect();
        if removed.is_empty() && self.reaches.len() == team.len() {
            return Vec::new();
        }
        self.last_group = None;
        self.reaches.retain(|id, _| stays(id));
        let contact = |id: &WorkerId| Some((*id, workers[id].contact.clone()?));
        let all: BTreeMap<_, _> = team.iter().filter_map(contact).collect();
        let mut added = all.clone();
        added.retain(|id, _| !self.reaches.contains_key(id));

        let mut orders = Vec::new();
        for (&id, worker) in workers {
            if !team.contains(&id) {
                orders.extend(worker.forget_peers().map(|order| Action::order(id, order)));
                continue;
            }
            let mut peers = match added.contains_key(&id) {
                true => wire::Peers { added: all.clone(), ..worker.start_peers() },
                false => {
                    let version = worker.peers_version;
                    wire::Peers { version, added: added.clone(), removed: removed.clone() }
                }
            };
            peers.added.remove(&id);
            self.reaches.entry(id).or_default().retain(|peer| !removed.contains(peer));
            orders.push(Action::order(id, order::Kind::Peers(peers)));
        }
        orders
    }

    pub fn record(&mut self, id: WorkerId, peer: WorkerId, is_open: bool) {
        let is_known = self.reaches.contains_key(&peer);
        if let Some(reached) = self.reaches.get_mut(&id).filter(|_| is_known) {
            _ = if is_open { reached.insert(peer) } else { reached.remove(&peer) };
            self.last_group = None;
        }
    }

    /// Those of these workers that can share a route, if any can.
    pub fn group(&mut self, team: &BTreeSet<WorkerId>) -> Option<Group> {
        let known = self.last_group.take().filter(|(last, _)| last == team);
        let found = known.unwrap_or_else(|| (team.clone(), self.find_group(team)));
        self.last_group.insert(found).1.clone()
    }

    fn find_group(&self, team: &BTreeSet<WorkerId>) -> Option<Group> {
        let linked: Vec<_> =
            team.iter().copied().filter(|id| self.reaches.contains_key(id)).collect();
        let reaches =
            |from: &WorkerId, to: &WorkerId| from == to || self.reaches[from].contains(to);
        let is_reachable = |to: &&WorkerId| linked.iter().any(|id| id != *to && reaches(id, to));
        let reachable: Vec<_> = linked.iter().filter(is_reachable).collect();
        // One that reaches few, such as a newcomer, would leave the others no adder in common.
        let reaches_most = |from: &WorkerId| {
            2 * reachable.iter().filter(|to| reaches(from, to)).count() > reachable.len()
        };
        let members: Vec<_> = linked.iter().copied().filter(reaches_most).collect();
        let (adders, others): (Vec<_>, Vec<_>) =
            members.iter().partition(|to| members.iter().all(|from| reaches(from, to)));
        let is_enough = members.len() > 1 && adders.len() * MAX_MEMBERS_PER_ADDER >= members.len();
        is_enough.then(|| Group { adders: adders.len(), members: [adders, others].concat() })
    }
}

impl Group {
    /// How many tensors of the model's size cross the busiest link in a round, one after another.
    pub fn tensors(&self) -> usize {
        2 * (self.members.len() - 1).div_ceil(self.adders)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// So many workers whose other links are all open.
    fn links(workers: u64, is_cut: impl Fn(u64, u64) -> bool) -> Links {
        let reached = |from| (0..workers).filter(|&to| to != from && !is_cut(from, to)).collect();
        let reaches = (0..workers).map(|from| (from, reached(from))).collect();
        Links { reaches, last_group: None }
    }

    /// The members and the number of adders, of the first workers.
    fn group_of(links: &mut Links, workers: u64) -> Option<(Vec<u64>, usize)> {
        links.group(&(0..workers).collect()).map(|group| (group.members, group.adders))
    }

    fn group(workers: u64, is_cut: impl Fn(u64, u64) -> bool) -> Option<(Vec<u64>, usize)> {
        group_of(&mut links(workers, is_cut), workers)
    }

    #[test]
    fn the_group_follows_the_team_and_its_links() {
        let mut links = links(4, |_, _| false);
        assert_eq!(group_of(&mut links, 3), Some((vec![0, 1, 2], 3)));
        assert_eq!(group_of(&mut links, 4), Some((vec![0, 1, 2, 3], 4)));
        links.record(2, 1, false);
        assert_eq!(group_of(&mut links, 4), Some((vec![0, 2, 3, 1], 3)));
        links.introduce(BTreeSet::new(), &mut Workers::new());
        assert_eq!(group_of(&mut links, 4), None);
    }

    #[test]
    fn an_adder_is_reached_by_every_member() {
        assert_eq!(group(4, |_, _| false), Some((vec![0, 1, 2, 3], 4)));
        assert_eq!(group(4, |_, to| to == 0), Some((vec![1, 2, 3, 0], 3)));
        assert_eq!(group(4, |from, to| (from, to) == (2, 1)), Some((vec![0, 2, 3, 1], 3)));
        assert_eq!(group(4, |from, _| from == 0), Some((vec![1, 2, 3], 3)));
        assert_eq!(group(2, |_, to| to == 0), Some((vec![1, 0], 1)));
        assert_eq!(group(2, |_, _| true), None);
        assert_eq!(group(5, |_, to| to > 0), None);
    }
}
