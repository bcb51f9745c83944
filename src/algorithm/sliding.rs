//! The sliding window by weighted counters, and the limit on concurrency, which has the same state.
//!
//! A state is three fields, from the top: the number of the window in which the key was last
//! charged, its use of that window, and its use of the one before. The two counters have `bits`
//! bits each, and the window number has the rest of the 63.
//!
//! In a sliding window the earlier counter fades as the present window passes. Under a limit on
//! concurrency it counts whole until that window ends. So a place that is never given back is free
//! again after one to two periods, and no list of holders is needed.

use super::{
    CLOSE_BITS, HEADROOM, KeyLimit, MAX_STATE, Meter, Receipt, Settings, Standing, Usage, WORDS, Windows, saturate,
};
use crate::{Algorithm, Error, Quota, quota::TEN_YEARS};

/// The first window's number. State zero must be two windows old to be free of debt.
const FIRST: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    windows: Windows,
    count: u64,
    /// The number of `windows`' window 0.
    base: u64,
    bits: u8,
    /// Whether the earlier counter fades. It does not under a limit on concurrency.
    fades: bool,
    merge: Merge,
}

/// The windows of an earlier period that lie inside one window of the present period.
///
/// States are not rewritten when the period changes. Instead, use of the `len` windows that are
/// numbered just below `into` is read as use of the window `into`.
#[derive(Clone, Copy, Debug, Default)]
struct Merge {
    into: u64,
    len: u64,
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
    fn split(state: u64, bits: u8) -> Self {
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
fn widest_counters(period: u64) -> u8 {
    let last = FIRST + TEN_YEARS.div_ceil(period);
    (last.leading_zeros() as u8 - 1) / 2
}

fn check_count(quota: &Quota, bits: u8) -> Result<(), Error> {
    let most = (1u64 << bits) - 1;
    match quota.algorithm() {
        _ if quota.count() <= most => Ok(()),
        Algorithm::Concurrent => Err(quota.refusal(&format!("with this hold there can be up to {most} places"))),
        _ => Err(quota.refusal(&format!(
            "sliding-window counts up to {most} in this period; token-bucket and fixed-window go higher"
        ))),
    }
}

impl Sliding {
    /// Whether these adjustable settings can give a key `count` for each `period`.
    #[inline(always)]
    pub(crate) fn holds(&self, period: u64, count: u64) -> bool {
        period == self.windows.period && count <= self.counter_max()
    }

    fn with_bits(quota: &Quota, bits: u8, now: u64) -> Self {
        let (windows, fades) = (Windows::new(quota.period_nanos(), now), quota.algorithm() != Algorithm::Concurrent);
        Self { windows, count: quota.count(), base: FIRST, bits, fades, merge: Merge::default() }
    }

    #[inline(always)]
    fn counter_max(&self) -> u64 {
        (1 << self.bits) - 1
    }

    /// The highest number that a state can hold.
    #[inline(always)]
    fn last_number(&self) -> u64 {
        MAX_STATE >> self.bits >> self.bits
    }

    /// The number of the window that holds `now`. It stops at the highest that a state can hold.
    #[inline(always)]
    fn number(&self, now: u64) -> u64 {
        (self.base + self.windows.locate(now).0).min(self.last_number())
    }

    /// The lowest number of a window whose use still counts at `now`.
    #[inline(always)]
    fn oldest(&self, now: u64) -> u64 {
        let previous = self.number(now) - 1;
        if previous <= self.merge.into { self.merge.into - self.merge.len } else { previous }
    }

    #[inline(always)]
    fn pack(&self, counters: Counters) -> u64 {
        (((counters.number << self.bits) + counters.current) << self.bits) + counters.previous
    }

    /// `state`, with use from before a change of period moved to the window that now holds it.
    #[inline(always)]
    fn merged(&self, state: u64) -> u64 {
        let (Merge { into, len }, counters) = (self.merge, Counters::split(state, self.bits));
        if counters.number >= into || counters.number < into - len {
            return state;
        }
        let earlier = if counters.number > into - len { counters.previous } else { 0 };
        self.pack(Counters { number: into, current: (counters.current + earlier).min(self.counter_max()), previous: 0 })
    }

    #[inline(always)]
    fn unpack(&self, state: u64) -> Counters {
        Counters::split(self.merged(state), self.bits)
    }

    #[inline(always)]
    fn rolled(&self, state: u64, now: u64) -> Counters {
        self.unpack(state).rolled_to(self.number(now))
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
        check_count(quota, widest)?;
        let wanted = quota.count().max(1).saturating_mul(HEADROOM).ilog2() as u8 + 1;
        Ok(Self::with_bits(quota, if quota.adjustable { widest } else { wanted.min(widest) }, now))
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        if quota.count() > self.counter_max() || widest_counters(quota.period_nanos()) < self.bits {
            let windows = self.last_number() - FIRST;
            return Err(quota.refusal(&format!(
                "this limiter can change to counts from 0 to {} and periods from {} ms; build a new one for more",
                self.counter_max(),
                TEN_YEARS.div_ceil(windows).div_ceil(1_000_000),
            )));
        }
        Ok(Self::with_bits(quota, self.bits, 0))
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        let at = at.max(before.windows.start);
        let (windows, number) = (Windows::new(self.windows.period, at), before.number(at));
        let reaches_further_back = windows.start < Windows::new(before.windows.period, at).start;
        if reaches_further_back && number < self.last_number() {
            // The new window takes a new number, which tells its states from those to be merged.
            let into = number + 1;
            Self { windows, base: into, merge: Merge { into, len: into - before.oldest(at) }, ..self }
        } else {
            Self { windows, base: number, merge: before.merge, ..self }
        }
    }

    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        self.windows.check_period(quota)?;
        check_count(quota, self.bits).map(|()| KeyLimit::count(quota.count()))
    }

    #[inline(always)]
    fn under(self, limit: KeyLimit) -> Self {
        if limit.is_given() { Self { count: limit.room.min(self.counter_max()), ..self } } else { self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        let Windows { start, period, reciprocal } = self.windows;
        let small = self.merge.len << 16 | u64::from(self.fades) << 8 | u64::from(self.bits);
        [start, period, reciprocal, self.count, self.base, small, self.merge.into]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        // `merge.len: u48, fades: u8, bits: u8`
        let small = word(5);
        Self {
            windows: Windows { start: word(0), period: word(1), reciprocal: word(2) },
            count: word(3),
            base: word(4),
            bits: small as u8,
            fades: small & 1 << 8 != 0,
            merge: Merge { into: word(6), len: small >> 16 },
        }
    }
}

impl Meter for Sliding {
    const RANKS_BY_STATE: bool = false;

    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        (self.oldest(now) << self.bits << self.bits) - 1
    }

    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let stored = Counters::split(state, self.bits);
        // A busy key that is well within its count needs no rolling and no weighting.
        if stored.number == self.number(now) && (stored.current + stored.previous).saturating_add(cost) <= self.count {
            return Some(state + (cost << self.bits));
        }
        let counters = self.rolled(state, now);
        let room = self.count.checked_sub(cost)?.checked_sub(counters.current)?;
        let fits = counters.previous <= room
            || self.fades
                && u128::from(counters.previous) * u128::from(self.windows.locate(now).1)
                    <= u128::from(room) * u128::from(self.windows.period);
        (fits && counters.number == self.number(now))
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

    fn settle(&self, state: u64, _now: u64, cost: u64, mark: u64) -> u64 {
        let counters = self.unpack(state);
        match counters.number.checked_sub(self.unpack(mark).number) {
            Some(0) => self.less(counters, cost, 0),
            Some(1) => self.less(counters, 0, cost),
            _ => state,
        }
    }

    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64 {
        if receipt.reserved { receipt.leave_queue(state) } else { self.settle(state, now, receipt.cost, receipt.after) }
    }

    fn holding(&self, state: u64, now: u64, usage: Usage) -> u64 {
        let [current, previous] = [usage.units, usage.earlier].map(|units| units.min(self.counter_max()));
        self.less(Counters { current, previous, ..self.rolled(state, now) }, 0, 0)
    }

    #[inline(always)]
    fn standing(&self, _found: u64, state: u64, now: u64) -> Standing {
        let Self { count, bits, fades, windows, .. } = *self;
        let (state, number, left) = (self.merged(state), self.number(now), windows.locate(now).1);
        Standing::Sliding(PackedWeights { state, number, count, left, period: windows.period, bits, fades })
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
        self.windows.end_of(self.last_number() - self.base)
    }

    #[cfg(feature = "file")]
    fn is_for(&self, quota: &Quota) -> bool {
        let Self { windows: Windows { start, .. }, base, bits, merge, .. } = *self;
        start <= crate::clock::END_OF_TIME
            && (1..=widest_counters(quota.period_nanos())).contains(&bits)
            && self.count <= self.counter_max()
            && (FIRST..=self.last_number()).contains(&base)
            && merge.into <= base
            && merge.len < merge.into.max(1)
            && Self { base, merge, ..Self::with_bits(quota, bits, start) }.to_words() == self.to_words()
    }

    #[inline(always)]
    fn rank(&self, state: u64, now: u64) -> u64 {
        let counters = self.rolled(state, now);
        counters.current + counters.previous
    }
}

/// One key's state at one moment, in the window `number`. A check need not unpack it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedWeights {
    state: u64,
    number: u64,
    pub(super) count: u64,
    left: u64,
    period: u64,
    bits: u8,
    fades: bool,
}

