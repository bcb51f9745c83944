//! What each verb does, from the manual. It shares no code with the library, and is one thread with no caches.

use std::collections::{BTreeMap, BTreeSet};

use weirgate::Reason;
use weirgate::policy::ErrorKind;

use super::ledger::{Ledger, Mark, Meter};
use super::script::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Memory,
    Files,
    Redis,
}

/// Where the manual allows more than one answer. A step that would meet such a case is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Open {
    /// Redis: a leased key is exact only while its requests have equal costs and are 200 ms apart.
    Lease,
    /// Redis: a change on another server may have outdated a cached lockout, or a shadow rule's cached denial.
    CachedDenial,
    /// Redis learns of a key's new rate only at that key's next check.
    RateChanged,
    /// Redis: a `local` rule's permit on another server, or a rule that has moved to or from Redis.
    Local,
    /// A window's period changed while the key had used some of it.
    PeriodChanged,
    /// A fixed window's count changed after the key was overdrawn.
    Overdraft,
    /// A limit of zero, and a key that has a debt under it or would get one.
    ZeroLimit,
    /// A permit whose rule has another key or algorithm by now, or that is repeated after its hour.
    OldPermit,
    /// A request with several mistakes, of which any may be named, or with a limit for its rule's former algorithm.
    Mistakes,
    /// A change of `adjustable`, in the cases that `edits.rs` names.
    Carry,
}

/// Why a verb has no answer to compare.
#[derive(Debug)]
pub enum Stop {
    Open(Open),
    Error(ErrorKind),
}

impl From<Open> for Stop {
    fn from(open: Open) -> Self {
        Self::Open(open)
    }
}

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

/// A calendar month is a fixed window.
pub fn algorithm(rule: &Rule) -> Kind {
    if rule.limit.kind == Kind::Month { Kind::FixedWindow } else { rule.limit.kind }
}

#[derive(Clone, Debug)]
pub struct Bucket {
    pub ledger: Ledger,
    /// What it refills by.
    pub meter: Meter,
    /// Whether it is a sum over plans that no check has met yet.
    pub is_unread_sum: bool,
    /// The time and cost of the latest check.
    pub checked: Option<(u64, u64)>,
}

impl BucketId {
    /// Whether it counts the same for the same key, under any plan.
    pub fn is_beside(&self, other: &Self) -> bool {
        (&self.owner, self.kind, self.of_failures) == (&other.owner, other.kind, other.of_failures)
    }
}

impl Bucket {
    pub fn new(ledger: Ledger, meter: Meter) -> Self {
        Self { ledger, meter, is_unread_sum: false, checked: None }
    }
}

/// The periods of a key's windows, or the times that a unit takes in its buckets.
type Rates = BTreeSet<(Kind, Option<u64>)>;

/// One rule's part in a request.
#[derive(Clone, Debug)]
struct Claim {
    rule: Rule,
    id: BucketId,
    meter: Meter,
    cost: u64,
}

/// One rule's part in a permit.
#[derive(Clone)]
struct Charge {
    claim: Claim,
    mark: Mark,
    /// Whether the policy lacked the rule when the permit was settled.
    was_skipped: bool,
}

/// A check that gave a permit.
#[derive(Clone)]
pub struct Admission {
    request: Request,
    time: u64,
    charges: Vec<Charge>,
    is_settled: bool,
    /// How many resets there had been.
    resets: usize,
    pub outlived_its_server: bool,
    /// The units that the policy had.
    units: Vec<Name>,
}

/// One rule's answer. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    pub denial: Option<Reason>,
    /// The delay of an admission, or the retry time of a denial.
    pub wait: Option<u64>,
    pub remaining: u64,
    pub overdrawn: u64,
    pub reset_after: u64,
}

