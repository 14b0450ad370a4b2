//! How a process computes and exchanges tensors. None of it changes a bit of the result.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use lockstep_common::Kernels;
use lockstep_proto::SHARED_MEMORY_FOLDER;

#[derive(Args)]
pub struct ComputeFlags {
    /// How tensors travel
    #[arg(long, env = "LOCKSTEP_TRANSPORT", default_value = "auto")]
    transport: TransportChoice,

    /// The tmpfs that the coordinator and the workers on its host share
    #[arg(long, env = "LOCKSTEP_SHARED_MEMORY", value_name = "DIR", default_value = SHARED_MEMORY_FOLDER)]
    shared_memory: PathBuf,

    /// The code that computes
    #[arg(long, env = "LOCKSTEP_KERNELS", default_value = "vector")]
    kernels: KernelChoice,

    /// A job that needs more memory is refused [default: what the machine or the container has]
    #[arg(long, env = "LOCKSTEP_MEMORY_MIB", value_name = "MIB")]
    memory_mib: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TransportChoice {
    /// Through shared memory on one host, and else over gRPC
    Auto,
    /// Always over gRPC
    Grpc,
}

#[derive(Clone, Copy, ValueEnum)]
enum KernelChoice {
    /// The widest instructions that the processor has
    Vector,
    /// Scalar code: far slower, with the same bits
    Portable,
}

impl ComputeFlags {
    pub fn kernels(&self) -> Kernels {
        match self.kernels {
            KernelChoice::Vector => Kernels::vector(),
            KernelChoice::Portable => Kernels::portable(),
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_mib.map_or_else(lockstep::local::memory_bytes, |mib| u64::from(mib) << 20)
    }

    pub fn shared_memory(&self) -> Option<PathBuf> {
        (self.transport == TransportChoice::Auto).then(|| self.shared_memory.clone())
    }

    /// Gives a child process the same choices.
    pub fn pass_to(&self, command: &mut tokio::process::Command) {
        let values = [self.transport.to_possible_value(), self.kernels.to_possible_value()];
        for (flag, value) in ["--transport", "--kernels"].into_iter().zip(values.iter().flatten()) {
            command.args([flag, value.get_name()]);
        }
        command.arg("--shared-memory").arg(&self.shared_memory);
        command.args(self.memory_mib.map(|mib| format!("--memory-mib={mib}")));
    }
}
