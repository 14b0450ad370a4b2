//! How a coordinator and a worker on one host come to share memory.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::descriptors::{FileChannel, fill_with_zeros};
use super::framing::{Inbox, Outbox};
use super::publish::Reader;
use super::shared_memory::{SLOTS_PER_MODEL, Slots, region_bytes};
use crate::wire;

/// The default. Where it does not exist, as on macOS, tensors go over gRPC.
pub const SHARED_MEMORY_FOLDER: &str = "/dev/shm";

const PREFIX: &str = "lockstep-";
const RANDOM_CHARACTERS: usize = 24;
const REGION: &str = "region";
const SOCKET: &str = "socket";

/// A folder that exists only until the worker has answered. It has a region for what the worker
/// sends, and a socket through which the worker is handed what is published.
pub struct Offer {
    folder: TempDir,
    slots: Slots,
    listener: UnixListener,
}

impl Offer {
    /// Only this user can open it. A worker that finds its random name is on the same host.
    pub fn create(parent: &Path, model_lines: usize) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .rand_bytes(RANDOM_CHARACTERS)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        let slot_lines = model_lines.div_ceil(SLOTS_PER_MODEL);
        let file = File::create_new(folder.path().join(REGION))?;
        let slots = Slots::map(&fill_with_zeros(file, region_bytes(slot_lines))?, slot_lines)?;
        let listener = UnixListener::bind(folder.path().join(SOCKET))?;
        listener.set_nonblocking(true)?;
        Ok(Self { folder, slots, listener })
    }

    pub fn message(&self) -> wire::Share {
        let name = self.folder.path().file_name().unwrap_or_default().to_string_lossy();
        wire::Share { folder_name: name.into(), slot_lines: self.slots.slot_lines() as u64 }
    }

    /// The coordinator's ends of the connection, once the worker has accepted.
    pub fn into_ends(self) -> Result<(FileChannel, Inbox)> {
        Ok((FileChannel::new(self.listener.accept()?.0)?, Inbox::with_slots(self.slots)))
    }

    /// The worker's ends of the connection.
    pub fn accept(parent: &Path, share: &wire::Share) -> Result<(Outbox, Inbox)> {
        ensure!(is_offer_name(&share.folder_name), "that is not the name of an offer");
        let folder = parent.join(&share.folder_name);
        let file = File::options().read(true).write(true).open(folder.join(REGION))?;
        let socket = UnixStream::connect(folder.join(SOCKET));
        // Both ends remove the folder, so that none is left when either is killed.
        std::fs::remove_dir_all(folder)?;
        let slots = Slots::map(&file, share.slot_lines as usize)?;
        Ok((Outbox::with_slots(slots), Inbox::with_reader(Reader::new(FileChannel::new(socket?)?))))
    }

    /// Removes the offers whose coordinator and worker were both killed.
    pub fn remove_abandoned(parent: &Path) {
        for entry in parent.read_dir().into_iter().flatten().flatten() {
            let age = entry.metadata().ok().and_then(|file| file.modified().ok()?.elapsed().ok());
            let is_old = age.is_some_and(|age| age > Duration::from_secs(60));
            if is_old && entry.file_name().to_str().is_some_and(is_offer_name) {
                // Another user's cannot be removed, and need not be.
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
    }
}

fn is_offer_name(name: &str) -> bool {
    let random = name.strip_prefix(PREFIX).unwrap_or_default();
    random.len() == RANDOM_CHARACTERS && random.chars().all(|c| c.is_ascii_alphanumeric())
}