#[derive(Clone, Debug)]
pub struct Ruling {
    pub name: Name,
    pub limit: Limit,
    pub cost: u64,
    pub shadow: bool,
    pub has_lockout: bool,
    pub answer: Answer,
    /// How many further requests like this one there is room for.
    pub room: u64,
    /// Whether it is a `local` rule beside Redis, whose denial is given without asking Redis.
    pub spares_redis: bool,
    /// Whether this server may hold a denial from Redis in its cache.
    pub may_be_cached: bool,
    /// Whether another server has changed the key since that denial.
    pub may_be_outdated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Expected {
    pub blocked: bool,
    pub exempt: bool,
    pub skipped_rules: bool,
    pub has_permit: bool,
    pub rules: Vec<Ruling>,
}

impl Expected {
    pub fn answers(&self) -> String {
        self.rules.iter().map(|rule| format!("\n   {}: {:?}", rule.name, rule.answer)).collect()
    }

    pub fn is_allowed(&self) -> bool {
        !self.blocked && self.rules.iter().all(|rule| rule.shadow || rule.answer.denial.is_none())
    }
}

#[derive(Clone)]
pub struct Model {
    pub store: Store,
    pub policy: Policy,
    /// Every rule that the policy has had, oldest first.
    pub versions: Vec<Rule>,
    pub now: u64,
    pub buckets: BTreeMap<BucketId, Bucket>,
    /// Every reset, oldest first.
    resets: Vec<BucketId>,
    /// What limits each key has met, and whether its usage has been carried to another shape.
    pub rates: BTreeMap<BucketId, (Rates, bool)>,
    /// The keys whose usage the manual no longer fixes.
    pub open: BTreeMap<Owner, Open>,
    /// When each lockout ends.
    pub lockouts: BTreeMap<Owner, u64>,
    pub admissions: Vec<Admission>,
    /// When each server last got a denial from Redis, and whether another server has changed the key since.
    pub denials: BTreeMap<(Owner, usize), (u64, bool)>,
    /// By rule and counter.
    pub counts: BTreeMap<(Name, Name), u64>,
}

impl Model {
    pub fn new(store: Store, policy: Policy) -> Self {
        let (buckets, resets, rates, open, lockouts, admissions, denials, counts) = Default::default();
        let versions = policy.rules.clone();
        Self {
            store,
            policy,
            versions,
            now: START,
            buckets,
            resets,
            rates,
            open,
            lockouts,
            admissions,
            denials,
            counts,
        }
    }

    pub fn count(&mut self, rule: Name, counter: Name) {
        *self.counts.entry((rule, counter)).or_default() += 1;
    }

    pub fn wait(&mut self, nanos: u64) {
        self.now += nanos;
        self.buckets.retain(|id, _| !self.open.contains_key(&id.owner));
        self.buckets.values_mut().for_each(|bucket| bucket.ledger = bucket.ledger.at(bucket.meter, self.now));
        self.lockouts.retain(|_, end| *end > self.now);
        self.denials.retain(|_, (time, _)| *time + SECOND > self.now);
    }

    /// Refuses a request that names what the policy does not have.
    fn validate(&self, request: &Request, used: &[(Name, u64)]) -> Result<(), Stop> {
        let rule = |name| self.policy.rule(name);
        let is_unit = |(unit, _): &(Name, u64)| self.policy.rules.iter().any(|rule| rule.unit == Some(unit));
        let takes = |rule: &Rule, limit: &Limit| {
            let is_bucket = Meter { limit: *limit, adjustable: true }.is_bucket();
            rule.is_adjustable() && (is_bucket || limit.period == rule.limit.period)
        };
        if request.limits.iter().any(|(name, limit)| rule(name).is_some_and(|it| it.limit.kind != limit.kind)) {
            return Err(Open::Mistakes.into());
        }
        let mut names = request.rules.iter().chain(request.limits.iter().map(|(name, _)| name));
        let mistakes = [
            (names.any(|name| rule(name).is_none()), ErrorKind::UnknownRule),
            (!request.costs.iter().chain(used).all(is_unit), ErrorKind::UnknownUnit),
            (
                request.limits.iter().any(|(name, limit)| rule(name).is_some_and(|it| !takes(it, limit))),
                ErrorKind::BadLimit,
            ),
        ];
        match mistakes.iter().filter(|(is_made, _)| *is_made).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [(_, kind)] => Err(Stop::Error(*kind)),
            _ => Err(Open::Mistakes.into()),
        }
    }

