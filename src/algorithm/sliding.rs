//! The sliding window by weighted counters.
//!
//! A state is three fields, from the top: the number of the window in which the key was last
//! charged, its use of that window, and its use of the one before. The two counters have `bits`
//! bits each, and the window number has the rest of the 63.

use super::{CLOSE_BITS, HEADROOM, MAX_STATE, Meter, Receipt, Settings, Standing, WORDS, Windows, saturate};
use crate::{Error, Quota, quota::TEN_YEARS};

/// The first window's number. State zero must be two windows old to be free of debt.
const FIRST: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    windows: Windows,
    count: u64,
    /// The number of `windows`' window 0.
    base: u64,
    bits: u32,
    /// The highest number that a state can hold.
    last_number: u64,
}

/// A state, unpacked.
#[derive(Clone, Copy)]
struct Counters {
    number: u64,
    current: u64,
    previous: u64,
}

impl Counters {
    #[inline(always)]
    fn unpack(state: u64, bits: u32) -> Self {
        let (upper, max) = (state >> bits, (1 << bits) - 1);
        Self { number: upper >> bits, current: upper & max, previous: state & max }
    }

    /// The counters as of the window `number`. Those of a later window stay: windows never roll back.
    #[inline(always)]
    fn rolled_to(self, number: u64) -> Self {
        if self.number >= number {
            return self;
        }
        Self { number, current: 0, previous: if self.number + 1 == number { self.current } else { 0 } }
    }
}

/// The widest counters that leave room for the window numbers of ten years.
fn widest_counters(period: u64) -> u32 {
    let last = FIRST + TEN_YEARS.div_ceil(period);
    (last.leading_zeros() - 1) / 2
}

impl Sliding {
    fn with_bits(quota: &Quota, bits: u32, now: u64) -> Self {
        let windows = Windows::new(quota.period_nanos(), now);
        Self { windows, count: quota.count(), base: FIRST, bits, last_number: MAX_STATE >> (2 * bits) }
    }

    #[inline(always)]
    fn counter_max(&self) -> u64 {
        (1 << self.bits) - 1
    }

    /// The number of the window that holds `now`. It stops at the highest that a state can hold.
    #[inline(always)]
    fn number(&self, now: u64) -> u64 {
        (self.base + self.windows.locate(now).0).min(self.last_number)
    }

    #[inline(always)]
    fn pack(&self, counters: Counters) -> u64 {
        (((counters.number << self.bits) + counters.current) << self.bits) + counters.previous
    }

    #[inline(always)]
    fn rolled(&self, state: u64, now: u64) -> Counters {
        Counters::unpack(state, self.bits).rolled_to(self.number(now))
    }

    /// Takes from each counter. A key that is left with nothing holds no slot.
    fn less(&self, mut counters: Counters, current: u64, previous: u64) -> u64 {
        counters.current = counters.current.saturating_sub(current);
        counters.previous = counters.previous.saturating_sub(previous);
        if counters.current == 0 && counters.previous == 0 { 0 } else { self.pack(counters) }
    }
}

