//! Reading with a limit, and writing all or nothing.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// The start of the name of a file that [`write`] has not finished.
const UNFINISHED_PREFIX: &str = ".unfinished-";

/// Who may read a file or enter a folder.
#[derive(Clone, Copy)]
pub enum Access {
    /// Whoever the umask allows.
    Usual,
    Owner,
}

/// Reads a whole file of at most `limit_bytes`.
pub fn read(path: &Path, limit_bytes: u64) -> Result<Vec<u8>> {
    let read = || {
        let file = File::open(path)?;
        let too_large = || format!("it is larger than the limit of {limit_bytes} bytes");
        let length = file.metadata()?.len();
        ensure!(length <= limit_bytes, too_large());
        // A pipe has no length to check beforehand.
        let mut bytes = Vec::with_capacity(length as usize);
        file.take(limit_bytes + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= limit_bytes, too_large());
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces a file, so that a crash or a full disk leaves either the old content or the new.
pub fn write(path: &Path, bytes: &[u8], access: Access) -> Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("it is not a file name")?;
        let mode = match access {
            Access::Usual => 0o666,
            Access::Owner => 0o600,
        };
        let mut file = tempfile::Builder::new()
            .prefix(UNFINISHED_PREFIX)
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder)?;
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        anyhow::Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes what a process left in a folder when it was killed inside [`write`].
pub fn remove_unfinished(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(UNFINISHED_PREFIX) {
            // It only takes up space, so failing to remove it is no reason to stop.
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Creates a folder and its parents, unless they exist.
pub fn create_folder(path: &Path, access: Access) -> Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let mode = match access {
        Access::Usual => 0o777,
        Access::Owner => 0o700,
    };
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
        .with_context(|| format!("cannot create the folder {}", path.display()))
}
