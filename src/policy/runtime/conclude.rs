//! Turns the answers of a list of entries into a verdict, counts and a permit, wherever they came from.

use std::cmp::Reverse;

use super::entry::{Charged, Entry, Op};
use super::plan::Verb;
use super::rules::{ActiveRule, Rules};
use crate::counter::Stripe;
use crate::operation::Answer;
use crate::policy::counts::Outcome;
use crate::policy::decision::{Decision, RuleAnswer};
use crate::policy::error::{Error, ErrorKind};
use crate::policy::permit::{Permit, SHARED_STORE, Stub};
use crate::policy::verdict::{Decider, Verdict};
use crate::{Allowed, Denied, Quota, Reason};

/// The longest wait that a `concurrent` rule advises, in nanoseconds. A place can come back at any
/// moment, and the only certain time, the end of its `hold`, is minutes away.
const CONCURRENT_RETRY: u64 = 1_000_000_000;

impl ActiveRule {
    /// The verdict in which this rule decides.
    #[inline(always)]
    pub(super) fn decides(&self, quota: &Quota, answer: Answer) -> Verdict {
        let decider = Decider { name: self.name, index: self.index, quota: *quota, answer };
        Verdict { decider: Some(decider), ..Verdict::UNLIMITED }
    }
}

/// Finds the admission that decides: the one with room for the fewest further requests.
///
/// Each comes with its weight: what one more such request takes there, relative to the other rules.
/// Answers are large, so they are read where they lie.
#[inline(always)]
pub(super) fn tightest<'a, T>(mut admissions: impl Iterator<Item = (T, &'a Allowed, u64)>) -> Option<(T, &'a Allowed)> {
    // The room is remaining / weight, kept as a fraction. A rule of weight zero has endless room.
    let room = |allowed: &Allowed, weight| if weight == 0 { (1, 0) } else { (allowed.remaining(), weight) };
    let (first, allowed, weight) = admissions.next()?;
    let (mut tightest, mut least) = ((first, allowed), room(allowed, weight));
    for (next, allowed, weight) in admissions {
        let remaining = allowed.remaining();
        if u128::from(remaining) * u128::from(least.1) < u128::from(least.0) * u128::from(weight) {
            (tightest, least) = ((next, allowed), (remaining, weight));
        }
    }
    Some(tightest)
}

/// The deciding admission with the longest delay of `all`.
pub(super) fn delayed<'a>(deciding: &Allowed, all: impl Iterator<Item = &'a Allowed>) -> Allowed {
    deciding.with_delay(all.map(|allowed| allowed.standing.delay()).max().unwrap_or(0))
}

