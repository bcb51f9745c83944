//! One thing to be done to one key, as a local table and a shared store both answer it.

use std::borrow::{Borrow, BorrowMut, Cow};

use super::fair::Sharer;
use super::rules::{ActiveRule, Limit, Plan};
use crate::algorithm::{Figures, KeyLimit};
use crate::operation::Answer;
use crate::policy::matching::{By, Key};
use crate::policy::permit::{Digests, Ticket, extend_fingerprint, fingerprint};
use crate::{Allowed, Claim, Denied, Reason, Receipt};

/// What is to be done to an entry's key.
///
/// A check's entries are all `Take` or `Probe`. Those of enforced rules are charged all or nothing. If they
/// are, so are those of each shadow rule by itself. The other operations do not depend on each other.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    /// Charges the cost if it fits.
    Take,
    /// As `Take`, but charges nothing: the cost only has to fit.
    Probe,
    /// Charges the cost whether or not it fits.
    Charge,
    /// Gives the cost back to the window of an earlier charge, or with `None` to the present window.
    Refund(Option<Charged>),
    /// Clears the key.
    Reset,
}

/// Where a cost was charged, with the words that tell in which window.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Charged {
    /// In the shared store. The words are the store's own, and any server can read them.
    Shared([u64; 2]),
    Local(Receipt),
    /// In the [relative](super::carry) that has this id.
    Retired(u64, Receipt),
}

/// Which of a rule's states an entry is about. A rule's entries lie together, with its `Count` first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// What the key has used of the rule's limit.
    Count,
    /// The failures that have been settled, under the same limit. `Count` also holds the attempts in flight.
    Failures,
    /// A bucket of one token, which is missing while the key is locked out. To take it starts a lockout.
    Lockout,
    /// The count of the request's client in a [fair](super::fair) rule, whose limit follows from the `Count`.
    Share,
}

/// A request's key under one rule, with the limit that holds for it.
#[derive(Clone)]
pub(crate) struct RuleKey<'a> {
    pub(crate) rule: &'a ActiveRule,
    pub(crate) plan: &'a Plan,
    /// Owned only if it came with the request or its permit.
    pub(crate) limit: Cow<'a, Limit>,
    /// The key in this process's tables.
    pub(crate) hash: u64,
    /// Stands for the bucket in a permit. Zero if the rule needs no settling.
    pub(super) fingerprint: u64,
    /// The key in the shared store, if that keeps the rule.
    pub(crate) digests: Option<Digests>,
    /// The request's client, if the rule is fair.
    pub(crate) sharer: Option<Sharer>,
}

pub(crate) struct Entry<'a> {
    pub(crate) key: RuleKey<'a>,
    pub(crate) role: Role,
    pub(crate) op: Op,
    /// The cost in this process's table. Every store leaves its answer here, unless another rule has
    /// denied the request first.
    pub(crate) claim: Claim<'a>,
    /// Where a shared store's `Take` was charged. A local one leaves its receipt in `claim`.
    pub(crate) charged: Option<Charged>,
    /// On a `Count`: the permit that a check has the store record, or that a settlement hands in.
    pub(crate) ticket: Option<Ticket>,
    /// If the ticket had been handed in before, so that the store changed nothing: its age in nanoseconds.
    pub(crate) repeat: Option<u64>,
    /// Whether a shared store did not answer, so that the outage setting did.
    pub(crate) outage: bool,
}

impl<'a> RuleKey<'a> {
    /// Gives the key the names by which other processes know it.
    #[inline(never)]
    pub(super) fn name_stably(&mut self, key: &Key<'_>) {
        let Self { rule, plan, .. } = *self;
        if rule.settles {
            let algorithm = self.limit.quota.algorithm().name();
            let mut hash = fingerprint(rule.name.as_str().bytes().chain([0]).chain(algorithm.bytes()));
            let mut extend = |bytes: &[u8]| hash = bytes.iter().copied().fold(hash, extend_fingerprint);
            write_plan((!rule.adjustable).then_some(&plan.name), &mut extend);
            write_key(rule, key, extend);
            self.fingerprint = hash;
        }
        #[cfg(feature = "redis")]
        if rule.is_shared {
            self.name_in_shared_store(key);
        }
    }

