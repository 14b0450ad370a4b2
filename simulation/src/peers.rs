//! The connections between processes. They can be cut in either direction, without a reset.

use std::collections::BTreeMap;

use lockstep_common::Tensor;
use lockstep_coordinator::core::{Time, WorkerId};
use lockstep_proto::wire;

use crate::process::Process;
use crate::timeline::{Happening, Timeline, Wake, millis};

#[derive(Default)]
pub struct PeerNetwork {
    /// Until when nothing gets from one process to another.
    pub cuts: BTreeMap<(usize, usize), Time>,
    /// Whether handshakes get through and parts do not, as where large packets are dropped.
    pub loses_parts: bool,
}

impl PeerNetwork {
    /// A handshake needs both directions, and a peer that runs and knows the caller.
    pub fn dial(
        &self,
        timeline: &mut Timeline,
        processes: &[Process],
        (from, id): (usize, WorkerId),
        reached: wire::Reached,
    ) {
        let (caller, now) = (&processes[from], timeline.now);
        let is_wanted =
            caller.peers_version == reached.version && caller.peers.contains(&reached.peer);
        let Some(peer) = find(processes, reached.peer).filter(|peer| peer.is_reachable) else {
            return;
        };
        if caller.connection != Some(id) || !is_wanted {
            return;
        }
        let is_cut = self.heals_at(from, peer.index).max(self.heals_at(peer.index, from)) > now;
        match !is_cut && peer.frozen_until <= now && peer.peers.contains(&id) {
            true => timeline.at(now, Happening::Wake(from, id, Wake::Reached(reached))),
            false => timeline.after(millis(100), Happening::Dial(from, id, reached)),
        }
    }

    /// As with TCP, what is sent into a cut arrives once that heals, unless either end hangs up.
    pub fn post(
        &self,
        timeline: &mut Timeline,
        processes: &mut [Process],
        (from, to): (usize, WorkerId),
        (part, values): (wire::Part, Tensor),
    ) {
        let sender = &processes[from];
        let is_known =
            |peer: &&Process| sender.connection.is_some_and(|id| peer.peers.contains(&id));
        let Some(peer) = find(processes, to).filter(is_known).map(|peer| peer.index) else {
            return;
        };
        match self.heals_at(from, peer) {
            _ if self.loses_parts => {}
            time if time > timeline.now => {
                timeline.at(time, Happening::Post(from, to, part, values))
            }
            _ => {
                let bytes = size_of_val(&values[..]);
                processes[peer].deliver(timeline, to, Wake::Parcel(part, values), bytes);
            }
        }
    }

    fn heals_at(&self, from: usize, to: usize) -> Time {
        self.cuts.get(&(from, to)).copied().unwrap_or_default()
    }
}

fn find(processes: &[Process], id: WorkerId) -> Option<&Process> {
    processes.iter().find(|process| process.connection == Some(id))
}
