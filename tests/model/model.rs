//! The model's state, and which of it a request touches. It is written from the manual, shares no code with the
//! library, and is one thread with no caches.

use std::collections::{BTreeMap, BTreeSet};

use weirgate::policy::ErrorKind;

use super::bans::Client;
use super::carry::{Change, Event, History};
use super::ledger::{Ledger, Mark, Meter};
use super::leeway::Choices;
use super::script::*;
use super::settling::Admission;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Memory,
    Files,
    Redis,
}

/// What is wrong with a call. The error may name any of it.
pub type Mistakes = Vec<ErrorKind>;

/// Whose usage or lockout something is. A rule keeps both for as long as this stays.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub rule: Name,
    pub by: &'static [Name],
    /// For a `local` rule beside Redis.
    pub server: Option<usize>,
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BucketId {
    pub owner: Owner,
    pub kind: Kind,
    /// `None` in an adjustable rule. The rule's own limit has the empty name.
    pub plan: Option<Name>,
    /// Whether it counts the settled failures that start a lockout, and not the attempts.
    pub of_failures: bool,
}

impl BucketId {
    pub fn for_all_plans(&self) -> Self {
        Self { plan: None, ..self.clone() }
    }

    /// Whether it counts the same for the same key, under any plan.
    pub fn is_beside(&self, other: &Self) -> bool {
        (&self.owner, self.kind, self.of_failures) == (&other.owner, other.kind, other.of_failures)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub ledger: Ledger,
    /// The ledger as Redis has stored it.
    pub written: Ledger,
}

/// The denials from Redis that a server may hold for a key.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Cached {
    /// That of the latest.
    pub time: u64,
    pub has_lockout: bool,
    /// Whether another server has given the key something back since.
    pub is_outdated: bool,
}

/// One rule's part in a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub rule: Rule,
    pub id: BucketId,
    pub meter: Meter,
    pub cost: u64,
}

#[derive(Clone, PartialEq)]
pub struct Model {
    pub store: Store,
    pub policy: Policy,
    pub now: u64,
    pub buckets: BTreeMap<BucketId, Bucket>,
    /// Under the id of the bucket for all plans.
    pub histories: BTreeMap<BucketId, History>,
    /// Whether each rule has been adjustable, plain or both.
    pub shapes: BTreeSet<(Name, bool)>,
    /// Every reset with its time, oldest first.
    pub resets: Vec<(BucketId, u64)>,
    /// When each lockout ends.
    pub lockouts: BTreeMap<Owner, u64>,
    /// When each ban ends.
    pub bans: BTreeMap<Client, u64>,
    /// When each pause ends, by rule and key.
    pub pauses: BTreeMap<(Name, String), u64>,
    pub admissions: Vec<Admission>,
    /// By key and server.
    pub denials: BTreeMap<(Owner, usize), Cached>,
    /// By rule and counter.
    pub counts: BTreeMap<(Name, Name), u64>,
    pub choices: Choices,
}

impl Model {
    pub fn new(store: Store, policy: Policy) -> Self {
        let (buckets, histories, shapes, resets, lockouts, bans, pauses, admissions, denials, counts, choices) =
            Default::default();
        let now = START;
        Self {
            store,
            policy,
            now,
            buckets,
            histories,
            shapes,
            resets,
            lockouts,
            bans,
            pauses,
            admissions,
            denials,
            counts,
            choices,
        }
    }

    pub fn count(&mut self, rule: Name, counter: Name) {
        *self.counts.entry((rule, counter)).or_default() += 1;
    }

    pub fn wait(&mut self, nanos: u64) {
        self.now += nanos;
        self.lockouts.retain(|_, end| *end > self.now);
        self.bans.retain(|_, end| *end > self.now);
        self.pauses.retain(|_, end| *end > self.now);
        self.denials.retain(|_, cached| cached.time + SECOND > self.now);
    }

    pub fn is_in_redis(&self, owner: &Owner) -> bool {
        self.store == Store::Redis && owner.server.is_none()
    }

    /// Refuses a request that names what the policy does not have, or a rule whose key it `lacks`.
    pub fn validate(
        &self,
        request: &Request,
        used: &[(Name, u64)],
        lacks: impl Fn(&Rule) -> bool,
    ) -> Result<(), Mistakes> {
        let rule = |name| self.policy.rule(name);
        let is_unit = |(unit, _): &(Name, u64)| self.policy.rules.iter().any(|rule| rule.unit == Some(unit));
        let is_refused = |(name, limit): &(Name, Limit)| rule(name).is_some_and(|it| it.reading(*limit).is_none());
        let mut names = request.rules.iter().chain(request.limits.iter().map(|(name, _)| name));
        let mistakes = [
            (names.any(|name| rule(name).is_none()), ErrorKind::UnknownRule),
            (!request.costs.iter().chain(used).all(is_unit), ErrorKind::UnknownUnit),
            (request.limits.iter().any(is_refused), ErrorKind::BadLimit),
            (request.rules.iter().filter_map(|name| rule(name)).any(lacks), ErrorKind::MissingKey),
        ];
        let made = Vec::from_iter(mistakes.into_iter().filter_map(|(is_made, kind)| is_made.then_some(kind)));
        if made.is_empty() { Ok(()) } else { Err(made) }
    }

    /// The claims of the rules that apply, exemptions aside.
    pub fn claims(&mut self, request: &Request, used: &[(Name, u64)], server: usize) -> Result<Vec<Claim>, Mistakes> {
        let lacks = |rule: &Rule| request.path.is_empty() || (request.method.is_empty() && !rule.methods.is_empty());
        self.validate(request, used, |rule| rule.by == ["endpoint"] && lacks(rule))?;
        let policy = self.policy.clone();
        Ok(policy.applying(request).into_iter().map(|(rule, key)| self.claim(rule, key, request, server)).collect())
    }

