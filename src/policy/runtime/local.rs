//! The verbs on this process's own tables.

use smallvec::SmallVec;

use super::conclude::{self, delayed, tightest};
use super::entry::{Charged, Entry, Op};
use super::plan::Verb;
use super::rules::{ActiveRule, Plan, Rules};
use super::select::INLINE;
use crate::Claim;
use crate::counter::Stripe;
use crate::limiter::joint::{check_distinct, undo};
use crate::policy::counts::Outcome;
use crate::policy::decision::Decision;
use crate::policy::error::Error;
use crate::policy::permit::Permit;
use crate::policy::request::Request;
use crate::policy::verdict::Verdict;

impl Rules {
    /// Decides `request`, and counts the outcome.
    #[inline]
    pub(crate) fn check(&self, request: &Request<'_>) -> Verdict {
        if self.is_plain(request) {
            return self.check_plain(request, true);
        }
        let verdict = self.admit(request, &mut None).unwrap_or(Verdict::INVALID);
        self.count_if_denied(&verdict);
        verdict
    }

    /// As [`check`](Self::check), but a denial is left for the caller to count.
    #[inline]
    pub(crate) fn admit(&self, request: &Request<'_>, permit: &mut Option<Permit>) -> Result<Verdict, Error> {
        if self.is_plain(request) {
            return Ok(self.check_plain(request, false));
        }
        self.run(Verb::Check, request, |verdict, entries| {
            let verdict = conclude::verdict(verdict, entries);
            *permit = conclude::permit(&verdict, entries);
            Ok(verdict)
        })
    }

    /// A check or a peek, with every rule's answer.
    pub(crate) fn decide(&self, verb: Verb<'_>, request: &Request<'_>) -> Result<Decision, Error> {
        self.run(verb, request, |verdict, entries| Ok(self.conclude_in_full(verb, verdict, entries)))
    }

    /// A settlement, a refund or a reset.
    pub(crate) fn update(&self, verb: Verb<'_>, request: &Request<'_>) -> Result<(), Error> {
        self.run(verb, request, |_, entries| conclude::stored(entries))
    }

