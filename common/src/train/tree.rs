//! The fixed binary tree along which the shards' sums are added.
//!
//! Float addition is not associative, so only a fixed order gives the same bits on any cluster.

use std::ops::Range;

use crate::kernels::Kernels;
use crate::tensor::{Line, Tensor};

/// A whole subtree: `count` shards from `first` on. `count` is a power of two that divides `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    first: u32,
    count: u32,
}

/// What one node's shards contribute to a round, or a range of lines of that.
#[derive(Clone, Debug)]
pub struct Sum {
    pub node: Node,
    /// Their summed gradient or, with local steps, the sum of their copies of the parameters.
    pub values: Tensor,
}

/// The sum of every shard, or the sums of the root's two children, which are still to be added.
pub type Halves<'a> = (&'a [Line], Option<&'a [Line]>);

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

    /// The fewest nodes that have the same shards as these, in ascending order.
    pub fn merge(nodes: &[Node], shards: u32) -> Vec<Node> {
        let mut is_wanted = vec![false; shards as usize];
        nodes.iter().flat_map(|node| node.shards()).for_each(|s| is_wanted[s as usize] = true);
        Self::root(shards).cover(&|shard| is_wanted[shard as usize])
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

    fn parent(self) -> Node {
        Node { first: self.first & !self.count, count: 2 * self.count }
    }

    /// The subtrees of `count` shards each.
    pub(crate) fn split(self, count: u32) -> impl Iterator<Item = Node> {
        self.shards().step_by(count as usize).map(move |first| Node { first, count })
    }
}

/// Adds equally long slices along the tree: those of disjoint nodes that make up one subtree, given
/// in ascending order. Each method takes an `add` that does `sums += values`.
#[derive(Clone, Default)]
pub struct Reducer<T> {
    /// The sums of the finished subtrees that still wait for their right sibling, largest first.
    stack: Vec<T>,
}

impl<T: Copy> Reducer<T> {
    pub fn clear(&mut self) {
        self.stack.clear();
    }

    pub fn push(&mut self, node: Node, values: &[T], add: impl Fn(&mut [T], &[T])) {
        match node.parent().first < node.first && !self.stack.is_empty() {
            true => {
                let top = self.stack.len() - values.len();
                add(&mut self.stack[top..], values);
                self.carry(node.parent(), values.len(), add);
            }
            false => self.stack.extend_from_slice(values),
        }
    }

    /// The top of the stack is this node's sum. On its way up, it meets a left sibling at each level
    /// at which it is a right child.
    fn carry(&mut self, node: Node, len: usize, add: impl Fn(&mut [T], &[T])) {
        let (siblings, mut top) =
            ((node.first / node.count).trailing_ones(), self.stack.len() - len);
        for _ in 0..(siblings as usize).min(top / len) {
            let (left, right) = self.stack[top - len..].split_at_mut(len);
            add(left, right);
            self.stack.truncate(top);
            top -= len;
        }
    }

    /// The subtree's sum, once all its nodes have been pushed.
    pub fn total(&self) -> &[T] {
        &self.stack
    }

    /// Instead of pushing the last node, turns that node's values into the subtree's sum in place.
    pub fn finish_into(&self, last: &mut [T], add: impl Fn(&mut [T], &[T])) {
        self.stack.rchunks(last.len()).for_each(|left| add(last, left));
    }
}

impl Reducer<Line> {
    /// Adds some lines of the sums of disjoint nodes that make up a subtree, in ascending order.
    pub(super) fn add<'a>(
        &'a mut self,
        kernels: Kernels,
        sums: &'a [Sum],
        lines: Range<usize>,
    ) -> &'a [Line] {
        if let [only] = sums {
            return &only.values[lines];
        }
        self.clear();
        let add = |sums: &mut [Line], values: &[Line]| kernels.add(sums, values);
        for siblings in sums.chunk_by(|left, right| left.node.parent() == right.node.parent()) {
            let Sum { node, values } = &siblings[0];
            let values = &values[lines.clone()];
            match siblings.get(1) {
                None => self.push(*node, values, add),
                // Reading both at once saves a copy, and keeps more of the memory's requests open.
                Some(right) => {
                    kernels.append_sum(&mut self.stack, values, &right.values[lines.clone()]);
                    self.carry(node.parent(), lines.len(), add);
                }
            }
        }
        self.total()
    }
}

/// Adds the sums of disjoint nodes that make up a subtree, given in ascending order.
pub fn add_sums(kernels: Kernels, sums: &[Sum]) -> Tensor {
    Reducer::default().add(kernels, sums, 0..sums[0].values.len()).to_vec().into()
}

/// Adds the losses of disjoint nodes that make up a subtree, given in ascending order.
pub fn add_losses(losses: impl IntoIterator<Item = (Node, f64)>) -> f64 {
    let mut reducer = Reducer::default();
    for (node, loss) in losses {
        reducer.push(node, &[loss], |sum, loss| sum[0] += loss[0]);
    }
    assert_eq!(reducer.total().len(), 1, "the nodes must make up one subtree");
    reducer.total()[0]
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
    fn finishing_in_place_gives_the_same_sum_as_pushing_the_last_node() {
        let add = |sums: &mut [f64], values: &[f64]| (0..2).for_each(|i| sums[i] += values[i]);
        let [a, b, c, mut last] = [[1e16, 0.1], [1.0, 0.2], [-1e16, 0.3], [3.0, 0.4]];
        let expected = [0, 1].map(|i| (a[i] + b[i]) + (c[i] + last[i]));
        let mut reducer = Reducer::default();
        for (first, values) in (4..).zip([a, b, c]) {
            reducer.push(Node { first, count: 1 }, &values, add);
        }
        let mut pushed = reducer.clone();
        pushed.push(Node { first: 7, count: 1 }, &last, add);
        reducer.finish_into(&mut last, add);
        assert_eq!((pushed.total(), last), (&expected[..], expected));
    }

    #[test]
    fn every_cover_adds_up_to_the_same_bits() {
        let v = [1e16, 1.0, -1e16, 3.0, 0.1, 1e-9, 7e15, 0.7];
        let expected = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
        assert_ne!(expected, v.iter().sum::<f64>(), "the values must make the order matter");
        let sum = |node: Node| add_losses(node.split(1).map(|leaf| (leaf, v[leaf.first as usize])));
        for owners in 0..=255u32 {
            let mut nodes = Node::root(8).cover(&|shard| owners >> shard & 1 == 1);
            nodes.extend(Node::root(8).cover(&|shard| owners >> shard & 1 == 0));
            nodes.sort();
            assert_eq!(add_losses(nodes.into_iter().map(|node| (node, sum(node)))), expected);
        }
    }
}
