//! A verdict with each rule's own answer.

use std::time::Duration;

use smallvec::SmallVec;

use super::permit::Permit;
use super::verdict::{Name, Verdict};
use crate::{Allowed, Denied, Quota};

/// What [`try_check`](super::Policy::try_check) and [`peek`](super::Policy::peek) answer.
#[derive(Clone, Debug)]
#[must_use = "the request may have been denied"]
pub struct Decision {
    pub(super) verdict: Verdict,
    pub(super) rules: SmallVec<[RuleAnswer; 8]>,
}

impl Decision {
    /// Whether the request may go ahead, and which rule decided.
    #[inline]
    pub fn verdict(&self) -> Verdict {
        self.verdict.clone()
    }

    /// Every rule that applied, shadow rules too, in the order of the policy.
    pub fn rules(&self) -> &[RuleAnswer] {
        &self.rules
    }

    /// The names of the shadow rules that would have denied the request.
    pub fn shadow_denied(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().filter(|rule| rule.shadow && rule.is_allowed() == Some(false)).map(RuleAnswer::name)
    }

    /// The verdict's [`permit`](Verdict::permit).
    pub fn permit(&self) -> Option<&Permit> {
        self.verdict.permit()
    }

    /// Takes the [`permit`](Self::permit).
    pub fn into_permit(self) -> Option<Permit> {
        self.verdict.permit
    }
}

/// The [`verdict`](Decision::verdict), without a copy.
impl AsRef<Verdict> for Decision {
    fn as_ref(&self) -> &Verdict {
        &self.verdict
    }
}

/// Where a request's key stands under one rule.
///
/// When a check is denied, only the rules that denied it have figures. Use `peek` to see all.
#[derive(Clone, Copy, Debug)]
pub struct RuleAnswer {
    pub(super) name: Name,
    pub(super) index: usize,
    pub(super) bucket: u64,
    pub(super) quota: Quota,
    pub(super) cost: u64,
    pub(super) shadow: bool,
    pub(super) answer: Option<Result<Allowed, Denied>>,
}

impl RuleAnswer {
    /// The rule's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The rule's quota for this request.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// What the request costs under this rule.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Whether the rule is never enforced.
    pub fn is_shadow(&self) -> bool {
        self.shadow
    }

    /// The rule's own answer; `None` if another rule denied the request and this one was not consulted.
    pub fn answer(&self) -> Option<Result<Allowed, Denied>> {
        self.answer
    }

    /// Whether this rule admits the request.
    pub fn is_allowed(&self) -> Option<bool> {
        self.answer.map(|answer| answer.is_ok())
    }

    /// The whole units that the key can still spend.
    pub fn remaining(&self) -> Option<u64> {
        self.figure(Allowed::remaining, Denied::remaining)
    }

    /// The units that the key has used beyond its capacity, which only a settlement or a lower limit can cause.
    pub fn overdrawn(&self) -> Option<u64> {
        self.figure(Allowed::overdrawn, Denied::overdrawn)
    }

    /// The time until this rule admits the request; `None` if it does now, or never will.
    pub fn retry_after(&self) -> Option<Duration> {
        self.answer?.err()?.retry_after()
    }

    /// The time until the key's whole capacity remains.
    pub fn reset_after(&self) -> Option<Duration> {
        self.figure(Allowed::reset_after, Denied::reset_after)
    }

    /// The rule's place in [`Stats::rules`](super::Stats::rules).
    #[doc(hidden)]
    pub fn index(&self) -> usize {
        self.index
    }

    /// A hash that tells the rule's buckets apart. It means nothing outside this policy.
    #[doc(hidden)]
    pub fn bucket(&self) -> u64 {
        self.bucket
    }

    fn figure<T>(&self, allowed: fn(&Allowed) -> T, denied: fn(&Denied) -> T) -> Option<T> {
        self.answer.as_ref().map(|answer| answer.as_ref().map_or_else(denied, allowed))
    }
}