    #[inline(never)]
    fn run<T>(
        &self,
        verb: Verb<'_>,
        request: &Request<'_>,
        conclude: impl FnOnce(Verdict, &mut [Entry<'_>]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut entries = SmallVec::<[Entry<'_>; INLINE]>::new();
        let planned = self.plan(verb, request, &mut entries, |_, _| ())?;
        match verb {
            Verb::Check => check_entries(&mut entries),
            Verb::Peek => entries.iter_mut().for_each(|entry| entry.answer = Some(entry.peek_locally())),
            Verb::Settle(_) | Verb::Refund | Verb::Reset => entries.iter_mut().for_each(Entry::update_locally),
        }
        conclude(planned, &mut entries)
    }

    /// Whether every entry of this check would be a `Take` of the plain cost, and no more.
    #[inline(always)]
    fn is_plain(&self, request: &Request<'_>) -> bool {
        self.all_plain && !request.has_names() && (!self.has_queue || request.max_delay == u64::MAX)
    }

    /// The fast path: the same steps, with claims in place of entries.
    fn check_plain(&self, request: &Request<'_>, count_denial: bool) -> Verdict {
        let stripe = Stripe::mine();
        if self.blocks(request) {
            self.unmatched.add_in(stripe, Outcome::Blocked);
            return Verdict::BLOCKED;
        }
        let mut enforced = SmallVec::<[(&ActiveRule, &Plan); INLINE]>::new();
        let mut claims = SmallVec::<[Claim<'_>; INLINE]>::new();
        let mut shadows = SmallVec::<[(&ActiveRule, u64); INLINE]>::new();
        let cost = |rule: &ActiveRule| request.cost.saturating_mul(rule.cost);
        let exempt = self.with_facts(
            request,
            #[inline(always)]
            |facts| {
                self.select(
                    facts,
                    #[inline(always)]
                    |rule, _, key| {
                        if rule.shadow {
                            return shadows.push((rule, key));
                        }
                        let plan = rule.plan(request.plan);
                        let claim = plan.table.limiter.claim(&key, cost(rule));
                        claim.prefetch();
                        claims.push(claim);
                        enforced.push((rule, plan));
                    },
                );
                facts.exempt
            },
        );
        let (enforced, claims, shadows) = (&enforced[..], &mut claims[..], &shadows[..]);
        if exempt || (enforced.is_empty() && shadows.is_empty()) {
            let outcome = if exempt { Outcome::Exempt } else { Outcome::Allowed };
            let mut rules = enforced.iter().map(|(rule, _)| rule).chain(shadows.iter().map(|(rule, _)| rule));
            rules.next().map_or(&self.unmatched, |rule| &rule.tally).add_in(stripe, outcome);
            rules.for_each(|rule| rule.tally.add_in(stripe, outcome));
            return Verdict { exempt, ..Verdict::UNLIMITED };
        }

        let deny = |place: usize, denied| {
            let (rule, plan) = enforced[place];
            if count_denial {
                rule.tally.add_in(stripe, Outcome::Denied);
            }
            rule.decides(&plan.limit.quota, Err(denied))
        };
        let alone;
        let deciding = if let [claim] = claims {
            alone = claim.check();
            match &alone {
                Ok(allowed) => Some((&enforced[0], allowed)),
                Err(denied) => return deny(0, *denied),
            }
        } else if let Err(refusal) = check_distinct(claims) {
            return deny(refusal.index(), refusal.denied());
        } else {
            tightest(
                enforced
                    .iter()
                    .zip(&*claims)
                    .filter_map(|(matched, claim)| Some((matched, claim.allowed()?, matched.0.cost))),
            )
        };

        enforced.iter().for_each(|(rule, _)| rule.tally.add_in(stripe, Outcome::Allowed));
        let mut shadow_denied = false;
        for &(rule, key) in shadows {
            let would_deny = rule.plan(request.plan).table.limiter.check_n(&key, cost(rule)).is_err();
            rule.tally.add_in(stripe, if would_deny { Outcome::ShadowDenied } else { Outcome::Allowed });
            shadow_denied |= would_deny;
        }
        let Some(((rule, plan), allowed)) = deciding else { return Verdict { shadow_denied, ..Verdict::UNLIMITED } };
        let admit = |allowed| Verdict { shadow_denied, ..rule.decides(&plan.limit.quota, Ok(allowed)) };
        match self.has_queue && claims.len() > 1 {
            true => admit(delayed(allowed, claims.iter().filter_map(Claim::allowed))),
            false => admit(*allowed),
        }
    }
}

/// Answers the entries of a check.
fn check_entries(entries: &mut [Entry<'_>]) {
    // A shadow rule sees what it would see if it were enforced: a denied request costs it nothing.
    if charge_together(entries, false) {
        for entry in entries.iter_mut().filter(|entry| entry.is_shadow()) {
            charge_together(std::slice::from_mut(entry), true);
        }
    }
}

/// Charges all or none of the entries that are shadows, or of those that are not, and tells which.
/// Each rule that denies starts its lockout.
fn charge_together(entries: &mut [Entry<'_>], shadows: bool) -> bool {
    let takes_part = |entry: &&mut Entry<'_>| entry.is_shadow() == shadows;
    let is_barred = |entry: &mut Entry<'_>| {
        entry.locked_for().is_some() || (entry.may_wait_too_long() && entry.peek_locally().is_err())
    };
    let mut refused = false;
    if entries.iter_mut().filter(takes_part).any(is_barred) {
        // A lockout may end between two looks, so only an answer that denies stops the request.
        for entry in entries.iter_mut().filter(takes_part) {
            refused |= entry.answer.insert(entry.peek_locally()).is_err();
        }
    }
    if !refused {
        let mut claims = SmallVec::<[Claim<'_>; INLINE]>::new();
        for entry in entries.iter_mut().filter(takes_part) {
            claims.push(entry.claim());
        }
        let charged = check_distinct(&mut claims).is_ok();
        for (entry, claim) in entries.iter_mut().filter(takes_part).zip(&claims) {
            entry.answer = claim.answer();
            entry.charged = (charged && matches!(entry.op, Op::Take)).then(|| Charged::Local(claim.receipt()));
            // Another request may have lengthened the queue since the look above.
            if entry.may_wait_too_long() {
                entry.answer = entry.answer.map(|answer| entry.limit_delay(answer));
                refused |= matches!(entry.answer, Some(Err(_)));
            }
        }
        match (charged, refused) {
            (true, false) => return true,
            (true, true) => undo(&claims),
            (false, _) => {}
        }
    }
    for entry in entries.iter_mut().filter(takes_part) {
        if let Some(Err(denied)) = entry.answer {
            entry.answer = Some(Err(entry.lock_out_locally(denied)));
        }
    }
    false
}
