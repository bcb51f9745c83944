//! The token bucket and the leaky bucket, as GCRA on a clock that counts tokens.
//!
//! The token clock shows how many *ticks* the quota has earned since the limiter began, a token
//! being a power of two of ticks. A state is the reading at which the key's bucket is full again.
//! Costs and capacities are whole ticks, so they are exact and no error builds up.
//!
//! Keys with different rates cannot share such a clock. In an adjustable limiter a tick is therefore
//! a fixed fraction of a nanosecond, and the rate decides how many ticks a token has. A state is
//! then the time at which the bucket is full again, as in classic GCRA.

use super::{
    CLOCK_END, CLOSE_BITS, HEADROOM, KeyLimit, MAX_STATE, Meter, Receipt, Settings, Standing, Usage, WORDS, saturate,
};
use crate::{
    Algorithm, Error, Quota,
    clock::END_OF_TIME,
    quota::{
        TEN_YEARS,
        terms::{FEWEST_TICKS, MOST_TICKS, TICKS_IN_NANOSECOND},
    },
};

/// Fraction bits of `Bucket::speed`. The highest rate is 25 ticks a nanosecond, which leaves 59.
/// Rounding the speed up then gains about half a tick in ten years.
const SPEED_BITS: u32 = 59;

/// The largest capacity in ticks. It is the largest capacity of a quota, at two ticks a token.
const MAX_ROOM: u64 = MOST_TICKS;

/// Up to this count, verdicts on whole milliseconds equal exact arithmetic.
const EXACT_COUNT: u64 = 1_000;

/// The longest that an adjustable bucket may take to refill, in whole seconds: 416 days.
const LONGEST_REFILL: u64 = MAX_ROOM / TICKS_IN_NANOSECOND / 1_000_000_000;

impl KeyLimit {
    /// A valid bucket's quota in an adjustable limiter's ticks.
    fn of_bucket(quota: &Quota) -> Result<Self, Error> {
        let period = quota.period_nanos() * TICKS_IN_NANOSECOND;
        let Some(unit) = period.checked_div(quota.count()) else { return Ok(Self::count(0)) };
        if period % quota.count() > period / FEWEST_TICKS {
            let always = TICKS_IN_NANOSECOND * 1_000_000_000 / FEWEST_TICKS;
            return Err(quota.refusal(&format!(
                "an adjustable bucket cannot keep this rate to within 0.1%; it keeps any rate up to {always}/s"
            )));
        }
        match quota.capacity().checked_mul(unit) {
            Some(room @ ..=MAX_ROOM) => Ok(Self { unit, room }),
            _ => {
                let days = LONGEST_REFILL / 86_400;
                Err(quota.refusal(&format!("an adjustable bucket must refill from empty within {days} days")))
            }
        }
    }

    /// The same for a quota that has not been validated, if it plainly is a valid `algorithm` and in range.
    #[inline(always)]
    pub(crate) fn of_usual_bucket(quota: &Quota, algorithm: Algorithm) -> Option<Self> {
        quota.terms_as(algorithm).map(|terms| Self { unit: terms.length, room: terms.room })
    }
}

/// A `PACED` bucket is a leaky one: the debt that a request finds is its delay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket<const PACED: bool> {
    /// When this rate began.
    origin: u64,
    /// How long after that the token clock reaches its end and stops.
    span: u64,
    /// Ticks a nanosecond, rounded up.
    speed: u64,
    /// The token clock at the origin.
    base: u128,
    /// Ticks in a token.
    token: u64,
    /// The capacity in ticks.
    room: u64,
}

/// The most ticks that a token can have if ten years of `count` for each `period` are to fit.
fn finest_for_rate(count: u128, period: u64) -> u64 {
    saturate(u128::from(CLOCK_END) * u128::from(period) / u128::from(TEN_YEARS) / count.max(1))
}

impl<const PACED: bool> Bucket<PACED> {
    /// Chooses the ticks in a token: as many as leave room for the quota to be raised.
    fn token_for(quota: &Quota) -> Result<u64, Error> {
        let (count, capacity) = (quota.count(), quota.capacity().max(1));
        let for_rate = finest_for_rate(u128::from(count) * u128::from(HEADROOM), quota.period_nanos());
        let roomy = for_rate.min(MAX_ROOM / capacity / HEADROOM).max(2);
        // On whole milliseconds, a request that is short at all is short by a token divided by the
        // period in milliseconds. That must be three ticks: one for rounding and two for drift.
        let exact = match count {
            1..=EXACT_COUNT => (3 * (quota.period_nanos() / 1_000_000)).next_power_of_two(),
            _ => 1,
        };
        let token = exact.max(1 << roomy.ilog2());
        if capacity > MAX_ROOM / token {
            return Err(quota.refusal(&format!("at this rate the largest burst or queue is {}", MAX_ROOM / token)));
        }
        Ok(token)
    }

