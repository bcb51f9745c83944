//! Who has been denied most lately, in fixed memory.
//!
//! Each shard is a Misra-Gries summary: it holds a few counters, and a newcomer that finds none
//! free takes one off each. A count is therefore never too high, and is too low by at most the
//! shard's denials divided by `SLOTS + 1`, so a flood of new clients cannot push out a heavy one.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use weirgate::policy::Client;

const SHARDS: usize = 128;
const SLOTS: usize = 8;
/// A report covers the current period and the one before it.
const PERIOD: Duration = Duration::from_secs(300);
/// The bytes of a user's name that are kept.
const NAME_LIMIT: usize = 128;
/// The rows of each list in a report.
const REPORTED: usize = 100;

pub struct MostDenied {
    start: Instant,
    addresses: Summary,
    users: Summary,
}

/// The clients that were denied most, in that order.
pub struct Top {
    /// How far back the counts go.
    pub seconds: u64,
    pub addresses: Vec<Row>,
    pub users: Vec<Row>,
}

#[derive(Clone, Serialize)]
pub struct Row {
    client: String,
    rule: String,
    denied: u64,
}

impl MostDenied {
    pub fn new() -> Self {
        Self { start: Instant::now(), addresses: Summary::new(), users: Summary::new() }
    }

    /// Notes one denial by `rule`, against the address and against the user.
    pub fn record(&self, rule: &str, client: &Client, ip: Option<IpAddr>, user: &[u8]) {
        let period = self.start.elapsed().as_secs() / PERIOD.as_secs();
        if let Some(group) = ip.map(|ip| client.group(ip)) {
            self.addresses.add(period, rule, group, || match group {
                IpAddr::V4(_) if client.ipv4_prefix() == 32 => group.to_string(),
                IpAddr::V4(_) => format!("{group}/{}", client.ipv4_prefix()),
                IpAddr::V6(_) => format!("{group}/{}", client.ipv6_prefix()),
            });
        }
        if !user.is_empty() {
            self.users
                .add(period, rule, user, || String::from_utf8_lossy(&user[..user.len().min(NAME_LIMIT)]).into_owned());
        }
    }

    pub fn top(&self) -> Top {
        let now = self.start.elapsed().as_secs();
        let period = now / PERIOD.as_secs();
        Top {
            seconds: now - period.saturating_sub(1) * PERIOD.as_secs(),
            addresses: self.addresses.top(period),
            users: self.users.top(period),
        }
    }
}

struct Summary {
    /// Secret, so that nobody can aim at one shard.
    hasher: ahash::RandomState,
    shards: Box<[Mutex<Shard>]>,
}

#[derive(Default)]
struct Shard {
    period: u64,
    /// Each row with the hash of its rule and client.
    current: Vec<(u64, Row)>,
    previous: Vec<(u64, Row)>,
}

impl Summary {
    fn new() -> Self {
        let shards = (0..SHARDS).map(|_| Mutex::default()).collect();
        Self { hasher: ahash::RandomState::new(), shards }
    }

    fn add(&self, period: u64, rule: &str, client: impl Hash, name: impl FnOnce() -> String) {
        let hash = self.hasher.hash_one((rule, client));
        let shard = &self.shards[hash as usize % SHARDS];
        let mut shard = shard.lock().unwrap_or_else(PoisonError::into_inner);
        shard.advance(period);
        let rows = &mut shard.current;
        if let Some((_, row)) = rows.iter_mut().find(|(other, _)| *other == hash) {
            row.denied += 1;
        } else if rows.len() < SLOTS {
            rows.push((hash, Row { client: name(), rule: rule.to_owned(), denied: 1 }));
        } else {
            rows.retain_mut(|(_, row)| {
                row.denied -= 1;
                row.denied > 0
            });
        }
    }

    fn top(&self, period: u64) -> Vec<Row> {
        let mut merged = HashMap::<u64, Row>::new();
        for shard in &self.shards {
            let mut shard = shard.lock().unwrap_or_else(PoisonError::into_inner);
            shard.advance(period);
            for (hash, row) in shard.current.iter().chain(&shard.previous) {
                let sum = merged.entry(*hash).or_insert_with(|| Row { denied: 0, ..row.clone() });
                sum.denied += row.denied;
            }
        }
        let mut rows: Vec<_> = merged.into_values().collect();
        rows.sort_by(|a, b| (b.denied, &a.client, &a.rule).cmp(&(a.denied, &b.client, &b.rule)));
        rows.truncate(REPORTED);
        rows
    }
}

impl Shard {
    fn advance(&mut self, period: u64) {
        if period > self.period {
            self.previous = std::mem::take(&mut self.current);
            if period > self.period + 1 {
                self.previous.clear();
            }
            self.period = period;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(summary: &Summary, period: u64, client: u64) {
        summary.add(period, "rule", client, || client.to_string());
    }

    #[test]
    fn a_flood_of_new_clients_hides_no_heavy_one_and_takes_no_memory() {
        let summary = Summary::new();
        for newcomer in 10..200_010 {
            add(&summary, 0, newcomer);
            if newcomer % 100 == 0 {
                add(&summary, 0, 1);
            }
        }
        let top = &summary.top(0)[0];
        assert_eq!(top.client, "1");
        // About 1,560 newcomers share its shard, and each nine of them cost it at most one.
        assert!((1_700..=2_000).contains(&top.denied), "{}", top.denied);
        assert!(summary.shards.iter().all(|shard| shard.lock().unwrap().current.len() <= SLOTS));
    }

    #[test]
    fn denials_count_for_two_periods() {
        let summary = Summary::new();
        let counts = |period| summary.top(period).iter().map(|row| row.denied).collect::<Vec<_>>();
        for period in [0, 0, 1] {
            add(&summary, period, 7);
        }
        assert_eq!(counts(1), [3]);
        assert_eq!(counts(2), [1]);
        add(&summary, 2, 7);
        assert!(counts(4).is_empty());
    }
}
