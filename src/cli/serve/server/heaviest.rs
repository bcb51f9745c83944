//! The keys that came most often lately, in fixed memory.
//!
//! Each shard is a Misra-Gries summary: it holds a few rows, and a newcomer that finds none free takes one off each
//! row's weight. A row counts from when it was made. So a count is never too high, and is too low by at most the
//! shard's traffic divided by `SLOTS + 1`: a flood of new keys cannot push out a heavy one.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

const SHARDS: usize = 128;
const SLOTS: usize = 8;
/// The rows of a report.
const REPORTED: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub requests: u64,
    pub denied: u64,
}

/// A report covers the present period and the one before it.
pub struct Heaviest<K> {
    /// Secret, so that nobody can aim at one shard.
    hasher: ahash::RandomState,
    shards: Box<[Mutex<Shard<K>>; SHARDS]>,
}

struct Shard<K> {
    period: u64,
    current: Vec<Row<K>>,
    previous: Vec<Row<K>>,
}

struct Row<K> {
    hash: u64,
    weight: u64,
    counts: Counts,
    key: K,
}

impl<K: Clone + Ord> Heaviest<K> {
    pub fn new() -> Self {
        let shard = |_| Mutex::new(Shard { period: 0, current: Vec::new(), previous: Vec::new() });
        Self { hasher: ahash::RandomState::new(), shards: Box::new(std::array::from_fn(shard)) }
    }

    /// Counts a request of whoever has this `identity`. Its `key` is made only for a new row.
    #[inline]
    pub fn add(&self, period: u64, identity: impl Hash, is_denied: bool, key: impl FnOnce() -> K) {
        let (hash, denied) = (self.hasher.hash_one(identity), u64::from(is_denied));
        let rows = &mut self.shard(hash as usize % SHARDS, period).current;
        if let Some(row) = rows.iter_mut().find(|row| row.hash == hash) {
            row.weight += 1;
            row.counts.requests += 1;
            row.counts.denied += denied;
        } else if rows.len() < SLOTS {
            rows.push(Row { hash, weight: 1, counts: Counts { requests: 1, denied }, key: key() });
        } else {
            rows.retain_mut(|row| {
                row.weight -= 1;
                row.weight > 0
            });
        }
    }

    /// The heaviest first.
    pub fn top(&self, period: u64) -> Vec<(K, Counts)> {
        let mut merged = BTreeMap::<(K, u64), Counts>::new();
        for place in 0..SHARDS {
            let shard = self.shard(place, period);
            for row in shard.current.iter().chain(&shard.previous) {
                let sum = merged.entry((row.key.clone(), row.hash)).or_default();
                sum.requests += row.counts.requests;
                sum.denied += row.counts.denied;
            }
        }
        let mut rows = Vec::from_iter(merged.into_iter().map(|((key, _), counts)| (key, counts)));
        rows.sort_by_key(|(_, counts)| Reverse(counts.requests));
        rows.truncate(REPORTED);
        rows
    }

    #[inline]
    fn shard(&self, place: usize, period: u64) -> MutexGuard<'_, Shard<K>> {
        let mut shard = self.shards[place].lock().unwrap_or_else(PoisonError::into_inner);
        if period > shard.period {
            shard.advance(period);
        }
        shard
    }
}

impl<K> Shard<K> {
    #[cold]
    fn advance(&mut self, period: u64) {
        self.previous = std::mem::take(&mut self.current);
        if period > self.period + 1 {
            self.previous.clear();
        }
        self.period = period;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(heaviest: &Heaviest<u64>, period: u64, client: u64) {
        heaviest.add(period, client, false, || client);
    }

    #[test]
    fn a_flood_of_new_clients_hides_no_heavy_one_and_takes_no_memory() {
        let heaviest = Heaviest::new();
        for newcomer in 10..200_010 {
            add(&heaviest, 0, newcomer);
            if newcomer % 100 == 0 {
                add(&heaviest, 0, 1);
            }
        }
        let (client, counts) = heaviest.top(0)[0];
        assert_eq!(client, 1);
        // About 1,560 newcomers share its shard, and each nine of them cost it at most one.
        assert!((1_700..=2_000).contains(&counts.requests), "{}", counts.requests);
        assert!(heaviest.shards.iter().all(|shard| shard.lock().unwrap().current.len() <= SLOTS));
    }

    #[test]
    fn requests_count_for_two_periods() {
        let heaviest = Heaviest::new();
        let counts = |period| Vec::from_iter(heaviest.top(period).iter().map(|(_, counts)| counts.requests));
        for period in [0, 0, 1] {
            add(&heaviest, period, 7);
        }
        assert_eq!(counts(1), [3]);
        assert_eq!(counts(2), [1]);
        add(&heaviest, 2, 7);
        assert!(counts(4).is_empty());
    }
}
