//! Turns a key's state, as the script reports it, into an answer. The script decides; the times
//! are worked out here, where integers are wide and the work is not Redis's.

use crate::algorithm::Figures;
use crate::{Algorithm, Allowed, Denied, Error, Quota};

/// The largest count or capacity. The script adds a few of them and must stay below 2^52.
const MAX_UNITS: u64 = 1_000_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::redis) enum Kind {
    Bucket,
    Leaky,
    Fixed,
    Sliding,
    Log,
}

/// A quota in the script's terms.
#[derive(Clone, Copy, Debug, Hash)]
pub(in crate::redis) struct ScriptQuota {
    pub kind: Kind,
    pub count: u64,
    /// In microseconds.
    pub period: u64,
    pub capacity: u64,
}

impl ScriptQuota {
    /// Refuses a quota that the script cannot count exactly.
    pub fn validate(quota: &Quota) -> Result<(), Error> {
        quota.validate()?;
        if quota.is_monthly() || quota.algorithm() == Algorithm::Concurrent {
            Err(quota.refusal("Redis cannot hold calendar months or places in flight"))
        } else if !quota.period_nanos().is_multiple_of(1_000) {
            Err(quota.refusal("Redis keeps time in microseconds, so the period must be a whole number of them"))
        } else if quota.count().max(quota.capacity()) > MAX_UNITS {
            Err(quota.refusal(&format!("in Redis the largest count, burst or queue is {MAX_UNITS}")))
        } else {
            Ok(())
        }
    }

    pub fn of(quota: &Quota) -> Self {
        let kind = match quota.algorithm() {
            Algorithm::TokenBucket => Kind::Bucket,
            Algorithm::LeakyBucket => Kind::Leaky,
            Algorithm::FixedWindow => Kind::Fixed,
            Algorithm::SlidingWindow | Algorithm::Concurrent => Kind::Sliding,
            Algorithm::SlidingLog => Kind::Log,
        };
        Self { kind, count: quota.count(), period: quota.period_nanos() / 1_000, capacity: quota.capacity() }
    }
}

/// One key's state at one moment. Times are in Unix microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::redis) struct KeyState {
    /// How far `time` is ahead of the server's clock: above zero after that clock has gone back.
    pub lag: u64,
    pub time: u64,
    /// Units in use; for a bucket, rounded up.
    pub used: u64,
    /// For a bucket, the part of the next token that is earned, over the period. For a sliding
    /// window, the previous window's units. For a log, the time of its oldest entry.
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
        self
    }

    /// The state that the same charge would have left, had it been `units` smaller.
    #[inline]
    pub fn without(self, units: u64) -> Self {
        Self { used: self.used.saturating_sub(units), ..self }
    }

    /// The admission of `cost` that left this state, `age` nanoseconds ago. `held` of the units
    /// in use are still unspent in a lease.
    #[inline]
    pub fn allowed(&self, shape: &ScriptQuota, cost: u64, held: u64, age: u64) -> Allowed {
        let mut figures = self.figures(shape, self.delay(shape, cost, self.used.saturating_sub(cost)), age);
        figures.remaining = (figures.remaining + held).min(shape.capacity);
        Allowed::from_figures(figures)
    }

    /// The admission that `cost` would get, with what remains before it.
    pub fn peeked(&self, shape: &ScriptQuota, cost: u64) -> Allowed {
        Allowed::from_figures(self.figures(shape, self.delay(shape, cost, self.used), 0))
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
        Denied::from_figures(self.figures(shape, wait, age), cost)
    }

    #[inline]
    fn figures(&self, shape: &ScriptQuota, wait: u64, age: u64) -> Figures {
        let remaining = self.remaining(shape);
        Figures {
            remaining,
            capacity: shape.capacity,
            overdrawn: self.used.saturating_sub(shape.capacity),
            wait: wait.saturating_sub(age),
            refill: self.wait_for(shape, (remaining + 1).min(shape.capacity), 0).saturating_sub(age),
            reset: self.wait_for(shape, shape.capacity, 0).saturating_sub(age),
        }
    }

    /// Microseconds until the present window ends.
    pub fn window_left(&self, shape: &ScriptQuota) -> u64 {
        shape.period - self.time % shape.period
    }

    #[inline]
    pub fn remaining(&self, shape: &ScriptQuota) -> u64 {
        let faded = match shape.kind {
            Kind::Sliding => (wide(self.carry) * wide(self.window_left(shape))).div_ceil(wide(shape.period)) as u64,
            _ => 0,
        };
        shape.capacity.saturating_sub(self.used.saturating_add(faded))
    }

    /// Nanoseconds until `units`, at most the capacity, fit.
    #[inline]
    fn wait_for(&self, shape: &ScriptQuota, units: u64, refused: u64) -> u64 {
        let period = wide(shape.period);
        let room = shape.capacity - units;
        let excess = self.used.saturating_sub(room);
        let micros = match shape.kind {
            _ if units == 0 => 0,
            Kind::Sliding => {
                // They fit when so little of a window is left that the fading count fits the room.
                let (windows, fading, room) =
                    if excess == 0 { (0, self.carry, room - self.used) } else { (1, self.used, room) };
                let left_then = (wide(room) * period).checked_div(wide(fading)).map_or(period, |left| left.min(period));
                (windows * period + wide(self.window_left(shape))).saturating_sub(left_then)
            }
            _ if excess == 0 => 0,
            Kind::Bucket | Kind::Leaky => self.time_to_earn(shape, excess),
            Kind::Fixed => wide(self.window_left(shape)),
            Kind::Log => {
                // Three entries are known. For any other cost, the newest gives a time that is safe.
                let entry = match excess {
                    1 => self.carry,
                    _ if units == refused => self.frees,
                    _ => self.newest,
                };
                (wide(entry) + period).saturating_sub(wide(self.time))
            }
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
