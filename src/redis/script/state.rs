//! Turns a key's state, as the script reports it, into an answer. The script decides; the times
//! are worked out here, where integers are wide and the work is not Redis's.

use super::quota::{Kind, ScriptQuota};
use crate::algorithm::{Figures, Standing, Usage};
use crate::{Allowed, Denied, calendar};

/// One key's state at one moment. Times are in Unix microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::redis) struct KeyState {
    /// How far `time` is ahead of the server's clock: above zero after that clock has gone back.
    pub lag: u64,
    pub time: u64,
    /// Units in use; for a bucket, rounded up. For a count that fades, its debt in 2^-32 half-lives.
    pub used: u64,
    /// For a bucket, the part of the next token that is earned, over the period. For a sliding
    /// window or a limit on concurrency, the previous window's units. For a fixed window, the
    /// overdraft that falls into later windows. For a log, the time of its oldest entry.
    pub carry: u64,
    /// The time of a log's newest entry.
    pub newest: u64,
    /// The time of the log entry whose end makes room for the cost that was refused. For a count that fades, how
    /// long it takes to reach its limit.
    pub frees: u64,
}

impl KeyState {
    pub const WORDS: usize = 6;

    pub fn from_words([lag, time, used, carry, newest, frees]: [u64; Self::WORDS]) -> Self {
        Self { lag, time, used, carry, newest, frees }
    }

    pub fn to_words(self) -> [u64; Self::WORDS] {
        [self.lag, self.time, self.used, self.carry, self.newest, self.frees]
    }

    /// The state once `units` are charged.
    pub fn charged(mut self, limit: &ScriptQuota, units: u64) -> Self {
        if limit.kind == Kind::Log && units > 0 {
            self.carry = if self.used == 0 { self.time } else { self.carry };
            self.newest = self.time;
        }
        self.used = self.used.saturating_add(units);
        if limit.kind == Kind::Fixed && !limit.adjustable {
            self.carry = (self.carry + units).min(self.used.saturating_sub(limit.count));
        }
        self
    }

    pub fn usage(&self, limit: &ScriptQuota) -> Usage {
        let usage = Usage::of_units(self.used);
        match limit.kind {
            Kind::Bucket | Kind::Leaky if self.carry > 0 => {
                let fraction = ((wide(limit.period.saturating_sub(self.carry)) << 64) / wide(limit.period)) as u64;
                Usage { fraction, ..Usage::of_units(self.used.saturating_sub(1)) }
            }
            Kind::Sliding | Kind::Concurrent => Usage { earlier: self.carry, ..usage },
            Kind::Log if self.used > 0 => {
                Usage { lasts: (self.newest + limit.period).saturating_sub(self.time) * 1_000, ..usage }
            }
            _ => usage,
        }
    }

    /// The state that has `usage` at `time`. An adjustable bucket has none at a rate of zero.
    pub fn holding(usage: Usage, limit: &ScriptQuota, time: u64) -> Option<Self> {
        let state = Self { time, used: usage.units.min(1 << 51), carry: usage.earlier.min(1 << 51), ..Self::default() };
        Some(match limit.kind {
            Kind::Bucket | Kind::Leaky if limit.adjustable && limit.count == 0 => return None,
            Kind::Bucket | Kind::Leaky if usage.fraction > 0 => {
                let owed = (wide(usage.fraction) * wide(limit.period)).div_ceil(1 << 64) as u64;
                Self { used: state.used + 1, carry: limit.period - owed, ..state }
            }
            Kind::Log => Self { time: (time + usage.lasts / 1_000).saturating_sub(limit.period).max(1), ..state },
            _ => state,
        })
    }

    /// The state that the same charge would have left, had it been `units` smaller.
    #[inline]
    pub fn without(self, units: u64) -> Self {
        Self { used: self.used.saturating_sub(units), ..self }
    }

    /// Two words from which any server can give back the charge that left this state.
    pub fn to_receipt(self, limit: &ScriptQuota) -> [u64; 2] {
        match limit.kind {
            // As of the last whole token, so that the carry needs no word.
            Kind::Bucket | Kind::Leaky => [self.time.saturating_sub(self.carry / limit.count.max(1)), self.used],
            _ => [self.time, self.used],
        }
    }

    /// A receipt may come from outside, so its words are kept within what the script counts exactly.
    pub fn from_receipt(words: [u64; 2]) -> Self {
        let [time, used] = words.map(|word| word.min(1 << 52));
        Self { time, used, ..Self::default() }
    }

    /// The admission of `cost` that left this state, `age` nanoseconds ago. `held` of the units
    /// in use are still unspent in a lease.
    #[inline]
    pub fn allowed(&self, limit: &ScriptQuota, cost: u64, held: u64, age: u64) -> Allowed {
        let mut figures = self.figures(limit, self.delay(limit, cost, self.used.saturating_sub(cost)), 0, age);
        figures.remaining = (figures.remaining + held).min(limit.capacity);
        Allowed::from_figures(figures)
    }

