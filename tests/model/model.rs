//! What each verb does, from the manual. It shares no code with the library, and is one thread with no caches.

use std::collections::BTreeMap;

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
    /// Redis: a shadow rule's cached denial, which a change on another server may have outdated.
    CachedDenial,
    /// Redis learns of a key's new rate only at that key's next check.
    RateChanged,
    /// Redis: a `local` rule's permit on another server, or a rule that has moved to or from Redis.
    Local,
    /// A window's period changed while the key had used some of it.
    PeriodChanged,
    /// A limit of zero, and a key that has a debt under it or would get one.
    ZeroLimit,
    /// A permit whose rule has another key or algorithm by now, or that is repeated after its hour.
    OldPermit,
    /// A request with several mistakes, of which any may be named, or with a limit for its rule's former algorithm.
    Mistakes,
    /// Not built yet.
    Pending,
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

pub fn pending(what: &str) -> Result<(), Open> {
    if std::env::var("WITH").is_ok_and(|with| with.split(',').any(|it| it == what)) {
        Ok(())
    } else {
        Err(Open::Pending)
    }
}

/// Whose usage or lockout something is. A rule keeps both for as long as this stays.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    rule: Name,
    by: &'static [Name],
    /// For a `local` rule beside Redis.
    server: Option<usize>,
    key: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct BucketId {
    owner: Owner,
    kind: Kind,
    /// `None` in an adjustable rule. The rule's own limit has the empty name.
    plan: Option<Name>,
}

/// A calendar month is a fixed window.
fn algorithm(rule: &Rule) -> Kind {
    if rule.limit.kind == Kind::Month { Kind::FixedWindow } else { rule.limit.kind }
}

#[derive(Clone, Debug)]
struct Bucket {
    ledger: Ledger,
    /// What it refills by.
    meter: Meter,
    resets: u32,
    open: Option<Open>,
    /// The time and cost of the latest check.
    checked: Option<(u64, u64)>,
}

/// One rule's part in a request.
#[derive(Clone, Debug)]
struct Claim {
    rule: Rule,
    id: BucketId,
    meter: Meter,
    cost: u64,
}

/// A check that gave a permit.
#[derive(Clone)]
struct Admission {
    request: Request,
    time: u64,
    /// Each with the resets that its bucket had seen.
    charges: Vec<(Claim, Mark, u32)>,
    is_settled: bool,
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
    store: Store,
    pub policy: Policy,
    /// The latest version of each rule that the policy has had.
    latest: BTreeMap<Name, Rule>,
    now: u64,
    buckets: BTreeMap<BucketId, Bucket>,
    /// When each lockout ends.
    lockouts: BTreeMap<Owner, u64>,
    admissions: Vec<Admission>,
    /// When each server last got a denial from Redis, and whether another server has changed the key since.
    denials: BTreeMap<(Owner, usize), (u64, bool)>,
    /// By rule and counter.
    pub counts: BTreeMap<(Name, Name), u64>,
}

impl Model {
    pub fn new(store: Store, policy: Policy) -> Self {
        let (buckets, lockouts, admissions, denials, counts) = Default::default();
        let latest = policy.rules.iter().map(|rule| (rule.name, rule.clone())).collect();
        Self { store, policy, latest, now: START, buckets, lockouts, admissions, denials, counts }
    }

    pub fn count(&mut self, rule: Name, counter: Name) {
        *self.counts.entry((rule, counter)).or_default() += 1;
    }

