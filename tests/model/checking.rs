//! What a check, a peek and `acquire` answer, and what they charge.

use weirgate::Reason;
use weirgate::policy::ErrorKind;

use super::carry::Change;
use super::ledger::{FOREVER, Ledger};
use super::leeway::{Leeway, Span};
use super::model::{Claim, Mistakes, Model};
use super::script::*;

/// One rule's answer. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    pub denial: Option<Reason>,
    /// The delay of an admission, or the retry time of a denial.
    pub wait: Option<Span>,
    pub remaining: Span,
    pub overdrawn: Span,
    pub reset_after: Span,
}

const ANY: Span = [0, FOREVER];

impl Answer {
    /// A key's standing, as the answer to a request that is admitted at once.
    fn standing(ledgers: &[Ledger; 2]) -> Self {
        let ([least, most], capacity) =
            (ledgers.each_ref().map(|it| it.used_after(0)), ledgers[0].meter.limit.capacity);
        let standing = Self {
            denial: None,
            wait: Some([0; 2]),
            remaining: [most, least].map(|used| capacity.saturating_sub(used)),
            overdrawn: [least, most].map(|used| used.saturating_sub(capacity)),
            reset_after: until(ledgers, 0),
        };
        // The manual gives no figures for a debt that a limit of zero never pays.
        if capacity == 0 { Self { remaining: [0; 2], ..standing.without_figures() } } else { standing }
    }

    /// With a retry time of at least `nanos`.
    fn after(self, nanos: u64) -> Self {
        Self { wait: self.wait.map(|wait| wait.map(|wait| wait.max(nanos))), ..self }
    }

