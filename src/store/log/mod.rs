//! The sliding log's store: small stripes of keys, each behind a lock, that grow with use.

mod entries;

use std::sync::atomic::{AtomicUsize, Ordering};

use super::region::Event;
use crate::{
    Allowed, Denied, Error, Quota, WhenFull,
    algorithm::{KeyLimit, Receipt, Settings, WORDS},
    math::{MIX, mul_high},
    memory::ensure_available,
    operation::{Answer, Verb},
    sync::{Mutex, lock},
};
use entries::{Entry, Log};

/// The declared keys for each stripe.
const SHARE: usize = 16;

/// The most keys in a stripe. With a mean of 16, the odds of more are below 10^-19.
const STRIPE_KEYS: usize = 64;

/// The room for entries that every key gets, outside the budget.
const FREE_BYTES: usize = 4 * size_of::<Entry>();

/// How many other stripes a key that finds the budget spent searches for unused room.
const SWEEP: usize = 2;

/// A quota as the log uses it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    count: u64,
    period: u64,
    /// Entries before this time had expired under an earlier, shorter period, and stay so.
    cutoff: u64,
    /// When this limit took over. Earlier times count as this one.
    origin: u64,
}

impl Limit {
    /// When an entry made at `time` stops counting.
    fn expiry_of(&self, time: u64) -> u64 {
        if time < self.cutoff { 0 } else { time.saturating_add(self.period) }
    }
}

impl Settings for Limit {
    fn new(quota: &Quota, _now: u64) -> Result<Self, Error> {
        Ok(Self { count: quota.count(), period: quota.period_nanos(), cutoff: 0, origin: 0 })
    }

    fn changed(&self, quota: &Quota) -> Result<Self, Error> {
        Self::new(quota, 0)
    }

    fn continuing(self, before: &Self, at: u64) -> Self {
        let cutoff = before.cutoff.max((at + 1).saturating_sub(before.period));
        Self { cutoff, origin: at.max(before.origin), ..self }
    }

    fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        quota.check_period(Some(self.period)).map(|()| KeyLimit::count(quota.count()))
    }

    fn under(self, limit: KeyLimit) -> Self {
        if limit.is_given() { Self { count: limit.room, ..self } } else { self }
    }

    fn to_words(&self) -> [u64; WORDS] {
        [self.count, self.period, self.cutoff, self.origin, 0, 0, 0]
    }

    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        Self { count: word(0), period: word(1), cutoff: word(2), origin: word(3) }
    }
}

#[derive(Debug, Default)]
struct Stripe {
    /// The hash of each log's key, apart from the logs so that a search reads little.
    hashes: Vec<u64>,
    logs: Vec<Log>,
    /// The latest time seen. Time never goes back within a stripe.
    latest: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Logs {
    stripes: Box<[Mutex<Stripe>]>,
    /// The bytes of the budget that no log holds. Only a count, so Relaxed.
    unspent: AtomicUsize,
    /// The next stripe to sweep. Only a hint, so Relaxed.
    cursor: AtomicUsize,
}

impl Logs {
    /// The most bytes that the store can come to, under a flood of keys that each use all of `count`.
    pub(crate) fn bytes_for(max_keys: usize, count: u64, budget: usize) -> usize {
        let stripes = max_keys.div_ceil(SHARE);
        let keys = stripes.saturating_mul(STRIPE_KEYS);
        let entries = usize::try_from(count.next_power_of_two()).unwrap_or(usize::MAX);
        let grown = keys.saturating_mul(entries.saturating_mul(size_of::<Entry>()).saturating_sub(FREE_BYTES));
        keys.saturating_mul(size_of::<u64>() + size_of::<Log>() + FREE_BYTES)
            .saturating_add(stripes.saturating_mul(size_of::<Mutex<Stripe>>()))
            .saturating_add(grown.min(budget))
    }

    pub(crate) fn new(max_keys: usize, budget: usize, began: u64) -> Result<Self, Error> {
        ensure_available(Self::bytes_for(max_keys, 1, 0))?;
        let stripe = |_| Mutex::new(Stripe { latest: began, ..Stripe::default() });
        Ok(Self {
            stripes: (0..max_keys.div_ceil(SHARE)).map(stripe).collect(),
            unspent: budget.into(),
            ..Self::default()
        })
    }

