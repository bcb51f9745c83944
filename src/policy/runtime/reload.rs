//! Builds the tables of a policy, taking over those of its last version that still serve.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::rules::{ActiveRule, Limit, Lockout, Needs, Plan, Rules};
use super::table::{Purpose, Shortages, Storage, Table, Tables};
use crate::algorithm::KeyLimit;
use crate::policy::config::{Config, TableSettings, ValidConfig, ValidLimit, ValidRule, ensure_room};
use crate::policy::counts::Tally;
use crate::policy::error::{Error, ErrorKind};
use crate::policy::matching::{By, Clients, KeyParts, Pattern};
use crate::policy::verdict::Name;
use crate::{Algorithm, ManualClock, Quota};

/// What [`Policy::reload`](crate::policy::Policy::reload) did. It displays as one line for a log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reload {
    /// Each rule's name and fate: the new policy's rules in order, then those removed.
    pub rules: Vec<(String, Change)>,
}

/// What a reload did to one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Every key keeps what it has used, under the new limit. The buckets of a new plan start full.
    Kept,
    /// As `Kept`, but a new `max_keys`, `when_full` or log budget is not in force: a table keeps those
    /// that it was built with. Rename the rule or restart to apply them.
    KeptOldTable,
    /// As `Kept`, but a new `max_keys` is not in force: a file keeps its size. Rename the rule to apply it.
    KeptOldSize,
    /// As `Kept`, for a rule in Redis whose new limit takes longer to refill. A key's expiry there is
    /// put off by its next check. One that has no check before the old limit would have refilled it
    /// starts full.
    KeptUntilExpiry,
    /// The rule's buckets, or those of one of its plans, are full again, for the reason given.
    Fresh(String),
    /// The rule is new.
    Added,
    /// The rule is gone, with its buckets and counters.
    Removed,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kept => f.write_str("keeps its state"),
            Self::KeptOldTable => f.write_str(
                "keeps its state, and with it the old max_keys and when_full, and any log budget \
                 (rename the rule or restart to apply the new ones)",
            ),
            Self::KeptUntilExpiry => f.write_str(
                "keeps its state, but Redis forgets a key that stays idle until the old limit would have refilled it",
            ),
            Self::KeptOldSize => {
                f.write_str("keeps its state, and with it the old max_keys (rename the rule to apply the new one)")
            }
            Self::Fresh(why) => write!(f, "starts fresh: {why}"),
            Self::Added => f.write_str("is new"),
            Self::Removed => f.write_str("is removed"),
        }
    }
}

impl fmt::Display for Reload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_kept = |(_, change): &&(_, Change)| *change == Change::Kept;
        match self.rules.iter().filter(is_kept).count() {
            1 => f.write_str("1 rule is kept with its state")?,
            kept => write!(f, "{kept} rules are kept with their state")?,
        }
        let mut others = self.rules.iter().filter(|rule| !is_kept(rule));
        others.try_for_each(|(name, change)| write!(f, "; rule \"{name}\" {change}"))
    }
}

/// Which tables of its old version a rule takes over.
struct Inheritance<'a> {
    old: Option<&'a ActiveRule>,
    /// For each new plan, the table that it continues.
    tables: Vec<Option<&'a Table>>,
    lockouts: Option<&'a Table>,
    change: Change,
}

