//! The fixed binary tree along which the shards' sums are added.

use std::ops::Range;

/// A whole subtree: `count` shards from `first` on. `count` is a power of two that divides `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    first: u32,
    count: u32,
}

impl Node {
    /// `None` unless these shards are a subtree of the tree over `shards` shards.
    pub fn new(first: u32, count: u32, shards: u32) -> Option<Self> {
        let aligned = count.is_power_of_two() && first.is_multiple_of(count);
        (aligned && count <= shards && first <= shards - count).then_some(Self { first, count })
    }

    pub fn root(shards: u32) -> Self {
        assert!(shards.is_power_of_two());
        Self { first: 0, count: shards }
    }

    /// The fewest nodes that cover exactly the wanted shards, in ascending order.
    pub fn cover(self, wanted: &impl Fn(u32) -> bool) -> Vec<Node> {
        if self.shards().all(wanted) {
            vec![self]
        } else if self.shards().any(wanted) {
            self.split(self.count / 2).flat_map(|half| half.cover(wanted)).collect()
        } else {
            Vec::new()
        }
    }

    pub fn first(self) -> u32 {
        self.first
    }

    pub fn count(self) -> u32 {
        self.count
    }

    pub fn shards(self) -> Range<u32> {
        self.first..self.first + self.count
    }

    /// Two nodes either nest or are disjoint, so this is the only way to overlap.
    pub fn contains(self, other: Node) -> bool {
        self.count >= other.count && self.shards().contains(&other.first)
    }

    /// Adds up the losses of each shard's samples in turn, and then the shards along the tree.
    pub fn add_losses<'a>(
        self,
        shards: impl Iterator<Item = impl IntoIterator<Item = &'a f32>>,
    ) -> f64 {
        let sums = shards.map(|losses| losses.into_iter().map(|&loss| f64::from(loss)).sum());
        add_up(self.split(1).zip(sums))
    }

    /// `None` for a single shard.
    pub(crate) fn halves(self) -> Option<[Node; 2]> {
        let count = self.count / 2;
        (count > 0).then(|| [self.first, self.first + count].map(|first| Node { first, count }))
    }

    /// The subtrees of `count` shards each.
    pub(crate) fn split(self, count: u32) -> impl Iterator<Item = Node> {
        self.shards().step_by(count as usize).map(move |first| Node { first, count })
    }

    /// How many finished left siblings this node's sum meets on its way up, when the nodes of a
    /// cover are added from left to right. They are the top of the stack of partial sums.
    pub(crate) fn merges(self) -> usize {
        (self.first / self.count).trailing_ones() as usize
    }
}

/// Adds the values of disjoint nodes that make up a subtree, given in ascending order.
pub(crate) fn add_up(values: impl Iterator<Item = (Node, f64)>) -> f64 {
    let mut stack: Vec<f64> = Vec::new();
    for (node, value) in values {
        let siblings = stack.len().saturating_sub(node.merges());
        let sum = stack.drain(siblings..).rev().fold(value, |sum, left| left + sum);
        stack.push(sum);
    }
    assert_eq!(stack.len(), 1, "the nodes must make up one subtree");
    stack[0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_subtrees_are_nodes() {
        assert!(Node::new(4, 4, 8).is_some());
        for (first, count) in [(2, 4), (0, 3), (0, 0), (8, 1), (0, 16), (u32::MAX, 1)] {
            assert_eq!(Node::new(first, count, 8), None, "{first}, {count}");
        }
    }

    #[test]
    fn a_cover_is_minimal() {
        let cover = Node::root(8).cover(&|shard| (1..7).contains(&shard));
        let ranges: Vec<_> = cover.into_iter().map(Node::shards).collect();
        assert_eq!(ranges, [1..2, 2..4, 4..6, 6..7]);
    }

    #[test]
    fn every_cover_adds_up_to_the_same_bits() {
        let v = [1e16, 1.0, -1e16, 3.0, 0.1, 1e-9, 7e15, 0.7];
        let expected = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
        assert_ne!(expected, v.iter().sum::<f64>(), "the values must make the order matter");
        let sum = |node: Node| add_up(node.split(1).map(|leaf| (leaf, v[leaf.first as usize])));
        for owners in 0..=255u32 {
            let mut nodes = Node::root(8).cover(&|shard| owners >> shard & 1 == 1);
            nodes.extend(Node::root(8).cover(&|shard| owners >> shard & 1 == 0));
            nodes.sort();
            assert_eq!(add_up(nodes.into_iter().map(|node| (node, sum(node)))), expected);
        }
    }
}
