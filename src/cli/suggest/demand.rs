//! The requests that one limit would see, and what the library's limiter makes of them.

use std::time::Duration;

use anyhow::{Context, Result};
use indexmap::IndexSet;
use weirgate::policy::{Config, Policy, RuleStats};
use weirgate::{ManualClock, Quota};

use crate::progress::Progress;
use crate::replay::debts::Debts;
use crate::replay::engine::limiter;
use crate::text::grouped;
use crate::traffic::Traffic;
use crate::traffic::memory::{filled, insert, push};

pub struct Demand<'a> {
    pub traffic: &'a Traffic,
    /// In time order.
    hits: Vec<Hit>,
    pub keys: Vec<Key>,
    /// Whose cost and statuses apply.
    rule: Option<RuleStats>,
}

struct Hit {
    record: u32,
    key: u32,
}

#[derive(Clone, Default)]
pub struct Key {
    /// The first client that had this key.
    pub client: u32,
    pub requests: u32,
    /// The sum of their costs.
    cost: u64,
}

/// How far [`Demand::run`] follows each key.
pub enum Until<'d> {
    FirstDenial,
    End,
    /// To the end, and counting the keys in debt.
    EndWith(&'d mut Debts),
}

impl<'a> Demand<'a> {
    /// All requests, each under its client.
    pub fn by_client(traffic: &'a Traffic) -> Result<Self> {
        let keys = filled(Key::default(), traffic.clients.len())?;
        let mut demand = Self { traffic, hits: Vec::new(), keys, rule: None };
        for (place, record) in (0..).zip(&traffic.records) {
            if traffic.clients.unknown() != Some(record.client) {
                demand.add(place, record.client, record.cost)?;
            }
        }
        Ok(demand)
    }

    /// For each rule, the requests that its own limit applies to, under its keys.
    pub fn by_rule(traffic: &'a Traffic, config: Config, progress: &mut Progress) -> Result<Vec<(RuleStats, Self)>> {
        // Nothing is ever charged to this policy. It only tells which rules apply.
        let policy = Policy::with_clock(config, ManualClock::at(Duration::from_micros(traffic.first().time)))?;
        let rules = policy.stats().rules;
        let new = |rule: &RuleStats| Self { traffic, hits: Vec::new(), keys: Vec::new(), rule: Some(rule.clone()) };
        let mut demands: Vec<_> = rules.iter().map(new).collect();
        let mut buckets = vec![IndexSet::default(); rules.len()];
        for (place, record) in (0..).zip(&traffic.records) {
            progress.step(|| format!("matching rules: {} requests", grouped(place.into())));
            for answer in policy.peek(&traffic.details.request(record))?.rules() {
                let rule = answer.index();
                if answer.quota() == rules[rule].quota {
                    let key = insert(&mut buckets[rule], answer.bucket())?;
                    demands[rule].add(place, key as u32, answer.cost())?;
                }
            }
        }
        Ok(rules.into_iter().zip(demands).collect())
    }

    #[inline]
    fn add(&mut self, record: u32, key: u32, cost: u64) -> Result<()> {
        if key as usize == self.keys.len() {
            push(&mut self.keys, Key::default())?;
        }
        let totals = &mut self.keys[key as usize];
        if totals.requests == 0 {
            totals.client = self.traffic.records[record as usize].client;
        }
        totals.requests += 1;
        totals.cost = totals.cost.saturating_add(cost);
        push(&mut self.hits, Hit { record, key })
    }

    pub fn requests(&self) -> u64 {
        if self.rule.is_some() { self.hits.len() as u64 } else { self.traffic.records.len() as u64 }
    }

    /// How many keys have requests.
    pub fn key_count(&self) -> usize {
        self.keys.iter().filter(|key| key.requests > 0).count()
    }

    /// Decides the requests of the `watched` keys under `quota`, and gives each key's denials.
    pub fn run(&self, quota: Quota, watched: &[bool], mut until: Until, progress: &mut Progress) -> Result<Vec<u32>> {
        let mut live = filled(false, self.keys.len())?;
        let counts_debts = matches!(until, Until::EndWith(_));
        for ((live, &watched), key) in live.iter_mut().zip(watched).zip(&self.keys) {
            // A key that never spends more than the capacity is never denied.
            *live = watched && (counts_debts || key.cost > quota.capacity());
        }
        let records = &self.traffic.records;
        let clock = ManualClock::at(Duration::from_micros(records[0].time));
        let limiter = limiter(quota, live.iter().filter(|&&live| live).count(), &clock)?;
        let mut denials = filled(0, self.keys.len())?;
        for &Hit { record, key } in &self.hits {
            if !live[key as usize] {
                continue;
            }
            progress.step(|| format!("trying {quota}"));
            let record = &records[record as usize];
            clock.set(Duration::from_micros(record.time));
            let cost = record.cost.saturating_mul(self.rule.as_ref().map_or(1, |rule| rule.cost));
            let Ok(allowed) = limiter.check_n(&key, cost) else {
                denials[key as usize] += 1;
                live[key as usize] = !matches!(until, Until::FirstDenial);
                continue;
            };
            if let Until::EndWith(debts) = &mut until {
                debts.update(key.into(), record.time, allowed.reset_after())?;
            }
            if let Some((rule, status)) =
                self.rule.as_ref().and_then(|r| Some((r, self.traffic.details.status(record)?)))
            {
                if rule.reset_status.contains(&status) {
                    limiter.reset(&key);
                } else if !rule.count_status.is_empty() && !rule.count_status.contains(&status) {
                    limiter.refund(&key, cost);
                }
            }
        }
        Ok(denials)
    }

    /// The lowest count with which `shape` denies at most `allowance` of the `undecided` keys.
    ///
    /// A key that one count never denies is never denied by a higher one. So this is a bisection, and
    /// each step decides only the keys that the earlier steps have left in doubt.
    pub fn lowest(
        &self,
        shape: impl Fn(u64) -> Result<Quota>,
        mut undecided: Vec<bool>,
        mut allowance: usize,
        progress: &mut Progress,
    ) -> Result<u64> {
        let (mut too_low, mut enough, mut count) = (0, None, 1);
        loop {
            let quota = shape(count).context("even the highest limit denies too many clients; check the costs")?;
            let denials = self.run(quota, &undecided, Until::FirstDenial, progress)?;
            let left = allowance.checked_sub(denials.iter().filter(|&&denials| denials > 0).count());
            for (undecided, denials) in undecided.iter_mut().zip(denials) {
                *undecided &= (denials > 0) == left.is_none();
            }
            match left {
                // All later counts are lower, so they deny these keys too.
                Some(left) => (enough, allowance) = (Some(count), left),
                None => too_low = count,
            }
            count = match enough {
                None => count * 4,
                Some(enough) if enough == too_low + 1 => return Ok(enough),
                Some(enough) => too_low.midpoint(enough),
            };
        }
    }
}
