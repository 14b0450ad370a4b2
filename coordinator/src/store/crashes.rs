//! Tells at a start whether the last coordinator crashed, and which job is to blame.
//!
//! A crash is an abort, as after a failed allocation, or a kill by the kernel for lack of memory.
//! A kill by anyone else, or a power cut, is no job's fault. The files need only outlive the
//! process, so they are not synced.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Holds the kernel's count of out-of-memory kills, and the open job that needs the most memory.
const SUSPECT: &str = ".suspect";
/// Empty, unless the process has aborted.
const ABORTED: &str = ".aborted";

pub(crate) struct CrashLog {
    folder: PathBuf,
}

impl CrashLog {
    pub fn new(state_folder: &Path) -> Self {
        Self { folder: state_folder.to_owned() }
    }

    /// If the last coordinator crashed, the job that it had recorded. Each crash is reported once.
    pub fn take_culprit(&self) -> Option<String> {
        self.take_culprit_at(out_of_memory_kills())
    }

    /// Records the job to blame for a crash. If that fails, a crash only goes uncounted.
    pub fn set_suspect(&self, job: Option<&str>) {
        let line = job.map(|job| format!("{} {job}", out_of_memory_kills()));
        let _ = std::fs::write(self.folder.join(SUSPECT), line.unwrap_or_default());
    }

    /// The file to which the process must write a byte when it aborts.
    pub fn abort_file(&self) -> Result<File> {
        let path = self.folder.join(ABORTED);
        File::create(&path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn take_culprit_at(&self, kills_now: u64) -> Option<String> {
        let has_aborted = self.folder.join(ABORTED).metadata().is_ok_and(|file| file.len() > 0);
        let line = std::fs::read_to_string(self.folder.join(SUSPECT)).ok()?;
        self.set_suspect(None);
        let (kills, job) = line.split_once(' ')?;
        (has_aborted || kills_now > kills.parse().ok()?).then(|| job.to_owned())
    }
}

/// Linux counts them for the whole machine, those in containers included. Elsewhere it is 0.
fn out_of_memory_kills() -> u64 {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_blames_the_suspect_only_if_memory_ran_out() {
        let folder = tempfile::tempdir().unwrap();
        let log = CrashLog::new(folder.path());
        for (kills_now, culprit) in [(7, None), (8, Some("abc"))] {
            std::fs::write(folder.path().join(SUSPECT), "7 abc").unwrap();
            assert_eq!(log.take_culprit_at(kills_now).as_deref(), culprit);
            assert_eq!(log.take_culprit_at(9), None);
        }
    }
}
