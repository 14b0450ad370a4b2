//! One way to train, whether on the processor or on a GPU.

use anyhow::Result;
use lockstep_common::{Kernels, Line, Node, Plan, State, Trainer};
use lockstep_proto::{Outbox, Payload};

use crate::cache::Shards;

/// What a worker computes on.
#[derive(Clone)]
pub enum Device {
    Cpu,
    Cuda(Box<lockstep_cuda::Device>),
}

/// A device's trainer for one job. Any error of a step may be [`lockstep_common::Diverged`].
pub(crate) enum Engine {
    Cpu(Box<Trainer>),
    Cuda(Box<lockstep_cuda::Trainer>),
}

impl Device {
    pub fn cuda() -> Result<Self> {
        Ok(Self::Cuda(lockstep_cuda::Device::open()?.into()))
    }

    /// The fingerprint of a small known job, if this device has arithmetic of its own.
    pub(crate) fn self_check(&self) -> Result<Option<String>> {
        let Self::Cuda(device) = self else { return Ok(None) };
        let job = lockstep_common::self_check_job()?;
        Ok(Some(job.model(&lockstep_cuda::Trainer::train_alone(device, &job)?).fingerprint()))
    }

    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Cpu => None,
            Self::Cuda(device) => Some(device.name()),
        }
    }
}

impl Engine {
    pub fn new(device: &Device, kernels: Kernels, plan: Plan) -> Result<Self> {
        Ok(match device {
            Device::Cpu => Self::Cpu(Trainer::new(plan, kernels).into()),
            Device::Cuda(device) => Self::Cuda(lockstep_cuda::Trainer::new(device, plan)?.into()),
        })
    }

    pub fn hold(&mut self, shards: Shards) -> Result<()> {
        match self {
            Self::Cpu(trainer) => trainer.hold(shards),
            Self::Cuda(trainer) => trainer.hold(shards)?,
        }
        Ok(())
    }

    /// See [`Trainer::sum`].
    pub fn sum(
        &mut self,
        parameters: &[Line],
        step: u64,
        node: Node,
        gradient: &mut [Line],
    ) -> Result<f64> {
        match self {
            Self::Cpu(trainer) => Ok(trainer.sum(parameters, step, node, gradient)),
            Self::Cuda(trainer) => trainer.sum(parameters, step, node, gradient),
        }
    }

    /// Begins a lease. From here on only [`Engine::values`] knows the values of `state`.
    pub fn begin(&mut self, state: &mut State) -> Result<()> {
        if let Self::Cuda(trainer) = self {
            trainer.begin(state)?;
            // They may lie in shared memory, which the next lease will need.
            state.values = Default::default();
        }
        Ok(())
    }

    /// Takes at least one step, and stops at an epoch's end or at `until_step` at the latest.
    pub fn advance(&mut self, state: &mut State, until_step: u64) -> Result<()> {
        match self {
            Self::Cpu(trainer) => Ok(trainer.step(state)?),
            Self::Cuda(trainer) => trainer.advance(state, until_step),
        }
    }

    pub fn values(&self, state: &State, plan: &Plan, outbox: &Outbox) -> Result<Payload> {
        let Self::Cuda(trainer) = self else { return Ok(outbox.copy(state.values.clone())) };
        let mut read = Ok(());
        let payload = outbox.fill(plan.state_lines(), |values| read = trainer.read_values(values));
        read.map(|()| payload)
    }
}
