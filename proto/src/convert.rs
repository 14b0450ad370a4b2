//! Converts between the wire's types and those of `lockstep-common`.
//! What comes off the wire is checked here.

use anyhow::Result;
use lockstep_common::{ARITHMETIC_VERSION, Job, Kernels, Node, Plan, Recipe, Shape, State, Tensor};

use crate::wire::{self, PROTOCOL_VERSION};

impl wire::Hello {
    /// Fills in the machine, and the fields that must be the same on a worker and its coordinator.
    pub fn of_this_process(kernels: Kernels) -> Result<Self> {
        Ok(Self {
            protocol_version: PROTOCOL_VERSION,
            arithmetic_version: ARITHMETIC_VERSION,
            self_check: lockstep_common::self_check(kernels)?,
            machine: wire::Machine::of_this_process().map(Box::new),
            ..Self::default()
        })
    }
}

impl wire::Plan {
    /// `data_id` identifies the job's data set.
    pub fn new(job: &Job, data_id: &str) -> Self {
        let plan = &job.plan;
        Self {
            job: job.id.clone(),
            shards_id: format!("{data_id}/{}", job.deal_id()),
            recipe: plan.recipe.to_toml(),
            image_height: plan.shape.height as u32,
            image_width: plan.shape.width as u32,
            image_channels: plan.shape.channels as u32,
            classes: plan.classes as u32,
            samples: plan.samples as u64,
        }
    }

    pub fn check(&self) -> Result<Plan> {
        let shape = Shape {
            height: self.image_height as usize,
            width: self.image_width as usize,
            channels: self.image_channels as usize,
        };
        let recipe = Recipe::parse(&self.recipe, &[])?;
        Plan::new(recipe, shape, self.classes as usize, self.samples as usize)
    }
}

impl From<Node> for wire::Node {
    fn from(node: Node) -> Self {
        Self { first: node.first(), count: node.count() }
    }
}

impl wire::Node {
    pub fn check(self, plan: &Plan) -> Option<Node> {
        Node::new(self.first, self.count, plan.shards())
    }
}

impl From<&State> for wire::Totals {
    fn from(state: &State) -> Self {
        Self { step: state.step, epoch_loss: state.epoch_loss, epoch_samples: state.epoch_samples }
    }
}

impl wire::Totals {
    pub fn with_values(self, values: Tensor, plan: &Plan) -> Result<State> {
        let Self { step, epoch_loss, epoch_samples } = self;
        let state = State { step, epoch_loss, epoch_samples, values };
        state.check(plan)?;
        Ok(state)
    }
}
