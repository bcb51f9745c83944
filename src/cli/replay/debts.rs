//! Counts the keys in debt after every charge, from a limiter's answers. Asking the limiter would
//! scan its whole table each time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use ahash::HashMap;
use anyhow::Result;

use crate::traffic::SECOND;
use crate::traffic::memory::{exhausted, filled};

/// A wait in whole microseconds, as all times here are. The limiter's own can be short by some
/// nanoseconds, which would turn one second into 0.99999994.
pub fn micros(wait: Duration) -> u64 {
    wait.as_secs().saturating_mul(SECOND).saturating_add(wait.subsec_nanos().div_ceil(1000).into())
}

/// The most keys that were in debt at one time, and when that first was.
#[derive(Clone, Copy, Default)]
pub struct Peak {
    pub keys: u64,
    pub time: u64,
}

pub struct Debts {
    full_at: FullAt,
    in_debt: u64,
    /// Each key in debt, at a time no later than its `full_at`. A key that was refunded may be here twice.
    due: Due,
    pub peak: Peak,
}

/// Keys by time. Most come in order, since a first charge always takes as long to refill, and need no sorting.
#[derive(Default)]
struct Due {
    in_order: VecDeque<(u64, u64)>,
    others: BinaryHeap<Reverse<(u64, u64)>>,
}

impl Due {
    #[inline]
    fn push(&mut self, time: u64, key: u64) -> Result<()> {
        if self.in_order.back().is_none_or(|(last, _)| *last <= time) {
            self.in_order.try_reserve(1).map_err(exhausted)?;
            self.in_order.push_back((time, key));
            return Ok(());
        }
        self.push_late(time, key)
    }

    /// For a key that comes again, whose time would hold up those that come in order.
    fn push_late(&mut self, time: u64, key: u64) -> Result<()> {
        self.others.try_reserve(1).map_err(exhausted)?;
        self.others.push(Reverse((time, key)));
        Ok(())
    }

    /// A key whose time has come.
    #[inline]
    fn pop(&mut self, now: u64) -> Option<u64> {
        match (self.in_order.front(), self.others.peek()) {
            (Some((time, _)), _) if *time <= now => self.in_order.pop_front().map(|(_, key)| key),
            (_, Some(Reverse((time, _)))) if *time <= now => self.others.pop().map(|Reverse((_, key))| key),
            _ => None,
        }
    }
}

/// By key: when its bucket is full again, or zero if it is not in debt.
enum FullAt {
    Numbered(Vec<u64>),
    /// Holds only the keys in debt.
    Hashed(HashMap<u64, u64>),
}

impl FullAt {
    #[inline]
    fn replace(&mut self, key: u64, time: u64) -> Result<u64> {
        Ok(match self {
            Self::Numbered(times) => std::mem::replace(&mut times[key as usize], time),
            Self::Hashed(times) if time == 0 => times.remove(&key).unwrap_or(0),
            Self::Hashed(times) => {
                times.try_reserve(1).map_err(exhausted)?;
                times.insert(key, time).unwrap_or(0)
            }
        })
    }
}

impl Debts {
    /// For the keys below `keys`.
    pub fn numbered(keys: usize) -> Result<Self> {
        Ok(Self::new(FullAt::Numbered(filled(0, keys)?)))
    }

    /// For any keys.
    pub fn hashed() -> Self {
        Self::new(FullAt::Hashed(HashMap::default()))
    }

    fn new(full_at: FullAt) -> Self {
        Self { full_at, in_debt: 0, due: Due::default(), peak: Peak::default() }
    }

    /// Records where `key` stands at `now`.
    #[inline]
    pub fn update(&mut self, key: u64, now: u64, reset_after: Duration) -> Result<()> {
        let full_at = if reset_after.is_zero() { 0 } else { now.saturating_add(micros(reset_after)) };
        let before = self.full_at.replace(key, full_at)?;
        if full_at == 0 {
            self.in_debt -= u64::from(before > 0);
        } else if before == 0 || full_at < before {
            self.due.push(full_at, key)?;
            self.in_debt += u64::from(before == 0);
            self.expire(now)?;
            if self.in_debt > self.peak.keys {
                self.peak = Peak { keys: self.in_debt, time: now };
            }
        }
        Ok(())
    }

    fn expire(&mut self, now: u64) -> Result<()> {
        while let Some(key) = self.due.pop(now) {
            match self.full_at.replace(key, 0)? {
                full_at if full_at <= now => self.in_debt -= u64::from(full_at > 0),
                full_at => {
                    self.full_at.replace(key, full_at)?;
                    self.due.push_late(full_at, key)?;
                }
            }
        }
        Ok(())
    }
}
