//! Runs passes over a model on other threads, so that they hold up no decision.

use std::sync::LazyLock;

use futures::future::{self, BoxFuture, FutureExt};
use lockstep_common::{Line, PARALLEL_LINES};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;

/// A longer pass runs on threads of its own, so that other jobs' steps do not queue behind it.
const LONG_PASS_LINES: usize = (128 << 20) / Line::BYTES;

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
    match (lines > LONG_PASS_LINES).then(|| LONG_PASSES.as_ref()).flatten() {
        Some(pool) => pool.spawn(work),
        None => rayon::spawn(work),
    }
    answer.map(|answer| answer.expect("a panic on rayon's threads ends the process")).boxed()
}
