//! Runs passes over a model on other threads, so that they hold up no decision.

use std::sync::LazyLock;

use futures::future::{self, BoxFuture, FutureExt};
use lockstep_common::{Line, PARALLEL_LINES};
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokio::sync::oneshot;

/// A longer pass runs on threads of its own, so that other jobs' steps do not queue behind it.
const LONG_PASS_LINES: usize = (128 << 20) / Line::BYTES;

static SHORT_PASSES: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| pool_with_a_thread_on_each_core().ok());
static LONG_PASSES: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().build().ok());

/// Starts work that reads so many lines. Very little is done at once, since that takes less time
/// than waking a thread.
pub(super) fn offload<T: Send + 'static>(
    lines: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> BoxFuture<'static, T> {
    if lines <= PARALLEL_LINES {
        return future::ready(work()).boxed();
    }
    let (reply, answer) = oneshot::channel();
    let work = move || drop(reply.send(work()));
    match if lines > LONG_PASS_LINES { &*LONG_PASSES } else { &*SHORT_PASSES } {
        Some(pool) => pool.spawn(work),
        None => rayon::spawn(work),
    }
    answer.map(|answer| answer.expect("a panic on rayon's threads ends the process")).boxed()
}

/// Threads that wake for a moment often wake on the same core, and the system does not move them in
/// time. So where the pool has a thread for each core, each keeps to its own.
pub(super) fn pool_with_a_thread_on_each_core() -> Result<ThreadPool, ThreadPoolBuildError> {
    ThreadPoolBuilder::new().start_handler(keep_to_one_core).build()
}

#[cfg(target_os = "linux")]
fn keep_to_one_core(index: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let Ok(allowed) = sched_getaffinity(None) else { return };
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if cores.len() == rayon::current_num_threads() {
        let mut own = CpuSet::new();
        own.set(cores[index]);
        // Failing costs only speed.
        let _ = sched_setaffinity(None, &own);
    }
}

#[cfg(not(target_os = "linux"))]
fn keep_to_one_core(_: usize) {}