    /// Applies `verb` at the `moment` that is read under the key's lock.
    pub(crate) fn apply(
        &self,
        hash: u64,
        verb: Verb,
        when_full: WhenFull,
        moment: impl FnOnce() -> (Limit, u64),
        count: impl Fn(Event),
    ) -> (Answer, Receipt) {
        let stripe = &mut *lock(&self.stripes[mul_high(hash.wrapping_mul(MIX), self.stripes.len() as u64) as usize]);
        let (limit, now) = moment();
        let now = now.max(stripe.latest).max(limit.origin);
        stripe.latest = now;

        let index = stripe.hashes.iter().position(|known| *known == hash);
        let mut unknown = Log::default();
        let mut log = index.map_or(&mut unknown, |index| &mut stripe.logs[index]);
        self.trim(log, &limit, now);

        let mut receipt = Receipt { time: now, ..Receipt::default() };
        match verb {
            Verb::Reserve { cost, lead } => {
                receipt = Receipt { cost, time: now.saturating_add(lead), reserved: lead > 0, ..receipt };
            }
            Verb::Take(cost) | Verb::Charge(cost) | Verb::Overdraw { cost, .. } => receipt.cost = cost,
            Verb::Refund(cost) => log.refund(cost),
            Verb::Reset => log.clear(),
            Verb::Undo(earlier) => log.take_back(earlier.time, earlier.cost),
            Verb::Settle { cost, mark } => log.take_back(mark - 1, cost),
            Verb::Carry(carry) => {
                if let Some(figures) = log.carry(carry, &limit, &mut receipt) {
                    return (Ok(Allowed::from_figures(figures)), receipt);
                }
            }
            Verb::Peek(_) => {}
        }
        if let Verb::Peek(cost) | Verb::Take(cost) | Verb::Reserve { cost, .. } | Verb::Overdraw { cost, .. } = verb {
            let wait = if cost > limit.count { u64::MAX } else { log.wait_for(&limit, receipt.time, cost) };
            if wait > 0 {
                return (Err(Denied::from_figures(log.figures(&limit, receipt.time, wait), cost)), Receipt::default());
            }
        }
        if receipt.cost > 0 {
            if index.is_none() {
                log = match self.adopt(stripe, hash, &limit, when_full, &count) {
                    Ok(log) => log,
                    Err(wait) => return (Err(Denied::table_full(limit.count, wait)), Receipt::default()),
                };
            }
            if log.is_full_for(receipt.time) && !self.grow(log, &limit, now) {
                (0..log.merge(&limit, receipt.time)).for_each(|_| count(Event::LogMerged));
            }
            log.record(receipt.time, receipt.cost);
            // The mark for settling. It is one above the time, since zero is no mark.
            receipt.after = receipt.time.saturating_add(1);
        }
        (Ok(Allowed::from_figures(log.figures(&limit, receipt.time, 0))), receipt)
    }

    /// An empty log for a new key, or the time until there is one.
    fn adopt<'a>(
        &self,
        stripe: &'a mut Stripe,
        hash: u64,
        limit: &Limit,
        when_full: WhenFull,
        count: impl Fn(Event),
    ) -> Result<&'a mut Log, u64> {
        let (now, len) = (stripe.latest, stripe.logs.len());
        let index = match stripe.logs.iter().position(|log| log.expiry(limit) <= now) {
            Some(expired) => expired,
            None if len < STRIPE_KEYS => {
                let mut log = Log::default();
                log.grow(FREE_BYTES);
                stripe.hashes.push(hash);
                stripe.logs.push(log);
                len
            }
            None if when_full == WhenFull::Evict => {
                count(Event::Evicted);
                stripe.logs.iter_mut().for_each(|log| log.trim(limit, now));
                (0..len).min_by_key(|at| (stripe.logs[*at].used(), stripe.logs[*at].expiry(limit))).unwrap_or(0)
            }
            None => {
                count(Event::TableFull);
                return Err(stripe.logs.iter().map(|log| log.expiry(limit) - now).min().unwrap_or(0));
            }
        };
        stripe.hashes[index] = hash;
        let log = &mut stripe.logs[index];
        log.clear();
        self.trim(log, limit, now);
        Ok(log)
    }

    /// Drops expired entries. A log that is then a quarter full or less returns room to the budget.
    fn trim(&self, log: &mut Log, limit: &Limit, now: u64) {
        log.trim(limit, now);
        let (held, used) = (log.bytes(), log.bytes_in_use());
        if held > FREE_BYTES && used <= held / 4 {
            log.shrink_to((2 * used).next_power_of_two().max(FREE_BYTES));
            self.unspent.fetch_add(held - log.bytes(), Ordering::Relaxed);
        }
    }

    /// Doubles the room of `log`, if the budget allows once some others have given back what they do not use.
    fn grow(&self, log: &mut Log, limit: &Limit, now: u64) -> bool {
        let more = log.bytes();
        let spend = || self.unspent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(more));
        if spend().is_err() {
            self.sweep(limit, now);
            if spend().is_err() {
                return false;
            }
        }
        let grown = log.grow(more);
        if !grown {
            self.unspent.fetch_add(more, Ordering::Relaxed);
        }
        grown
    }

    /// Skips a stripe that is locked, so it cannot deadlock with the lock that the caller holds.
    fn sweep(&self, limit: &Limit, now: u64) {
        for _ in 0..SWEEP {
            let next = self.cursor.fetch_add(1, Ordering::Relaxed) % self.stripes.len();
            if let Ok(mut stripe) = self.stripes[next].try_lock() {
                stripe.latest = stripe.latest.max(now);
                stripe.logs.iter_mut().for_each(|log| self.trim(log, limit, now));
            }
        }
    }

    pub(crate) fn keys_in_debt(&self, limit: &Limit, now: u64) -> usize {
        let in_debt = |stripe| lock::<Stripe>(stripe).logs.iter().filter(|log| log.expiry(limit) > now).count();
        self.stripes.iter().map(in_debt).sum()
    }
}
