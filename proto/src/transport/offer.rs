//! How a coordinator and a worker on one host come to share a region of memory.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::framing::{Inbox, Outbox};
use super::shared_memory::{Region, region_bytes};
use crate::wire;

/// The default. Where it does not exist, as on macOS, tensors go over gRPC.
pub const SHARED_MEMORY_FOLDER: &str = "/dev/shm";

const FILE_PREFIX: &str = "lockstep-";
const RANDOM_CHARACTERS: usize = 24;

/// A region's file, which exists only until the worker has answered.
pub struct Offer {
    file: NamedTempFile,
    region: Arc<Region>,
}

impl Offer {
    /// Creates a region that only this user can open. A worker that finds a file of its random
    /// name is on the same host.
    pub fn create(folder: &Path, slot_lines: usize) -> Result<Self> {
        let mut file = tempfile::Builder::new()
            .prefix(FILE_PREFIX)
            .rand_bytes(RANDOM_CHARACTERS)
            .tempfile_in(folder)?;
        // Writing reserves the space. Running out of it later would be a SIGBUS.
        std::io::copy(&mut std::io::repeat(0).take(region_bytes(slot_lines)), &mut file)?;
        Ok(Self { region: Region::map(file.as_file(), slot_lines)?, file })
    }

    pub fn message(&self) -> wire::Share {
        let file_name = self.file.path().file_name().unwrap_or_default().to_string_lossy();
        wire::Share { file_name: file_name.into(), slot_lines: self.region.slot_lines as u64 }
    }

    /// The coordinator's ends of the connection, once the worker has accepted.
    pub fn into_ends(self) -> (Outbox, Inbox) {
        (Outbox::shared(self.region.to_worker()), Inbox::shared(self.region.to_coordinator()))
    }

    /// The worker's ends of the connection.
    pub fn accept(folder: &Path, share: &wire::Share) -> Result<(Outbox, Inbox)> {
        ensure!(is_region_name(&share.file_name), "that is not the name of a region");
        let path = folder.join(&share.file_name);
        let file = File::options().read(true).write(true).open(&path)?;
        // Both ends remove the file, so that none is left when either is killed.
        std::fs::remove_file(path)?;
        let region = Region::map(&file, share.slot_lines as usize)?;
        Ok((Outbox::shared(region.to_coordinator()), Inbox::shared(region.to_worker())))
    }

    /// Removes the files of offers whose coordinator and worker were both killed.
    pub fn remove_abandoned(folder: &Path) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let age = entry.metadata().ok().and_then(|file| file.modified().ok()?.elapsed().ok());
            let is_old = age.is_some_and(|age| age > Duration::from_secs(60));
            if is_old && entry.file_name().to_str().is_some_and(is_region_name) {
                // Another user's file cannot be removed, and need not be.
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

fn is_region_name(name: &str) -> bool {
    let random = name.strip_prefix(FILE_PREFIX).unwrap_or_default();
    random.len() == RANDOM_CHARACTERS && random.chars().all(|c| c.is_ascii_alphanumeric())
}
