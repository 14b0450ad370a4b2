//! Local steps: each shard trains its own copy of the parameters, and the copies are averaged.
//!
//! A copy starts from the published parameters and moments of zero. So a round is a function of the
//! state and the shard, and any worker may compute it, as with a gradient.

use fearless_simd::dispatch;

use crate::kernels::{Kernels, flush, load, store};
use crate::tensor::Line;
use crate::tree::Node;

/// Writes the sum of a node's copies along the tree, and returns that of their losses.
/// `train_copy` writes one shard's parameters after the round, and returns its loss.
pub(crate) fn sum_copies(
    kernels: Kernels,
    node: Node,
    sum: &mut [Line],
    train_copy: &mut impl FnMut(Node, &mut [Line]) -> f64,
) -> f64 {
    let Some([left, right]) = node.halves() else { return train_copy(node, sum) };
    let left_loss = sum_copies(kernels, left, sum, train_copy);
    let mut addend = vec![Line::ZERO; sum.len()];
    let right_loss = sum_copies(kernels, right, &mut addend, train_copy);
    kernels.add(sum, &addend);
    left_loss + right_loss
}

/// False if a parameter is not finite.
pub(crate) fn average(
    kernels: Kernels,
    sum: &[Line],
    copies: u32,
    parameters: &mut [Line],
) -> bool {
    dispatch!(kernels.0, simd => for (parameter, sum) in parameters.iter_mut().zip(sum) {
        *parameter = store(flush(simd, load(simd, sum) * (1.0 / copies as f32)));
    });
    parameters.iter().all(Line::is_finite)
}
