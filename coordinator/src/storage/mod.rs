//! The folders that a coordinator keeps. `docs/files.md` describes what is in them.

pub(crate) mod checkpoint;
mod curves;
mod inputs;
mod job;
mod state;

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result, bail};

pub(crate) use inputs::DATA_FILE_BYTES;
pub use inputs::{InputFile, Inputs};
pub use job::{JobFolder, MODEL, RESULTS};
pub use state::StateFolder;

/// Far more than a ticket or a history of a thousand epochs takes.
const JSON_BYTES: u64 = 4 << 20;

/// The system drops the lock with the process, however that ends.
fn lock(folder: &Path) -> Result<File> {
    let cannot_lock = || format!("cannot lock {}", folder.display());
    let file = File::options().create(true).append(true).open(folder.join(".lock"));
    let file = file.with_context(cannot_lock)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another coordinator is using {}", folder.display()),
        Err(TryLockError::Error(error)) => Err(error).with_context(cannot_lock),
    }
}
