//! One version of a policy: its rules, with their tables and counters.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::carry::Relative;
use super::fair::Fair;
use super::retired::Retired;
use super::table::{Shortages, Table, TableFactory};
use crate::algorithm::KeyLimit;
use crate::policy::bans::Bans;
use crate::policy::config::{OnOutage, Scope};
use crate::policy::counts::Tally;
use crate::policy::matching::{By, KeyParts, Methods, Networks};
use crate::policy::permit::{FLAGS, fingerprint};
use crate::policy::verdict::{Name, Verdict};
use crate::stable_hash::StableHasher;
use crate::{Algorithm, Quota};

/// One version of a policy. A reload replaces it whole.
pub(crate) struct Rules {
    pub(crate) scope: Scope,
    pub(crate) bans: Arc<Bans>,
    pub(crate) rules: Vec<ActiveRule>,
    /// The places of the rules that have no patterns.
    pub(crate) everywhere: Vec<usize>,
    pub(crate) by_name: ahash::HashMap<Box<str>, usize>,
    pub(crate) units: ahash::HashSet<Box<str>>,
    /// The units as a permit holds them.
    pub(crate) unit_bits: u64,
    pub(crate) has_queue: bool,
    /// Whether a method or a path can matter.
    pub(crate) reads_head: bool,
    pub(crate) needs: Needs,
    /// Counts the requests to which no rule applied.
    pub(crate) unmatched: Tally,
    /// Outlives reloads, as the keys hashed with it do.
    pub(crate) seed: StableHasher,
    /// The record of permits, if a rule has to be settled.
    pub(crate) record: Option<Table>,
    /// Tables of earlier versions that may still hold usage.
    pub(crate) retired: Vec<Arc<Retired>>,
    #[cfg(feature = "file")]
    pub(crate) warnings: Vec<String>,
    /// The control file of the directory, if there is one.
    #[cfg(feature = "file")]
    pub(crate) control: Option<crate::Limiter<u64, StableHasher>>,
    pub(crate) factory: Arc<TableFactory>,
}

/// What the policy needs of its callers.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// For `[deny]` or `[exempt]`.
    pub(crate) address_for_lists: bool,
    pub(crate) address_for_rules: bool,
    pub(crate) path: bool,
    pub(crate) method: bool,
    pub(crate) settling: bool,
    pub(crate) shadows: bool,
}

pub(crate) struct ActiveRule {
    pub(crate) name: Name,
    /// Its place in [`Rules::rules`].
    pub(crate) index: usize,
    /// Stands for the name, `by` and `unit` in a permit.
    pub(crate) id: u64,
    pub(crate) by: Vec<By>,
    pub(crate) key_parts: KeyParts,
    pub(crate) methods: Methods,
    pub(crate) networks: Option<Networks>,
    /// What each pattern stands as in a key.
    pub(crate) endpoints: Vec<Box<[u8]>>,
    /// Sorted by name. The rule's own limit comes first, with the empty name.
    pub(crate) plans: Vec<Plan>,
    pub(crate) overrides: ahash::HashMap<Box<[u8]>, Limit>,
    pub(crate) adjustable: bool,
    pub(crate) cost: u64,
    pub(crate) unit: Option<Box<str>>,
    pub(crate) count_status: Vec<u16>,
    pub(crate) reset_status: Vec<u16>,
    pub(crate) lockout: Option<Lockout>,
    pub(crate) fair: Option<Box<Fair>>,
    /// The HTTP status of its denials.
    pub(crate) status: u16,
    pub(crate) shadow: bool,
    pub(crate) local: bool,
    /// Whether a shared store keeps it.
    pub(crate) is_shared: bool,
    /// Whether its requests have to be settled.
    pub(crate) settles: bool,
    /// Whether it is one enforced entry that only has to be charged: no lockout, ticket, delay or relative.
    /// A fair rule has its client's share besides.
    pub(crate) is_plain: bool,
    /// The bits of the methods for which it is only a count in a local table, and perhaps its client's share.
    pub(crate) simple_methods: u8,
    /// The same bits if the rule is also plain, and neither fair nor adjustable. Otherwise none.
    pub(crate) fixed_methods: u8,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) lease: bool,
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub(crate) on_outage: Option<OnOutage>,
    pub(crate) tally: Tally,
    /// The tables of earlier versions that may hold some of its usage.
    pub(crate) relatives: Vec<Relative>,
    /// What is known of the same in a shared store.
    #[cfg(feature = "redis")]
    pub(crate) shapes: Arc<super::shared::Shapes>,
    /// What was counted by the tables that reloads have dropped.
    pub(crate) past: Shortages,
}

pub(crate) struct Plan {
    pub(crate) name: Box<str>,
    pub(crate) limit: Limit,
    /// In an adjustable rule, all plans have the same one.
    pub(crate) table: Table,
    /// Its twin for settled failures, in a rule with both `count_status` and a lockout.
    pub(crate) failures: Option<Table>,
}

