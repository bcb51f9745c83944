//! The algorithms that fit one word, as pure steps: no atomics, clock or I/O. All but `fading` are in integers.
//!
//! A key's *state* is a number of 63 bits. Zero, and any state at or below the algorithm's *floor*
//! for the present time, means the same as a key that was never seen. Times are in nanoseconds.

mod bucket;
mod fading;
mod fixed;
mod height;
mod sliding;
mod standing;
#[cfg(test)]
mod tests;
mod usage;
mod windows;

pub(crate) use bucket::Bucket;
pub(crate) use fading::{FAINTEST, Fading};
pub(crate) use fixed::Fixed;
pub(crate) use sliding::Sliding;
pub(crate) use standing::{Figures, Standing};
pub(crate) use usage::{Carry, Usage};
use windows::Windows;

use crate::{Error, Quota};

/// The highest state. Debt saturates here.
pub(crate) const MAX_STATE: u64 = u64::MAX >> 1;

/// Where token clocks stop: above ten years of the highest rate in half tokens, with room left for
/// twice the largest capacity.
const CLOCK_END: u64 = MAX_STATE - (1 << 60);

/// How many times over a quota's count can be raised, where the word has room.
const HEADROOM: u64 = 1_000;

/// The most words that any algorithm's settings take.
pub(crate) const WORDS: usize = 7;

/// A quota that is given with one call, in place of an adjustable limiter's own.
///
/// It changes what a unit costs and how many fit. It never changes the floor, so keys under
/// different limits can share a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyLimit {
    /// What one unit adds to a bucket's state. It is 1 for the other algorithms, and 0 for no limit.
    /// For a count that [fades](Self::fading), it is the half-life.
    unit: u64,
    /// The capacity times `unit`.
    pub(crate) room: u64,
}

impl KeyLimit {
    /// No quota is given: the limiter's own applies.
    pub(crate) const NONE: Self = Self { unit: 0, room: 0 };

    pub(crate) fn count(count: u64) -> Self {
        Self { unit: 1, room: count }
    }

    #[inline(always)]
    pub(crate) fn is_given(self) -> bool {
        self.unit != 0
    }
}

/// A quota in the form that an algorithm computes with.
pub(crate) trait Settings: Copy {
    /// The settings for a valid quota in a limiter that begins at `now`.
    fn new(quota: &Quota, now: u64) -> Result<Self, Error>;

    /// The settings for another valid quota under which states keep their meaning. They are not
    /// placed in time until [`continuing`](Self::continuing).
    fn changed(&self, quota: &Quota) -> Result<Self, Error>;

    /// These settings, taking over from `before` at the time `at`.
    fn continuing(self, before: &Self, at: u64) -> Self;

    /// A valid quota of the same algorithm as a limit for one key, if these adjustable settings can hold it.
    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error>;

    /// These settings with `limit`, if one is given, in place of their own.
    fn under(self, limit: KeyLimit) -> Self;

    fn to_words(&self) -> [u64; WORDS];

    fn from_words(word: impl Fn(usize) -> u64) -> Self;
}

/// An algorithm whose state is one word.
pub(crate) trait Meter: Settings {
    /// Whether times must be Unix time.
    const IS_ALIGNED: bool = true;

    /// Settings that are good for the time `now` alone, or `None` if that time needs the general ones.
    /// The words may be a mix of two settings. The caller then drops the result.
    #[inline(always)]
    fn from_words_at(word: impl Fn(usize) -> u64, _now: u64) -> Option<Self> {
        Some(Self::from_words(word))
    }

    /// The same settings, made quicker to use for the time `now` by work that every step would repeat.
    #[inline(always)]
    fn ready_for(&self, _now: u64) -> Self {
        *self
    }

    /// Whether [`rank`](Self::rank) is the state itself.
    const RANKS_BY_STATE: bool = true;

    /// The highest state that is free of debt at `now`.
    fn floor(&self, now: u64) -> u64;

    /// The state after a request of `cost`, or `None` if it is denied.
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64>;

    /// The state after `cost` is charged whether or not it fits.
    fn charge(&self, state: u64, now: u64, cost: u64) -> u64;

    /// The state after `cost` is paid back, down to no debt.
    fn refund(&self, state: u64, now: u64, cost: u64) -> u64;

    /// The state after `cost` is paid back, as far as the charge that left the state `mark` still counts.
    fn settle(&self, state: u64, now: u64, cost: u64, mark: u64) -> u64;

    /// The state after as much of an earlier `take` is given back as cannot lead to over-admission.
    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64;

    /// `state`, changed to hold `usage`, or as much of it as fits.
    fn holding(&self, state: u64, now: u64, usage: Usage) -> u64 {
        let used = self.standing(0, state, now).usage().units;
        if usage.units > used {
            self.charge(state, now, usage.units - used)
        } else {
            self.refund(state, now, used - usage.units)
        }
    }

    /// Where a key in `state` stands. A leaky bucket's delay is that of a request which found `found`.
    fn standing(&self, found: u64, state: u64, now: u64) -> Standing;

    /// Whether a request denied at `now` might pass within about two microseconds, which is more
    /// than a clock that is read out of order can be behind.
    fn is_close(&self, state: u64, now: u64, cost: u64) -> bool;

    /// The first time that these settings are for. Earlier times count as this one.
    fn origin(&self) -> u64;

    /// The last time that states have room for. Time stands still from then on.
    fn end(&self) -> u64;

    /// Whether these settings, which may be any words, are ones that the valid `quota` can have. No other
    /// method may be called unless they are.
    #[cfg(feature = "file")]
    fn is_for(&self, quota: &Quota) -> bool;

    /// Whether the windows are calendar months.
    #[inline(always)]
    fn is_monthly(&self) -> bool {
        false
    }

    /// Orders the states above the floor: the lowest is evicted first. Zero is no debt after all.
    fn rank(&self, state: u64, _now: u64) -> u64 {
        state
    }

    /// Whether a state can stay above the floor once its debt is paid, until it is [restated](Self::restated).
    const HAS_RECORDS: bool = false;

    /// The same settings, made quicker for a peek or a take of `state`. `None` if that state is a record.
    #[inline(always)]
    fn for_plain(&self, _state: u64) -> Option<Self> {
        Some(*self)
    }

    /// Whether there can be records that the next settings would misread, if they took over at `now`.
    fn has_expired_records(&self, _now: u64) -> bool {
        false
    }

    /// A state that means the same from `now` on, and that the floor will overtake if it can.
    fn restated(&self, state: u64, _now: u64) -> u64 {
        state
    }
}

/// The span of [`Meter::is_close`] is `1 << CLOSE_BITS` nanoseconds.
const CLOSE_BITS: u32 = 11;

/// What one admitted request did, so that it can be undone.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub(crate) cost: u64,
    /// The time that it was admitted for.
    pub(crate) time: u64,
    /// The floor at that time.
    pub(crate) floor: u64,
    /// Whether that time was still to come.
    pub(crate) reserved: bool,
    pub(crate) before: u64,
    pub(crate) after: u64,
}

impl Receipt {
    /// Undoes a place in a queue. Those behind were told their times, so only the last can leave.
    fn leave_queue(&self, state: u64) -> u64 {
        if state == self.after { self.before } else { state }
    }
}

fn saturate(value: u128) -> u64 {
    u64::try_from(value).unwrap_or(u64::MAX)
}