    fn claim(&mut self, rule: &Rule, key: String, request: &Request, server: usize) -> Result<Claim, Open> {
        let plan = named(&rule.plans, request.plan);
        let limit = named(&request.limits, rule.name).or(named(&rule.overrides, request.user)).or(plan);
        let meter = Meter { limit: limit.unwrap_or(rule.limit), adjustable: rule.is_adjustable() };
        let server = (self.store == Store::Redis && rule.local).then_some(server);
        let id = BucketId {
            owner: Owner { rule: rule.name, by: rule.by, server, key },
            kind: algorithm(rule),
            plan: (!meter.adjustable).then_some(if plan.is_some() { request.plan } else { "" }),
            of_failures: false,
        };
        let cost = match rule.unit {
            _ if rule.limit.kind == Kind::Concurrent => 1,
            Some(unit) => rule.cost * named(&request.costs, unit).unwrap_or(0),
            None => rule.cost * request.cost,
        };
        self.with_bucket(Claim { rule: rule.clone(), id, meter, cost })
    }

    /// Gives `claim` a bucket, unless its case is open.
    fn with_bucket(&mut self, claim: Claim) -> Result<Claim, Open> {
        self.open.get(&claim.id.owner).map_or(Ok(()), |open| Err(*open))?;
        self.note_rate(&claim.id, claim.meter.limit)?;
        // A plan that is new since the rule was adjustable.
        if !self.buckets.contains_key(&claim.id) && self.has_base(&claim.id) {
            return Err(Open::Carry);
        }
        let new = Bucket::new(Ledger::new(claim.meter, self.now), claim.meter);
        let is_empty = self.buckets.entry(claim.id.clone()).or_insert(new).ledger.is_empty();
        if claim.meter.limit.count == 0 && !is_empty { Err(Open::ZeroLimit) } else { Ok(claim) }
    }

    /// Whether `id` is a plan's bucket, and the one that all plans once shared still holds something.
    fn has_base(&self, id: &BucketId) -> bool {
        id.plan.is_some()
            && self.buckets.get(&BucketId { plan: None, ..id.clone() }).is_some_and(|it| !it.ledger.is_empty())
    }

    /// Notes that `server` gives a key something back.
    fn loosen(&mut self, claim: &Claim, server: usize) {
        self.denials.entry((claim.id.owner.clone(), 1 - server)).and_modify(|(_, outdated)| *outdated = true);
        // Another plan may or may not have started from the base by now.
        if self.has_base(&claim.id) && self.versions.iter().any(|it| it.name == claim.rule.name && !it.plans.is_empty())
        {
            self.open.insert(claim.id.owner.clone(), Open::Carry);
        }
    }

    fn give_back(&mut self, claim: &Claim, units: u64, mark: Option<Mark>, server: usize) {
        self.loosen(claim, server);
        self.bucket(claim).ledger.refund(claim.meter, units, mark);
        self.lower_base(claim);
    }

    /// What a rule without plans gives back is no longer in its base either.
    fn lower_base(&mut self, claim: &Claim) {
        let own = self.bucket(claim).ledger.clone();
        if let Some(base) =
            self.buckets.get_mut(&BucketId { plan: None, ..claim.id.clone() }).filter(|_| claim.id.plan.is_some())
        {
            base.ledger = base.ledger.beyond(&base.ledger.beyond(&own.converted(claim.meter, base.meter)));
        }
    }

