//! A report of what each rule has done.

use std::time::Duration;

use super::rules::{ActiveRule, Rules};
use super::table::Shortages;
use crate::Quota;
use crate::policy::counts::Counts;
use crate::policy::matching::By;

/// What [`Policy::stats`](crate::policy::Policy::stats) reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The rules, in the order of the policy.
    pub rules: Vec<RuleStats>,
    /// Requests to which no rule applied. Each is `allowed`, `exempt` or `blocked`.
    pub unmatched: Counts,
    /// The bans in force.
    pub bans: usize,
    /// Files of the policy's directory that have been removed or replaced while it uses them. New processes then
    /// count apart from this one.
    pub lost_files: usize,
}

/// One rule's settings and counters. Table figures are summed over its plans.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleStats {
    /// The rule's name.
    pub name: String,
    /// What it keeps its buckets by.
    pub by: Vec<By>,
    /// Who shares each bucket. Empty unless it is shared fairly.
    pub fair_by: Vec<By>,
    /// Its quota for requests without a known plan.
    pub quota: Quota,
    /// What it multiplies a request's cost by.
    pub cost: u64,
    /// The unit that it counts, if not the plain cost.
    pub unit: Option<String>,
    /// The statuses that count. Empty if all do.
    pub count_status: Vec<u16>,
    /// The statuses that clear a key.
    pub reset_status: Vec<u16>,
    /// How long it locks a key out.
    pub lockout: Option<Duration>,
    /// Whether it limits requests in flight.
    pub concurrent: bool,
    /// Whether each key has one bucket, whichever limit applies.
    pub adjustable: bool,
    /// Whether it has plans, overrides or weights.
    pub has_plans: bool,
    /// Whether a request has to be settled under it.
    pub needs_settling: bool,
    /// Whether it is never enforced.
    pub shadow: bool,
    /// Its outcomes, since a rule of this name came into force.
    pub counts: Counts,
    /// Keys whose buckets are not full now.
    pub keys_in_debt: usize,
    /// How many keys its tables hold in debt at their present size.
    pub max_keys: usize,
    /// The same once they have grown as far as they can by themselves.
    pub most_keys: usize,
    /// The keys in debt as a share of `most_keys`, in the fullest of its tables. That of a fair rule's clients
    /// is one of them. The one bucket of `by = []` is not, as it always has room.
    pub fill_ratio: f64,
    /// Keys forgotten while in debt. Reloads never lower it.
    pub evictions: u64,
    /// Checks refused because a table was full. Reloads never lower it.
    pub table_full: u64,
    /// Timestamps that its sliding log merged, because the log's budget was spent. Reloads never lower it.
    pub log_merges: u64,
    /// Denials that started no lockout, because the table of lockouts was full. Reloads never lower it.
    pub lockouts_dropped: u64,
}

impl Stats {
    pub(crate) fn of(rules: &Rules) -> Self {
        #[cfg(feature = "file")]
        let lost_files = rules.lost_files().count();
        #[cfg(not(feature = "file"))]
        let lost_files = 0;
        Self {
            rules: rules.rules.iter().map(RuleStats::of).collect(),
            unmatched: rules.unmatched.read(),
            bans: rules.bans.count(),
            lost_files,
        }
    }
}

impl RuleStats {
    fn of(rule: &ActiveRule) -> Self {
        let shortages = rule.all_tables().fold(rule.past, Shortages::plus);
        let tables: Vec<_> =
            rule.tables().map(|table| (table.limiter.keys_in_debt(), table.limiter.engine().most_keys())).collect();
        let fullest = tables.iter().map(|&(keys, most_keys)| keys as f64 / most_keys as f64).fold(0.0, f64::max);
        let clients = rule.fair.as_ref().map(|fair| &fair.table.limiter);
        let of_clients = clients.map_or(0.0, |table| table.keys_in_debt() as f64 / table.engine().most_keys() as f64);
        Self {
            name: rule.name.as_str().into(),
            by: rule.by.clone(),
            fair_by: rule.fair_by().into(),
            quota: *rule.quota(),
            cost: rule.cost,
            unit: rule.unit.as_deref().map(Into::into),
            count_status: rule.count_status.clone(),
            reset_status: rule.reset_status.clone(),
            lockout: rule.lockout.as_ref().map(|lockout| lockout.duration),
            concurrent: rule.is_concurrent(),
            adjustable: rule.adjustable,
            has_plans: rule.plans.len() > 1
                || !rule.overrides.is_empty()
                || rule.fair.as_ref().is_some_and(|fair| fair.has_weights()),
            needs_settling: rule.settles,
            shadow: rule.shadow,
            counts: rule.tally.read(),
            keys_in_debt: tables.iter().map(|(keys, _)| keys).sum(),
            max_keys: rule.tables().map(|table| table.limiter.max_keys()).sum(),
            most_keys: tables.iter().map(|(_, most_keys)| most_keys).sum(),
            fill_ratio: if rule.by.is_empty() { of_clients } else { fullest.max(of_clients) },
            evictions: shortages.evictions,
            table_full: shortages.table_full,
            log_merges: shortages.log_merges,
            lockouts_dropped: shortages.lockouts_dropped,
        }
    }
}