impl Plan {
    /// Stands for the name in a permit.
    pub(super) fn id(&self) -> u64 {
        fingerprint(self.name.bytes()) & !FLAGS
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) quota: Quota,
    /// What this process enforces: `quota`, or its share of that in an outage.
    pub(crate) local_quota: Quota,
    /// `local_quota` in the form that an adjustable table takes.
    pub(crate) local: KeyLimit,
}

pub(crate) struct Lockout {
    pub(crate) duration: Duration,
    pub(crate) table: Table,
}

impl Rules {
    /// Each table that this version counts in, once.
    pub(crate) fn all_tables(&self) -> impl Iterator<Item = &Table> + Clone {
        self.rules.iter().flat_map(ActiveRule::all_tables).chain(&self.record)
    }

    /// The same for all policies whose local tables have the same keys. It tells nothing of the seed.
    pub(super) fn origin(&self) -> u64 {
        self.seed.chain(self.seed.start(), b"origin")
    }

    /// The rule that decided `verdict`, which may come from another version of the policy.
    pub(crate) fn decider(&self, verdict: &Verdict) -> Option<&ActiveRule> {
        let same_place = self.rules.get(verdict.index).filter(|rule| rule.name == verdict.name);
        same_place.or_else(|| self.named(verdict.rule()?))
    }

    pub(crate) fn named(&self, name: &str) -> Option<&ActiveRule> {
        self.by_name.get(name).map(|&index| &self.rules[index])
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.rules.iter().map(|rule| (&rule.name, rule.quota()))).finish()
    }
}

impl ActiveRule {
    /// Works out which of a check's short cuts the rule can take, once it has its relatives.
    pub(super) fn choose_paths(&mut self) {
        let is_one_entry = !self.settles && self.lockout.is_none() && self.relatives.is_empty();
        self.is_plain = is_one_entry && !self.shadow && !self.has_queue();
        let is_simple = is_one_entry && !self.is_shared && self.networks.is_none();
        self.simple_methods = if is_simple { self.methods.plain } else { 0 };
        self.fixed_methods =
            if self.is_plain && !self.adjustable && self.fair.is_none() { self.simple_methods } else { 0 };
    }

    /// The rule's own limit.
    pub(crate) fn quota(&self) -> &Quota {
        &self.plans[0].limit.quota
    }

    /// The plan of this name, or else the rule's own limit.
    #[inline(always)]
    pub(crate) fn plan(&self, name: &[u8]) -> &Plan {
        match &self.plans[..] {
            [only] => only,
            _ => self.plan_among_many(name),
        }
    }

    #[inline(never)]
    fn plan_among_many(&self, name: &[u8]) -> &Plan {
        &self.plans[self.place_of(name).unwrap_or(0)]
    }

    pub(crate) fn place_of(&self, plan: &[u8]) -> Option<usize> {
        self.plans.binary_search_by(|known| known.name.as_bytes().cmp(plan)).ok()
    }

    /// Each table of buckets, once.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &Table> + Clone {
        self.plans.iter().take(if self.adjustable { 1 } else { usize::MAX }).map(|plan| &plan.table)
    }

    /// Each table of buckets, and those of the failures, the lockouts and the shares.
    pub(crate) fn all_tables(&self) -> impl Iterator<Item = &Table> + Clone {
        let failures = self.plans.iter().take(self.tables().count()).filter_map(|plan| plan.failures.as_ref());
        let shares = self.fair.iter().map(|fair| &fair.table);
        self.tables().chain(failures).chain(self.lockout.iter().map(|lockout| &lockout.table)).chain(shares)
    }

    /// Who shares each of its buckets; nothing unless it is fair.
    pub(crate) fn fair_by(&self) -> &[By] {
        self.fair.as_ref().map_or(&[], |fair| &fair.by)
    }

    /// Whether it tells buckets or their clients apart by `part`.
    pub(crate) fn reads(&self, part: &By) -> bool {
        self.by.contains(part) || self.fair_by().contains(part)
    }

    pub(crate) fn is_concurrent(&self) -> bool {
        self.quota().algorithm() == Algorithm::Concurrent
    }

    pub(super) fn has_queue(&self) -> bool {
        self.plans.iter().any(|plan| plan.limit.quota.algorithm() == Algorithm::LeakyBucket)
    }

    /// Whether it has to hear that a request has ended, or with which status.
    pub(crate) fn needs_ending(&self) -> bool {
        !self.count_status.is_empty() || !self.reset_status.is_empty() || self.is_concurrent()
    }

    pub(crate) fn needs_address(&self) -> bool {
        self.by.contains(&By::Ip) || self.networks.is_some()
    }
}
