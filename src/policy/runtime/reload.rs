//! Builds the tables of a policy, taking over those of its last version that still serve.

use std::collections::HashMap;
use std::fmt;

use super::select::{ActiveRule, Bucket, Overflows, Rules};
use crate::policy::config::{Config, Size, ValidConfig, ValidRule, ensure_room};
use crate::policy::counts::Tally;
use crate::policy::error::Error;
use crate::policy::matching::{By, Pattern, Text};
use crate::policy::verdict::Name;
use crate::{Clock, ManualClock, Quota};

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
    /// As `Kept`, but a new `max_keys` or `when_full` is not in force: a table keeps those
    /// that it was built with. Rename the rule or restart to apply them.
    KeptOldTable,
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
                "keeps its state, and with it the old max_keys and when_full \
                 (rename the rule or restart to apply the new ones)",
            ),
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

/// Gives the quota that a local table enforces in place of a limit that is kept elsewhere.
pub(crate) type LocalQuota = Box<dyn Fn(&Quota) -> Result<Quota, crate::Error> + Send + Sync>;

/// What every version of a policy builds its tables with.
pub(crate) struct Tables {
    pub(crate) clock: Clock,
    /// Only where limits are kept elsewhere.
    pub(crate) local_quota: Option<LocalQuota>,
}

/// Which tables of its old version a rule takes over.
struct Inheritance<'a> {
    old: Option<&'a ActiveRule>,
    /// For each new bucket, the place of the old one that it continues.
    buckets: Vec<Option<usize>>,
    change: Change,
}

/// Builds the version of a policy that follows `old`. If it fails, `old` is as it was.
pub(crate) fn build(config: &Config, tables: &Tables, old: Option<&Rules>) -> Result<(Rules, Reload), Error> {
    let ValidConfig { client, exempt, routes, needs_path, rules: mut wanted } = ValidConfig::new(config)?;
    if let Some(local_quota) = &tables.local_quota {
        for rule in wanted.iter_mut().filter(|rule| !rule.source.local) {
            for bucket in &mut rule.buckets {
                bucket.local_quota = local_quota(&bucket.quota).map_err(|why| blame(&rule.name, &why))?;
            }
        }
    }
    let old_rules = old.map_or(&[][..], |old| &old.rules);
    let mut unclaimed: HashMap<_, _> = old_rules.iter().map(|rule| (rule.name.as_str(), rule)).collect();
    let heirs: Vec<_> = wanted.iter().map(|rule| inherit(rule, unclaimed.remove(rule.name.as_str()), tables)).collect();
    ensure_room(wanted.iter().zip(&heirs).map(|(rule, heir)| {
        let new = rule.buckets.iter().zip(&heir.buckets).filter(|(_, old)| old.is_none());
        (rule, new.fold(0, |sum: usize, (bucket, _)| sum.saturating_add(bucket.memory)))
    }))?;

    let mut rules = Vec::with_capacity(wanted.len());
    for (index, (rule, heir)) in wanted.iter().zip(&heirs).enumerate() {
        rules.push(activate(rule, heir, index, &tables.clock)?);
    }
    // Only now that nothing can fail is a table that the old version shares given its new quota.
    for (bucket, new) in rules.iter().zip(&wanted).flat_map(|(rule, new)| rule.buckets.iter().zip(&new.buckets)) {
        let changed = bucket.limiter.set_quota(new.local_quota);
        debug_assert!(changed.is_ok(), "`inherit` has tried the quota: {changed:?}");
    }

    let stayed = rules.iter().zip(heirs).map(|(rule, heir)| (rule, heir.change));
    let removed = old_rules.iter().filter(|rule| unclaimed.contains_key(rule.name.as_str()));
    let changes = stayed.chain(removed.map(|rule| (rule, Change::Removed)));
    let report = Reload { rules: changes.map(|(rule, change)| (rule.name.as_str().into(), change)).collect() };
    let rules = Rules {
        needs_address: !exempt.networks.is_empty() || rules.iter().any(|rule| rule.by.contains(&By::Ip)),
        everywhere: (0..rules.len()).filter(|&i| rules[i].endpoints.is_empty()).collect(),
        unmatched: old.map_or_else(Tally::new, |old| old.unmatched.clone()),
        seed: old.map_or_else(ahash::RandomState::new, |old| old.seed.clone()),
        client,
        exempt,
        routes,
        needs_path,
        rules,
    };
    Ok((rules, report))
}

