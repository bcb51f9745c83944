//! How Unix time is cut into windows.

use crate::{
    Error, Quota,
    calendar::{month_of, month_start},
    math::mul_high,
};

/// The period that stands for calendar months, which have no one length.
pub(super) const MONTHS: u64 = 0;

/// The windows of Unix time, counted from the one in which these settings began.
#[derive(Clone, Copy, Debug)]
pub(super) struct Windows {
    pub(super) start: u64,
    /// In nanoseconds, or [`MONTHS`].
    pub(super) period: u64,
    /// `u64::MAX / period`, to divide by multiplying. For months, the month that holds `start`.
    pub(super) reciprocal: u64,
}

impl Windows {
    /// The `period` of a valid quota's windows.
    pub(super) fn period_of(quota: &Quota) -> u64 {
        if quota.is_monthly() { MONTHS } else { quota.period_nanos() }
    }

    pub(super) fn new(period: u64, now: u64) -> Self {
        match period {
            MONTHS => Self { start: month_start(month_of(now)), period, reciprocal: month_of(now) },
            _ => Self { start: now - now % period, period, reciprocal: u64::MAX / period },
        }
    }

    /// The last nanosecond of `window`.
    pub(super) fn end_of(&self, window: u64) -> u64 {
        let next = match self.period {
            MONTHS => month_start(window.saturating_add(self.reciprocal + 1)),
            period => window.saturating_add(1).saturating_mul(period).saturating_add(self.start),
        };
        next - 1
    }

    /// The window that holds `now`.
    #[inline(always)]
    pub(super) fn number(&self, now: u64) -> u64 {
        if self.period == MONTHS { months_since(self.reciprocal, now) } else { self.locate(now).0 }
    }

    /// The window that holds `now`, and the time left in it, which is above zero. Not for months.
    #[inline(always)]
    pub(super) fn locate(&self, now: u64) -> (u64, u64) {
        let elapsed = now.saturating_sub(self.start);
        // The reciprocal is rounded down, so this is the quotient or one less.
        let window = mul_high(elapsed, self.reciprocal);
        let into = elapsed - window * self.period;
        if into < self.period { (window, self.period - into) } else { (window + 1, 2 * self.period - into) }
    }

    /// Whether a key can be given `quota` in a limiter that has these windows.
    pub(super) fn check_period(&self, quota: &Quota) -> Result<(), Error> {
        quota.check_period((self.period != MONTHS).then_some(self.period))
    }
}

#[inline]
#[cold]
fn months_since(first: u64, now: u64) -> u64 {
    month_of(now).saturating_sub(first)
}
