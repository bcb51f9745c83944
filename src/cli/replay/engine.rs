//! The library's own limiter or policy, on a clock that follows the requests.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use weirgate::policy::{self, Config, Policy, Request, RuleStats, Settlement, Snapshot};
use weirgate::{Allowed, Denied, Limiter, ManualClock, Quota};

use super::debts::{Debts, Peak};
use crate::traffic::{Record, Traffic};

/// What the traffic is held against.
pub enum Limits {
    Quota(Quota),
    Policy { config: Box<Config>, name: String },
}

impl Limits {
    pub fn policy(path: &Path) -> Result<Self> {
        Ok(Self::Policy { config: Box::new(load_policy(path)?), name: path.display().to_string() })
    }

    pub fn config(&self) -> Option<&Config> {
        match self {
            Self::Quota(_) => None,
            Self::Policy { config, .. } => Some(config),
        }
    }
}

/// Reads a policy file, and refuses one that this machine has no room for.
pub fn load_policy(path: &Path) -> Result<Config> {
    let config = Config::load(path).map_err(|error| anyhow!("{error:#}"))?;
    config.memory().with_context(|| path.display().to_string())?;
    Ok(config)
}

/// A limiter for keys that are numbered from zero, with room for all of them.
pub fn limiter(quota: Quota, keys: usize, clock: &ManualClock) -> Result<Limiter<u32>> {
    // A sliding log spends its budget only as needed, on at most one timestamp a request.
    Ok(Limiter::builder(quota).max_keys(keys.max(1)).log_budget(usize::MAX / 2).clock(clock.clone()).build()?)
}

pub struct Decision<'a> {
    /// `None` when the request is exempt or no rule applies.
    pub answer: Option<Result<Allowed, Denied>>,
    pub delay: Duration,
    pub policy: Option<&'a policy::Decision>,
}

impl Decision<'_> {
    pub fn denied(&self) -> Option<Denied> {
        self.answer?.err()
    }
}

/// How hard the replay worked the tables.
pub struct Usage {
    pub evictions: u64,
    pub log_merges: u64,
    pub of: Subject,
}

pub enum Subject {
    Quota { quota: Quota, peak: Peak },
    Policy { name: String, rules: Vec<RuleUsage> },
}

pub struct RuleUsage {
    pub stats: RuleStats,
    /// The most keys that were in debt at one time, those that its table forgot included.
    pub peak: u64,
    /// The most that its table was seen to hold. Only evictions make that less than `peak`.
    pub held: u64,
}

pub struct Engine {
    clock: ManualClock,
    judge: Judge,
}

enum Judge {
    Quota { limiter: Limiter<u32>, debts: Debts },
    Policy { policy: Policy, snapshot: Snapshot, decision: Box<policy::Decision>, name: String, rules: Vec<RuleDebts> },
}

struct RuleDebts {
    debts: Debts,
    held: u64,
    /// The peak at which the table is next counted. It starts where the table may overflow.
    next_count: u64,
}

impl Engine {
    pub fn new(limits: Limits, traffic: &Traffic) -> Result<Self> {
        let clock = ManualClock::at(Duration::from_micros(traffic.first().time));
        let clients = traffic.clients.len();
        let judge = match limits {
            Limits::Quota(quota) => {
                Judge::Quota { limiter: limiter(quota, clients, &clock)?, debts: Debts::numbered(clients)? }
            }
            Limits::Policy { config, name } => {
                let policy = Policy::with_clock(*config, clock.clone())?;
                let start =
                    |rule: &RuleStats| RuleDebts { debts: Debts::hashed(), held: 0, next_count: rule.most_keys as u64 };
                let rules = policy.stats().rules.iter().map(start).collect();
                let (snapshot, decision) = (policy.snapshot(), Box::new(policy.peek(&Request::new())?));
                Judge::Policy { policy, snapshot, decision, name, rules }
            }
        };
        Ok(Self { clock, judge })
    }

    /// Starts to fetch the memory of a record that is soon to be decided.
    #[inline]
    pub fn prefetch(&self, record: &Record) {
        if let Judge::Quota { limiter, .. } = &self.judge {
            limiter.prefetch(&record.client);
        }
    }

    /// Decides `record`, and shows the decision to `each`.
    #[inline]
    pub fn decide(
        &mut self,
        traffic: &Traffic,
        record: &Record,
        each: impl FnOnce(&Decision) -> Result<()>,
    ) -> Result<()> {
        self.clock.set(Duration::from_micros(record.time));
        match &mut self.judge {
            Judge::Quota { .. } if traffic.clients.unknown() == Some(record.client) => {
                each(&Decision { answer: None, delay: Duration::ZERO, policy: None })
            }
            Judge::Quota { limiter, debts } => {
                let answer = limiter.check_n(&record.client, record.cost);
                if let Ok(allowed) = &answer {
                    debts.update(record.client.into(), record.time, allowed.reset_after())?;
                }
                let delay = answer.map_or(Duration::ZERO, |allowed| allowed.delay());
                each(&Decision { answer: Some(answer), delay, policy: None })
            }
            Judge::Policy { policy, snapshot, decision, rules, .. } => {
                let request = traffic.details.request(record);
                snapshot.try_check_into(&request, decision)?;
                let decision = &**decision;
                match decision.permit() {
                    None => track(rules, policy, decision, record.time)?,
                    // A log does not say how long a request took, so it ends at once.
                    Some(permit) => {
                        let settlement = Settlement::new().permit(permit);
                        let status = traffic.details.status(record);
                        policy.settle(&request, &status.map_or(settlement, |status| settlement.status(status)))?;
                        track(rules, policy, &policy.peek(&request.cost(0))?, record.time)?;
                    }
                }
                let verdict = decision.as_ref();
                each(&Decision { answer: verdict.answer(), delay: verdict.delay(), policy: Some(decision) })
            }
        }
    }

    pub fn usage(&self) -> Usage {
        match &self.judge {
            Judge::Quota { limiter, debts } => {
                let stats = limiter.stats();
                let of = Subject::Quota { quota: limiter.quota(), peak: debts.peak };
                Usage { evictions: stats.evictions, log_merges: stats.log_merges, of }
            }
            Judge::Policy { policy, name, rules, .. } => {
                let usage = |(stats, rule): (RuleStats, &RuleDebts)| {
                    let peak = rule.debts.peak.keys;
                    let held = if stats.evictions == 0 { peak } else { rule.held.max(stats.keys_in_debt as u64) };
                    RuleUsage { stats, peak, held }
                };
                let rules: Vec<_> = policy.stats().rules.into_iter().zip(rules).map(usage).collect();
                Usage {
                    evictions: rules.iter().map(|rule| rule.stats.evictions).sum(),
                    log_merges: rules.iter().map(|rule| rule.stats.log_merges).sum(),
                    of: Subject::Policy { name: name.clone(), rules },
                }
            }
        }
    }
}

/// Follows the debt of each bucket that `decision` has charged.
#[inline]
fn track(rules: &mut [RuleDebts], policy: &Policy, decision: &policy::Decision, now: u64) -> Result<()> {
    for answer in decision.rules() {
        let Some(Ok(allowed)) = answer.answer() else { continue };
        let rule = &mut rules[answer.index()];
        rule.debts.update(answer.bucket(), now, allowed.reset_after())?;
        // Counting reads every table, so it is done only each time that an overflow has doubled.
        if rule.debts.peak.keys > rule.next_count {
            rule.next_count = 2 * rule.debts.peak.keys;
            rule.held = rule.held.max(policy.stats().rules[answer.index()].keys_in_debt as u64);
        }
    }
    Ok(())
}
