//! Turns a key's state, as the script reports it, into an answer. The script decides; the times
//! are worked out here, where integers are wide and the work is not Redis's.

use super::quota::{Kind, ScriptQuota};
use crate::algorithm::{Figures, Standing};
use crate::{Allowed, Denied, calendar};

/// One key's state at one moment. Times are in Unix microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::redis) struct KeyState {
    /// How far `time` is ahead of the server's clock: above zero after that clock has gone back.
    pub lag: u64,
    pub time: u64,
    /// Units in use; for a bucket, rounded up.
    pub used: u64,
    /// For a bucket, the part of the next token that is earned, over the period. For a sliding
    /// window or a limit on concurrency, the previous window's units. For a fixed window, the
    /// overdraft that falls into later windows. For a log, the time of its oldest entry.
    pub carry: u64,
    /// The time of a log's newest entry.
    pub newest: u64,
    /// The time of the log entry whose end makes room for the cost that was refused.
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
    pub fn charged(mut self, shape: &ScriptQuota, units: u64) -> Self {
        if shape.kind == Kind::Log && units > 0 {
            self.carry = if self.used == 0 { self.time } else { self.carry };
            self.newest = self.time;
        }
        self.used = self.used.saturating_add(units);
        if shape.kind == Kind::Fixed && !shape.adjustable {
            self.carry = (self.carry + units).min(self.used.saturating_sub(shape.count));
        }
        self
    }

    /// The state that the same charge would have left, had it been `units` smaller.
    #[inline]
    pub fn without(self, units: u64) -> Self {
        Self { used: self.used.saturating_sub(units), ..self }
    }

    /// Two words from which any server can give back the charge that left this state.
    pub fn to_receipt(self, shape: &ScriptQuota) -> [u64; 2] {
        match shape.kind {
            // As of the last whole token, so that the carry needs no word.
            Kind::Bucket | Kind::Leaky => [self.time.saturating_sub(self.carry / shape.count.max(1)), self.used],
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
    pub fn allowed(&self, shape: &ScriptQuota, cost: u64, held: u64, age: u64) -> Allowed {
        let mut figures = self.figures(shape, self.delay(shape, cost, self.used.saturating_sub(cost)), 0, age);
        figures.remaining = (figures.remaining + held).min(shape.capacity);
        Allowed::from_figures(figures)
    }

    /// The admission that `cost` would get, with what remains before it.
    pub fn peeked(&self, shape: &ScriptQuota, cost: u64) -> Allowed {
        Allowed::from_figures(self.figures(shape, self.delay(shape, cost, self.used), 0, 0))
    }

    /// Nanoseconds that a request of `cost` is held for, with `ahead` units before it in the queue.
    #[inline]
    fn delay(&self, shape: &ScriptQuota, cost: u64, ahead: u64) -> u64 {
        if shape.kind == Kind::Leaky && cost > 0 { self.nanos(self.time_to_earn(shape, ahead)) } else { 0 }
    }

    /// The denial of `cost` in this state, which refused `refused` units `age` nanoseconds ago.
    #[inline]
    pub fn denied(&self, shape: &ScriptQuota, cost: u64, refused: u64, age: u64) -> Denied {
        let wait = if cost <= shape.capacity { self.wait_for(shape, cost, refused) } else { 0 };
        Denied::from_figures(self.figures(shape, wait, refused, age), cost)
    }

    #[inline]
    fn figures(&self, shape: &ScriptQuota, wait: u64, refused: u64, age: u64) -> Figures {
        let (remaining, overdrawn) = self.balance(shape);
        Figures {
            remaining,
            overdrawn,
            capacity: shape.capacity,
            wait: wait.saturating_sub(age),
            refill: self.wait_for(shape, (remaining + 1).min(shape.capacity), refused).saturating_sub(age),
            reset: self.wait_for(shape, shape.capacity, 0).saturating_sub(age),
        }
    }

    /// Nanoseconds until the present fixed window ends.
    pub fn window_left(&self, shape: &ScriptQuota) -> u64 {
        let now = self.time.saturating_mul(1_000);
        match shape.period * 1_000 {
            0 => calendar::month_start(calendar::month_of(now) + 1) - now,
            period => period - now % period,
        }
    }

    /// The state of a window as a local table has it, so that both work out their times alike.
    #[inline]
    fn window(&self, shape: &ScriptQuota) -> Option<Standing> {
        let now = self.time.saturating_mul(1_000);
        match shape.kind {
            Kind::Bucket | Kind::Leaky | Kind::Lockout | Kind::Log => None,
            // Use beyond the count that is no overdraft is from before the limit was lowered.
            Kind::Fixed if self.carry == 0 => Some(Standing::fixed(&shape.window(), self.used, now, false)),
            Kind::Fixed => Some(Standing::fixed(&shape.window(), shape.count + self.carry, now, true)),
            Kind::Sliding | Kind::Concurrent => Some(Standing::sliding(&shape.window(), self.used, self.carry, now)),
        }
    }

    /// The units that remain, and those in use beyond the capacity.
    #[inline]
    pub fn balance(&self, shape: &ScriptQuota) -> (u64, u64) {
        match self.window(shape) {
            Some(window) => (window.remaining(), window.overdrawn()),
            None => (shape.capacity.saturating_sub(self.used), self.used.saturating_sub(shape.capacity)),
        }
    }

    /// Nanoseconds until `units`, at most the capacity, fit.
    #[inline]
    fn wait_for(&self, shape: &ScriptQuota, units: u64, refused: u64) -> u64 {
        if let Some(window) = self.window(shape) {
            // Rounded up, since the script's clock counts whole microseconds.
            return self.nanos(window.retry(units).unwrap_or(0).div_ceil(1_000).into());
        }
        let (period, excess) = (wide(shape.period), self.used.saturating_sub(shape.capacity - units));
        let micros = match shape.kind {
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
            _ => self.time_to_earn(shape, excess),
        };
        self.nanos(micros)
    }

    /// Microseconds until a bucket has earned `tokens`.
    #[inline]
    fn time_to_earn(&self, shape: &ScriptQuota, tokens: u64) -> u128 {
        (wide(tokens) * wide(shape.period)).saturating_sub(wide(self.carry)).div_ceil(wide(shape.count.max(1)))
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
