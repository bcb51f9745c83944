//! One rule's part in a verb, as a local table and a shared store both answer it.

use std::borrow::Cow;

use super::rules::{ActiveRule, Limit, Plan};
use crate::algorithm::Figures;
use crate::clock::nanos;
use crate::operation::Answer;
use crate::policy::matching::{By, Key};
use crate::{Algorithm, Allowed, Claim, Denied, Reason, Receipt};

/// What is to be done to one key.
///
/// A check's entries are all `Take` or `Probe`. Those of enforced rules are charged all or nothing,
/// and those of shadow rules only if the others are. The other operations are independent of each other.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    /// Charges the cost if it fits. A denial as too fast starts the rule's lockout.
    Take,
    /// As `Take`, but charges nothing: the cost only has to fit.
    Probe,
    /// Decides the cost, and changes nothing.
    Peek,
    /// Charges the cost whether or not it fits.
    Charge,
    /// Gives the cost back to the window of an earlier charge, or with `None` to the present window.
    Refund(Option<Charged>),
    /// Clears the key and its lockout.
    Reset,
}

/// Where a cost was charged, with the record that tells in which window.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Charged {
    /// In the shared store. The words are the store's own, and any server can read them.
    Shared([u64; 2]),
    Local(Receipt),
}

pub(crate) struct Entry<'a> {
    pub(super) rule: &'a ActiveRule,
    /// Whose table holds the key.
    pub(super) plan: &'a Plan,
    /// Owned only if it was given with the request.
    pub(super) limit: Cow<'a, Limit>,
    /// The key's hash in this process's tables.
    pub(super) key: u64,
    /// Stands for the bucket in a permit. Zero if the rule needs no settling.
    pub(super) fingerprint: u64,
    /// In nanoseconds.
    pub(super) max_delay: u64,
    /// Whether a shared store keeps the rule.
    pub(super) is_shared: bool,
    /// Where the key's stable bytes start and end, for a shared store.
    pub(super) identity: (usize, usize),
    pub(crate) op: Op,
    pub(crate) cost: u64,
    /// Stays `None` if another rule denies the request first. A change that is stored needs none.
    pub(crate) answer: Option<Answer>,
    /// Set by a `Take` that charged.
    pub(crate) charged: Option<Charged>,
    /// Whether the outage setting answered.
    pub(crate) outage: bool,
}

/// Gives `out` the bytes that name a bucket within its rule. They are a stored format.
///
/// First comes the plan, and then the rule's `by`, an empty text and the [key](Key::write). Each text
/// is its length in eight big-endian bytes and then its bytes. An adjustable rule has one bucket
/// for all plans, and in place of the plan a length that no text has.
pub(super) fn write_identity(rule: &ActiveRule, plan: &Plan, key: &Key<'_>, mut out: impl FnMut(&[u8])) {
    if rule.adjustable {
        out(&u64::MAX.to_be_bytes());
    }
    let mut write = |texts: &[&str]| {
        out(&texts.iter().map(|text| text.len() as u64).sum::<u64>().to_be_bytes());
        texts.iter().for_each(|text| out(text.as_bytes()));
    };
    if !rule.adjustable {
        write(&[&plan.name]);
    }
    for by in &rule.by {
        match by {
            By::Ip => write(&["ip"]),
            By::User => write(&["user"]),
            By::Endpoint => write(&["endpoint"]),
            By::Header(name) => write(&["header:", name]),
        }
    }
    write(&[]);
    key.write(out);
}

impl<'a> Entry<'a> {
    pub(crate) fn is_shadow(&self) -> bool {
        self.rule.shadow
    }

