//! Flags that several commands share.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum};
use lockstep_common::Kernels;
use lockstep_files as files;
use lockstep_proto::{Address, SHARED_MEMORY_FOLDER, TokenSource};

pub const GRPC_ADDRESS: &str = "127.0.0.1:7420";
pub const HTTP_ADDRESS: &str = "127.0.0.1:7421";
/// In a file's place, it means stdin or stdout.
pub const STANDARD_STREAM: &str = "-";
/// The heading of [`Dial`] in the help of a command that takes a model.
pub const FOR_A_JOB_ID: &str = "Where a job's id stands for a model";
pub const STATE_FOLDER: &str = "lockstep-state";
pub const TOKEN_VARIABLE: &str = "LOCKSTEP_TOKEN";

/// How to reach a coordinator. The token itself has no flag, since other users can read flags.
#[derive(Args)]
pub struct Dial {
    /// The coordinator's gRPC address
    #[arg(long, env = "LOCKSTEP_COORDINATOR", value_name = "ADDR", default_value = GRPC_ADDRESS)]
    pub coordinator: Address,

    /// A file that holds the token, unless LOCKSTEP_TOKEN does. The coordinator's user needs
    /// neither on the coordinator's machine
    #[arg(long, env = "LOCKSTEP_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// How a process computes and exchanges tensors. None of it changes a bit of the result.
#[derive(Args)]
pub struct Engine {
    /// How tensors travel
    #[arg(long, env = "LOCKSTEP_TRANSPORT", default_value = "auto")]
    transport: Transport,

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
enum Transport {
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

impl Dial {
    pub fn token(&self) -> Result<TokenSource> {
        let text = std::env::var_os(TOKEN_VARIABLE).filter(|text| !text.is_empty());
        Ok(match (text, &self.token_file) {
            (Some(text), _) => {
                let token = text.to_string_lossy().parse().context("in LOCKSTEP_TOKEN")?;
                TokenSource::Given(token)
            }
            (None, Some(file)) => TokenSource::File(file.clone()),
            (None, None) => TokenSource::Published,
        })
    }
}

impl Engine {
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
        (self.transport == Transport::Auto).then(|| self.shared_memory.clone())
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

/// A file's content, or stdin's. The latter may be a socket, which cannot be opened by a name.
pub fn read_file_or_stdin(file: &Path, limit_bytes: u64) -> Result<Vec<u8>> {
    if file != STANDARD_STREAM {
        return files::read(file, limit_bytes);
    }
    let mut bytes = Vec::new();
    std::io::stdin().take(limit_bytes + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    ensure!(bytes.len() as u64 <= limit_bytes, "stdin is past the limit of {limit_bytes} bytes");
    Ok(bytes)
}

/// Parses a number from 1 to `most`.
pub fn count(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

/// The cores that this process may use, within its affinity and its CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
