//! Reading with a limit, and writing all or nothing.

mod sync;

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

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
        read_stream(&file, file.metadata()?.len(), limit_bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Like [`read`]. Stdin may be a socket, which cannot be opened by a name such as /dev/stdin.
pub fn read_stdin(limit_bytes: u64) -> Result<Vec<u8>> {
    read_stream(io::stdin(), 0, limit_bytes).context("cannot read stdin")
}

/// A pipe's `known_bytes` are 0, so the limit is checked again after reading.
fn read_stream(stream: impl Read, known_bytes: u64, limit_bytes: u64) -> Result<Vec<u8>> {
    let too_large = || format!("it is larger than the limit of {limit_bytes} bytes");
    ensure!(known_bytes <= limit_bytes, too_large());
    let mut bytes = Vec::with_capacity(known_bytes as usize);
    stream.take(limit_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit_bytes, too_large());
    Ok(bytes)
}

/// `None` if there is no such file. Any other failure is an error, since the file may be whole.
pub fn read_if_exists(path: &Path, limit_bytes: u64) -> Result<Option<Vec<u8>>> {
    match read(path, limit_bytes) {
        Err(error) if error.downcast_ref().is_some_and(is_not_found) => Ok(None),
        result => result.map(Some),
    }
}

/// Turns "not found" into `None`. Any other error becomes "cannot VERB PATH".
pub fn if_exists<T>(result: io::Result<T>, verb: &str, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if is_not_found(&error) => Ok(None),
        result => result.map(Some).with_context(|| format!("cannot {verb} {}", path.display())),
    }
}

fn is_not_found(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

/// Whether a file has exactly this content. It reads a piece at a time, to spare memory.
pub fn holds(path: &Path, bytes: &[u8]) -> Result<bool> {
    let compare = || {
        let (mut file, mut buffer) = (File::open(path)?, vec![0; 64 << 10]);
        if file.metadata()?.len() != bytes.len() as u64 {
            return Ok(false);
        }
        for piece in bytes.chunks(buffer.len()) {
            file.read_exact(&mut buffer[..piece.len()])?;
            if buffer[..piece.len()] != *piece {
                return Ok(false);
            }
        }
        Ok(true)
    };
    Ok(if_exists(compare(), "read", path)?.unwrap_or(false))
}

/// The names in a folder, in no order. A folder that does not exist has none.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let names = folder.read_dir().and_then(|all| all.map(|entry| entry.map(name)).collect());
    Ok(if_exists(names, "read", folder)?.unwrap_or_default())
}

/// Removes a file, unless it is gone already.
pub fn remove(path: &Path) -> Result<()> {
    if_exists(std::fs::remove_file(path), "remove", path).map(drop)
}

/// Moves those of `names` that exist, in their order, to a new `previous-N` inside the folder.
/// Returns that, unless there was nothing to move.
pub fn set_aside(folder: &Path, names: &[&str]) -> Result<Option<PathBuf>> {
    let exists = |name: &&&str| folder.join(name).symlink_metadata().is_ok();
    let names: Vec<_> = names.iter().filter(exists).collect();
    if names.is_empty() {
        return Ok(None);
    }
    let mut folders = (1..).map(|number| folder.join(format!("previous-{number}")));
    let aside = folders.find(|path| !path.exists()).expect("there is no last number");
    create_folder(&aside, Access::Usual)?;
    for name in names {
        let path = folder.join(name);
        std::fs::rename(&path, aside.join(name))
            .with_context(|| format!("cannot move {}", path.display()))?;
    }
    Ok(Some(aside))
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
        sync::sync(file.as_file())?;
        file.persist(&path)?;
        anyhow::Ok(sync::sync(&File::open(folder)?)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Leaves a file alone if it has this content already, so that a restart needs no room on the disk.
pub fn write_if_changed(path: &Path, bytes: &[u8]) -> Result<()> {
    if holds(path, bytes)? { Ok(()) } else { write(path, bytes, Access::Usual) }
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
    let mode = match access {
        Access::Usual => 0o777,
        Access::Owner => 0o700,
    };
    let created = DirBuilder::new().recursive(true).mode(mode).create(path);
    created.with_context(|| format!("cannot create the folder {}", path.display()))
}
