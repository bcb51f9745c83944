//! Which tables of earlier versions a rule takes over, and what that means for its usage.

use super::change::Change;
use super::rules::ActiveRule;
use super::table::{Holds, Purpose, Storage, Table};
use crate::policy::config::{TableSettings, ValidLimit, ValidRule};
use crate::policy::verdict::Name;
use crate::{Algorithm, ManualClock, Quota};

pub(super) struct Inheritance<'a> {
    pub(super) old: Option<&'a ActiveRule>,
    /// The tables of rules of this name, with those of `old` first.
    pub(super) earlier: &'a [Table],
}

impl Purpose {
    /// That of the table of `plan`, or with none of the rule's lockouts, which outlast any change of its limit.
    pub(super) fn of(rule: &ValidRule<'_>, plan: Option<&ValidLimit<'_>>, storage: &Storage) -> Self {
        let (algorithm, holds) = match plan {
            None => (Algorithm::TokenBucket, Holds::Lockouts),
            Some(plan) if rule.table.adjustable => (plan.quota.algorithm(), Holds::AllPlans),
            Some(plan) => (plan.quota.algorithm(), Holds::Plan(plan.name.into())),
        };
        Self { rule: rule.name, by: rule.by.clone(), algorithm, holds, is_fallback: storage.shares(rule.source.local) }
    }

    /// That of the table of failures beside this table of buckets.
    pub(super) fn of_failures(&self) -> Self {
        let plan = if let Holds::Plan(plan) = &self.holds { Some(plan.clone()) } else { None };
        Self { holds: Holds::Failures(plan), ..self.clone() }
    }

    pub(super) fn of_shares(rule: &ValidRule<'_>, storage: &Storage) -> Self {
        Self { holds: Holds::Shares, ..Self::of(rule, rule.plans.first(), storage) }
    }

    pub(super) fn of_permits() -> Self {
        let rule = Name::new("policy").expect("it is a valid name");
        Self { rule, by: Vec::new(), algorithm: Algorithm::TokenBucket, holds: Holds::Permits, is_fallback: false }
    }
}

impl<'a> Inheritance<'a> {
    /// The table for `purpose` that can go on under the limit of `plan`, or of the lockouts.
    pub(super) fn table(
        &self,
        purpose: &Purpose,
        rule: &ValidRule<'_>,
        plan: Option<&ValidLimit<'_>>,
    ) -> Option<&'a Table> {
        let suits =
            |table: &Table| plan.is_none_or(|plan| try_limits(rule, plan, table.settings, table.first_quota).is_ok());
        self.earlier.iter().find(|table| *table.purpose == *purpose && suits(table))
    }

    /// The table in which a fair rule can go on counting its clients.
    pub(super) fn shares(&self, rule: &ValidRule<'_>, storage: &Storage) -> Option<&'a Table> {
        let ((_, quota), purpose) = (rule.shares()?, Purpose::of_shares(rule, storage));
        self.earlier.iter().find(|table| *table.purpose == purpose && table.quota == quota)
    }

    /// The bytes of the tables that `rule` needs beyond those that it takes over.
    pub(super) fn further_memory(&self, rule: &ValidRule<'_>, storage: &Storage) -> usize {
        let needs = rule.plans.iter().map(|plan| (Some(plan), plan.memory)).chain([(None, rule.lockout_memory)]);
        let is_large_enough = |table: &Table| rule.table.max_keys.is_none_or(|asked| asked <= table.limiter.max_keys());
        let has = |plan| self.table(&Purpose::of(rule, plan, storage), rule, plan).is_some_and(is_large_enough);
        let new = needs.filter(|&(plan, bytes)| bytes > 0 && !has(plan));
        let fits = |table: &Table| rule.source.max_keys.is_none_or(|asked| asked <= table.limiter.max_keys());
        let shares = if self.shares(rule, storage).is_some_and(fits) { 0 } else { rule.share_memory };
        new.fold(shares, |sum, (_, bytes)| sum.saturating_add(bytes))
    }

    /// What has become of the rule, which is now `new`.
    pub(super) fn change(&self, new: &ActiveRule, wanted: &ValidRule<'_>) -> Change {
        let is_other = |table: &&Table| self.old.is_none_or(|old| old.tables().all(|had| had.id != table.id));
        let finds_usage =
            || new.tables().filter(is_other).any(|table| !table.is_new && table.limiter.keys_in_debt() > 0);
        let Some(old) = self.old else { return if finds_usage() { Change::Restored } else { Change::Added } };
        let (mut reasons, mut change) = (Vec::new(), Change::Kept);
        for plan in &new.plans {
            let Some(before) = old.place_of(plan.name.as_bytes()).map(|place| &old.plans[place]) else { continue };
            let (was, is) = (&before.table.purpose, &plan.table.purpose);
            let why = match () {
                _ if was.by != is.by => "its `by` changed".into(),
                _ if was.is_fallback != is.is_fallback => "its `local` changed".into(),
                _ if was.algorithm != is.algorithm => {
                    format!("the algorithm changed from {} to {}", was.algorithm, is.algorithm)
                }
                _ if !is.is_fallback
                    && before.table.id != plan.table.id
                    && !before.table.carries_to(&plan.limit.quota) =>
                {
                    format!("{} needs another table, and has a shorter period", plan.limit.quota)
                }
                _ => {
                    let settings = plan.table.settings;
                    match settings.max_keys {
                        _ if is.is_fallback
                            && refills_later(&plan.limit.quota, &before.limit.quota, old.adjustable) =>
                        {
                            change = Change::KeptUntilExpiry;
                        }
                        Some(asked) if change != Change::KeptUntilExpiry && asked != plan.table.limiter.max_keys() => {
                            change = Change::KeptOldSize
                        }
                        _ if settings != wanted.table && change == Change::Kept => change = Change::KeptOldTable,
                        _ => {}
                    }
                    continue;
                }
            };
            if !reasons.contains(&why) {
                reasons.push(if plan.name.is_empty() { why } else { format!("for the plan {:?}, {why}", plan.name) });
            }
        }
        match reasons.is_empty() {
            true => change,
            false if finds_usage() => Change::Restored,
            false => Change::Fresh(reasons.join(", and ")),
        }
    }
}

/// Whether what a key has used under `old` takes longer to drain under `new`.
fn refills_later(new: &Quota, old: &Quota, adjustable: bool) -> bool {
    let [new_period, old_period] = [new, old].map(|quota| quota.period().as_nanos());
    match new.algorithm() {
        // An adjustable bucket keeps the time that it owes, whatever the rate.
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            !adjustable && u128::from(new.count()) * old_period < u128::from(old.count()) * new_period
        }
        _ => new_period > old_period,
    }
}

/// Whether a table that was built with `settings` and `first_quota` can go on under the limit of
/// `plan`, and if it is adjustable under all of the rule's limits. A tiny twin of the table is
/// tried, since the reload may yet fail.
pub(super) fn try_limits(
    rule: &ValidRule<'_>,
    plan: &ValidLimit<'_>,
    settings: TableSettings,
    first_quota: Quota,
) -> Result<(), crate::Error> {
    let twin =
        TableSettings { max_keys: Some(1), ..settings }.builder(first_quota).clock(ManualClock::new()).build()?;
    twin.set_quota(plan.local_quota)?;
    let others = rule.plans.iter().chain(&rule.overrides).take_while(|_| settings.adjustable);
    { others }.try_for_each(|limit| twin.key_limit(&limit.local_quota).map(drop))
}
