//! Measuring how late Redis is.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

/// How many times in one limit a task sees whether it has been able to run.
pub(super) const SLICES: u32 = 5;
/// Timers fire on whole milliseconds, so this much lateness is no sign of a busy process.
pub(super) const TICK: Duration = Duration::from_millis(1);

/// Waits up to `limit` for `work`, not counting time in which this task could not run.
///
/// A busy or paused process must not take its own delay for Redis's. So the limit is waited out in
/// slices, and a slice that ends late still counts as one. The work is polled in each of them.
pub(in crate::redis) async fn within<F: Future>(limit: Duration, mut work: Pin<&mut F>) -> Option<F::Output> {
    let slice = limit / SLICES;
    // A tick of lateness is made up for in the next slice.
    let rounding = TICK.min(slice / 2);
    let mut due = Instant::now() + slice;
    for _ in 0..SLICES {
        if let Ok(output) = timeout_at(due, work.as_mut()).await {
            return Some(output);
        }
        due = (due + slice).max(Instant::now() + (slice - rounding));
    }
    None
}
