//! Where a key stands at one moment.
//!
//! Turning that into times takes a division, which most callers never need. So an answer carries
//! the algorithm's own few numbers, and each figure is worked out when it is asked for.

use super::{bucket::Level, fixed::Stair, sliding::PackedWeights};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Standing {
    Bucket(Level),
    Fixed(Stair),
    Sliding(PackedWeights),
    /// Counters that Redis keeps, which need not fit one word.
    #[cfg(feature = "redis")]
    Counters(super::sliding::Weights),
    Known(Figures),
}

/// A standing that is already worked out. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Figures {
    pub(crate) remaining: u64,
    pub(crate) capacity: u64,
    /// An admitted request's delay, or the time until a denied one fits.
    pub(crate) wait: u64,
    /// The time until `remaining` rises.
    pub(crate) refill: u64,
    /// The time until `remaining` is `capacity`.
    pub(crate) reset: u64,
    /// The units in use beyond the capacity.
    pub(crate) overdrawn: u64,
}

impl Standing {
    /// A key that has `used` units of the fixed window or month that holds the Unix time `now`.
    /// Its `overdraft` falls into the following windows.
    #[cfg(feature = "redis")]
    pub(crate) fn fixed(quota: &crate::Quota, used: u64, overdraft: u64, now: u64) -> Self {
        Self::Fixed(Stair::new(quota, used, overdraft, now))
    }

    /// A key of a sliding window or a limit on concurrency, with its use of the window that holds
    /// the Unix time `now` and of the one before.
    #[cfg(feature = "redis")]
    pub(crate) fn sliding(quota: &crate::Quota, current: u64, previous: u64, now: u64) -> Self {
        Self::Counters(super::sliding::Weights::new(quota, current, previous, now))
    }

    /// A bucket's figure takes a few instructions, so it is worked out without a call.
    #[inline(always)]
    pub(crate) fn remaining(&self) -> u64 {
        if let Self::Bucket(level) = self { level.remaining() } else { self.remaining_in_any() }
    }

    fn remaining_in_any(&self) -> u64 {
        match self {
            Self::Bucket(level) => level.remaining(),
            Self::Fixed(stair) => stair.remaining(),
            Self::Sliding(weights) => weights.unpack().remaining(),
            #[cfg(feature = "redis")]
            Self::Counters(weights) => weights.remaining(),
            Self::Known(figures) => figures.remaining,
        }
    }

    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match self {
            Self::Bucket(level) => level.capacity(),
            Self::Fixed(stair) => stair.count,
            Self::Sliding(weights) => weights.count,
            #[cfg(feature = "redis")]
            Self::Counters(weights) => weights.count,
            Self::Known(figures) => figures.capacity,
        }
    }

    /// The part of the capacity that remained before the last `charged` units, with a bucket's fraction of a unit.
    #[inline(always)]
    pub(crate) fn fullness(&self, charged: u64) -> f64 {
        match self {
            Self::Bucket(level) => level.fullness(charged),
            _ => (self.remaining_in_any() + charged) as f64 / self.capacity().max(1) as f64,
        }
    }

    /// The whole units in use beyond the capacity, rounded up.
    pub(crate) fn overdrawn(&self) -> u64 {
        match self {
            Self::Bucket(level) => level.overdrawn(),
            Self::Fixed(stair) => stair.overdrawn(),
            Self::Sliding(weights) => weights.unpack().overdrawn(),
            #[cfg(feature = "redis")]
            Self::Counters(weights) => weights.overdrawn(),
            Self::Known(figures) => figures.overdrawn,
        }
    }

    /// The delay of the admitted request that this is the answer to.
    #[inline]
    pub(crate) fn delay(&self) -> u64 {
        match self {
            Self::Bucket(level) => level.delay(),
            Self::Known(figures) => figures.wait,
            _ => 0,
        }
    }

    /// The time until a leaky bucket has sent on all that the request found in it.
    pub(crate) fn queued(&self) -> u64 {
        if let Self::Bucket(level) = self { level.delay() } else { 0 }
    }

    /// The time until the denied request of `cost` that this is the answer to fits, if it ever does.
    pub(crate) fn retry(&self, cost: u64) -> Option<u64> {
        (cost <= self.capacity()).then(|| self.wait_for(cost, |figures| figures.wait))
    }

    /// The time until a bucket has earned `cost`, which may be above its capacity, and its queue is
    /// empty. `None` for any other algorithm, and for a limit of zero.
    pub(crate) fn time_to_earn(&self, cost: u64) -> Option<u64> {
        let Self::Bucket(level) = self else { return None };
        (level.capacity() > 0).then(|| level.wait_for(cost).max(level.delay()))
    }

    pub(crate) fn refill(&self) -> u64 {
        self.wait_for((self.remaining() + 1).min(self.capacity()), |figures| figures.refill)
    }

    pub(crate) fn reset(&self) -> u64 {
        self.wait_for(self.capacity(), |figures| figures.reset)
    }

    /// Works everything out, with `wait` as the delay or the time until a retry.
    pub(crate) fn figures(&self, wait: u64) -> Figures {
        Figures {
            remaining: self.remaining(),
            capacity: self.capacity(),
            wait,
            refill: self.refill(),
            reset: self.reset(),
            overdrawn: self.overdrawn(),
        }
    }

    fn wait_for(&self, cost: u64, known: impl FnOnce(&Figures) -> u64) -> u64 {
        match self {
            Self::Known(figures) => known(figures),
            _ if cost == 0 => 0,
            Self::Bucket(level) => level.wait_for(cost),
            Self::Fixed(stair) => stair.wait_for(cost),
            Self::Sliding(weights) => weights.unpack().wait_for(cost),
            #[cfg(feature = "redis")]
            Self::Counters(weights) => weights.wait_for(cost),
        }
    }
}
