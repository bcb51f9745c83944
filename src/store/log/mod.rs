//! The sliding log's store: stripes of keys, each behind a lock, that grow with use.
//!
//! A stripe keeps its keys in short lists. It knows their whole hashes, so when the store has grown, the next
//! thread to lock a stripe spreads its keys over more lists.

mod entries;

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Step, region::Event};
use crate::{
    Allowed, Denied, Error, Quota, WhenFull,
    algorithm::{KeyLimit, Receipt, Settings, WORDS},
    math::{MIX, mul_high},
    memory::{Untouched, ensure_available},
    operation::{Answer, Verb},
    sync::{Mutex, lock},
};
use entries::{Entry, Log};

/// The declared keys for each list.
const SHARE: usize = 16;

/// The most keys in a list. With a mean of 16, the odds of more are below 10^-19.
const LIST_KEYS: usize = 64;

/// The room for entries that every key gets, outside the budget.
const FREE_BYTES: usize = 4 * size_of::<Entry>();

/// What a key takes, outside the budget.
const KEY_BYTES: usize = size_of::<u64>() + size_of::<Log>() + FREE_BYTES;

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
struct List {
    /// The hash of each log's key, apart from the logs so that a search reads little.
    hashes: Vec<u64>,
    logs: Vec<Log>,
}

#[derive(Debug, Default)]
struct Stripe {
    lists: Vec<List>,
    /// The latest time seen. Time never goes back within a stripe.
    latest: u64,
}

impl List {
    fn is_full(&self, limit: &Limit, now: u64) -> bool {
        self.logs.len() >= LIST_KEYS && self.logs.iter().all(|log| log.expiry(limit) > now)
    }
}

impl Stripe {
    /// The key's list, once the stripe has at least `lists`.
    fn list(&mut self, hash: u64, lists: usize) -> &mut List {
        // The stripe is chosen by the top bits of the first product.
        let place = |hash: u64, lists| mul_high(hash.wrapping_mul(MIX).rotate_left(32).wrapping_mul(MIX), lists as u64);
        if self.lists.len() < lists {
            let old = std::mem::replace(&mut self.lists, (0..lists).map(|_| List::default()).collect());
            for (hash, log) in old.into_iter().flat_map(|list| list.hashes.into_iter().zip(list.logs)) {
                let list = &mut self.lists[place(hash, lists) as usize];
                list.hashes.push(hash);
                list.logs.push(log);
            }
        }
        let lists = self.lists.len();
        &mut self.lists[place(hash, lists) as usize]
    }

