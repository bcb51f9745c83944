//! What an adjustable limiter needs of a quota that is given with a call.
//!
//! A quota works this out when it is made. So a check under a stored quota divides nothing, and
//! validates only a quota that is near the ends of the range.

use std::time::Duration;

/// An adjustable bucket's ticks in a nanosecond: the most with which its clock lasts ten years.
pub(crate) const TICKS_IN_NANOSECOND: u64 = 16;

/// The fewest ticks in a unit with which rounding changes no rate by more than 0.1%.
pub(crate) const FEWEST_TICKS: u64 = 1_000;

/// The largest capacity of a bucket in ticks.
pub(crate) const MOST_TICKS: u64 = 1 << 59;

/// Periods below this many seconds, about eight years, are in range for every algorithm.
const USUAL_SECONDS: u64 = 1 << 28;

/// A usual quota as two numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// A bucket's ticks for one unit. A window's period in nanoseconds, or zero for a month.
    pub(crate) length: u64,
    /// A bucket's capacity in ticks. A window's count.
    pub(crate) room: u64,
}

impl Terms {
    pub(super) const NONE: Self = Self { length: 0, room: 0 };

    /// `None` unless the bucket is plainly in range.
    #[inline(always)]
    pub(super) const fn of_bucket(count: u64, period: Duration, capacity: u64) -> Option<Self> {
        if count == 0 || capacity == 0 || period.as_secs() >= USUAL_SECONDS {
            return None;
        }
        let length = period.as_nanos() as u64 * TICKS_IN_NANOSECOND / count;
        let room = capacity.saturating_mul(length);
        if length >= FEWEST_TICKS && room <= MOST_TICKS { Some(Self { length, room }) } else { None }
    }

    /// `None` unless the window is plainly in range, with less than one unit a nanosecond.
    #[inline(always)]
    pub(super) const fn of_window(count: u64, period: Duration, is_monthly: bool) -> Option<Self> {
        let nanos = period.as_nanos() as u64;
        if period.as_secs() >= USUAL_SECONDS || count >= nanos {
            return None;
        }
        Some(Self { length: if is_monthly { 0 } else { nanos }, room: count })
    }
}