    /// The entry for the key's count, or for what else the rule keeps in this `role`.
    #[inline(always)]
    pub(super) fn entry(self, role: Role, op: Op, cost: u64) -> Entry<'a> {
        let claim = self.claim(role, op, cost);
        Entry::new(self, role, op, claim)
    }

    #[inline(always)]
    pub(super) fn claim(&self, role: Role, op: Op, cost: u64) -> Claim<'a> {
        let (table, limit) = match (role, &self.plan.failures, &self.rule.lockout) {
            (Role::Failures, Some(failures), _) => (failures, self.limit.local),
            (Role::Lockout, _, Some(lockout)) => (&lockout.table, KeyLimit::NONE),
            _ => (&self.plan.table, self.limit.local),
        };
        table.limiter.claim(&self.hash, cost).under(limit).uncharged_if(matches!(op, Op::Probe))
    }
}

/// Gives `out` the first of the bytes that name a bucket within its rule. They are a stored format, in which each
/// text is its length in eight big-endian bytes and then its bytes. An adjustable rule has one bucket for all
/// plans, and in place of the plan a length that no text has.
pub(crate) fn write_plan(plan: Option<&str>, mut out: impl FnMut(&[u8])) {
    out(&plan.map_or(u64::MAX, |plan| plan.len() as u64).to_be_bytes());
    out(plan.unwrap_or_default().as_bytes());
}

/// Gives `out` the rest of those bytes: the rule's `by`, an empty text and the [key](Key::write).
pub(super) fn write_key(rule: &ActiveRule, key: &Key<'_>, mut out: impl FnMut(&[u8])) {
    let mut write = |texts: &[&str]| {
        out(&texts.iter().map(|text| text.len() as u64).sum::<u64>().to_be_bytes());
        texts.iter().for_each(|text| out(text.as_bytes()));
    };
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
    #[inline(always)]
    pub(super) fn new(key: RuleKey<'a>, role: Role, op: Op, claim: Claim<'a>) -> Self {
        Self { key, role, op, claim, charged: None, ticket: None, repeat: None, outage: false }
    }

    #[inline(always)]
    pub(crate) fn rule(&self) -> &'a ActiveRule {
        self.key.rule
    }

    /// For cutting a list into each rule's entries.
    #[inline(always)]
    pub(crate) fn same_rule(&self, next: &Self) -> bool {
        next.role != Role::Count
    }

    pub(crate) fn starts_lockout(&self) -> bool {
        self.role == Role::Lockout && matches!(self.op, Op::Take)
    }

    #[inline(always)]
    pub(crate) fn allowed(&self) -> Option<&Allowed> {
        self.claim.allowed()
    }

    #[inline(always)]
    pub(crate) fn denied(&self) -> Option<&Denied> {
        self.claim.answer.as_ref()?.as_ref().err()
    }
}

impl<'a> Borrow<Claim<'a>> for Entry<'a> {
    #[inline(always)]
    fn borrow(&self) -> &Claim<'a> {
        &self.claim
    }
}

impl<'a> BorrowMut<Claim<'a>> for Entry<'a> {
    #[inline(always)]
    fn borrow_mut(&mut self) -> &mut Claim<'a> {
        &mut self.claim
    }
}

impl Op {
    /// Applies the operation to the key of `claim` alone.
    pub(crate) fn apply(self, claim: &Claim<'_>) -> Answer {
        match self {
            Self::Take => claim.check(),
            Self::Probe => claim.peek(),
            Self::Charge => claim.charge(),
            Self::Refund(Some(Charged::Local(receipt))) => claim.refund(Some(receipt.mark())),
            Self::Refund(Some(Charged::Retired(..))) => claim.costing(0).peek(),
            Self::Refund(_) => claim.refund(None),
            Self::Reset => claim.apply(crate::operation::Verb::Reset).0,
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

/// Whether the key is over its limit, and not merely in a queue for which its caller cannot wait.
pub(super) fn exceeds_limit(denied: &Denied) -> bool {
    denied.reason() == Reason::TooFast && denied.cost() > 0
}