    /// The same key's count of failures, if its rule keeps one.
    fn failures(&mut self, claim: &Claim) -> Result<Option<Claim>, Open> {
        let id = BucketId { of_failures: true, ..claim.id.clone() };
        let keeps_one = claim.rule.lockout.is_some() && !claim.rule.count_status.is_empty();
        keeps_one.then(|| self.with_bucket(Claim { id, ..claim.clone() })).transpose()
    }

    /// The claims of the rules that apply, exemptions aside.
    fn claims(&mut self, request: &Request, server: usize) -> Result<Vec<Claim>, Stop> {
        let policy = self.policy.clone();
        let named = || policy.rules.iter().filter(|rule| request.rules.contains(&rule.name));
        let lacks = |rule: &Rule| request.path.is_empty() || (request.method.is_empty() && !rule.methods.is_empty());
        if named().any(|rule| rule.by == ["endpoint"] && lacks(rule)) {
            return Err(Stop::Error(ErrorKind::MissingKey));
        }
        let claims = policy.applying(request).into_iter().map(|(rule, key)| self.claim(rule, key, request, server));
        Ok(claims.collect::<Result<_, _>>()?)
    }

    fn bucket(&mut self, claim: &Claim) -> &mut Bucket {
        self.buckets.get_mut(&claim.id).expect("a claim has a bucket")
    }

    /// The key's standing, as the answer to a request that is admitted at once.
    fn standing(&self, Claim { id, meter, .. }: &Claim) -> Answer {
        let (ledger, capacity) = (&self.buckets[id].ledger, meter.limit.capacity);
        Answer {
            denial: None,
            wait: Some(0),
            remaining: capacity.saturating_sub(ledger.used(*meter)),
            overdrawn: ledger.used(*meter).saturating_sub(capacity),
            reset_after: ledger.wait_for(*meter, capacity).expect("the capacity fits"),
        }
    }

    /// One rule's answer before anything is charged, and whether the request exceeds its limit.
    fn answer(&self, claim: &Claim, request: &Request) -> (Answer, bool) {
        let standing = self.standing(claim);
        // A request with no cost in a unit is still denied while nothing remains.
        let needed = if claim.rule.unit.is_some() { claim.cost.max(1) } else { claim.cost };
        let until_room = self.buckets[&claim.id].ledger.wait_for(claim.meter, needed);
        let delay = if claim.id.kind == Kind::LeakyBucket && needed > 0 { standing.reset_after } else { 0 };
        let until_soon_enough = delay.saturating_sub(request.max_delay.unwrap_or(u64::MAX));
        let wait = until_room.map(|wait| wait.max(until_soon_enough));
        let lockout = self.lockouts.get(&claim.id.owner).filter(|_| claim.rule.lockout.is_some());
        let (denial, wait) = match (wait, lockout) {
            (None, _) => (Some(Reason::NeverFits), None),
            (Some(wait), Some(end)) => (Some(Reason::LockedOut), Some(wait.max(end - self.now))),
            (Some(0), _) => (None, Some(delay)),
            (Some(wait), _) if claim.id.kind == Kind::Concurrent => (Some(Reason::TooFast), Some(wait.min(SECOND))),
            (Some(_), _) => (Some(Reason::TooFast), wait),
        };
        let remaining = if until_soon_enough > 0 && until_room == Some(0) { 0 } else { standing.remaining };
        (Answer { denial, wait, remaining, ..standing }, until_room.is_some_and(|wait| wait > 0))
    }

    fn ruling(&self, claim: &Claim, answer: Answer, server: usize) -> Ruling {
        let Claim { rule, meter, cost, .. } = claim;
        let cached = self.denials.get(&(claim.id.owner.clone(), server));
        Ruling {
            name: rule.name,
            limit: meter.limit,
            cost: *cost,
            has_lockout: rule.lockout.is_some(),
            shadow: rule.shadow,
            answer,
            room: answer.remaining / if rule.unit.is_some() { (*cost).max(1) } else { rule.cost },
            spares_redis: claim.id.owner.server.is_some(),
            may_be_cached: cached.is_some(),
            may_be_outdated: cached.is_some_and(|(_, outdated)| *outdated),
        }
    }