    fn with_token(quota: &Quota, token: u64) -> Self {
        let ticks = u128::from(quota.count()) * u128::from(token);
        let speed = (ticks << SPEED_BITS).div_ceil(u128::from(quota.period_nanos())) as u64;
        Self { origin: 0, span: 0, speed, base: 0, token, room: quota.capacity() * token }
    }

    fn adjustable(quota: &Quota) -> Result<Self, Error> {
        let KeyLimit { unit, room } = KeyLimit::of_bucket(quota)?;
        Ok(Self { origin: 0, span: 0, speed: TICKS_IN_NANOSECOND << SPEED_BITS, base: 0, token: unit, room })
    }

    /// Sets the token clock to `reading` at the time `origin`.
    fn starting(self, origin: u64, reading: u128) -> Self {
        let speed = u128::from(self.speed);
        let span = saturate(((u128::from(CLOCK_END) << SPEED_BITS) - reading) / speed.max(1));
        Self { origin, span: span.min(END_OF_TIME), base: reading, ..self }
    }

    /// The token clock, with `SPEED_BITS` fraction bits.
    #[inline(always)]
    fn reading(&self, now: u64) -> u128 {
        u128::from(now.saturating_sub(self.origin).min(self.span)) * u128::from(self.speed) + self.base
    }

    #[inline(always)]
    fn ticks(&self, cost: u64) -> u64 {
        cost.saturating_mul(self.token)
    }
}

impl<const PACED: bool> Settings for Bucket<PACED> {
    fn new(quota: &Quota, now: u64) -> Result<Self, Error> {
        let bucket =
            if quota.adjustable { Self::adjustable(quota)? } else { Self::with_token(quota, Self::token_for(quota)?) };
        Ok(bucket.starting(now, 0))
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        if quota.adjustable {
            return Self::adjustable(quota);
        }
        let most = finest_for_rate(self.token.into(), quota.period_nanos());
        let largest = MAX_ROOM / self.token;
        if quota.count() > most || quota.capacity() > largest {
            let fastest = Quota::new(most, quota.period());
            return Err(quota.refusal(&format!(
                "this limiter can change to rates from 0 to {fastest} and capacities up to {largest}; \
                 build a new one for more"
            )));
        }
        Ok(Self::with_token(quota, self.token))
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        self.starting(at.max(before.origin), before.reading(at))
    }

    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        KeyLimit::of_bucket(quota)
    }

    #[inline(always)]
    fn under(self, limit: KeyLimit) -> Self {
        if limit.is_given() { Self { token: limit.unit, room: limit.room, ..self } } else { self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        [self.origin, self.span, self.speed, self.base as u64, (self.base >> 64) as u64, self.token, self.room]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let base = u128::from(word(3)) | (u128::from(word(4)) << 64);
        Self { origin: word(0), span: word(1), speed: word(2), base, token: word(5), room: word(6) }
    }
}

impl<const PACED: bool> Meter for Bucket<PACED> {
    const IS_ALIGNED: bool = false;

    /// The token clock is stopped at its reading for `now`, so that no later step clamps or multiplies again.
    #[inline(always)]
    fn from_words_at(word: impl Fn(usize) -> u64, now: u64) -> Option<Self> {
        let (elapsed, speed) = (now.checked_sub(word(0))?, word(2));
        let base = u128::from(word(3)) | (u128::from(word(4)) << 64);
        let reading = base.wrapping_add(u128::from(elapsed) * u128::from(speed));
        // Testing the reading, and not the span, has it computed before the last words take up registers.
        let is_running = ((reading >> 64) as u64) < CLOCK_END >> (64 - SPEED_BITS);
        is_running.then(|| Self { origin: now, span: 0, speed, base: reading, token: word(5), room: word(6) })
    }

    #[inline(always)]
    fn floor(&self, now: u64) -> u64 {
        (self.reading(now) >> SPEED_BITS) as u64
    }

    #[inline(always)]
    fn take(&self, state: u64, now: u64, cost: u64) -> Option<u64> {
        let (floor, ticks) = (self.floor(now), self.ticks(cost));
        (state <= floor + self.room.checked_sub(ticks)?).then(|| state.max(floor) + ticks)
    }

    fn charge(&self, state: u64, now: u64, cost: u64) -> u64 {
        state.max(self.floor(now)).saturating_add(self.ticks(cost)).min(MAX_STATE)
    }

    fn refund(&self, state: u64, now: u64, cost: u64) -> u64 {
        state - self.ticks(cost).min(state.saturating_sub(self.floor(now)))
    }

    fn settle(&self, state: u64, now: u64, cost: u64, mark: u64) -> u64 {
        // Once the debt that the charge left has drained, the bucket would be no fuller without it.
        state - self.ticks(cost).min(state.min(mark).saturating_sub(self.floor(now)))
    }

