//! How large a client's share of a capacity is. A bare limiter and every store of a policy go by this.
//!
//! A request claims two things together: the shared bucket, which is the hard limit, and its client's *count*. That
//! is the places which the client holds, or under a rate what it has been admitted lately. The count's limit follows
//! from how full the shared bucket is:
//!
//! ```text
//! bits = log2 of the limit
//!    |                 ,--- no limit
//!    |              ,-'
//!    |         ,-'
//!  0 +----'
//!    0   low          high         1   fullness
//! ```
//!
//! Heavy clients drain the bucket until their limits add up to the capacity, and it stays there. So the bucket is its
//! own controller, and what is left in it serves the clients below the limit.

use std::time::Duration;

use super::Claim;
use crate::{
    Algorithm, Denied, Error, ErrorKind, Quota, Reason,
    algorithm::{FAINTEST, KeyLimit},
};

/// The highest weight. Each doubling makes the curve steeper, and so less exact.
pub(crate) const MAX_WEIGHT: u32 = 10_000;

/// The wait that a limit on concurrency advises, in nanoseconds. A place can come back at any
/// moment, and the only certain time, the end of its `hold`, is minutes away.
pub(crate) const CONCURRENT_RETRY: u64 = 1_000_000_000;

/// A count of this many bits is no limit.
const UNLIMITED: f64 = 64.0;

/// The longest half-life, in seconds. [`UNLIMITED`] times that fits a state.
const LONGEST_HALF_LIFE: f64 = 40.0 * 86_400.0;

/// The curve for one quota. `benches/src/bin/fair` defends its constants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Curve {
    pub(crate) low: f64,
    pub(crate) high: f64,
    pub(crate) slope: f64,
    /// That of a client's count in nanoseconds, or zero if it counts places.
    pub(crate) half_life: u64,
    /// The nanoseconds in which the bucket earns a unit.
    interval: f64,
    /// The part of a count's fading that has to be waited for, since the limit rises as the bucket refills.
    haste: f64,
    capacity: u64,
}

/// The bits by which a client's limit lies below that of the heaviest.
#[inline(always)]
pub(crate) fn handicap(weight: u32, max_weight: u32) -> f32 {
    if weight < max_weight { (max_weight as f32 / weight.max(1) as f32).log2() } else { 0.0 }
}

impl Curve {
    /// Refuses a quota whose bucket cannot show how scarce it is.
    pub(crate) fn validate(quota: &Quota) -> Result<(), Error> {
        match quota.algorithm() {
            Algorithm::TokenBucket | Algorithm::Concurrent => Ok(()),
            other => Err(quota.error(
                ErrorKind::InvalidLimit,
                &format!("only token-bucket and concurrent can be shared fairly, and this is a {other}"),
            )),
        }
    }

    /// The quota of the adjustable table that holds the clients' counts.
    pub(crate) fn of_counts(quota: &Quota) -> Quota {
        let hold = (quota.algorithm() == Algorithm::Concurrent).then(|| quota.period());
        hold.map_or(Quota::per_second(1), |hold| Quota::concurrent(1, hold))
    }

    pub(crate) fn new(quota: &Quota, max_weight: u32) -> Self {
        let size = quota.capacity().max(1) as f64;
        let interval = quota.period().as_secs_f64() / quota.count().max(1) as f64;
        // `low` and `high` are in units here, and a small capacity needs a larger part of itself between them. At
        // `high` the limit has `reach`, which is enough for one client to use everything.
        let (low, high, half_life, reach) = if quota.algorithm() == Algorithm::Concurrent {
            (0.03 * size, (0.16 * size).max(6f64.min(size / 2.0)), 0.0, (size - 1.0).max(1.0))
        } else {
            // A longer memory tells slow clients apart better, but takes longer to notice a crowd.
            let half_life = (1.5 * size * interval).max(100.0 * interval).clamp(1.5, LONGEST_HALF_LIFE);
            let at_full_rate = half_life / interval / std::f64::consts::LN_2;
            (0.05 * size, (size / 2.0).max(30f64.min(0.75 * size)), half_life, at_full_rate.max(1.0) / FAINTEST)
        };
        let (low, high) = (low.max(1.0).min(high / 2.0) / size, high / size);
        let slope = (reach * f64::from(max_weight.max(1))).log2() / (high - low);
        Self {
            low,
            high,
            slope,
            haste: 1.0 / (1.0 + slope * half_life / (size * interval)),
            half_life: Duration::from_secs_f64(half_life).as_micros() as u64 * 1_000,
            interval: interval * 1e9,
            capacity: quota.capacity(),
        }
    }

    /// The limit on the count of a client that asks for `cost`. Redis reads it off the curve within its script.
    #[inline(always)]
    fn limit(&self, fullness: f64, handicap: f32, cost: u64) -> KeyLimit {
        let on_slope = ((fullness - self.low) * self.slope - f64::from(handicap)).max(0.0);
        let bits = if fullness > self.high || cost == 0 { UNLIMITED } else { on_slope };
        match self.half_life {
            0 => KeyLimit::count((bits.exp2() as u64).max(cost)),
            half_life => KeyLimit::fading(half_life, bits),
        }
    }

    /// The limit that the `shared` bucket now gives the count of a client who makes this claim on it.
    #[inline(always)]
    pub(crate) fn ration(&self, shared: &Claim<'_>, handicap: f32) -> KeyLimit {
        self.limit(shared.fullness(), handicap, shared.asked)
    }

    /// The limit for settling a count, or for clearing it.
    pub(crate) fn unlimited(&self) -> KeyLimit {
        self.limit(1.0, 0.0, 0)
    }

    /// The denial of `cost` to a client whose count takes `excess` nanoseconds to fade to its present limit.
    #[inline(always)]
    fn over_share(&self, excess: u64, cost: u64) -> Denied {
        let wait = excess as f64 * self.haste + cost as f64 * self.interval;
        Denied::because(
            Reason::OverShare,
            self.capacity,
            if self.half_life == 0 { CONCURRENT_RETRY } else { wait as u64 },
        )
    }

    /// The denial by a client's `count`, with a wait that is short enough for a server to repeat it unasked.
    #[cfg(feature = "redis")]
    pub(crate) fn at_the_earliest(&self, count: &Denied, cost: u64) -> Denied {
        match self.half_life {
            0 => Denied::because(Reason::OverShare, self.capacity, CONCURRENT_RETRY / 100),
            _ => self.denial(None, count, cost),
        }
    }

    /// The answer to a request for `cost` whose client's `count` has denied it, and perhaps the `shared` bucket too.
    #[inline(always)]
    pub(crate) fn denial(&self, shared: Option<&Denied>, count: &Denied, cost: u64) -> Denied {
        match (shared, count.reason()) {
            (Some(shared), _) if shared.reason() != Reason::TooFast => *shared,
            _ if cost > self.capacity => Denied::from_figures(self.over_share(0, 0).standing.figures(0), cost),
            (_, Reason::TooFast | Reason::NeverFits) => self.over_share(count.retry_nanos().unwrap_or(0), cost),
            _ => *count,
        }
    }
}
