//! The fixed window: the bucket's step on a clock that rises by the whole count as each window begins.
//!
//! A state is that staircase's height when the key was charged, plus what it has used. Use beyond
//! the count, from a reservation or a late charge, falls into the following windows.

use super::{CLOCK_END, CLOSE_BITS, MAX_STATE, Meter, Receipt, Settings, Standing, WORDS, Windows};
use crate::{Error, Quota};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fixed {
    windows: Windows,
    count: u64,
    /// The staircase's height in window 0.
    base: u64,
    /// What the step out of window 0 adds to the count, after the count was lowered in that window.
    /// So what the old count allowed is not carried into the next.
    extra: u64,
    /// The window in which the staircase stops rising, at or below `CLOCK_END`.
    last_window: u64,
}

impl Fixed {
    fn rising(windows: Windows, count: u64, base: u64, extra: u64) -> Self {
        Self { windows, count, base, extra, last_window: CLOCK_END.saturating_sub(base + extra) / count.max(1) }
    }

    #[inline(always)]
    fn window(&self, now: u64) -> u64 {
        self.windows.locate(now).0.min(self.last_window)
    }

    /// The part of `extra` that is behind the window of `now`: none or all.
    #[inline(always)]
    fn extra_behind(&self, now: u64) -> u64 {
        self.extra * self.window(now).min(1)
    }
}

impl Settings for Fixed {
    fn new(quota: &Quota, now: u64) -> Result<Self, Error> {
        let count = quota.count();
        Ok(Self::rising(Windows::new(quota.period_nanos(), now), count, 0, 0))
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        Self::new(quota, 0)
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        let windows = Windows::new(self.windows.period, at.max(before.windows.start));
        let step_before = before.count + before.extra - before.extra_behind(at);
        Self::rising(windows, self.count, before.floor(at), step_before.saturating_sub(self.count))
    }

    fn to_words(&self) -> [u64; WORDS] {
        let Windows { start, period, reciprocal } = self.windows;
        [start, period, reciprocal, self.count, self.base, self.extra, self.last_window]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        Self {
            windows: Windows { start: word(0), period: word(1), reciprocal: word(2) },
            count: word(3),
            base: word(4),
            extra: word(5),
            last_window: word(6),
        }
    }
}

impl Meter for Fixed {
    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        self.base + self.window(now) * self.count + self.extra_behind(now)
    }

    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let floor = self.floor(now);
        let used = state.saturating_sub(floor);
        (used <= self.count.checked_sub(cost)?).then(|| floor + used + cost)
    }

    fn charge(&self, state: u64, now: u64, cost: u64) -> u64 {
        state.max(self.floor(now)).saturating_add(cost).min(MAX_STATE)
    }

    fn refund(&self, state: u64, now: u64, cost: u64) -> u64 {
        state - cost.min(state.saturating_sub(self.floor(now)))
    }

    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64 {
        let floor = self.floor(now);
        if receipt.reserved || state.saturating_sub(floor) > self.count {
            receipt.leave_queue(state)
        } else if floor <= receipt.floor {
            self.refund(state, now, receipt.cost)
        } else {
            state
        }
    }

    #[inline(always)]
    fn standing(&self, _found: u64, state: u64, now: u64) -> Standing {
        Standing::Fixed(Stair {
            used: state.saturating_sub(self.floor(now)),
            count: self.count,
            step: self.count + self.extra - self.extra_behind(now),
            left: self.windows.locate(now).1,
            period: self.windows.period,
        })
    }

    #[inline(always)]
    fn is_close(&self, _state: u64, now: u64, _cost: u64) -> bool {
        self.windows.locate(now).1 <= 1 << CLOSE_BITS
    }

    #[inline(always)]
    fn origin(&self) -> u64 {
        self.windows.start
    }

    fn end(&self) -> u64 {
        self.windows.end_of(self.last_window)
    }
}

/// One key's window at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stair {
    used: u64,
    pub(super) count: u64,
    /// What the end of this window clears.
    step: u64,
    left: u64,
    period: u64,
}

impl Stair {
    #[inline]
    pub(super) fn remaining(&self) -> u64 {
        self.count.saturating_sub(self.used)
    }

    /// `cost` is from 1 to the count.
    pub(super) fn wait_for(&self, cost: u64) -> u64 {
        match (self.used + cost).saturating_sub(self.count) {
            0 => 0,
            excess => {
                let more_windows = excess.saturating_sub(self.step).div_ceil(self.count);
                more_windows.saturating_mul(self.period).saturating_add(self.left)
            }
        }
    }
}
