//! The verbs on this process's own tables.

use smallvec::SmallVec;

use super::conclude::{self, Admission, tightest};
use super::entry::{Charged, Entry, Op};
use super::plan::Verb;
use super::rules::{ActiveRule, Plan, Rules};
use super::select::INLINE;
use crate::Claim;
use crate::counter::Stripe;
use crate::limiter::claim::{check_distinct, undo};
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
        let planned = self.plan(verb, request, |entry, _| entries.push(entry))?;
        match verb {
            Verb::Check => check_entries(&mut entries),
            Verb::Peek => entries.iter_mut().for_each(|entry| entry.answer = Some(entry.peek_locally())),
            Verb::Settle(_) | Verb::Refund | Verb::Reset => entries.iter_mut().for_each(Entry::update_locally),
        }
        conclude(planned, &mut entries)
    }

    /// Whether every entry of this check would be a `Take` of the plain cost, by an enforced rule.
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
        let mut matches = SmallVec::<[(&ActiveRule, &Plan); INLINE]>::new();
        let mut claims = SmallVec::<[Claim<'_>; INLINE]>::new();
        let exempt = self.with_facts(
            request,
            #[inline(always)]
            |facts| {
                self.select(
                    facts,
                    #[inline(always)]
                    |rule, _, hash| {
                        let plan = rule.plan(request.plan);
                        let claim = plan.table.limiter.claim(&hash, request.cost.saturating_mul(rule.cost));
                        claim.prefetch();
                        claims.push(claim);
                        matches.push((rule, plan));
                    },
                );
                facts.exempt
            },
        );
        let (matches, claims) = (&matches[..], &mut claims[..]);
        let outcome = if exempt { Outcome::Exempt } else { Outcome::Allowed };
        if matches.is_empty() {
            self.unmatched.add_in(stripe, outcome);
        }
        if !exempt && let Err(refusal) = check_distinct(claims) {
            let (rule, plan) = matches[refusal.index()];
            if count_denial {
                rule.tally.add_in(stripe, Outcome::Denied);
            }
            return rule.decides(&plan.limit.quota, Err(refusal.denied()));
        }
        matches.iter().for_each(|(rule, _)| rule.tally.add_in(stripe, outcome));
        if exempt {
            return Verdict { exempt, ..Verdict::UNLIMITED };
        }
        tightest(matches.iter().zip(&*claims).filter_map(|(&(rule, plan), claim)| {
            Some(Admission { rule, quota: &plan.limit.quota, allowed: claim.allowed()?, weight: rule.cost })
        }))
    }
}

/// Answers the entries of a check.
fn check_entries(entries: &mut [Entry<'_>]) {
    let mut enforced: SmallVec<[_; INLINE]> = entries.iter_mut().filter(|entry| !entry.is_shadow()).collect();
    let admitted = charge_together(&mut enforced);
    drop(enforced);
    // A shadow rule sees what it would see if it were enforced: a denied request costs it nothing.
    for entry in entries.iter_mut().filter(|entry| admitted && entry.is_shadow()) {
        charge_together(&mut [entry]);
    }
}

/// Charges all of `entries` or none, and tells which. Each rule that denies starts its lockout.
fn charge_together(entries: &mut [&mut Entry<'_>]) -> bool {
    let is_barred = |entry: &&mut Entry<'_>| {
        entry.locked_for().is_some() || (entry.may_wait_too_long() && entry.peek_locally().is_err())
    };
    let refuses = |entry: &&mut Entry<'_>| matches!(entry.answer, Some(Err(_)));
    // A lockout may end between two looks, so only an answer that denies stops the request.
    if entries.iter().any(is_barred) {
        entries.iter_mut().for_each(|entry| entry.answer = Some(entry.peek_locally()));
    }
    if !entries.iter().any(refuses) {
        let mut claims: SmallVec<[_; INLINE]> = entries.iter().map(|entry| entry.claim()).collect();
        let charged = check_distinct(&mut claims).is_ok();
        for (entry, claim) in entries.iter_mut().zip(&claims) {
            entry.answer = claim.answer().map(|answer| entry.limit_delay(answer));
            entry.charged = (charged && matches!(entry.op, Op::Take)).then(|| Charged::Local(claim.receipt()));
        }
        if !entries.iter().any(refuses) {
            return true;
        }
        // Another request has lengthened a queue since the look above.
        if charged {
            undo(&claims);
        }
    }
    for entry in entries {
        entry.answer = entry.answer.map(|answer| answer.map_err(|denied| entry.lock_out_locally(denied)));
    }
    false
}
