//! What a worker computes on. It changes no bit of the result.

use std::sync::Arc;

use anyhow::Result;
use clap::{Args, ValueEnum};
use lockstep_common::Kernels;
use lockstep_common::device::Device;
use lockstep_cuda::Gpu;

#[derive(Args)]
pub struct DeviceFlag {
    /// What a worker computes on
    #[arg(long, env = "LOCKSTEP_DEVICE", default_value = "cpu")]
    device: DeviceChoice,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DeviceChoice {
    Cpu,
    /// The first NVIDIA GPU that CUDA_VISIBLE_DEVICES allows
    Cuda,
}

impl DeviceFlag {
    pub fn is_gpu(&self) -> bool {
        self.device == DeviceChoice::Cuda
    }

    pub fn open(&self, kernels: Kernels) -> Result<Arc<dyn Device>> {
        Ok(if self.is_gpu() { Arc::new(Gpu::new(kernels)?) } else { Arc::new(kernels) })
    }

    /// Gives a child process the same choice.
    pub fn flag(&self) -> &'static str {
        if self.is_gpu() { "--device=cuda" } else { "--device=cpu" }
    }
}