    pub fn claim(&mut self, rule: &Rule, key: String, request: &Request, server: usize) -> Claim {
        let plan = named(&rule.plans, request.plan);
        let given = named(&request.limits, rule.name).and_then(|limit| rule.reading(limit));
        let limit = given.or(named(&rule.overrides, request.user)).or(plan).unwrap_or(rule.limit);
        let meter = Meter { limit, adjustable: rule.is_adjustable() };
        let server = (self.store == Store::Redis && rule.local).then_some(server);
        let id = BucketId {
            owner: Owner { rule: rule.name, by: rule.by, server, key },
            kind: rule.algorithm(),
            plan: (!meter.adjustable).then_some(if plan.is_some() { request.plan } else { "" }),
            of_failures: false,
        };
        let cost = match rule.unit {
            _ if rule.limit.kind == Kind::Concurrent => 1,
            Some(unit) => rule.cost * named(&request.costs, unit).unwrap_or(0),
            None => rule.cost * request.cost,
        };
        Claim { rule: rule.clone(), id, meter, cost }
    }

    pub fn history(&mut self, id: &BucketId) -> &mut History {
        self.histories.entry(id.for_all_plans()).or_default()
    }

    /// Adds to a key's history, and tells at which place.
    fn record(&mut self, Claim { id, meter, rule, .. }: &Claim, change: Change) -> usize {
        let (now, is_in_redis) = (self.now, self.is_in_redis(&id.owner));
        // `redis-internals.md`: while a rule has a marker of its other shape, "a check charges both".
        let is_mirrored = is_in_redis && self.shapes.contains(&(rule.name, id.plan.is_some()));
        let history = self.history(id);
        let has_moved =
            history.has_moved || history.events.last().is_some_and(|it| it.plan.is_none() != id.plan.is_none());
        // On a manual clock Redis keeps a key that has refilled, and a slower limit can find it in debt again.
        let is_kept = |it: &Event| is_in_redis && matches!(it.change, Change::Charge(1..)) && now < it.time + DAY;
        let starts_anew = has_moved && !history.events.iter().any(is_kept) && history.has_refilled(now);
        if starts_anew {
            (history.first, history.limits) = (history.events.len(), Vec::new());
        }
        history.has_moved = is_mirrored || (has_moved && !starts_anew);
        history.limits.extend(Some(meter.limit).filter(|limit| history.limits.last() != Some(limit)));
        let event = Event { time: now, plan: id.plan, limit: meter.limit, has_plans: !rule.plans.is_empty(), change };
        history
            .events
            .extend((starts_anew || change != Change::Look || history.events.last() != Some(&event)).then_some(event));
        let place = history.events.len() - 1;
        self.buckets.retain(|other, _| !(starts_anew && other.is_beside(id)));
        place
    }

    /// Makes a change to a key. `mark` is that of the charge that a refund is for.
    pub fn apply(&mut self, claim: &Claim, change: Change, mark: Option<Mark>) -> (Mark, usize) {
        let (place, is_in_redis) = (self.record(claim, change), self.is_in_redis(&claim.id.owner));
        let new = || Bucket { ledger: Ledger::new(claim.meter), written: Ledger::new(claim.meter) };
        let Bucket { ledger, written } = self.buckets.entry(claim.id.clone()).or_insert_with(new);
        *ledger = ledger.at(self.now);
        ledger.meter = claim.meter;
        let (is_empty, mut left) = (ledger.is_empty(), Mark::default());
        match change {
            Change::Look => {}
            Change::Charge(units) => left = ledger.charge(units),
            Change::Refund(units, _) => {
                ledger.refund(units, mark.map(|it| if is_in_redis { ledger.remarked(it) } else { it }))
            }
            Change::Clear => ledger.clear(),
        }
        if matches!(change, Change::Charge(1..) | Change::Clear)
            || matches!(change, Change::Refund(1.., _) if !is_empty)
        {
            *written = ledger.rewound();
        }
        (left, place)
    }

    /// The least and the most that a key has used. They are the same unless an edit has moved its usage.
    pub fn look(&mut self, claim: &Claim) -> [Ledger; 2] {
        self.apply(claim, Change::Look, None);
        match self.history(&claim.id) {
            history if history.has_moved => history.bounds(claim.meter),
            _ => [(); 2].map(|()| self.buckets[&claim.id].ledger.clone()),
        }
    }
}

impl Rule {
    /// What a limit that comes with a request means under this rule, if the rule takes it.
    fn reading(&self, given: Limit) -> Option<Limit> {
        use Kind::*;
        let (own, is_bare) = (self.limit, given.capacity == given.count);
        let has_own_period = given.period == own.period;
        let limit = match (given.kind, own.kind) {
            (TokenBucket, TokenBucket) | (LeakyBucket, LeakyBucket) | (Month, Month) => Some(given),
            (Concurrent, Concurrent) => Some(Limit { period: own.period, ..given }),
            (LeakyBucket | Month | Concurrent, _) | (_, Month | Concurrent) => None,
            // The text of the others names no algorithm.
            (_, TokenBucket) => Some(Limit { kind: own.kind, ..given }),
            (_, LeakyBucket) => is_bare.then_some(Limit { kind: own.kind, capacity: given.count.min(1), ..given }),
            _ => (is_bare && has_own_period).then_some(Limit { kind: own.kind, ..given }),
        };
        limit.filter(|_| self.is_adjustable())
    }
}