    pub fn wait(&mut self, nanos: u64) {
        self.now += nanos;
        for bucket in self.buckets.values_mut() {
            if bucket.open.is_none() {
                bucket.ledger = bucket.ledger.at(bucket.meter, self.now);
            }
        }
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
        };
        let cost = match rule.unit {
            _ if rule.limit.kind == Kind::Concurrent => 1,
            Some(unit) => rule.cost * named(&request.costs, unit).unwrap_or(0),
            None => rule.cost * request.cost,
        };
        let new = Bucket { ledger: Ledger::new(self.now), meter, resets: 0, open: None, checked: None };
        let bucket = self.buckets.entry(id.clone()).or_insert(new);
        if meter.limit.count == 0 && !bucket.ledger.is_empty() {
            return Err(Open::ZeroLimit);
        }
        bucket.open.map_or(Ok(Claim { rule: rule.clone(), id, meter, cost }), Err)
    }

    /// The claims of the rules that apply, exemptions aside.
    fn claims(&mut self, request: &Request, server: usize) -> Result<Vec<Claim>, Stop> {
        let policy = self.policy.clone();
        let named = || policy.rules.iter().filter(|rule| request.rules.contains(&rule.name));
        if named().any(|rule| {
            (request.path.is_empty() && (!rule.paths.is_empty() || rule.by == ["endpoint"]))
                || (request.method.is_empty() && (!rule.methods.is_empty() || rule.by == ["endpoint"]))
        }) {
            pending("named")?;
        }
        if named().any(|rule| rule.by == ["endpoint"]) && (request.path.is_empty() || request.method.is_empty()) {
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
        if claims
            .iter()
            .any(|it| it.id.kind == Kind::LeakyBucket && request.max_delay.is_some() && self.answer(it, request).1)
        {
            pending("impatient")?;
        }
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
        let has_cached = claims.iter().any(|claim| self.denials.contains_key(&(claim.id.owner.clone(), server)));
        let mut charges = Vec::new();
        for (claim, (mut answer, exceeds)) in claims.into_iter().zip(answers) {
            let (now, rule) = (self.now, &claim.rule);
            let is_in_redis = self.store == Store::Redis && !rule.local;
            let before = self.bucket(&claim).checked.replace((now, claim.cost));
            if is_in_redis
                && rule.lease
                && before.is_some_and(|(then, cost)| cost != claim.cost || now < then + SECOND / 5)
            {
                return Err(Open::Lease.into());
            }
            if rule.lockout.is_some() && !rule.count_status.is_empty() {
                pending("failures")?;
            }
            if rule.lockout.is_some() && answer.denial == Some(Reason::TooFast) && !exceeds {
                pending("impatient")?;
            }

            let may_lock_out = exceeds && rule.count_status.is_empty() && (is_admitted || !rule.shadow);
            if let Some(duration) = rule.lockout.filter(|_| may_lock_out && (reaches_redis || !is_in_redis)) {
                if has_cached {
                    pending("cached")?;
                }
                self.lockouts.entry(claim.id.owner.clone()).or_insert(now + duration);
                answer.wait = self.answer(&claim, request).0.wait;
            }
            if is_admitted && answer.denial.is_none() {
                let bucket = self.bucket(&claim);
                let charge = (claim.clone(), bucket.ledger.charge(claim.meter, claim.cost), bucket.resets);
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
            self.admissions.push(Admission { request: request.clone(), time: self.now, charges, is_settled: false });
        }
        Ok(expected)
    }

    /// Notes that `server` has changed a key in a way that other servers' caches do not see.
    fn outdate(&mut self, owner: &Owner, server: usize) {
        self.denials.entry((owner.clone(), 1 - server)).and_modify(|(_, outdated)| *outdated = true);
    }

    fn clear(&mut self, claim: &Claim, server: usize) {
        let bucket = self.bucket(claim);
        bucket.ledger.clear();
        bucket.resets += 1;
        if claim.rule.lockout.is_some() {
            self.lockouts.remove(&claim.id.owner);
        }
        self.outdate(&claim.id.owner, server);
    }

    pub fn reset(&mut self, request: &Request, server: usize) -> Result<(), Stop> {
        self.validate(request, &[])?;
        let policy = self.policy.clone();
        let mut claims = Vec::new();
        for rule in policy.rules.iter().filter(|rule| request.rules.contains(&rule.name)) {
            let key = policy.key(rule, request).ok_or(Stop::Error(ErrorKind::MissingKey))?;
            claims.push(self.claim(rule, key, request, server)?);
        }
        claims.iter().for_each(|claim| self.clear(claim, server));
        Ok(())
    }

    pub fn refund(&mut self, request: &Request, server: usize) -> Result<(), Stop> {
        self.validate(request, &[])?;
        let was_charged = !self.policy.exempts(request);
        for claim in self.claims(request, server)?.iter().filter(|claim| was_charged && !claim.rule.needs_settling()) {
            self.bucket(claim).ledger.refund(claim.meter, claim.cost, None);
            self.outdate(&claim.id.owner, server);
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
        if settlement.proof == Proof::Permit {
            pending("permit")?;
        }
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

        if self.validate(&request, &settlement.used).is_err() {
            pending("permit")?;
        }
        if admission.is_settled {
            pending("permit")?;
            return if self.now < admission.time + HOUR { Ok(()) } else { Err(Open::OldPermit.into()) };
        }
        self.admissions[place].is_settled = true;
        let names = |claims: Vec<&Claim>| claims.iter().map(|claim| claim.id.clone()).collect::<Vec<_>>();
        let now_applying = self.clone().claims(&request, server).unwrap_or_default();
        if names(now_applying.iter().filter(|it| it.rule.needs_settling()).collect())
            != names(admission.charges.iter().map(|it| &it.0).collect())
            || self.policy.blocks(&request)
            || self.policy.exempts(&request)
        {
            pending("permit")?;
        }
        for (charged, mark, resets) in admission.charges {
            let Some(rule) = self.policy.rule(charged.rule.name).cloned() else { continue };
            let claim = self.claim(&rule, charged.id.owner.key.clone(), &admission.request, server)?;
            if claim.id.owner.server != charged.id.owner.server {
                return Err(Open::Local.into());
            }
            if claim.id != charged.id
                || (rule.unit, rule.cost) != (charged.rule.unit, charged.rule.cost)
                || !claim.meter.reads_like(charged.meter)
            {
                return Err(Open::OldPermit.into());
            }
            let was_reset = self.bucket(&claim).resets != resets;
            if was_reset {
                pending("permit")?;
            }
            self.end(&claim, settlement, Some((mark, was_reset)), server)?;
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
        self.outdate(&claim.id.owner, server);
        if rule.lockout.is_some() && !rule.count_status.is_empty() {
            pending("failures")?;
        }
        if settlement.status.is_some_and(|status| rule.reset_status.contains(&status)) {
            self.clear(claim, server);
            return Ok(());
        }
        let counts = settlement.status.is_none_or(|it| rule.count_status.is_empty() || rule.count_status.contains(&it));
        let used = match rule.unit.and_then(|unit| named(&settlement.used, unit)) {
            _ if !counts || claim.id.kind == Kind::Concurrent => 0,
            Some(used) => used * rule.cost,
            None => *cost,
        };
        let ledger = &mut self.bucket(claim).ledger;
        match used.checked_sub(*cost) {
            Some(1..) if meter.limit.count == 0 => return Err(Open::ZeroLimit.into()),
            Some(extra) => drop(ledger.charge(*meter, extra)),
            None if charge.is_some_and(|(_, was_reset)| was_reset) => {}
            None => ledger.refund(*meter, cost - used, charge.map(|(mark, _)| mark)),
        }
        Ok(())
    }

    pub fn reload(&mut self, policy: &Policy, is_restart: bool) -> Result<(), Open> {
        for rule in &policy.rules {
            let before = self.latest.insert(rule.name, rule.clone()).unwrap_or(rule.clone());
            if self.store == Store::Redis && before.local != rule.local {
                return Err(Open::Local);
            }
            if before.is_adjustable() != rule.is_adjustable() {
                pending("carry")?;
            }
        }
        if is_restart && self.store == Store::Redis {
            self.buckets.retain(|id, _| id.owner.server.is_none());
            self.lockouts.retain(|owner, _| owner.server.is_none());
            self.denials.clear();
        }
        self.counts.retain(|(rule, _), _| policy.rule(rule).is_some() && !is_restart);
        self.policy = policy.clone();

        for (id, bucket) in &mut self.buckets {
            let rule = policy.rule(id.owner.rule).filter(|rule| (rule.by, algorithm(rule)) == (id.owner.by, id.kind));
            let limit = rule.and_then(|rule| match id.plan {
                None | Some("") => Some(rule.limit),
                Some(plan) => named(&rule.plans, plan),
            });
            let Some(limit) = limit else { continue };
            let (was, meter) = (bucket.meter, Meter { limit, ..bucket.meter });
            let is_in_redis = self.store == Store::Redis && id.owner.server.is_none();
            // On a manual clock, Redis keeps a key that has refilled.
            let has_state = is_in_redis || !bucket.ledger.is_empty();
            let open = match meter.is_bucket() {
                _ if (was.limit.count == 0) != (limit.count == 0) => Some(Open::ZeroLimit),
                false if !meter.reads_like(was) => Some(Open::PeriodChanged),
                true if is_in_redis && !meter.refills_like(was) => Some(Open::RateChanged),
                _ if id.kind == Kind::FixedWindow && was != meter => pending("overdraft").err(),
                _ => None,
            };
            if !has_state {
                bucket.ledger.clear();
            }
            (bucket.meter, bucket.open) = (meter, bucket.open.or(open.filter(|_| has_state)));
        }
        Ok(())
    }
}