    /// The admission that `cost` would get, with what remains before it.
    pub fn peeked(&self, limit: &ScriptQuota, cost: u64) -> Allowed {
        Allowed::from_figures(self.figures(limit, self.delay(limit, cost, self.used), 0, 0))
    }

    /// Nanoseconds that a request of `cost` is held for, with `ahead` units before it in the queue.
    #[inline]
    fn delay(&self, limit: &ScriptQuota, cost: u64, ahead: u64) -> u64 {
        if limit.kind == Kind::Leaky && cost > 0 { self.nanos(self.time_to_earn(limit, ahead)) } else { 0 }
    }

    /// The denial of `cost` in this state, which refused `refused` units `age` nanoseconds ago.
    #[inline]
    pub fn denied(&self, limit: &ScriptQuota, cost: u64, refused: u64, age: u64) -> Denied {
        let wait = if cost <= limit.capacity { self.wait_for(limit, cost, refused) } else { 0 };
        Denied::from_figures(self.figures(limit, wait, refused, age), cost)
    }

    #[inline]
    fn figures(&self, limit: &ScriptQuota, wait: u64, refused: u64, age: u64) -> Figures {
        let (remaining, overdrawn) = self.balance(limit);
        Figures {
            remaining,
            overdrawn,
            capacity: limit.capacity,
            wait: wait.saturating_sub(age),
            refill: self.wait_for(limit, (remaining + 1).min(limit.capacity), refused).saturating_sub(age),
            reset: self.wait_for(limit, limit.capacity, 0).saturating_sub(age),
        }
    }

    /// Nanoseconds until the present fixed window ends.
    pub fn window_left(&self, limit: &ScriptQuota) -> u64 {
        let now = self.time.saturating_mul(1_000);
        match limit.period * 1_000 {
            0 => calendar::month_start(calendar::month_of(now) + 1) - now,
            period => period - now % period,
        }
    }

    /// The state of a window as a local table has it, so that both work out their times alike.
    #[inline]
    fn window(&self, limit: &ScriptQuota) -> Option<Standing> {
        let now = self.time.saturating_mul(1_000);
        match limit.kind {
            Kind::Bucket | Kind::Leaky | Kind::Lockout | Kind::Log | Kind::Permits | Kind::Fading => None,
            Kind::Fixed => Some(Standing::fixed(&limit.window(), self.used, self.carry, now)),
            Kind::Sliding | Kind::Concurrent => Some(Standing::sliding(&limit.window(), self.used, self.carry, now)),
        }
    }

    /// The units that remain, and those in use beyond the capacity.
    #[inline]
    pub fn balance(&self, limit: &ScriptQuota) -> (u64, u64) {
        match self.window(limit) {
            Some(window) => (window.remaining(), window.overdrawn()),
            None => (limit.capacity.saturating_sub(self.used), self.used.saturating_sub(limit.capacity)),
        }
    }

    /// Nanoseconds until `units`, at most the capacity, fit.
    #[inline]
    fn wait_for(&self, limit: &ScriptQuota, units: u64, refused: u64) -> u64 {
        if let Some(window) = self.window(limit) {
            // Rounded up, since the script's clock counts whole microseconds.
            return self.nanos(window.retry(units).unwrap_or(0).div_ceil(1_000).into());
        }
        let (period, excess) = (wide(limit.period), self.used.saturating_sub(limit.capacity - units));
        let micros = match limit.kind {
            Kind::Fading => wide(self.frees),
            _ if units == 0 || excess == 0 => 0,
            Kind::Log => {
                // Three entries are known. For any other cost, the newest gives a time that is safe.
                let entry = match excess {
                    1 => self.carry,
                    _ if units == refused => self.frees,
                    _ => self.newest,
                };
                (wide(entry) + period).saturating_sub(wide(self.time))
            }
            _ => self.time_to_earn(limit, excess),
        };
        self.nanos(micros)
    }

    /// Microseconds until a bucket has earned `tokens`.
    #[inline]
    fn time_to_earn(&self, limit: &ScriptQuota, tokens: u64) -> u128 {
        (wide(tokens) * wide(limit.period)).saturating_sub(wide(self.carry)).div_ceil(wide(limit.count.max(1)))
    }

    /// A wait from `time`, as one from the server's present.
    #[inline]
    fn nanos(&self, micros: u128) -> u64 {
        if micros == 0 { 0 } else { u64::try_from((micros + wide(self.lag)) * 1_000).unwrap_or(u64::MAX) }
    }
}

#[inline]
fn wide(number: u64) -> u128 {
    number.into()
}