    /// The claims of a check or a peek, and what is known before any rule is asked. It counts as a check does.
    fn begin(&mut self, request: &Request, server: usize) -> Result<(Vec<Claim>, Expected), Stop> {
        self.validate(request, &[])?;
        let mut expected = Expected { blocked: self.policy.blocks(request), ..Expected::default() };
        let mut claims = self.claims(request, server)?;
        if expected.blocked {
            return Ok((Vec::new(), expected));
        }
        expected.exempt = self.policy.exempts(request);
        claims.retain(|Claim { rule, .. }| {
            let is_skipped = !expected.exempt && rule.needs_settling() && !request.can_settle;
            expected.skipped_rules |= is_skipped;
            if expected.exempt || is_skipped {
                self.count(rule.name, if is_skipped { "skipped" } else { "exempt" });
            }
            !expected.exempt && !is_skipped
        });
        Ok((claims, expected))
    }

    pub fn peek(&self, request: &Request, server: usize) -> Result<Expected, Stop> {
        let mut copy = self.clone();
        let (claims, expected) = copy.begin(request, server)?;
        let ruling = |claim| copy.ruling(claim, copy.answer(claim, request).0, server);
        let never_cached = |ruling| Ruling { may_be_cached: false, may_be_outdated: false, ..ruling };
        Ok(Expected { rules: claims.iter().map(ruling).map(never_cached).collect(), ..expected })
    }

    /// With `is_refused`, an outdated denial has come from a cache, so that nothing is charged.
    pub fn check(&mut self, request: &Request, server: usize, is_refused: bool) -> Result<Expected, Stop> {
        let (claims, mut expected) = self.begin(request, server)?;
        let answers: Vec<_> = claims.iter().map(|claim| self.answer(claim, request)).collect();
        let denies = |(claim, (answer, _)): (&Claim, &(Answer, bool))| !claim.rule.shadow && answer.denial.is_some();
        let is_admitted = !is_refused && !claims.iter().zip(&answers).any(denies);
        // What a `local` rule denies never reaches Redis.
        let reaches_redis = !claims.iter().zip(&answers).any(|it| denies(it) && it.0.id.owner.server.is_some());
        let mut charges = Vec::new();
        for (claim, (mut answer, exceeds)) in claims.into_iter().zip(answers) {
            let (now, rule) = (self.now, &claim.rule);
            let is_in_redis = self.store == Store::Redis && !rule.local;
            self.bucket(&claim).is_unread_sum = false;
            let before = self.bucket(&claim).checked.replace((now, claim.cost));
            if is_in_redis
                && rule.lease
                && before.is_some_and(|(then, cost)| cost != claim.cost || now < then + SECOND / 5)
            {
                return Err(Open::Lease.into());
            }

            let may_lock_out = exceeds && rule.count_status.is_empty() && (is_admitted || !rule.shadow);
            if let Some(duration) = rule.lockout.filter(|_| may_lock_out && (reaches_redis || !is_in_redis)) {
                if self.denials.get(&(claim.id.owner.clone(), server)).is_some_and(|(_, outdated)| *outdated)
                    && !self.lockouts.contains_key(&claim.id.owner)
                {
                    return Err(Open::CachedDenial.into());
                }
                self.lockouts.entry(claim.id.owner.clone()).or_insert(now + duration);
                answer.wait = self.answer(&claim, request).0.wait;
            }
            if is_admitted && answer.denial.is_none() {
                let bucket = self.bucket(&claim);
                let mark = bucket.ledger.charge(claim.meter, claim.cost);
                let charge = Charge { claim: claim.clone(), mark, was_skipped: false };
                charges.extend(rule.needs_settling().then_some(charge));
                answer = Answer { wait: answer.wait, ..self.standing(&claim) };
            }
            if is_admitted {
                self.count(rule.name, if answer.denial.is_none() { "allowed" } else { "shadow_denied" });
                expected.has_permit |= rule.needs_settling();
            }

            let ruling = self.ruling(&claim, answer, server);
            if ruling.shadow && ruling.may_be_outdated {
                return Err(Open::CachedDenial.into());
            }
            if is_in_redis && answer.denial.is_some() {
                self.denials.insert((claim.id.owner, server), (now, ruling.may_be_outdated));
            }
            expected.rules.push(ruling);
        }
        if expected.has_permit {
            let units = self.policy.rules.iter().filter_map(|rule| rule.unit).collect();
            self.admissions.push(Admission {
                request: request.clone(),
                time: self.now,
                charges,
                is_settled: false,
                resets: self.resets.len(),
                outlived_its_server: false,
                units,
            });
        }
        Ok(expected)
    }

