//! Charges the rules that apply, counts the outcomes and gives the verdict.

use smallvec::SmallVec;

use super::counts::{Outcome, Seat};
use super::select::{INLINE, Match, Rules};
use super::verdict::Decision;
use super::{Request, Verdict};
use crate::engine::Answer;
use crate::joint::check_distinct;
use crate::{Allowed, Claim};

impl Rules {
    /// Decides `request` in the local tables, and counts the outcome.
    #[inline]
    pub(crate) fn check(&self, request: &Request<'_>) -> Verdict {
        let verdict = self.decide(request);
        if !verdict.is_allowed() {
            self.count_denial(&verdict, false);
        }
        verdict
    }

    /// As [`check`](Self::check), but a denial is left for the caller to count.
    pub(crate) fn decide(&self, request: &Request<'_>) -> Verdict {
        let mut enforced = SmallVec::<[Match<'_>; INLINE]>::new();
        let mut shadows = SmallVec::<[Match<'_>; INLINE]>::new();
        let mut claims = SmallVec::<[Claim<'_>; INLINE]>::new();
        let skipped = self.select(request, |matched, _| {
            if matched.rule.shadow {
                shadows.push(matched);
            } else {
                claims.push(matched.bucket.limiter.claim(&matched.key, matched.cost));
                enforced.push(matched);
            }
        });
        if let Some(verdict) = skipped {
            return verdict;
        }
        if let Err(refusal) = check_distinct(&mut claims) {
            return enforced[refusal.index()].decides(Err(refusal.denied()));
        }
        let enforced = enforced.iter().zip(&claims).filter_map(|(matched, claim)| Some((*matched, claim.answer()?)));
        // A shadow rule sees what it would see if it were enforced: a denied request costs it nothing.
        let shadows = shadows.iter().map(|m| (*m, m.bucket.limiter.check_n(&m.key, m.cost)));
        admit(enforced.chain(shadows))
    }

    /// Counts the denial of `verdict` for its rule, unless a reload has removed that.
    pub(crate) fn count_denial(&self, verdict: &Verdict, degraded: bool) {
        if let Some(rule) = self.decider(verdict) {
            rule.tally.add(Seat::mine(), if degraded { Outcome::Degraded } else { Outcome::Denied });
        }
    }
}

/// The verdict on answers that were got elsewhere, counted as by [`Rules::decide`].
///
/// If an enforced rule denies, the other answers may be left out.
#[allow(dead_code, reason = "for stores other than the local one")]
pub(crate) fn settle<'a>(answers: impl Iterator<Item = (Match<'a>, Answer)> + Clone) -> Verdict {
    let denials = answers.clone().filter_map(|(m, answer)| Some((m, answer.err().filter(|_| !m.rule.shadow)?)));
    match denials.min_by_key(|(_, denied)| std::cmp::Reverse(denied.retry_nanos().unwrap_or(u64::MAX))) {
        Some((matched, denied)) => matched.decides(Err(denied)),
        None => admit(answers),
    }
}

/// Counts a request that no enforced rule denied, and finds the tightest of them.
#[inline(always)]
fn admit<'a>(answers: impl Iterator<Item = (Match<'a>, Answer)>) -> Verdict {
    let seat = Seat::mine();
    let (mut tightest, mut delay, mut shadow_denied) = (None::<(Match<'_>, Allowed)>, 0, false);
    for (matched, answer) in answers {
        matched.rule.tally.add(seat, if answer.is_ok() { Outcome::Allowed } else { Outcome::ShadowDenied });
        match answer {
            Ok(_) if matched.rule.shadow => {}
            Ok(allowed) => {
                delay = delay.max(allowed.standing.delay());
                // Compares remaining / cost without dividing.
                let scaled =
                    |allowed: &Allowed, by: &Match<'_>| u128::from(allowed.remaining()) * u128::from(by.rule.cost);
                if tightest.as_ref().is_none_or(|(best, least)| scaled(&allowed, best) < scaled(least, &matched)) {
                    tightest = Some((matched, allowed));
                }
            }
            Err(_) => shadow_denied = true,
        }
    }
    let verdict = tightest.map_or(Verdict::UNLIMITED, |(rule, allowed)| rule.decides(Ok(allowed.with_delay(delay))));
    Verdict { shadow_denied, ..verdict }
}

impl Match<'_> {
    #[inline(always)]
    fn decides(&self, answer: Answer) -> Verdict {
        let decision = Decision { name: self.rule.name, index: self.rule.index, quota: self.bucket.quota, answer };
        Verdict { decision: Some(decision), ..Verdict::UNLIMITED }
    }
}
