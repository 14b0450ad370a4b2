//! A round's sums as they arrive in parts, and the update of each part that has come from all.
//!
//! While a sum is missing, the round may yet be given up. So until then the updates work on a copy
//! of the state, and neither a checkpoint nor an evaluation ever sees half of a round.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use lockstep_common::{Job, Node, State, Sum, Tensor};

use crate::messages::{Update, Updated};

pub(super) struct Parts {
    /// In ascending order of their lines.
    parts: Vec<Part>,
    shards: u32,
    /// The indices of those that have come from every shard, and wait for an update.
    ready: Vec<usize>,
    /// How many have yet to be given to an update.
    left: usize,
    /// What the updates so far have made. The one under way has it meanwhile.
    values: Option<Tensor>,
    is_finite: bool,
    is_updating: bool,
}

struct Part {
    lines: Range<usize>,
    sums: Vec<Sum>,
    /// How many shards they cover. It stays once an update has taken the sums.
    shards: u32,
}

impl Parts {
    pub fn new(cut: impl IntoIterator<Item = Range<usize>>, shards: u32) -> Self {
        let part = |lines| Part { lines, sums: Vec::new(), shards: 0 };
        let parts: Vec<_> = cut.into_iter().map(part).collect();
        let (left, ready) = (parts.len(), Vec::new());
        Self { parts, shards, ready, left, values: None, is_finite: true, is_updating: false }
    }

    /// Takes one or more whole parts of a node's sum. No other node that is kept may overlap it.
    pub fn add(&mut self, first_line: u64, Sum { node, values }: Sum) -> Result<()> {
        let first = self.parts.partition_point(|part| (part.lines.start as u64) < first_line);
        let (start, found) = (first_line as usize, values.len());
        let count = self.parts[first..].partition_point(|part| part.lines.end - start <= found);
        let parts = &mut self.parts[first..][..count];
        let lines = parts.first().zip(parts.last()).map(|(a, z)| a.lines.start..z.lines.end);
        ensure!(
            lines.is_some_and(|lines| lines.start == start && lines.len() == found),
            "expected a gradient's whole parts, found {found} lines from line {first_line}"
        );
        // A part may be whole already, with the sum of a worker that was lost before its last part.
        for (index, part) in (first..).zip(parts).filter(|(_, part)| part.shards < self.shards) {
            ensure!(!part.has(node), "a part of a gradient came twice");
            let values = values.slice(part.lines.start - start..part.lines.end - start);
            part.sums.push(Sum { node, values });
            part.shards += node.count();
            self.ready.extend((part.shards == self.shards).then_some(index));
        }
        Ok(())
    }

    pub fn has_all_of(&self, node: Node) -> bool {
        self.parts.iter().all(|part| part.shards == self.shards || part.has(node))
    }

    /// Drops what has come of a node, so that its shards can come again as other nodes.
    pub fn remove(&mut self, node: Node) {
        for part in self.parts.iter_mut().filter(|part| part.shards < self.shards) {
            part.shards -= node.count() * u32::from(part.has(node));
            part.sums.retain(|sum| sum.node != node);
        }
    }

    /// One update takes all the parts that are ready, and the next waits for its answer. The last
    /// also waits until the round `has_all_sums`, and then it may take the state's own values.
    pub fn start_update(
        &mut self,
        job: &Arc<Job>,
        state: &mut State,
        has_all_sums: bool,
        publishes: bool,
    ) -> Option<Update> {
        let is_last = self.ready.len() == self.left;
        if self.is_updating || self.ready.is_empty() || (is_last && !has_all_sums) {
            return None;
        }
        let values = self.values.take().unwrap_or_else(|| match is_last {
            true => std::mem::take(&mut state.values),
            false => state.values.clone(),
        });
        self.ready.sort();
        (self.left, self.is_updating) = (self.left - self.ready.len(), true);
        let take = |index: usize| {
            let Part { lines, sums, .. } = &mut self.parts[index];
            sums.sort_by_key(|sum| sum.node);
            (lines.start, std::mem::take(sums))
        };
        let parts = self.ready.drain(..).map(take).collect();
        Some(Update { job: job.clone(), step: state.step, values, parts, is_last, publishes })
    }

    pub fn is_updating(&self) -> bool {
        self.is_updating
    }

    pub fn receive_update(&mut self, Updated { values, is_finite }: Updated) {
        (self.values, self.is_updating) = (Some(values), false);
        self.is_finite &= is_finite;
    }

    /// Once every part is updated, the next values and whether their parameters are finite.
    pub fn finish(&mut self) -> Option<(Tensor, bool)> {
        Some((self.values.take_if(|_| self.left == 0)?, self.is_finite))
    }
}

impl Part {
    fn has(&self, node: Node) -> bool {
        self.sums.iter().any(|sum| sum.node == node)
    }
}