    fn clear(&mut self, claim: &Claim, server: usize) -> Result<(), Open> {
        if let Some(failures) = self.failures(claim)? {
            self.loosen(&failures, server);
            self.bucket(&failures).ledger.clear();
            self.lower_base(&failures);
        }
        self.loosen(claim, server);
        self.bucket(claim).ledger.clear();
        self.lower_base(claim);
        self.resets.push(claim.id.clone());
        if claim.rule.lockout.is_some() {
            self.lockouts.remove(&claim.id.owner);
        }
        Ok(())
    }

    pub fn reset(&mut self, request: &Request, server: usize) -> Result<(), Stop> {
        self.validate(request, &[])?;
        let policy = self.policy.clone();
        let mut claims = Vec::new();
        for rule in policy.rules.iter().filter(|rule| request.rules.contains(&rule.name)) {
            let key = policy.key(rule, request).ok_or(Stop::Error(ErrorKind::MissingKey))?;
            claims.push(self.claim(rule, key, request, server)?);
        }
        Ok(claims.iter().try_for_each(|claim| self.clear(claim, server))?)
    }

    pub fn refund(&mut self, request: &Request, server: usize) -> Result<(), Stop> {
        self.validate(request, &[])?;
        let was_charged = !self.policy.exempts(request);
        for claim in self.claims(request, server)?.iter().filter(|claim| was_charged && !claim.rule.needs_settling()) {
            self.give_back(claim, claim.cost, None, server);
        }
        Ok(())
    }

    /// Which permit a settlement is for, counted from the first, and the request that it sends.
    pub fn to_settle(&self, settlement: &Settlement) -> Option<(usize, Request)> {
        let place = self.admissions.len().checked_sub(1)?.saturating_sub(settlement.back);
        let request = if settlement.proof == Proof::Permit { &Request::NONE } else { &self.admissions[place].request };
        Some((place, request.clone()))
    }