    pub fn without_figures(self) -> Self {
        Self { remaining: ANY, overdrawn: ANY, reset_after: ANY, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Ruling {
    pub claim: Claim,
    pub answer: Answer,
    /// Whether the request does not fit the limit, which can start a lockout.
    exceeds: bool,
    /// Whether this server may hold a denial from Redis in its cache.
    pub may_be_cached: bool,
}

impl Ruling {
    /// How many further requests like this one there is room for.
    pub fn room(&self) -> Span {
        let Claim { rule, cost, .. } = &self.claim;
        self.answer.remaining.map(|left| left / if rule.unit.is_some() { (*cost).max(1) } else { rule.cost })
    }

    /// Whether it is a `local` rule beside Redis, whose denial is given without asking Redis.
    pub fn spares_redis(&self) -> bool {
        self.claim.id.owner.server.is_some()
    }

    pub fn refuses(&self) -> bool {
        !self.claim.rule.shadow && self.answer.denial.is_some()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Expected {
    pub blocked: bool,
    pub exempt: bool,
    pub skipped_rules: bool,
    pub has_permit: bool,
    pub rules: Vec<Ruling>,
    /// The counters that a check raises whatever the rules answer.
    counts: Vec<(Name, Name)>,
}

impl Expected {
    pub fn answers(&self) -> String {
        self.rules.iter().map(|it| format!("\n   {}: {:?}", it.claim.rule.name, it.answer)).collect()
    }

    pub fn is_allowed(&self) -> bool {
        !self.blocked && !self.rules.iter().any(Ruling::refuses)
    }
}

impl Model {
    /// One rule's answer before anything is charged.
    fn ruling(&mut self, claim: Claim, request: &Request) -> Ruling {
        let ledgers = self.look(&claim);
        let standing = Answer::standing(&ledgers);
        let [least, most] = standing.reset_after;
        self.choices
            .taken
            .extend((standing.reset_after != ANY && most > least + SECOND / 100).then_some(Leeway::Carry));
        // A request with no cost in a unit is still denied while nothing remains.
        let needed = if claim.rule.unit.is_some() { claim.cost.max(1) } else { claim.cost };
        let Some(room) = claim.meter.limit.capacity.checked_sub(needed) else {
            let answer = Answer { denial: Some(Reason::NeverFits), wait: None, ..standing };
            return Ruling { claim, answer, exceeds: false, may_be_cached: false };
        };
        let until_room = if needed > 0 { until(&ledgers, room) } else { [0; 2] };
        let delay = if claim.id.kind == Kind::LeakyBucket && needed > 0 { standing.reset_after } else { [0; 2] };
        let too_late_by = delay.map(|delay| delay.saturating_sub(request.max_delay.unwrap_or(u64::MAX)));
        let (exceeds, is_late) = (self.choices.is_above(until_room, 0), self.choices.is_above(too_late_by, 0));
        let wait = [0, 1].map(|end| until_room[end].max(too_late_by[end]));
        let remaining = if is_late && !exceeds { [0; 2] } else { standing.remaining };
        let denied = |reason, wait| Answer { denial: Some(reason), wait: Some(wait), remaining, ..standing };
        let answer = match self.lockouts.get(&claim.id.owner).filter(|_| claim.rule.lockout.is_some()) {
            Some(end) => denied(Reason::LockedOut, wait).after(end - self.now),
            // "Its retry time is an estimate."
            None if may_cut(&claim, needed, standing) && self.choices.take(Leeway::OverShare) => {
                denied(Reason::OverShare, [1, FOREVER]).without_figures()
            }
            None if !exceeds && !is_late => Answer { wait: Some(delay), ..standing },
            None if claim.id.kind == Kind::Concurrent => denied(Reason::TooFast, wait.map(|wait| wait.min(SECOND))),
            None => denied(Reason::TooFast, wait),
        };
        Ruling { claim, answer, exceeds, may_be_cached: false }
    }

    pub fn peek(&mut self, request: &Request, server: usize) -> Result<Expected, Mistakes> {
        let claims = self.claims(request, &[], server)?;
        if self.policy.blocks(request) || self.is_banned(request) {
            return Ok(Expected { blocked: true, counts: vec![("", "blocked")], ..Expected::default() });
        }
        let mut expected = Expected { exempt: self.policy.exempts(request), ..Expected::default() };
        for claim in claims {
            if expected.exempt {
                expected.counts.push((claim.rule.name, "exempt"));
            } else if claim.rule.needs_settling() && !request.can_settle {
                expected.counts.push((claim.rule.name, "skipped"));
                expected.skipped_rules = true;
            } else {
                expected.rules.push(self.ruling(claim, request));
            }
        }
        Ok(expected)
    }

    pub fn check(&mut self, request: &Request, server: usize) -> Result<Expected, Mistakes> {
        let expected = self.peek(request, server)?;
        Ok(self.decide(expected, request, server, true))
    }

    /// Does what a check does beyond its peek. That of a waiter locks nobody out.
    fn decide(&mut self, mut expected: Expected, request: &Request, server: usize, locks_out: bool) -> Expected {
        expected.counts.iter().for_each(|(rule, counter)| self.count(rule, counter));
        for ruling in &mut expected.rules {
            let cached = self.denials.get(&(ruling.claim.id.owner.clone(), server));
            ruling.may_be_cached = cached.is_some();
            let Some(cached) = cached.filter(|cached| cached.is_outdated) else { continue };
            if (cached.has_lockout || ruling.answer.denial.is_none()) && self.choices.take(Leeway::CachedDenial) {
                ruling.answer.denial = Some(Reason::TooFast);
                // The same lockouts start as without it, unless this server takes the key to be locked out already.
                ruling.exceeds &= !cached.has_lockout;
            }
        }
        let is_admitted = expected.is_allowed();
        let mut charges = Vec::new();
        for Ruling { claim, answer, exceeds, .. } in &mut expected.rules {
            let (now, rule) = (self.now, &claim.rule);
            let may_lock_out = locks_out && *exceeds && rule.count_status.is_empty() && (is_admitted || !rule.shadow);
            if let Some(duration) = rule.lockout.filter(|_| may_lock_out) {
                let end = *self.lockouts.entry(claim.id.owner.clone()).or_insert(now + duration);
                *answer = answer.after(end - now);
            }
            if is_admitted && answer.denial.is_none() {
                let mark = self.apply(claim, Change::Charge(claim.cost), None);
                charges.extend(rule.needs_settling().then(|| (claim.clone(), mark)));
                *answer = Answer { wait: answer.wait, ..Answer::standing(&self.look(claim)) };
            }
            if is_admitted {
                self.count(rule.name, if answer.denial.is_none() { "allowed" } else { "shadow_denied" });
                expected.has_permit |= rule.needs_settling();
            }
            if answer.denial.is_some() {
                self.note_denial(claim, server);
            }
        }
        if expected.has_permit {
            self.admit(request, charges);
        }
        expected
    }

    /// Notes that `server` may now hold a denial from Redis in its cache.
    pub fn note_denial(&mut self, Claim { id, .. }: &Claim, server: usize) {
        if self.is_in_redis(&id.owner) {
            let cached = self.denials.entry((id.owner.clone(), server)).or_default();
            cached.time = self.now;
            cached.has_lockout |= self.lockouts.contains_key(&id.owner);
        }
    }

    /// The request's key under each enforced rule.
    fn pause_keys(&self, request: &Request) -> Vec<(Name, String)> {
        let enforced =
            self.policy.applying(request).into_iter().filter(|(rule, _)| !rule.shadow && !self.policy.exempts(request));
        enforced.map(|(rule, key)| (rule.name, key)).collect()
    }

    pub fn pause(&mut self, request: &Request, nanos: u64, server: usize) -> Result<(), Mistakes> {
        self.claims(request, &[], server)?;
        let keys = self.pause_keys(request);
        if keys.is_empty() || request.rules.iter().any(|name| keys.iter().all(|(rule, _)| rule != name)) {
            return Err(vec![ErrorKind::MissingKey]);
        }
        for key in keys {
            let end = self.pauses.entry(key).or_default();
            *end = (*end).max(self.now + nanos);
        }
        Ok(())
    }

    /// How long a pause holds `acquire` up.
    fn paused_for(&self, request: &Request) -> u64 {
        let keys = self.pause_keys(request).into_iter();
        keys.filter_map(|key| Some(self.pauses.get(&key)? - self.now)).max().unwrap_or(0)
    }

    /// How long `acquire` has to wait, if that is known beforehand. For a place, a share or moved usage it is not.
    pub fn turn(mut self, request: &Request, server: usize) -> Option<u64> {
        let expected =
            self.peek(&Request { max_delay: Some(0), ..request.clone() }, server).ok().filter(|it| !it.blocked)?;
        let wait = |Ruling { claim, answer, .. }: &Ruling| {
            let is_bounded = self.histories[&claim.id.for_all_plans()].has_moved;
            let is_known = claim.id.kind != Kind::Concurrent && claim.rule.fair_by.is_empty() && !is_bounded;
            answer.wait.map(|[wait, _]| wait).filter(|wait| is_known && *wait < FOREVER)
        };
        let mut waits = expected.rules.iter().filter(|it| !it.claim.rule.shadow).map(wait);
        let longest = waits.try_fold(self.paused_for(request), |most, wait| Some(most.max(wait?)))?;
        Some(longest.next_multiple_of(SECOND / 1_000))
    }

    /// An `acquire` that has no more time to wait. It is a check if that would pass, and otherwise does nothing.
    pub fn acquire(&mut self, request: &Request, server: usize) -> Result<(Expected, u64), Mistakes> {
        let request = &Request { max_delay: Some(0), ..request.clone() };
        let expected = self.peek(request, server)?;
        let paused_for = self.paused_for(request);
        let goes = expected.is_allowed() && paused_for == 0;
        Ok((if goes { self.decide(expected, request, server, false) } else { expected }, paused_for))
    }
}

/// The nanoseconds until at most `units` are in use.
fn until([least, most]: &[Ledger; 2], units: u64) -> Span {
    let soonest = least.until(units);
    [soonest, if least == most { soonest } else { most.until(units) }]
}

/// Whether a fair rule may cut a client: only when the request would reach into what it keeps for light clients.
fn may_cut(Claim { rule, meter, .. }: &Claim, needed: u64, standing: Answer) -> bool {
    let left = standing.remaining[0].saturating_sub(needed);
    let is_kept = if meter.limit.kind == Kind::Concurrent { left <= 6 } else { 4 * left <= 3 * meter.limit.capacity };
    !rule.fair_by.is_empty() && needed > 0 && is_kept
}
