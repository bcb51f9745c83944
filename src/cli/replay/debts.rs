//! Counts the keys in debt after every charge, from a limiter's answers. Asking the limiter would
//! scan its whole table each time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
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
    due: BinaryHeap<Reverse<(u64, u64)>>,
    pub peak: Peak,
}

/// By key: when its bucket is full again, or zero if it is not in debt.
enum FullAt {
    Numbered(Vec<u64>),
    /// Holds only the keys in debt.
    Hashed(HashMap<u64, u64>),
}

impl FullAt {
    #[inline]
    fn get(&self, key: u64) -> u64 {
        match self {
            Self::Numbered(times) => times[key as usize],
            Self::Hashed(times) => times.get(&key).copied().unwrap_or(0),
        }
    }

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
        Self { full_at, in_debt: 0, due: BinaryHeap::new(), peak: Peak::default() }
    }

    /// Records where `key` stands at `now`.
    #[inline]
    pub fn update(&mut self, key: u64, now: u64, reset_after: Duration) -> Result<()> {
        let full_at = if reset_after.is_zero() { 0 } else { now.saturating_add(micros(reset_after)) };
        let before = self.full_at.replace(key, full_at)?;
        if full_at == 0 {
            self.in_debt -= u64::from(before > 0);
        } else if before == 0 || full_at < before {
            self.due.try_reserve(1).map_err(exhausted)?;
            self.due.push(Reverse((full_at, key)));
            self.in_debt += u64::from(before == 0);
            self.expire(now)?;
            if self.in_debt > self.peak.keys {
                self.peak = Peak { keys: self.in_debt, time: now };
            }
        }
        Ok(())
    }

    fn expire(&mut self, now: u64) -> Result<()> {
        while let Some(mut next) = self.due.peek_mut().filter(|next| next.0.0 <= now) {
            let key = next.0.1;
            let full_at = self.full_at.get(key);
            if full_at > now {
                next.0.0 = full_at;
            } else {
                self.in_debt -= u64::from(self.full_at.replace(key, 0)? > 0);
                PeekMut::pop(next);
            }
        }
        Ok(())
    }
}