    /// The cost in this process's table. That of a `Probe` is never charged.
    pub(crate) fn claim(&self) -> Claim<'a> {
        let limiter = &self.plan.table.limiter;
        let claim = match self.op {
            Op::Probe => limiter.condition(&self.key, self.cost),
            _ => limiter.claim(&self.key, self.cost),
        };
        claim.under(self.limit.local)
    }

    /// Decides the cost in this process's tables, lockout included, and changes nothing.
    pub(super) fn peek_locally(&self) -> Answer {
        let answer = self.limit_delay(self.claim().peek());
        match self.locked_for() {
            Some(left) => Err(locked_out(&answer, Reason::LockedOut, left)),
            None => answer,
        }
    }

    /// The nanoseconds that are left of the key's lockout in this process.
    pub(super) fn locked_for(&self) -> Option<u64> {
        let left = self.rule.lockout.as_ref()?.table.limiter.peek(&self.key, 0).ok()?.reset_after();
        (!left.is_zero()).then(|| nanos(left))
    }

    /// Starts the key's lockout in this process, if the rule has one and `denied` is too fast.
    /// Returns the denial with the wait that now holds.
    pub(super) fn lock_out_locally(&self, denied: Denied) -> Denied {
        let Some(lockout) = self.rule.lockout.as_ref().filter(|_| denied.reason() == Reason::TooFast) else {
            return denied;
        };
        // A lockout in force denies this check, so it is not extended. A full table counts the loss.
        let _ = lockout.table.limiter.check(&self.key);
        self.locked_for().map_or(denied, |left| locked_out(&Err(denied), Reason::TooFast, left))
    }

    /// Whether the caller's patience could turn an admission into a denial.
    pub(super) fn may_wait_too_long(&self) -> bool {
        self.max_delay < u64::MAX && self.limit.quota.algorithm() == Algorithm::LeakyBucket
    }

    /// As [`limit_delay`], under the request's own limit.
    pub(super) fn limit_delay(&self, answer: Answer) -> Answer {
        limit_delay(answer, self.max_delay)
    }

    /// Applies a `Charge`, a `Refund` or a `Reset` to this process's tables.
    pub(super) fn update_locally(&mut self) {
        self.answer = self.op.apply(&self.claim());
        // The count goes first. The other way round, a request in between would start a new lockout.
        if let (Op::Reset, Some(lockout)) = (self.op, self.lockout_claim()) {
            lockout.reset();
        }
    }

    /// The one token of the key's lockout in this process, which is missing while that is in force.
    pub(crate) fn lockout_claim(&self) -> Option<Claim<'a>> {
        Some(self.rule.lockout.as_ref()?.table.limiter.claim(&self.key, 1))
    }
}

impl Op {
    /// Applies a `Charge`, a `Refund` or a `Reset` to the key of `claim`.
    pub(crate) fn apply(self, claim: &Claim<'_>) -> Option<Answer> {
        match self {
            Self::Take | Self::Probe | Self::Peek => None,
            Self::Charge => Some(claim.charge()),
            Self::Refund(Some(Charged::Local(receipt))) => Some(claim.refund(Some(receipt.mark()))),
            Self::Refund(_) => Some(claim.refund(None)),
            Self::Reset => {
                claim.reset();
                None
            }
        }
    }
}

/// Turns an admission whose delay is above `max_delay` nanoseconds into a denial. It undoes nothing.
pub(crate) fn limit_delay(answer: Answer, max_delay: u64) -> Answer {
    match answer {
        Ok(allowed) if allowed.standing.delay() > max_delay => Err(too_late(&allowed, max_delay)),
        answer => answer,
    }
}

/// The denial of a request that a queue would admit, but hold for more than `max_delay` nanoseconds.
pub(crate) fn too_late(allowed: &Allowed, max_delay: u64) -> Denied {
    let figures = allowed.standing.figures(allowed.standing.delay().saturating_sub(max_delay));
    Denied::stating(Reason::TooFast, Figures { remaining: 0, ..figures })
}

/// The denial of a key whose lockout lasts `left` more nanoseconds, and whose limit gave `answer`.
/// Its wait covers both, since a retry that the limit denies would start another lockout.
pub(crate) fn locked_out(answer: &Answer, reason: Reason, left: u64) -> Denied {
    let figures = match answer {
        Ok(allowed) => allowed.standing.figures(0),
        Err(denied) if denied.reason() == Reason::NeverFits => return *denied,
        Err(denied) => denied.standing.figures(denied.retry_nanos().unwrap_or(0)),
    };
    let [wait, refill, reset] = [figures.wait, figures.refill, figures.reset].map(|time| time.max(left));
    Denied::stating(reason, Figures { remaining: 0, wait, refill, reset, ..figures })
}