fn blame(rule: &Name, why: &crate::Error) -> Error {
    Error::new(format!("rule {rule:?}: {why}"))
}

fn inherit<'a>(rule: &ValidRule<'_>, old: Option<&'a ActiveRule>, tables: &Tables) -> Inheritance<'a> {
    let mut heir = Inheritance { old, buckets: vec![None; rule.buckets.len()], change: Change::Kept };
    let Some(old) = old else {
        return Inheritance { change: Change::Added, ..heir };
    };
    if old.by != rule.by {
        return Inheritance { change: Change::Fresh("its `by` changed".into()), ..heir };
    }
    if tables.local_quota.is_some() && old.local != rule.source.local {
        return Inheritance { change: Change::Fresh("its `local` changed".into()), ..heir };
    }
    let mut reasons = Vec::new();
    for (new, kept) in rule.buckets.iter().zip(&mut heir.buckets) {
        let Some(place) = old.place_of(new.plan.unwrap_or_default().as_bytes()) else { continue };
        let bucket = &old.buckets[place];
        // Redis keeps a shared rule's buckets under any new limit, whatever becomes of its table here.
        let survives = tables.local_quota.is_some() && !old.local && bucket.quota.algorithm() == new.quota.algorithm();
        match (misfit(bucket, new.local_quota), new.plan) {
            (Some(_), _) if survives => {}
            (Some(why), None) => reasons.push(why),
            (Some(why), Some(plan)) => reasons.push(format!("for the plan {plan:?}, {why}")),
            (None, _) => {
                *kept = Some(place);
                if bucket.size != rule.size {
                    heir.change = Change::KeptOldTable;
                }
            }
        }
    }
    if !reasons.is_empty() {
        heir.change = Change::Fresh(reasons.join(", and "));
    }
    heir
}

/// Why `old` cannot go on under `quota`.
fn misfit(old: &Bucket, quota: Quota) -> Option<String> {
    let (was, is) = (old.quota.algorithm(), quota.algorithm());
    if was != is {
        return Some(format!("the algorithm changed from {was} to {is}"));
    }
    // Tried on a tiny twin, since the reload may yet fail.
    let twin = Size { max_keys: 1, ..old.size }.builder(old.first_quota).clock(ManualClock::new()).build();
    twin.and_then(|twin| twin.set_quota(quota)).err().map(|why| why.to_string())
}

fn activate(rule: &ValidRule<'_>, heir: &Inheritance<'_>, index: usize, clock: &Clock) -> Result<ActiveRule, Error> {
    let mut old: Vec<_> = heir.old.iter().flat_map(|old| &old.buckets).map(Some).collect();
    let mut buckets = Vec::with_capacity(rule.buckets.len());
    for (new, kept) in rule.buckets.iter().zip(&heir.buckets) {
        let (first_quota, size, limiter) = match kept.and_then(|place| old[place].take()) {
            Some(old) => (old.first_quota, old.size, old.limiter.clone()),
            None => {
                let built = rule.size.builder(new.local_quota).clock(clock.clone()).build();
                (new.local_quota, rule.size, built.map_err(|why| blame(&rule.name, &why))?)
            }
        };
        buckets.push(Bucket { plan: new.plan.map(Into::into), quota: new.quota, first_quota, size, limiter });
    }
    let past = heir.old.map_or_else(Overflows::default, |old| old.past);
    Ok(ActiveRule {
        name: rule.name,
        index,
        by: rule.by.clone(),
        buckets,
        cost: rule.source.cost,
        shadow: rule.source.shadow,
        local: rule.source.local,
        lease: rule.source.lease,
        methods: rule.methods.iter().map(|method| Text::new(method.as_bytes().into())).collect(),
        endpoints: rule.patterns.iter().map(Pattern::identity).collect(),
        tally: heir.old.map_or_else(Tally::new, |old| old.tally.clone()),
        past: old.into_iter().flatten().fold(past, Overflows::plus),
    })
}