/// The verdict on a check or a peek. `planned` is what planning knew of it.
///
/// An admitted check is counted. A denial is left for [`Rules::count_denial`], since the caller may
/// yet answer it with something better than a refusal.
pub(super) fn verdict(planned: Verdict, entries: &mut [Entry<'_>]) -> Verdict {
    if entries.is_empty() {
        return planned;
    }
    for entry in entries.iter_mut().filter(|entry| entry.rule.is_concurrent()) {
        entry.answer = entry.answer.map(|answer| answer.map_err(retry_soon));
    }
    let entries = &*entries;
    let enforced = entries.iter().filter(|entry| !entry.rule.shadow);
    let denials = enforced.clone().filter_map(|entry| Some((entry, entry.answer.as_ref()?.as_ref().err()?)));
    let mut verdict = match denials.min_by_key(|(_, denied)| Reverse(denied.retry_nanos().unwrap_or(u64::MAX))) {
        Some((entry, denied)) => entry.rule.decides(&entry.limit.quota, Err(*denied)),
        None => {
            let admissions = enforced.filter_map(|entry| {
                let weight = if entry.rule.unit.is_some() { entry.cost } else { entry.rule.cost };
                Some((entry, entry.answer.as_ref()?.as_ref().ok()?, weight))
            });
            tightest(admissions.clone()).map_or(Verdict::UNLIMITED, |(entry, allowed)| {
                entry.rule.decides(&entry.limit.quota, Ok(delayed(allowed, admissions.map(|(_, allowed, _)| allowed))))
            })
        }
    };
    verdict.skipped = planned.skipped;
    verdict.outage = entries.iter().any(|entry| entry.outage);
    if verdict.is_allowed() {
        let stripe = Stripe::mine();
        for entry in entries {
            let would_deny = matches!(entry.answer, Some(Err(_)));
            verdict.shadow_denied |= would_deny;
            if !matches!(entry.op, Op::Peek) {
                entry.rule.tally.add_in(stripe, if would_deny { Outcome::ShadowDenied } else { Outcome::Allowed });
            }
        }
    }
    verdict
}

fn retry_soon(denied: Denied) -> Denied {
    match (denied.reason(), denied.retry_nanos()) {
        (Reason::TooFast, Some(wait)) => {
            Denied::stating(Reason::TooFast, denied.standing.figures(wait.min(CONCURRENT_RETRY)))
        }
        _ => denied,
    }
}

/// The permit of an admitted check, if one of its rules has to be settled.
pub(super) fn permit(verdict: &Verdict, entries: &[Entry<'_>]) -> Option<Permit> {
    let to_settle = entries.iter().filter(|entry| entry.rule.needs_settling() && !matches!(entry.op, Op::Peek));
    let stub = |entry: &Entry<'_>| {
        let (table, cost, receipt) = match (entry.op, entry.charged) {
            (Op::Take, Some(Charged::Shared(receipt))) => (SHARED_STORE, entry.cost, receipt),
            (Op::Take, Some(Charged::Local(receipt))) => (entry.plan.table.id, entry.cost, receipt.to_words()),
            // Nothing was paid, so settling charges all that was used.
            _ => (entry.plan.table.id, 0, [0; 2]),
        };
        Stub { bucket: entry.fingerprint, table, cost, receipt }
    };
    // A shadow rule that would have denied the request has nothing to give back.
    let admitted = to_settle.clone().filter(|entry| matches!(entry.answer, Some(Ok(_))));
    (verdict.is_allowed() && to_settle.count() > 0).then(|| Permit(admitted.map(stub).collect()))
}

/// `verdict` with each rule's answer and the permit.
fn decision(verdict: Verdict, entries: &[Entry<'_>]) -> Decision {
    let answer = |entry: &Entry<'_>| RuleAnswer {
        name: entry.rule.name,
        index: entry.rule.index,
        bucket: entry.key ^ entry.plan.table.id,
        quota: entry.limit.quota,
        cost: if let Op::Probe = entry.op { 0 } else { entry.cost },
        shadow: entry.rule.shadow,
        // After a denial, the figures of a rule that had room would count a cost that it was not charged.
        answer: entry.answer.filter(|answer| {
            verdict.is_allowed() || matches!(entry.op, Op::Peek) || (answer.is_err() && !entry.rule.shadow)
        }),
    };
    let mut decision =
        Decision { verdict, rules: entries.iter().map(answer).collect(), permit: permit(&verdict, entries) };
    decision.rules.sort_unstable_by_key(|rule| rule.index);
    decision
}

/// Whether every change of a settlement, a refund or a reset was stored.
pub(super) fn stored(entries: &[Entry<'_>]) -> Result<(), Error> {
    let enforced_or_reset = entries.iter().filter(|entry| !entry.rule.shadow || matches!(entry.op, Op::Reset));
    let Some((rule, denied)) = { enforced_or_reset }.find_map(|entry| Some((entry.rule.name, entry.answer?.err()?)))
    else {
        return Ok(());
    };
    Err(match denied.reason() {
        Reason::TableFull => {
            ErrorKind::TableFull.error(format!("rule {rule:?} has no room for the key; raise its max_keys"))
        }
        _ => ErrorKind::Unavailable
            .error(format!("rule {rule:?} may be unchanged, since the shared store did not answer")),
    })
}

impl Rules {
    /// The decision on a check or a peek. A check is counted, whatever its verdict.
    pub(super) fn conclude_in_full(&self, verb: Verb<'_>, planned: Verdict, entries: &mut [Entry<'_>]) -> Decision {
        let verdict = verdict(planned, entries);
        if let Verb::Check = verb {
            self.count_if_denied(&verdict);
        }
        decision(verdict, entries)
    }

    pub(crate) fn count_if_denied(&self, verdict: &Verdict) {
        if !verdict.is_allowed() {
            self.count_denial(verdict, false);
        }
    }

    /// Counts the denial of `verdict` for its rule, unless it has none or a reload has removed it.
    #[inline]
    pub(crate) fn count_denial(&self, verdict: &Verdict, degraded: bool) {
        if let Some(rule) = self.decider(verdict) {
            rule.tally.add(if degraded { Outcome::Degraded } else { Outcome::Denied });
        }
    }
}