    pub fn settle(&mut self, settlement: &Settlement, server: usize) -> Result<(), Stop> {
        let Some((place, request)) = self.to_settle(settlement) else { return Ok(()) };
        let admission = self.admissions[place].clone();
        if matches!(settlement.proof, Proof::Request | Proof::Correction) {
            self.validate(&request, &settlement.used)?;
            let was_charged = !self.policy.exempts(&request);
            let is_correction = settlement.proof == Proof::Correction;
            let mut claims = self.claims(&request, server)?;
            claims.retain(|it| {
                was_charged && if is_correction { it.rule.unit.is_some() } else { it.rule.needs_settling() }
            });
            if claims.iter().any(|claim| claim.id.kind == Kind::Concurrent && !claim.rule.shadow) {
                return Err(Stop::Error(ErrorKind::BadPermit));
            }
            claims.retain(|claim| claim.id.kind != Kind::Concurrent);
            return claims.iter().try_for_each(|claim| self.end(claim, settlement, None, server));
        }

        // The permit decides. It may name what the policy had at the check and has no longer.
        let is_unit =
            |unit| admission.units.contains(&unit) || self.policy.rules.iter().any(|it| it.unit == Some(unit));
        if !settlement.used.iter().all(|(unit, _)| is_unit(unit)) {
            return Err(Stop::Error(ErrorKind::UnknownUnit));
        }
        let is_old = self.now >= admission.time + HOUR;
        self.admissions[place].is_settled = true;
        for (number, Charge { claim: charged, mark, was_skipped }) in admission.charges.into_iter().enumerate() {
            let is_same =
                |rule: &&Rule| rule.needs_settling() && (rule.by, rule.unit) == (charged.rule.by, charged.rule.unit);
            let Some(rule) = self.policy.rule(charged.rule.name).filter(is_same).cloned() else {
                self.admissions[place].charges[number].was_skipped |= !admission.is_settled;
                continue;
            };
            let claim = self.claim(&rule, charged.id.owner.key.clone(), &admission.request, server)?;
            let covers =
                |id: &BucketId| id.is_beside(&charged.id) && id.plan.zip(charged.id.plan).is_none_or(|(a, b)| a == b);
            let was_reset = self.resets[admission.resets..].iter().any(covers);
            if claim.id.owner.server.is_some() && (claim.id.owner != charged.id.owner || admission.outlived_its_server)
            {
                return Err(Open::Local.into());
            }
            if was_skipped || (is_old && (admission.is_settled || was_reset)) {
                return Err(Open::OldPermit.into());
            }
            if admission.is_settled {
                continue;
            }
            let has_same_plan = claim.id.plan.zip(charged.id.plan).is_none_or(|(a, b)| a == b);
            if claim.id.kind != charged.id.kind
                || !has_same_plan
                || !claim.meter.reads_like(Meter { limit: charged.meter.limit, ..claim.meter })
            {
                return Err(Open::OldPermit.into());
            }
            if claim.id != charged.id {
                self.rates.entry(BucketId { plan: None, ..claim.id.clone() }).or_default().1 = true;
                self.note_rate(&claim.id, claim.meter.limit)?;
            }
            let mark = mark.converted(charged.meter, claim.meter);
            self.end(&Claim { cost: charged.cost, ..claim }, settlement, Some((mark, was_reset)), server)?;
        }
        Ok(())
    }

    /// Settles one rule. With a permit, `charge` has its mark and whether the key has been reset since.
    fn end(
        &mut self,
        claim: &Claim,
        settlement: &Settlement,
        charge: Option<(Mark, bool)>,
        server: usize,
    ) -> Result<(), Stop> {
        let Claim { rule, meter, cost, .. } = claim;
        if settlement.status.is_some_and(|status| rule.reset_status.contains(&status)) {
            return Ok(self.clear(claim, server)?);
        }
        let counts = settlement.status.is_none_or(|it| rule.count_status.is_empty() || rule.count_status.contains(&it));
        let used = match rule.unit.and_then(|unit| named(&settlement.used, unit)) {
            _ if !counts || claim.id.kind == Kind::Concurrent => 0,
            Some(used) => used * rule.cost,
            None => *cost,
        };
        match used.checked_sub(*cost) {
            Some(1..) if meter.limit.count == 0 => return Err(Open::ZeroLimit.into()),
            Some(extra) => _ = self.bucket(claim).ledger.charge(*meter, extra),
            None if charge.is_some_and(|(_, was_reset)| was_reset) => {}
            None => self.give_back(claim, cost - used, charge.map(|(mark, _)| mark), server),
        }

        // A lockout starts when no further failure fits.
        let failed = if settlement.proof == Proof::Correction { used.saturating_sub(*cost) } else { used };
        if let Some((failures, duration)) = self.failures(claim)?.zip(rule.lockout).filter(|_| failed > 0) {
            if meter.limit.count == 0 {
                return Err(Open::ZeroLimit.into());
            }
            self.bucket(&failures).ledger.charge(*meter, failed);
            if self.standing(&failures).remaining < rule.cost {
                self.lockouts.entry(claim.id.owner.clone()).or_insert(self.now + duration);
            }
        }
        Ok(())
    }
}