impl PackedWeights {
    pub(super) fn unpack(&self) -> Weights {
        let Self { count, period, fades, .. } = *self;
        let Counters { number, current, previous } = Counters::split(self.state, self.bits).rolled_to(self.number);
        let left = (number - self.number).saturating_mul(period).saturating_add(self.left);
        Weights { current, previous, count, left, period, fades }
    }
}

/// One key's counters at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weights {
    current: u64,
    previous: u64,
    pub(super) count: u64,
    /// The time until the window of `current` ends. It is above the period if a reservation has
    /// moved the counters to a later window.
    left: u64,
    period: u64,
    fades: bool,
}

impl Weights {
    #[cfg(feature = "redis")]
    pub(super) fn new(quota: &Quota, current: u64, previous: u64, now: u64) -> Self {
        let (period, fades) = (quota.period_nanos(), quota.algorithm() != Algorithm::Concurrent);
        Self { current, previous, count: quota.count(), left: period - now % period, period, fades }
    }

    pub(super) fn usage(&self) -> Usage {
        Usage { earlier: self.previous, ..Usage::of_units(self.current) }
    }

    /// The units in use, rounded up.
    fn used(&self) -> u64 {
        let weight = if self.fades { self.left.min(self.period) } else { self.period };
        self.current + (u128::from(self.previous) * u128::from(weight)).div_ceil(u128::from(self.period)) as u64
    }

    pub(super) fn remaining(&self) -> u64 {
        if self.left > self.period { 0 } else { self.count.saturating_sub(self.used()) }
    }

    pub(super) fn overdrawn(&self) -> u64 {
        self.used().saturating_sub(self.count)
    }

    /// `cost` is at most the count.
    pub(super) fn wait_for(&self, cost: u64) -> u64 {
        // The request fits when so little of a window is left that the earlier counter fits the room.
        let (windows, earlier, room) = match (self.count - cost).checked_sub(self.current) {
            Some(room) => (0, self.previous, room),
            None => (1, self.current, self.count - cost),
        };
        let period = u128::from(self.period);
        let left_then = match (earlier <= room, self.fades) {
            (true, _) => period,
            (false, true) => u128::from(room) * period / u128::from(earlier),
            (false, false) => 0,
        };
        saturate((windows * period + u128::from(self.left)).saturating_sub(left_then))
    }
}
