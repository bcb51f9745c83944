//! The outcomes that a policy counts.

use crate::counter::{Counters, Stripe};

/// How often each outcome has happened. No count ever goes down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Admitted requests that the rule charged. Each rule that applied counts one.
    pub allowed: u64,
    /// Requests that were refused. Only the deciding rule counts one.
    pub denied: u64,
    /// Denials that got a lesser answer in place of a refusal. They are not in `denied`.
    pub degraded: u64,
    /// Admitted requests that this shadow rule would have denied.
    pub shadow_denied: u64,
    /// Exempt requests to which the rule would have applied.
    pub exempt: u64,
    /// Requests that skipped this rule because their caller [cannot settle](super::Request::without_settling).
    pub skipped: u64,
    /// Requests that `[deny]` or a ban refused. They are counted under no rule.
    pub blocked: u64,
    /// Admitted requests whose permit could not be recorded, in an outage or for lack of room. Such a permit
    /// can be settled more than once.
    pub unrecorded: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Allowed,
    Denied,
    Degraded,
    ShadowDenied,
    Exempt,
    Skipped,
    Blocked,
    Unrecorded,
}

const OUTCOMES: usize = Outcome::Unrecorded as usize + 1;

/// One rule's counters. Clones share them.
#[derive(Clone)]
pub(crate) struct Tally(Counters<OUTCOMES>);

impl Tally {
    pub(super) fn new() -> Self {
        Self(Counters::new())
    }

    pub(super) fn memory() -> usize {
        Counters::<OUTCOMES>::memory()
    }

    #[inline]
    pub(super) fn add(&self, outcome: Outcome) {
        self.0.add(outcome as usize);
    }

    #[inline]
    pub(super) fn add_in(&self, stripe: Stripe, outcome: Outcome) {
        self.0.add_in(stripe, outcome as usize);
    }

    pub(super) fn read(&self) -> Counts {
        let sum = |outcome: Outcome| self.0.sum(outcome as usize);
        Counts {
            allowed: sum(Outcome::Allowed),
            denied: sum(Outcome::Denied),
            degraded: sum(Outcome::Degraded),
            shadow_denied: sum(Outcome::ShadowDenied),
            exempt: sum(Outcome::Exempt),
            skipped: sum(Outcome::Skipped),
            blocked: sum(Outcome::Blocked),
            unrecorded: sum(Outcome::Unrecorded),
        }
    }
}