/// Builds the version of a policy that follows `old`. If it fails, `old` is as it was.
pub(crate) fn build(config: &Config, storage: &Arc<Storage>, old: Option<&Rules>) -> Result<(Rules, Reload), Error> {
    let ValidConfig { scope, rules: mut wanted } = ValidConfig::new(config)?;
    for rule in &mut wanted {
        for limit in rule.plans.iter_mut().chain(&mut rule.overrides) {
            let local_quota = storage.local_quota(&limit.quota, rule.source.local);
            limit.local_quota = local_quota.map_err(|why| blame(&rule.name, &why))?;
        }
        if rule.table.adjustable && storage.shares(rule.source.local) {
            let first_quota = rule.plans[0].local_quota;
            try_limits(rule, &rule.plans[0], rule.table, first_quota).map_err(|why| blame(&rule.name, &why))?;
        }
    }
    let old_rules = old.map_or(&[][..], |old| &old.rules);
    let mut unclaimed: HashMap<_, _> = old_rules.iter().map(|rule| (rule.name.as_str(), rule)).collect();
    let heirs: Vec<_> =
        wanted.iter().map(|rule| inherit(rule, unclaimed.remove(rule.name.as_str()), storage)).collect();
    // A file may exist already, so each is measured when it is created.
    ensure_room(wanted.iter().zip(&heirs).filter(|_| !storage.is_directory()).map(|(rule, heir)| {
        let new = rule.plans.iter().zip(&heir.tables).filter(|(_, old)| old.is_none());
        let lockouts = if heir.lockouts.is_none() { rule.lockout_memory } else { 0 };
        (rule, new.fold(lockouts, |sum: usize, (plan, _)| sum.saturating_add(plan.memory)))
    }))?;

    let tables = storage.tables().map_err(|why| error_of(&why, why.to_string()))?;
    let mut rules = Vec::with_capacity(wanted.len());
    for (index, (rule, heir)) in wanted.iter().zip(&heirs).enumerate() {
        rules.push(activate(rule, heir, index, &tables).map_err(|why| blame(&rule.name, &why))?);
    }
    // Only now is a table that the old version shares given its new quota. This can fail only for a file, to
    // which the old version then gives its own quota back.
    for (rule, wanted) in rules.iter_mut().zip(&wanted) {
        apply_limits(rule, wanted).map_err(|why| blame(&rule.name, &why))?;
    }

    let stayed = rules.iter().zip(heirs).map(|(rule, heir)| (rule, outcome(rule, heir)));
    let removed = old_rules.iter().filter(|rule| unclaimed.contains_key(rule.name.as_str()));
    let changes = stayed.chain(removed.map(|rule| (rule, Change::Removed)));
    let report = Reload { rules: changes.map(|(rule, change)| (rule.name.as_str().into(), change)).collect() };

    let any = |test: fn(&ActiveRule) -> bool| rules.iter().any(test);
    let has_networks = |clients: &Option<Clients>| clients.as_ref().is_some_and(|clients| !clients.networks.is_empty());
    let rules = Rules {
        everywhere: (0..rules.len()).filter(|&i| rules[i].endpoints.is_empty()).collect(),
        by_name: rules.iter().map(|rule| (rule.name.as_str().into(), rule.index)).collect(),
        units: rules.iter().filter_map(|rule| rule.unit.clone()).collect(),
        all_plain: !any(|rule| !rule.is_plain()),
        has_queue: any(|rule| rule.plans.iter().any(|plan| plan.limit.quota.algorithm() == Algorithm::LeakyBucket)),
        needs: Needs {
            address_for_lists: has_networks(&scope.deny) || has_networks(&scope.exempt),
            address_for_rules: any(ActiveRule::needs_address),
            path: any(|rule| !rule.endpoints.is_empty() || rule.by.contains(&By::Endpoint)),
            method: any(|rule| !rule.methods.is_empty()),
            settling: any(ActiveRule::needs_settling),
            shadow_names: any(|rule| rule.shadow),
        },
        unmatched: old.map_or_else(Tally::new, |old| old.unmatched.clone()),
        seed: storage.seed.clone(),
        #[cfg(feature = "file")]
        size_warnings: rules.iter().zip(&wanted).filter_map(|(rule, wanted)| size_warning(rule, wanted)).collect(),
        storage: Arc::clone(storage),
        scope,
        rules,
    };
    Ok((rules, report))
}

/// What became of `rule`. In a directory it may not have got the tables that it was to take over.
fn outcome(rule: &ActiveRule, heir: Inheritance<'_>) -> Change {
    let has_moved = rule.tables().zip(&heir.tables).any(|(table, kept)| kept.is_some_and(|kept| kept.id != table.id));
    match heir.change {
        Change::Kept | Change::KeptOldSize if has_moved => {
            Change::Fresh("its file was removed, or the processes that have this limit count in another".into())
        }
        change => change,
    }
}

