//! Keeps two processes from writing to one folder.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use same_file::Handle;

/// The operating system releases it when the process ends, even by a crash.
pub(super) struct Lock {
    path: PathBuf,
    file: Handle,
}

/// The folder belongs to another job or process, or is gone, so trying again would fail too.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct FolderTaken(pub String);

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        let cannot_lock = || format!("cannot lock {}", folder.display());
        let path = folder.join(".lock");
        let file = File::options().create(true).append(true).open(&path);
        let file = file.with_context(cannot_lock)?;
        match file.try_lock() {
            Ok(()) => Ok(Self { path, file: Handle::from_file(file)? }),
            Err(TryLockError::WouldBlock) => {
                bail!(FolderTaken(format!("another coordinator is using {}", folder.display())))
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot_lock),
        }
    }

    /// Whether the folder has been deleted, moved or replaced since it was locked.
    pub fn is_lost(&self) -> bool {
        match Handle::from_path(&self.path) {
            Ok(found) => found != self.file,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        }
    }
}