impl Settings for Sliding {
    fn new(quota: &Quota, now: u64) -> Result<Self, Error> {
        let widest = widest_counters(quota.period_nanos());
        if quota.count() >> widest != 0 {
            return Err(quota.refusal(&format!(
                "sliding-window counts up to {} in this period; token-bucket and fixed-window go higher",
                (1u64 << widest) - 1
            )));
        }
        let wanted = quota.count().max(1).saturating_mul(HEADROOM).ilog2() + 1;
        Ok(Self::with_bits(quota, wanted.min(widest), now))
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        if quota.count() > self.counter_max() || widest_counters(quota.period_nanos()) < self.bits {
            let windows = self.last_number - FIRST;
            return Err(quota.refusal(&format!(
                "this limiter can change to counts from 0 to {} and periods from {} ms; build a new one for more",
                self.counter_max(),
                TEN_YEARS.div_ceil(windows).div_ceil(1_000_000),
            )));
        }
        Ok(Self::with_bits(quota, self.bits, 0))
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        let windows = Windows::new(self.windows.period, at.max(before.windows.start));
        Self { windows, base: before.number(at), ..self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        let Windows { start, period, reciprocal } = self.windows;
        [start, period, reciprocal, self.count, self.base, self.bits.into(), self.last_number]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        Self {
            windows: Windows { start: word(0), period: word(1), reciprocal: word(2) },
            count: word(3),
            base: word(4),
            bits: word(5) as u32,
            last_number: word(6),
        }
    }
}

impl Meter for Sliding {
    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        ((self.number(now) - 1) << (2 * self.bits)) - 1
    }

    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let stored = Counters::unpack(state, self.bits);
        // A busy key that is well within its count needs no rolling and no weighting.
        if stored.number == self.number(now) && (stored.current + stored.previous).saturating_add(cost) <= self.count {
            return Some(state + (cost << self.bits));
        }
        let counters = stored.rolled_to(self.number(now));
        let room = self.count.checked_sub(cost)?.checked_sub(counters.current)?;
        let carried = u128::from(counters.previous) * u128::from(self.windows.locate(now).1);
        (counters.number == self.number(now) && carried <= u128::from(room) * u128::from(self.windows.period))
            .then(|| self.pack(Counters { current: counters.current + cost, ..counters }))
    }

    fn charge(&self, state: u64, now: u64, cost: u64) -> u64 {
        let counters = self.rolled(state, now);
        self.pack(Counters { current: counters.current.saturating_add(cost).min(self.counter_max()), ..counters })
    }

    fn refund(&self, state: u64, now: u64, cost: u64) -> u64 {
        let counters = self.rolled(state, now);
        self.less(counters, cost, cost.saturating_sub(counters.current))
    }

    fn undo(&self, state: u64, _now: u64, receipt: &Receipt) -> u64 {
        let counters = Counters::unpack(state, self.bits);
        match counters.number.checked_sub(Counters::unpack(receipt.after, self.bits).number) {
            _ if receipt.reserved => receipt.leave_queue(state),
            Some(0) => self.less(counters, receipt.cost, 0),
            Some(1) => self.less(counters, 0, receipt.cost),
            _ => state,
        }
    }

    #[inline(always)]
    fn standing(&self, _found: u64, state: u64, now: u64) -> Standing {
        let Self { count, bits, windows, .. } = *self;
        let (number, left) = (self.number(now), windows.locate(now).1);
        Standing::Sliding(Weights { state, bits: bits.into(), number, count, left, period: windows.period })
    }

    #[inline(always)]
    fn is_close(&self, state: u64, now: u64, cost: u64) -> bool {
        self.take(state, now + (1 << CLOSE_BITS), cost).is_some()
    }

    #[inline(always)]
    fn origin(&self) -> u64 {
        self.windows.start
    }

    fn end(&self) -> u64 {
        self.windows.end_of(self.last_number - self.base)
    }

    #[inline(always)]
    fn rank(&self, state: u64, now: u64) -> u64 {
        let counters = self.rolled(state, now);
        counters.current + counters.previous
    }
}

/// One key's state at one moment, in the window `number`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weights {
    state: u64,
    bits: u64,
    number: u64,
    pub(super) count: u64,
    left: u64,
    period: u64,
}

impl Weights {
    /// The counters belong to a later window after a reservation.
    fn counters(&self) -> Counters {
        Counters::unpack(self.state, self.bits as u32).rolled_to(self.number)
    }

    pub(super) fn remaining(&self) -> u64 {
        let Counters { number, current, previous } = self.counters();
        if number > self.number {
            return 0;
        }
        let carried = (u128::from(previous) * u128::from(self.left)).div_ceil(u128::from(self.period));
        self.count.saturating_sub(current + carried as u64)
    }

    /// `cost` is at most the count.
    pub(super) fn wait_for(&self, cost: u64) -> u64 {
        let Counters { number, current, previous } = self.counters();
        let ahead = number - self.number;
        // The request fits when so little of a window is left that the fading counter fits the room.
        let (windows, fading, room) = match (self.count - cost).checked_sub(current) {
            Some(room) => (ahead, previous, room),
            None => (ahead + 1, current, self.count - cost),
        };
        let period = u128::from(self.period);
        let left_then = (u128::from(room) * period).checked_div(fading.into()).map_or(period, |left| left.min(period));
        saturate((u128::from(windows) * period + u128::from(self.left)).saturating_sub(left_then))
    }
}