fn blame(rule: &Name, why: &crate::Error) -> Error {
    error_of(why, format!("rule {rule:?}: {why}"))
}

/// An error of the kind that stands for that of `cause`.
pub(crate) fn error_of(cause: &crate::Error, message: String) -> Error {
    let kind = match cause.kind() {
        crate::ErrorKind::OutOfMemory => ErrorKind::Memory,
        crate::ErrorKind::Storage => ErrorKind::Io,
        _ => ErrorKind::Config,
    };
    kind.error(message)
}

#[cfg(feature = "file")]
fn size_warning(rule: &ActiveRule, wanted: &ValidRule<'_>) -> Option<String> {
    let asked = wanted.table.max_keys;
    let files = rule.all_tables().filter(|table| table.is_file);
    let size = files.map(|table| table.settings.max_keys).find(|size| *size != asked)?;
    let name = &rule.name;
    Some(format!("rule {name:?} keeps max_keys = {size} with its usage; to start afresh with {asked}, rename the rule"))
}

fn inherit<'a>(rule: &ValidRule<'_>, old: Option<&'a ActiveRule>, storage: &Storage) -> Inheritance<'a> {
    let mut heir = Inheritance { old, tables: vec![None; rule.plans.len()], lockouts: None, change: Change::Kept };
    let fresh = |heir, key| Inheritance { change: Change::Fresh(format!("its `{key}` changed")), ..heir };
    let Some(old) = old else {
        return Inheritance { change: Change::Added, ..heir };
    };
    if old.by != rule.by {
        return fresh(heir, "by");
    }
    let is_shared = storage.shares(old.local);
    if is_shared != storage.shares(rule.source.local) {
        return fresh(heir, "local");
    }
    // A lockout belongs to the key, so it outlasts any change of the limit.
    heir.lockouts = old.lockout.as_ref().filter(|_| rule.source.lockout.is_some()).map(|lockout| &lockout.table);
    if old.adjustable != rule.table.adjustable {
        return fresh(heir, "adjustable");
    }

    let (mut reasons, mut expires_early) = (Vec::new(), false);
    let with_tables = if old.adjustable { 1 } else { rule.plans.len() };
    for (new, kept) in rule.plans.iter().zip(&mut heir.tables).take(with_tables) {
        let Some(plan) = old.place_of(new.name.as_bytes()).map(|place| &old.plans[place]) else { continue };
        let (was, is) = (plan.limit.quota.algorithm(), new.quota.algorithm());
        expires_early |= is_shared && refills_later(&new.quota, &plan.limit.quota, old.adjustable);
        let why = match try_limits(rule, new, plan.table.settings, plan.table.first_quota) {
            _ if was != is => format!("the algorithm changed from {was} to {is}"),
            _ if old.adjustable && plan.table.is_file && plan.limit.quota.window() != new.quota.window() => {
                "its period changed, and adjustable windows in a file keep theirs".into()
            }
            // A shared store keeps the buckets under any new limit, whatever becomes of the table here.
            Err(_) if is_shared => continue,
            Err(why) => why.to_string(),
            Ok(()) => {
                *kept = Some(&plan.table);
                match plan.table.is_file {
                    true if plan.table.settings.max_keys != rule.table.max_keys => heir.change = Change::KeptOldSize,
                    false if plan.table.settings != rule.table => heir.change = Change::KeptOldTable,
                    _ => {}
                }
                continue;
            }
        };
        reasons.push(if new.name.is_empty() { why } else { format!("for the plan {:?}, {why}", new.name) });
    }
    if !reasons.is_empty() {
        heir.change = Change::Fresh(reasons.join(", and "));
    } else if expires_early {
        heir.change = Change::KeptUntilExpiry;
    }
    heir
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
fn try_limits(
    rule: &ValidRule<'_>,
    plan: &ValidLimit<'_>,
    settings: TableSettings,
    first_quota: Quota,
) -> Result<(), crate::Error> {
    let twin = TableSettings { max_keys: 1, ..settings }.builder(first_quota).clock(ManualClock::new()).build()?;
    twin.set_quota(plan.local_quota)?;
    let others = rule.plans.iter().chain(&rule.overrides).take_while(|_| settings.adjustable);
    { others }.try_for_each(|limit| twin.key_limit(&limit.local_quota).map(drop))
}

/// The rule with all of its tables. Its limits are not in force until [`apply_limits`].
fn activate(
    rule: &ValidRule<'_>,
    heir: &Inheritance<'_>,
    index: usize,
    tables: &Tables<'_>,
) -> Result<ActiveRule, crate::Error> {
    let (source, settings) = (rule.source, rule.table);
    let limit = |new: &ValidLimit<'_>| Limit { quota: new.quota, local: KeyLimit::NONE };
    let mut plans = Vec::<Plan>::with_capacity(rule.plans.len());
    for (new, kept) in rule.plans.iter().zip(&heir.tables) {
        let table = match plans.first().filter(|_| settings.adjustable) {
            Some(own) => own.table.clone(),
            None => {
                let (label, quota) = (&[rule.name.as_str(), new.name], new.local_quota);
                let purpose = Purpose { label, by: &rule.by, quota, adjustable: settings.adjustable };
                let suits = |first_quota| try_limits(rule, new, settings, first_quota).is_ok();
                tables.get(&purpose, *kept, settings, || settings.builder(new.local_quota), suits)?
            }
        };
        plans.push(Plan { name: new.name.into(), limit: limit(new), table });
    }
    let lockout = source.lockout.map(|duration| {
        let label = &[rule.name.as_str(), "", "lockouts"];
        let purpose = Purpose { label, by: &rule.by, quota: Quota::new(1, duration), adjustable: true };
        let table = tables.get(&purpose, heir.lockouts, settings, || settings.lockouts(duration), |_| true);
        table.map(|table| Lockout { duration, table })
    });
    let lockout = lockout.transpose()?;

    let mut past = Shortages::default();
    if let Some(old) = heir.old {
        let kept: HashSet<_> = plans.iter().map(|plan| plan.table.id).collect();
        past = old.tables().filter(|table| !kept.contains(&table.id)).fold(old.past, Shortages::plus_buckets);
        let dropped = old.lockout.iter().filter(|old| lockout.as_ref().is_none_or(|new| new.table.id != old.table.id));
        past = dropped.map(|lockout| &lockout.table).fold(past, Shortages::plus_lockouts);
    }
    Ok(ActiveRule {
        name: rule.name,
        index,
        by: rule.by.clone(),
        key_parts: KeyParts::new(&rule.by).on(&rule.methods),
        methods: rule.methods.clone(),
        networks: (!rule.networks.is_empty()).then(|| rule.networks.clone()),
        endpoints: rule.patterns.iter().map(Pattern::identity).collect(),
        plans,
        overrides: HashMap::default(),
        adjustable: settings.adjustable,
        cost: source.cost,
        unit: rule.unit.map(Into::into),
        count_status: source.count_status.clone().unwrap_or_default(),
        reset_status: source.reset_status.clone().unwrap_or_default(),
        lockout,
        shadow: source.shadow,
        local: source.local,
        lease: source.lease,
        on_outage: source.on_outage,
        tally: heir.old.map_or_else(Tally::new, |old| old.tally.clone()),
        past,
    })
}

/// Gives the rule's tables their quotas, which the old version of the policy sees too.
fn apply_limits(rule: &mut ActiveRule, wanted: &ValidRule<'_>) -> Result<(), crate::Error> {
    for (table, plan) in rule.tables().zip(&wanted.plans) {
        table.put_in_force(plan.local_quota)?;
    }
    if let Some(Lockout { duration, table }) = &rule.lockout {
        table.put_in_force(Quota::new(1, *duration))?;
    }
    if rule.adjustable {
        let limiter = rule.plans[0].table.limiter.clone();
        for (plan, new) in rule.plans.iter_mut().zip(&wanted.plans) {
            plan.limit.local = limiter.key_limit(&new.local_quota)?;
        }
        for user in &wanted.overrides {
            let limit = Limit { quota: user.quota, local: limiter.key_limit(&user.local_quota)? };
            rule.overrides.insert(user.name.as_bytes().into(), limit);
        }
    }
    Ok(())
}
