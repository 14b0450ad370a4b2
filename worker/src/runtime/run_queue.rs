//! How long a thread has waited for a core, as Linux counts it. Elsewhere that counts as no time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

pub struct RunQueue {
    statistics: Option<File>,
    waited: Duration,
}

impl RunQueue {
    pub fn of_this_thread() -> Self {
        Self { statistics: File::open("/proc/thread-self/schedstat").ok(), waited: Duration::ZERO }
    }

    /// The waiting since the last call. Any thread may ask.
    pub fn lap(&mut self) -> Duration {
        let waited = self.read().unwrap_or(self.waited);
        waited.saturating_sub(std::mem::replace(&mut self.waited, waited))
    }

    /// The file has the nanoseconds on a core, those in its queue, and a count.
    fn read(&self) -> Option<Duration> {
        let mut text = [0; 64];
        let length = self.statistics.as_ref()?.read_at(&mut text, 0).ok()?;
        let nanos = str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some(Duration::from_nanos(nanos))
    }
}
