//! A count that fades by half in each *half-life*, by which fair sharing tells heavy clients from light ones.
//!
//! It lives in an adjustable token bucket's table. A state is the time at which the count has faded away, so a debt
//! of `n` half-lives is a count of `2^n` [`FAINTEST`] units. A sliding window would do the same job, but its
//! counters overflow at 131,071 and cannot tell clients apart that send less than once a window.

use super::{Bucket, Figures, KeyLimit, MAX_STATE, Meter, Receipt, Settings, Standing, Usage, WORDS};
use crate::{Error, Quota, quota::terms::TICKS_IN_NANOSECOND};

/// The count that is the same as none. One unit takes three half-lives to fade to it.
pub(crate) const FAINTEST: f64 = 0.125;

/// Marks a [`KeyLimit`] whose `unit` is a half-life. No bucket's unit is as large.
const FADES: u64 = 1 << 63;

impl KeyLimit {
    /// Admits a key whose count is about `2^bits` [`FAINTEST`] units or less. The half-life is in nanoseconds.
    #[inline(always)]
    pub(crate) fn fading(half_life: u64, bits: f64) -> Self {
        let ticks = half_life * TICKS_IN_NANOSECOND;
        Self { unit: FADES | ticks, room: ((1.0 + bits) * ticks as i64 as f64) as i64 as u64 }
    }

    #[inline(always)]
    pub(crate) fn fades(self) -> bool {
        self.unit >= FADES
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fading {
    /// It only tells the time.
    bucket: Bucket<false>,
    /// In ticks, as is the next.
    half_life: u64,
    room: u64,
}

impl Fading {
    fn on(bucket: Bucket<false>) -> Self {
        Self { bucket, half_life: 1, room: 0 }
    }

    /// The debt once `units`, which may be negative, are added to the count.
    #[inline(always)]
    fn plus(&self, debt: u64, units: f64) -> u64 {
        // All of these fit 63 bits, and signed conversions take one instruction.
        let half_life = self.half_life as i64 as f64;
        let count = (debt as i64 as f64 / half_life).exp2() + units / FAINTEST;
        (count.max(1.0).log2().min(u64::BITS.into()) * half_life) as i64 as u64
    }

    fn state_with(&self, state: u64, now: u64, units: f64) -> u64 {
        let floor = self.floor(now);
        match self.plus(state.saturating_sub(floor), units) {
            0 => 0,
            debt => floor.saturating_add(debt).min(MAX_STATE),
        }
    }
}

impl Settings for Fading {
    fn new(quota: &Quota, now: u64) -> Result<Self, Error> {
        Bucket::new(quota, now).map(Self::on)
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        self.bucket.changed(quota).map(Self::on)
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        Self::on(self.bucket.continuing(&before.bucket, at))
    }

    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        self.bucket.key_limit(quota)
    }

    #[inline(always)]
    fn under(self, limit: KeyLimit) -> Self {
        Self { half_life: limit.unit & !FADES, room: limit.room, ..self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        self.bucket.to_words()
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        Self::on(Bucket::from_words(word))
    }
}

impl Meter for Fading {
    const IS_ALIGNED: bool = false;

    #[inline(always)]
    fn from_words_at(word: impl Fn(usize) -> u64, now: u64) -> Option<Self> {
        Bucket::from_words_at(word, now).map(Self::on)
    }

    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        self.bucket.floor(now)
    }

    /// The key is judged halfway through the charge, which favours neither small costs nor large ones. At most one
    /// half-life of that counts, so a key with no debt can pay any cost.
    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let floor = self.floor(now);
        let debt = state.saturating_sub(floor);
        let spare = self.room.checked_sub(debt)?;
        let next = self.plus(debt, cost as f64).max(debt);
        (((next - debt) / 2).min(self.half_life) <= spare).then(|| (floor + next).min(MAX_STATE))
    }

    fn charge(&self, state: u64, now: u64, cost: u64) -> u64 {
        self.state_with(state, now, cost as f64)
    }

    fn refund(&self, state: u64, now: u64, cost: u64) -> u64 {
        self.state_with(state, now, -(cost as f64))
    }

    /// Here the `mark` is the floor at the time of the charge, which tells how much of it has faded.
    fn settle(&self, state: u64, now: u64, cost: u64, mark: u64) -> u64 {
        let half_lives = self.floor(now).saturating_sub(mark) as f64 / self.half_life as f64;
        self.state_with(state, now, -(cost as f64) / half_lives.exp2())
    }

    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64 {
        self.settle(state, now, receipt.cost, receipt.floor)
    }

    fn holding(&self, _state: u64, now: u64, usage: Usage) -> u64 {
        self.charge(0, now, usage.units)
    }

    /// All that it tells is the time until the count has faded to its limit.
    #[inline(always)]
    fn standing(&self, _found: u64, state: u64, now: u64) -> Standing {
        let wait = state.saturating_sub(self.floor(now)).saturating_sub(self.room) / TICKS_IN_NANOSECOND;
        Standing::Known(Figures { capacity: u64::MAX, wait, ..Figures::default() })
    }

    /// A share is not so exact that a microsecond matters.
    fn is_close(&self, _state: u64, _now: u64, _cost: u64) -> bool {
        false
    }

    #[inline(always)]
    fn origin(&self) -> u64 {
        self.bucket.origin()
    }

    fn end(&self) -> u64 {
        self.bucket.end()
    }

    #[cfg(feature = "file")]
    fn is_for(&self, quota: &Quota) -> bool {
        self.bucket.is_for(quota)
    }
}
