//! A quota in the script's terms.

use std::time::Duration;

use crate::limiter::share::Curve;
use crate::policy::runtime::record::SLACK;
use crate::{Algorithm, Error, Quota};

/// The largest count or capacity. The script adds a few of them and must stay below 2^52.
const MAX_UNITS: u64 = 1_000_000_000_000_000;

/// The most permits that one bucket's record holds.
const MOST_TICKETS: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::redis) enum Kind {
    Bucket,
    Leaky,
    Fixed,
    Sliding,
    Log,
    Concurrent,
    /// An adjustable bucket of one token, which is empty for as long as the lockout lasts.
    Lockout,
    /// A record of permits. Its period is how long it keeps a ticket.
    Permits,
    /// The count of a client that shares a rate. Its period is the half-life.
    Fading,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(in crate::redis) struct ScriptQuota {
    pub kind: Kind,
    /// Whether a key's limit may differ from call to call.
    pub adjustable: bool,
    pub count: u64,
    /// In microseconds, or 0 for a calendar month.
    pub period: u64,
    pub capacity: u64,
}

impl ScriptQuota {
    /// Refuses a quota that the script cannot count exactly.
    pub fn validate(quota: &Quota) -> Result<(), Error> {
        quota.validate()?;
        if !quota.period_nanos().is_multiple_of(1_000) {
            Err(quota.refusal("Redis keeps time in microseconds, so the period must be a whole number of them"))
        } else if quota.count().max(quota.capacity()) > MAX_UNITS {
            Err(quota.refusal(&format!("in Redis the largest count, burst or queue is {MAX_UNITS}")))
        } else {
            Ok(())
        }
    }

    pub fn of(quota: &Quota, adjustable: bool) -> Self {
        let kind = match quota.algorithm() {
            Algorithm::TokenBucket => Kind::Bucket,
            Algorithm::LeakyBucket => Kind::Leaky,
            Algorithm::FixedWindow => Kind::Fixed,
            Algorithm::SlidingWindow => Kind::Sliding,
            Algorithm::SlidingLog => Kind::Log,
            Algorithm::Concurrent => Kind::Concurrent,
        };
        let period = if quota.is_monthly() { 0 } else { quota.period_nanos() / 1_000 };
        Self { kind, adjustable, count: quota.count(), period, capacity: quota.capacity() }
    }

    pub fn lockout(duration: Duration) -> Self {
        let period = duration.as_nanos().div_ceil(1_000) as u64;
        Self { kind: Kind::Lockout, adjustable: true, count: 1, period, capacity: 1 }
    }

    /// That of the counts of the clients who share this quota.
    pub fn of_share(self, curve: &Curve) -> Self {
        if curve.half_life == 0 { self } else { Self { kind: Kind::Fading, period: curve.half_life / 1_000, ..self } }
    }

    /// For permits that are guarded for `guard` nanoseconds.
    pub fn permits(guard: u64) -> Self {
        let period = (guard + SLACK) / 1_000;
        Self { kind: Kind::Permits, adjustable: false, count: MOST_TICKETS, period, capacity: MOST_TICKETS }
    }

    /// The quota that a window, or a limit on concurrency, was made from.
    #[inline]
    pub fn window(&self) -> Quota {
        match (self.kind, Duration::from_micros(self.period)) {
            (_, Duration::ZERO) => Quota::per_month(self.count),
            (Kind::Concurrent, hold) => Quota::concurrent(self.count, hold),
            (_, period) => Quota::new(self.count, period),
        }
    }
}
