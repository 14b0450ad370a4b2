//! Which machine a process runs on, and on which of its cores.

use crate::wire::Machine;

impl Machine {
    /// A host name would not do, since each container has its own.
    #[cfg(target_os = "linux")]
    pub(crate) fn of_this_process() -> Option<Self> {
        use rustix::thread::{CpuSet, sched_getaffinity};
        use sha2::{Digest, Sha256};

        let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        let allowed = sched_getaffinity(None).ok()?;
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let id = format!("{:.16x}", Sha256::digest(boot_id));
        Some(Self { id, cores: cores.map(|core| core as u32).collect() })
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn of_this_process() -> Option<Self> {
        None
    }
}