    fn logs(&mut self) -> impl Iterator<Item = &mut Log> {
        self.lists.iter_mut().flat_map(|list| &mut list.logs)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Logs {
    /// It only rises, and each stripe follows under its own lock, so Relaxed.
    max_keys: AtomicUsize,
    untouched: Untouched,
    stripes: Box<[Mutex<Stripe>]>,
    /// The bytes of the budget that no log holds. Only a count, so Relaxed.
    unspent: AtomicUsize,
    /// The next stripe to sweep. Only a hint, so Relaxed.
    cursor: AtomicUsize,
}

impl Logs {
    /// The most bytes that the store can come to, under a flood of keys that each use all of `count`.
    pub(crate) fn bytes_for(max_keys: usize, count: u64, budget: usize) -> usize {
        let lists = max_keys.div_ceil(SHARE);
        let keys = lists.saturating_mul(LIST_KEYS);
        let entries = usize::try_from(count.next_power_of_two()).unwrap_or(usize::MAX);
        let grown = keys.saturating_mul(entries.saturating_mul(size_of::<Entry>()).saturating_sub(FREE_BYTES));
        keys.saturating_mul(KEY_BYTES)
            .saturating_add(lists.saturating_mul(size_of::<Mutex<Stripe>>() + size_of::<List>()))
            .saturating_add(grown.min(budget))
    }

    pub(crate) fn new(max_keys: usize, budget: usize, began: u64) -> Result<Self, Error> {
        ensure_available(Self::bytes_for(max_keys, 1, 0))?;
        let stripe = |_| Mutex::new(Stripe { latest: began, ..Stripe::default() });
        Ok(Self {
            max_keys: max_keys.into(),
            stripes: (0..max_keys.div_ceil(SHARE)).map(stripe).collect(),
            unspent: budget.into(),
            ..Self::default()
        })
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.max_keys.load(Ordering::Relaxed)
    }

    pub(crate) fn grow_to(&self, max_keys: usize, step: Step) -> Result<(), Error> {
        let bytes = Self::bytes_for(max_keys.saturating_sub(self.max_keys()), 1, 0);
        match step {
            Step::Asked => ensure_available(bytes)?,
            Step::Needed => self.untouched.set_aside(bytes)?,
        }
        self.max_keys.fetch_max(max_keys, Ordering::Relaxed);
        Ok(())
    }

    /// Applies `verb` with the `settings_and_time` that are read under the key's lock.
    ///
    /// `when_full` is given the store's size and the time when a new key has no room. `None` means that it has grown.
    pub(crate) fn apply(
        &self,
        hash: u64,
        verb: Verb,
        when_full: impl Fn(usize, u64) -> Option<WhenFull>,
        settings_and_time: impl FnOnce() -> (Limit, u64),
        count: impl Fn(Event, u64),
    ) -> (Answer, Receipt) {
        let stripe = &mut *lock(&self.stripes[mul_high(hash.wrapping_mul(MIX), self.stripes.len() as u64) as usize]);
        let (limit, now) = settings_and_time();
        let now = now.max(stripe.latest).max(limit.origin);
        stripe.latest = now;

        let count = |event| count(event, now);
        let lists = |max_keys: usize| max_keys.div_ceil(SHARE * self.stripes.len());
        let mut max_keys = self.max_keys();
        let list = stripe.list(hash, lists(max_keys));
        let index = list.hashes.iter().position(|known| *known == hash);
        let mut unknown = Log::default();
        let mut log = index.map_or(&mut unknown, |index| &mut list.logs[index]);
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
                let mut if_full = None;
                while if_full.is_none() && stripe.list(hash, lists(max_keys)).is_full(&limit, now) {
                    (if_full, max_keys) = (when_full(max_keys, now), self.max_keys());
                }
                log = match self.adopt(stripe.list(hash, lists(max_keys)), hash, &limit, now, if_full, count) {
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
        list: &'a mut List,
        hash: u64,
        limit: &Limit,
        now: u64,
        when_full: Option<WhenFull>,
        count: impl Fn(Event),
    ) -> Result<&'a mut Log, u64> {
        let len = list.logs.len();
        let index = match list.logs.iter().position(|log| log.expiry(limit) <= now) {
            Some(expired) => expired,
            None if len < LIST_KEYS => {
                self.untouched.take(KEY_BYTES);
                let mut log = Log::default();
                log.grow(FREE_BYTES);
                list.hashes.push(hash);
                list.logs.push(log);
                len
            }
            None if when_full == Some(WhenFull::Evict) => {
                count(Event::Evicted);
                list.logs.iter_mut().for_each(|log| log.trim(limit, now));
                (0..len).min_by_key(|at| (list.logs[*at].used(), list.logs[*at].expiry(limit))).unwrap_or(0)
            }
            None => {
                count(Event::TableFull);
                return Err(list.logs.iter().map(|log| log.expiry(limit) - now).min().unwrap_or(0));
            }
        };
        list.hashes[index] = hash;
        let log = &mut list.logs[index];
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
                stripe.logs().for_each(|log| self.trim(log, limit, now));
            }
        }
    }

    pub(crate) fn keys_in_debt(&self, limit: &Limit, now: u64) -> usize {
        let in_debt = |stripe| lock::<Stripe>(stripe).logs().filter(|log| log.expiry(limit) > now).count();
        self.stripes.iter().map(in_debt).sum()
    }
}