    fn undo(&self, state: u64, now: u64, receipt: &Receipt) -> u64 {
        let floor = self.floor(now);
        let debt = state.saturating_sub(floor);
        if receipt.reserved || PACED || debt > self.room {
            return receipt.leave_queue(state);
        }
        // Without the charge the bucket might have been full, and what it earned since then lost.
        let earned = floor.saturating_sub(receipt.floor);
        state - self.ticks(receipt.cost).saturating_sub(earned).min(debt)
    }

    fn holding(&self, state: u64, now: u64, usage: Usage) -> u64 {
        // At a rate of zero a unit takes no time, so what a key owes under other limits is left alone.
        if self.room == 0 && self.token == 1 {
            return state;
        }
        let part = (u128::from(usage.fraction) * u128::from(self.token)).div_ceil(1 << 64) as u64;
        self.floor(now).saturating_add(self.ticks(usage.units)).saturating_add(part).min(MAX_STATE)
    }

    #[inline(always)]
    fn standing(&self, found: u64, state: u64, now: u64) -> Standing {
        let floor = self.floor(now);
        Standing::Bucket(Level {
            debt: state.saturating_sub(floor),
            queued: if PACED { found.saturating_sub(floor) } else { 0 },
            room: self.room,
            token: self.token,
            speed: self.speed,
            phase: self.reading(now) as u64,
        })
    }

    #[inline(always)]
    fn is_close(&self, state: u64, now: u64, cost: u64) -> bool {
        let soon = self.floor(now) + (self.speed >> (SPEED_BITS - CLOSE_BITS)) + 1;
        state.saturating_add(self.ticks(cost)) <= soon + self.room
    }

    #[inline(always)]
    fn origin(&self) -> u64 {
        self.origin
    }

    fn end(&self) -> u64 {
        self.origin.saturating_add(self.span)
    }

    #[cfg(feature = "file")]
    fn is_for(&self, quota: &Quota) -> bool {
        (quota.adjustable || self.token.is_power_of_two() && self.token <= MAX_ROOM)
            && self.origin <= END_OF_TIME
            && self.base <= u128::from(CLOCK_END) << SPEED_BITS
            && self.changed(quota).is_ok_and(|same| same.starting(self.origin, self.base).to_words() == self.to_words())
    }
}

/// One bucket at one moment, in ticks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    debt: u64,
    /// What must drain before the request's turn.
    queued: u64,
    room: u64,
    token: u64,
    speed: u64,
    /// The low `SPEED_BITS` bits are the part of the next tick that is already earned.
    phase: u64,
}

impl Level {
    /// The whole tokens in `ticks`. Only an adjustable limiter needs the slow division.
    #[inline(always)]
    fn tokens(&self, ticks: u64) -> u64 {
        if self.token & (self.token - 1) == 0 { ticks >> self.token.trailing_zeros() } else { ticks / self.token }
    }

    pub(super) fn usage(&self) -> Usage {
        // Under an adjustable limit of zero, the time that a key owes is no number of units.
        let debt = if self.room == 0 && self.token == 1 { 0 } else { self.debt };
        let fraction = ((u128::from(debt % self.token) << 64) / u128::from(self.token)) as u64;
        Usage { fraction, ..Usage::of_units(debt / self.token) }
    }

    pub(super) fn overdrawn(&self) -> u64 {
        self.debt.saturating_sub(self.room).div_ceil(self.token)
    }

    #[inline(always)]
    pub(super) fn fullness(&self, charged: u64) -> f64 {
        1.0 - self.debt.wrapping_sub(charged.wrapping_mul(self.token)) as i64 as f64 / self.room.max(1) as i64 as f64
    }

    #[inline]
    pub(super) fn remaining(&self) -> u64 {
        self.tokens(self.room.saturating_sub(self.debt))
    }

    #[inline]
    pub(super) fn capacity(&self) -> u64 {
        self.tokens(self.room)
    }

    #[inline]
    pub(super) fn delay(&self) -> u64 {
        self.time_to_earn(self.queued)
    }

    pub(super) fn wait_for(&self, cost: u64) -> u64 {
        self.time_to_earn(self.debt.saturating_add(cost.saturating_mul(self.token)).saturating_sub(self.room))
    }

    /// The exact inverse of the token clock: the first nanosecond at which it has risen by `ticks`.
    #[inline]
    fn time_to_earn(&self, ticks: u64) -> u64 {
        if ticks == 0 || self.speed == 0 {
            return 0;
        }
        let begun = self.phase & ((1 << SPEED_BITS) - 1);
        saturate(((u128::from(ticks) << SPEED_BITS) - u128::from(begun)).div_ceil(u128::from(self.speed)))
    }
}
