//! A report of what each rule has done.

use super::select::{ActiveRule, Bucket, Overflows, Rules};
use crate::Quota;
use crate::policy::counts::Counts;
use crate::policy::matching::By;

/// What [`Policy::stats`](crate::policy::Policy::stats) reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The rules, in the order of the policy.
    pub rules: Vec<RuleStats>,
    /// Requests to which no rule applied. Each is `allowed` or `exempt`.
    pub unmatched: Counts,
}

/// One rule's settings and counters. Table figures are summed over its plans.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleStats {
    /// The rule's name.
    pub name: String,
    /// What it keeps its buckets by.
    pub by: Vec<By>,
    /// Its quota for requests without a known plan.
    pub quota: Quota,
    /// Whether it is never enforced.
    pub shadow: bool,
    /// Its outcomes, since a rule of this name came into force.
    pub counts: Counts,
    /// Keys whose buckets are not full now.
    pub keys_in_debt: usize,
    /// How many keys its tables are built to hold in debt.
    pub max_keys: usize,
    /// Keys forgotten while in debt. Reloads never lower it.
    pub evictions: u64,
    /// Checks refused because a table was full. Reloads never lower it.
    pub table_full: u64,
}

impl Stats {
    pub(crate) fn of(rules: &Rules) -> Self {
        Self { rules: rules.rules.iter().map(RuleStats::of).collect(), unmatched: rules.unmatched.read() }
    }
}

impl RuleStats {
    fn of(rule: &ActiveRule) -> Self {
        let overflows = rule.buckets.iter().fold(rule.past, Overflows::plus);
        Self {
            name: rule.name.as_str().into(),
            by: rule.by.clone(),
            quota: rule.buckets[0].quota,
            shadow: rule.shadow,
            counts: rule.tally.read(),
            keys_in_debt: rule.buckets.iter().map(|b| b.limiter.keys_in_debt()).sum(),
            max_keys: rule.buckets.iter().map(|b| b.size.max_keys).sum(),
            evictions: overflows.evictions,
            table_full: overflows.table_full,
        }
    }
}

impl Overflows {
    pub(crate) fn plus(self, bucket: &Bucket) -> Self {
        let stats = bucket.limiter.stats();
        Self { evictions: self.evictions + stats.evictions, table_full: self.table_full + stats.table_full }
    }
}
