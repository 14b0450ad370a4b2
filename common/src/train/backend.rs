//! What a device must do to train a job. Rounds, local steps and the job's totals are the trainer's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::optimizer::Update;
use super::plan::Plan;
use super::tree::Node;
use crate::data::dataset::Dataset;
use crate::kernels::Kernels;
use crate::tensor::Line;

/// Shards by their numbers.
pub type Shards = BTreeMap<u32, Arc<Dataset>>;

/// The processor, which [`Kernels`] stands for, or a GPU. All give the same bits.
///
/// Any error of a device or its back end is [`Declined`], or else means that the device is broken.
pub trait Device: Send + Sync {
    fn name(&self) -> String;

    /// For what is left to the processor, such as adding sums.
    fn kernels(&self) -> Kernels;

    /// A GPU trains so fast that the coordinator's evaluation would hold it back. So it is given a
    /// job's evaluation sets.
    fn is_gpu(&self) -> bool;

    fn open(&self, plan: &Plan, evaluation_sets: &[Arc<Dataset>]) -> Result<Box<dyn Backend>>;
}

/// One job on one device. Tensors come and go in the packed layout.
pub trait Backend: Send {
    /// Replaces the shards that it holds. Computing on any other panics.
    fn hold(&mut self, shards: Shards) -> Result<()>;

    /// Runs both passes over a node's samples in a step, and returns their loss. `published` is the
    /// parameters, or all of [`Plan::published_lines`]. What was loaded before is lost.
    fn propagate(&mut self, published: &[Line], step: u64, node: Node) -> Result<f64>;

    /// Writes some whole tiles of that gradient, summed over the samples.
    fn write_gradient(&self, lines: Range<usize>, out: &mut [Line]) -> Result<()>;

    /// Takes the parameters and moments that steps go on from. Moments that are left out are zero.
    fn load(&mut self, values: &[Line]) -> Result<()>;

    /// Takes the first of these steps on a node's samples, and as many more of that epoch as suits
    /// it. It may begin the rest, so the next call must go on from there, or follow a `load`.
    fn take_steps(
        &mut self,
        node: Node,
        steps: Range<u64>,
        update: &dyn Fn(u64) -> Update,
    ) -> Result<Vec<Stepped>>;

    /// Writes the first lines of the parameters and moments, as of the steps that it has returned.
    fn write_values(&self, out: &mut [Line]) -> Result<()>;

    /// For each evaluation set, how many samples those parameters classify rightly. It may be
    /// called after a `load`, and without local steps also at an epoch's end.
    fn count_correct(&mut self) -> Result<Vec<u64>>;
}

/// What a step has left.
#[derive(Clone, Copy)]
pub struct Stepped {
    pub loss: f64,
    /// Whether every parameter is.
    pub is_finite: bool,
}

/// A device cannot do this job, for a reason of a few words. It can still do others.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Declined(pub String);
