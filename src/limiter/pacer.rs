//! One limit with no key, for calls that a program makes to others.

use std::{fmt, time::Duration};

use super::{Limiter, Reservation};
use crate::{Allowed, Clock, Denied, Error, ErrorKind, Quota, algorithm::Figures, clock::nanos};

/// One limit for outbound calls. It takes under 2 kB, and clones share their state.
///
/// Unlike a [`Limiter`], it can be [paused](Self::pause), and a wait can be for more than the burst.
///
/// ```
/// use std::time::Duration;
/// use weirgate::{Pacer, Quota};
///
/// let pacer = Pacer::new(Quota::per_second(10).burst(1))?;
/// pacer.wait(1, Duration::from_secs(5))?;
///
/// // The remote answered 429 with `Retry-After: 30`.
/// pacer.pause(Duration::from_secs(30));
/// assert!(pacer.wait(1, Duration::from_secs(5)).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Pacer {
    limiter: Limiter<()>,
}

impl Pacer {
    /// A pacer on the default clock.
    ///
    /// # Errors
    /// If the quota is out of range, or is not a token bucket, a leaky bucket or a sliding log.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        Self::with_clock(quota, Clock::default())
    }

    /// As [`new`](Self::new), on `clock`.
    pub fn with_clock(quota: Quota, clock: impl Into<Clock>) -> Result<Self, Error> {
        if quota.algorithm().is_aligned() {
            let fault = format!(
                "a pause would move {} off Unix time; pace with token-bucket, leaky-bucket or sliding-log",
                quota.algorithm()
            );
            return Err(quota.error(ErrorKind::Mismatch, &fault));
        }
        Ok(Self { limiter: Limiter::builder(quota).max_keys(1).clock(clock.into().pausable()).build()? })
    }

    /// Lets nothing go for `duration`, as a remote's `Retry-After` asks.
    ///
    /// The pacer's time stands still meanwhile. Calls that are already waiting keep their order and
    /// spacing, and go that much later, even past their `max_wait`. Nothing refills. Pauses that
    /// overlap do not add up: the one that ends last counts.
    pub fn pause(&self, duration: Duration) {
        self.clock().pause(nanos(duration));
    }

    /// The time until the present pause ends, or zero.
    pub fn paused_for(&self) -> Duration {
        Duration::from_nanos(self.clock().paused_for())
    }

    /// Admits and charges `cost` if it can go now, or denies it and charges nothing.
    pub fn check(&self, cost: u64) -> Result<Allowed, Denied> {
        match self.clock().paused_for() {
            0 => self.limiter.check_n(&(), cost),
            paused => Err(after_pause(self.limiter.peek(&(), cost), paused)),
        }
    }

    /// Charges `cost` for the earliest time at which it can go, behind earlier reservations.
    ///
    /// In a bucket the cost may be above the capacity. Its turn comes once all of it has been earned.
    ///
    /// # Errors
    /// If that time is more than `max_wait` away, or the cost can never fit. Nothing is charged then.
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Result<Reservation, Denied> {
        let paused = self.clock().paused_for();
        let claim = self.limiter.claim(&(), cost);
        let Some(patience) = max_wait.checked_sub(Duration::from_nanos(paused)) else {
            let answer = claim.peek().map_err(|denied| denied.as_overdraft(cost));
            return Err(after_pause(answer, paused));
        };
        let reserved = match self.limiter.reserve(&(), cost, patience) {
            Err(denied) if denied.retry_after().is_none() => claim.overdraw(patience),
            reserved => reserved,
        };
        reserved.map(|turn| turn.later_by(paused)).map_err(|denied| after_pause(Err(denied), paused))
    }

    /// Reserves `cost` and blocks the thread until its turn.
    ///
    /// # Errors
    /// At once, where [`reserve`](Self::reserve) fails.
    pub fn wait(&self, cost: u64, max_wait: Duration) -> Result<(), Denied> {
        self.reserve(cost, max_wait).map(Reservation::wait)
    }

    /// Reserves `cost` now, and gives a future that ends at its turn. See [`Reservation::wait_async`].
    ///
    /// # Errors
    /// At once, where [`reserve`](Self::reserve) fails.
    #[cfg(feature = "tokio")]
    pub fn wait_async(&self, cost: u64, max_wait: Duration) -> impl Future<Output = Result<(), Denied>> + Send + use<> {
        super::reservation::wait_for(self.reserve(cost, max_wait))
    }

    /// Charges `cost` whether or not it fits, for a call that cost more than was reserved.
    pub fn charge(&self, cost: u64) {
        // The one key always has room.
        let _ = self.limiter.charge(&(), cost);
    }

    /// Pays `cost` back, up to the whole capacity.
    pub fn refund(&self, cost: u64) {
        self.limiter.refund(&(), cost);
    }

    /// As [`Limiter::set_quota`].
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.limiter.set_quota(quota)
    }

    fn clock(&self) -> &Clock {
        &self.limiter.engine.timeline.clock
    }
}

/// The denial of a request that would get `answer` once a pause of `paused` nanoseconds is over.
fn after_pause(answer: Result<Allowed, Denied>, paused: u64) -> Denied {
    let (standing, wait) = match answer {
        Ok(allowed) => (allowed.standing, 0),
        Err(denied) => match denied.retry_nanos() {
            Some(wait) if paused > 0 => (denied.standing, wait),
            _ => return denied,
        },
    };
    let figures = standing.figures(wait);
    let [wait, refill, reset] = [figures.wait, figures.refill, figures.reset].map(|time| time.saturating_add(paused));
    Denied::from_figures(Figures { remaining: 0, wait, refill, reset, ..figures }, 0)
}

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pacer").field("quota", &self.limiter.quota()).field("paused_for", &self.paused_for()).finish()
    }
}
