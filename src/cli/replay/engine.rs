//! The library's own limiter or policy, on a clock that follows the requests.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use weirgate::policy::{self, Config, Policy, RuleStats, Verdict};
use weirgate::{Allowed, Denied, Limiter, ManualClock, Quota};

use super::parse::SECOND;
use super::traffic::{Record, Traffic};

/// What the traffic is held against.
pub enum Limits {
    Quota(Quota),
    Policy { config: Box<Config>, name: String },
}

impl Limits {
    pub fn policy(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let config = Config::load(path).map_err(|error| anyhow!("{error:#}"))?;
        config.memory().with_context(|| name.clone())?;
        Ok(Self::Policy { config: Box::new(config), name })
    }

    pub fn grouping(&self) -> Result<policy::Client> {
        Ok(match self {
            Self::Quota(_) => policy::Client::default(),
            Self::Policy { config, .. } => config.client()?,
        })
    }
}

pub struct Decision {
    /// `None` when the request is exempt or no rule applies.
    pub answer: Option<Result<Allowed, Denied>>,
    pub delay: Duration,
    /// Under a policy.
    pub verdict: Option<Verdict>,
}

impl Decision {
    pub fn denied(&self) -> Option<Denied> {
        self.answer?.err()
    }
}

/// A wait in whole microseconds, as all times here are. The limiter's own can be short by some
/// nanoseconds, which would turn one second into 0.99999994.
pub fn micros(wait: Duration) -> u64 {
    wait.as_secs().saturating_mul(SECOND).saturating_add(wait.subsec_nanos().div_ceil(1000).into())
}

/// How hard the replay worked the tables.
pub struct Usage {
    pub evictions: u64,
    pub table_full: u64,
    pub of: Subject,
}

pub enum Subject {
    Quota { quota: Quota, peak: Peak },
    Policy { name: String, rules: Vec<(RuleStats, Peak)> },
}

/// The most keys that were in debt at one time, and when that first was.
#[derive(Clone, Copy, Default)]
pub struct Peak {
    pub keys: u64,
    pub time: u64,
}

impl Peak {
    fn observe(&mut self, keys: usize, time: u64) {
        if keys as u64 > self.keys {
            *self = Self { keys: keys as u64, time };
        }
    }
}

pub struct Engine {
    clock: ManualClock,
    judge: Judge,
}

enum Judge {
    Quota { limiter: Limiter<u32>, debts: Debts },
    Policy { policy: Policy, name: String, samples: Samples },
}

impl Engine {
    pub fn new(limits: Limits, traffic: &Traffic) -> Result<Self> {
        let clock = ManualClock::at(Duration::from_micros(traffic.first().time));
        let judge = match limits {
            Limits::Quota(quota) => Judge::Quota {
                limiter: Limiter::builder(quota)
                    .max_keys(traffic.clients.len())
                    // Spent only as needed, on at most one timestamp a request.
                    .log_budget(usize::MAX / 2)
                    .clock(clock.clone())
                    .build()?,
                debts: Debts::new(traffic.clients.len()),
            },
            Limits::Policy { config, name } => {
                let policy = Policy::with_clock(*config, clock.clone())?;
                let samples = Samples::new(&policy, traffic.records.len());
                Judge::Policy { policy, name, samples }
            }
        };
        Ok(Self { clock, judge })
    }

    #[inline]
    pub fn decide(&mut self, traffic: &Traffic, record: &Record) -> Decision {
        self.clock.set(Duration::from_micros(record.time));
        match &mut self.judge {
            Judge::Quota { limiter, debts } => {
                let answer = limiter.check_n(&record.client, record.cost);
                if let Ok(allowed) = answer {
                    debts.charge(record, allowed.reset_after());
                }
                Decision {
                    answer: Some(answer),
                    delay: answer.map_or(Duration::ZERO, |allowed| allowed.delay()),
                    verdict: None,
                }
            }
            Judge::Policy { policy, samples, .. } => {
                let verdict = policy.check(&traffic.details.request(record));
                samples.step(policy, record.time);
                Decision { answer: verdict.answer(), delay: verdict.delay(), verdict: Some(verdict) }
            }
        }
    }

    pub fn usage(&self) -> Usage {
        match &self.judge {
            Judge::Quota { limiter, debts } => Usage {
                evictions: limiter.stats().evictions,
                table_full: limiter.stats().table_full,
                of: Subject::Quota { quota: limiter.quota(), peak: debts.peak },
            },
            Judge::Policy { policy, name, samples } => {
                let rules = policy.stats().rules;
                Usage {
                    evictions: rules.iter().map(|rule| rule.evictions).sum(),
                    table_full: rules.iter().map(|rule| rule.table_full).sum(),
                    of: Subject::Policy {
                        name: name.clone(),
                        rules: rules.into_iter().zip(samples.peaks.clone()).collect(),
                    },
                }
            }
        }
    }
}

/// Counts the clients in debt after every charge, from the limiter's answers. Asking the limiter
/// would scan its whole table each time.
struct Debts {
    /// By client: when its bucket is full again, or zero when it is not in `due`.
    full_at: Vec<u64>,
    /// Each client in debt once, at a time no later than its `full_at`.
    due: BinaryHeap<Reverse<(u64, u32)>>,
    peak: Peak,
}

impl Debts {
    fn new(clients: usize) -> Self {
        Self { full_at: vec![0; clients], due: BinaryHeap::new(), peak: Peak::default() }
    }

    fn charge(&mut self, record: &Record, reset_after: Duration) {
        if reset_after.is_zero() {
            return;
        }
        let full_at = record.time.saturating_add(micros(reset_after));
        if std::mem::replace(&mut self.full_at[record.client as usize], full_at) == 0 {
            self.due.push(Reverse((full_at, record.client)));
            self.settle(record.time);
            self.peak.observe(self.due.len(), record.time);
        }
    }

    fn settle(&mut self, now: u64) {
        while let Some(mut next) = self.due.peek_mut().filter(|next| next.0.0 <= now) {
            let full_at = &mut self.full_at[next.0.1 as usize];
            if *full_at > now {
                next.0.0 = *full_at;
            } else {
                *full_at = 0;
                PeekMut::pop(next);
            }
        }
    }
}

/// A policy does not show each rule's answer, so its tables are counted at intervals.
struct Samples {
    every: usize,
    /// Requests still to decide. The last sample comes after the last of them.
    left: usize,
    peaks: Vec<Peak>,
}

impl Samples {
    /// The room for keys that all samples together may scan: about a tenth of a second.
    const BUDGET: usize = 30_000_000;

    fn new(policy: &Policy, requests: usize) -> Self {
        let rules = policy.stats().rules;
        let keys: usize = rules.iter().map(|rule| rule.max_keys).sum();
        Self {
            every: requests.div_ceil((Self::BUDGET / keys.max(1)).clamp(1, 1000)),
            left: requests,
            peaks: vec![Peak::default(); rules.len()],
        }
    }

    fn step(&mut self, policy: &Policy, time: u64) {
        self.left -= 1;
        if self.left.is_multiple_of(self.every) {
            for (peak, rule) in self.peaks.iter_mut().zip(policy.stats().rules) {
                peak.observe(rule.keys_in_debt, time);
            }
        }
    }
}
