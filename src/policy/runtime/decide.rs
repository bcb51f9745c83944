//! Charges the rules that apply, counts the outcomes and gives the verdict.

use smallvec::SmallVec;

use super::select::{INLINE, Match, Rules};
use crate::limiter::claim::check_distinct;
use crate::operation::Answer;
use crate::policy::counts::{Outcome, Seat};
use crate::policy::request::Request;
use crate::policy::verdict::{Decision, Verdict};
use crate::{Allowed, Claim};

impl Rules {
    /// Decides `request` in the local tables, and counts the outcome.
    #[inline]
    pub(crate) fn check(&self, request: &Request<'_>) -> Verdict {
        self.charge(request, true)
    }

    /// As [`check`](Self::check), but a denial is left for the caller to count.
    #[cfg(feature = "tower")]
    pub(crate) fn decide(&self, request: &Request<'_>) -> Verdict {
        self.charge(request, false)
    }

    fn charge(&self, request: &Request<'_>, count_denial: bool) -> Verdict {
        let mut enforced = SmallVec::<[Match<'_>; INLINE]>::new();
        let mut shadows = SmallVec::<[Match<'_>; INLINE]>::new();
        let mut claims = SmallVec::<[Claim<'_>; INLINE]>::new();
        let skipped = self.select(request, |matched, _| {
            if matched.rule.shadow {
                shadows.push(matched);
            } else {
                claims.push(matched.bucket.limiter.claim(&matched.key, matched.cost));
                enforced.push(matched);
                claims[claims.len() - 1].prefetch();
            }
        });
        if let Some(verdict) = skipped {
            return verdict;
        }
        if let Err(refusal) = check_distinct(&mut claims) {
            let refuser = &enforced[refusal.index()];
            if count_denial {
                refuser.rule.tally.add(Seat::mine(), Outcome::Denied);
            }
            return refuser.decides(Err(refusal.denied()), false);
        }
        // A shadow rule sees what it would see if it were enforced: a denied request costs it nothing.
        let shadows = shadows.iter().map(|m| (*m, m.bucket.limiter.check_n(&m.key, m.cost).is_ok()));
        let claims = &claims[..];
        admit(&enforced, |place| claims[place].allowed(), shadows)
    }

    /// Counts the denial of `verdict` for its rule, unless a reload has removed that.
    pub(crate) fn count_denial(&self, verdict: &Verdict, degraded: bool) {
        if let Some(rule) = self.decider(verdict) {
            rule.tally.add(Seat::mine(), if degraded { Outcome::Degraded } else { Outcome::Denied });
        }
    }
}

/// Counts a request that every enforced rule has admitted, and finds the tightest of them.
///
/// Answers are large, so they are read where they lie and only the tightest is copied.
#[inline(always)]
pub(crate) fn admit<'a, 'b>(
    enforced: &[Match<'a>],
    answer: impl Fn(usize) -> Option<&'b Allowed>,
    shadows: impl Iterator<Item = (Match<'a>, bool)>,
) -> Verdict {
    let seat = Seat::mine();
    let mut shadow_denied = false;
    for (matched, fits) in shadows {
        matched.rule.tally.add(seat, if fits { Outcome::Allowed } else { Outcome::ShadowDenied });
        shadow_denied |= !fits;
    }
    // The least of remaining / cost, kept as a fraction. It starts out infinite.
    let (mut tightest, mut least, mut delay) = (0, (1u64, 0u64), 0);
    for (place, Match { rule, .. }) in enforced.iter().enumerate() {
        rule.tally.add(seat, Outcome::Allowed);
        let Some(allowed) = answer(place) else { continue };
        delay = delay.max(allowed.standing.delay());
        let room = (allowed.remaining(), rule.cost);
        if u128::from(room.0) * u128::from(least.1) < u128::from(least.0) * u128::from(room.1) {
            (tightest, least) = (place, room);
        }
    }
    match enforced.get(tightest).and_then(|matched| Some((matched, answer(tightest)?))) {
        Some((matched, allowed)) if delay == 0 => matched.decides(Ok(*allowed), shadow_denied),
        Some((matched, allowed)) => matched.decides(Ok(allowed.with_delay(delay)), shadow_denied),
        None => Verdict { shadow_denied, ..Verdict::UNLIMITED },
    }
}

impl Match<'_> {
    #[inline(always)]
    pub(crate) fn decides(&self, answer: Answer, shadow_denied: bool) -> Verdict {
        let decision = Decision { name: self.rule.name, index: self.rule.index, quota: self.bucket.quota, answer };
        Verdict { decision: Some(decision), shadow_denied, ..Verdict::UNLIMITED }
    }
}
