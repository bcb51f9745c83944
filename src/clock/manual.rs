use std::{sync::Arc, time::Duration};

use super::{END_OF_TIME, nanos};
use crate::sync::{AtomicU64, Ordering};

/// A clock that moves only when told to, for tests and replays. Clones share the time.
///
/// It shows Unix time, so windows start at multiples of their period.
///
/// ```
/// use std::time::Duration;
/// use weirgate::{Limiter, ManualClock, Quota};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder(Quota::per_minute(1)).clock(clock.clone()).build()?;
/// assert!(limiter.check("alice").is_ok());
/// assert!(limiter.check("alice").is_err());
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.check("alice").is_ok());
/// # Ok::<(), weirgate::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

// Release pairs with the Acquire in `read`: who sees a time also sees what was done before it was set.
impl ManualClock {
    /// A clock that shows zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// A clock that shows `time`.
    pub fn at(time: Duration) -> Self {
        Self(Arc::new(AtomicU64::new(nanos(time))))
    }

    /// The time shown.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.read())
    }

    /// Sets the time, forwards or back. A limiter treats a time before it was built as that moment.
    ///
    /// A limiter may stop refilling ten years after that, so to use real dates, start with [`at`](Self::at).
    pub fn set(&self, time: Duration) {
        self.0.store(nanos(time), Ordering::Release);
    }

    /// Moves the time forwards.
    pub fn advance(&self, by: Duration) {
        let later = |now: u64| Some((now + nanos(by)).min(END_OF_TIME));
        let _ = self.0.fetch_update(Ordering::Release, Ordering::Relaxed, later);
    }

    pub(crate) fn read(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
