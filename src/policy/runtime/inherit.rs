//! Which tables of earlier versions a rule takes over, and what that means for its usage.

use std::collections::HashMap;

use super::change::Change;
use super::rules::ActiveRule;
use super::table::{Purpose, Table, TableFactory};
use crate::policy::config::{Contents, TableSettings, ValidRule, WantedTable};
use crate::policy::verdict::Name;
use crate::{Algorithm, ManualClock, Quota};

pub(super) struct Inheritance<'a> {
    pub(super) old: Option<&'a ActiveRule>,
    pub(super) earlier: &'a TablesByRule,
}

/// The tables of earlier versions by the name of their rule, with those that are in force first.
pub(super) type TablesByRule = HashMap<Name, Vec<Table>>;

impl Purpose {
    pub(super) fn of(rule: &ValidRule<'_>, table: &WantedTable, factory: &TableFactory) -> Self {
        if table.contents == Contents::Permits {
            return Self::of_permits();
        }
        let (algorithm, contents) = (table.quota.algorithm(), table.contents.clone());
        Self {
            rule: rule.name,
            by: rule.by.clone(),
            algorithm,
            contents,
            is_fallback: factory.shares(rule.source.local),
        }
    }

    pub(super) fn of_permits() -> Self {
        let (rule, contents) = (Name::new("policy").expect("it is a valid name"), Contents::Permits);
        Self { rule, by: Vec::new(), algorithm: Algorithm::TokenBucket, contents, is_fallback: false }
    }
}

impl<'a> Inheritance<'a> {
    /// The table for `purpose` that can go on as the `wanted` one.
    pub(super) fn table(&self, purpose: &Purpose, rule: &ValidRule<'_>, wanted: &WantedTable) -> Option<&'a Table> {
        let suits = |table: &Table| match wanted.contents {
            Contents::Shares => table.quota == wanted.quota,
            _ => try_limits(rule, wanted, table.settings, table.first_quota).is_ok(),
        };
        self.earlier.get(&purpose.rule)?.iter().find(|table| *table.purpose == *purpose && suits(table))
    }

    /// The bytes of the tables that `rule` needs beyond those that it takes over.
    pub(super) fn further_memory(&self, rule: &ValidRule<'_>, factory: &TableFactory) -> usize {
        let is_new = |wanted: &&WantedTable| {
            let kept = self.table(&Purpose::of(rule, wanted, factory), rule, wanted);
            kept.is_none_or(|kept| wanted.settings.max_keys > Some(kept.limiter.max_keys()))
        };
        rule.tables().iter().filter(is_new).map(WantedTable::memory).fold(0, usize::saturating_add)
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

/// Whether a table that was built with `settings` and `first_quota` can go on under the `wanted`
/// limit, and if it is adjustable under all of the rule's limits. A tiny twin of the table is
/// tried, since the reload may yet fail.
pub(super) fn try_limits(
    rule: &ValidRule<'_>,
    wanted: &WantedTable,
    settings: TableSettings,
    first_quota: Quota,
) -> Result<(), crate::Error> {
    if !matches!(wanted.contents, Contents::Counts(_) | Contents::Failures(_)) {
        return Ok(());
    }
    let twin =
        TableSettings { max_keys: Some(1), ..settings }.builder(first_quota).clock(ManualClock::new()).build()?;
    twin.set_quota(wanted.quota)?;
    let others = rule.plans.iter().chain(&rule.overrides).take_while(|_| settings.adjustable);
    { others }.try_for_each(|limit| twin.key_limit(&limit.local_quota).map(drop))
}
