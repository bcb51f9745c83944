//! One limit's part in a request, and how it is charged on this server.

use smallvec::SmallVec;

use super::earmarks::{Earmark, Earmarks};
use super::unclaimed::Unclaimed;
use crate::limiter::joint::{check_distinct, undo};
use crate::limiter::share::Curve;
use crate::policy::OnOutage;
use crate::policy::permit::Ticket;
use crate::policy::runtime::entry::{Charged, Op, Role, limit_delay};
use crate::redis::answer::{Answer, Source};
use crate::redis::cache::table::EntryRef;
use crate::redis::script::key::SharedKey;
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Ask, ScriptOp, Step};
use crate::redis::transport::call::Failure;
use crate::{Algorithm, Allowed, Claim, Denied, Quota};

pub(in crate::redis) struct Part<'a> {
    /// `None` for a rule that stays local.
    pub shared: Option<SharedKey<'a>>,
    /// The limit on this server: the only one of a local rule, and otherwise that for outages.
    pub local: Option<Claim<'a>>,
    quota: Quota,
    pub op: Op,
    pub cost: u64,
    pub on_outage: OnOutage,
    pub shadow: bool,
    /// The longest that the request may be held in a queue, in nanoseconds.
    pub max_delay: u64,
    pub role: Role,
    /// For a `Share`, its rule's curve and its client's handicap.
    pub curve: Option<Box<(Curve, f32)>>,
    /// Whether a denial starts a lockout, so that it must be Redis's own, whatever the other parts say.
    pub may_lock_out: bool,
    /// The permit to record or to hand in, and the nanoseconds for which the rule's are guarded.
    pub ticket: Option<Ticket>,
    pub guard: u64,
    /// Whether a reset is noted even with no ticket in the record, since a correction may follow a settlement.
    pub marks_always: bool,
    /// Whether a peek updates the table for outages, as a check does. Most must not: only a check can tell that table
    /// later that the key has been reset.
    pub follows_peek: bool,
    /// The ticket's age in nanoseconds, if it had been handed in before.
    pub repeat: Option<u64>,
    /// The keys in the rule's other shape that a change also goes to, and whether it goes only to those.
    pub(super) relatives: Vec<SharedKey<'a>>,
    pub(super) spares_own: bool,
    /// Why the key could not be raised to its relatives, so that Redis must not decide it.
    pub(super) failure: Option<Failure>,
    /// Stays `None` if another limit denies the request before this one is asked.
    pub answer: Option<Answer>,
    /// The answer is that of a peek, and the charge is still to be made.
    pub(super) peeked: bool,
    /// Some part of its rule is denied, so it is not charged even if the request goes on.
    pub(super) barred: bool,
    pub(super) paid: Paid,
    earmark: Option<Earmark<'a>>,
    pub(super) unclaimed: SmallVec<[Box<Unclaimed>; 2]>,
    /// The check has ended, so what was paid is its caller's.
    handed_over: bool,
}

/// Each state is the one that the charge left in Redis.
#[derive(Clone, Copy)]
pub(super) enum Paid {
    Nothing,
    Locally,
    FromLease(EntryRef, KeyState),
    ToRedis(KeyState),
}

impl<'a> Part<'a> {
    pub fn new(
        shared: Option<SharedKey<'a>>,
        local: Option<Claim<'a>>,
        quota: Quota,
        (op, cost): (Op, u64),
        on_outage: OnOutage,
    ) -> Self {
        Self {
            shared,
            local,
            quota,
            op,
            cost,
            on_outage,
            shadow: false,
            max_delay: u64::MAX,
            role: Role::Count,
            curve: None,
            may_lock_out: false,
            ticket: None,
            guard: 0,
            marks_always: false,
            follows_peek: false,
            repeat: None,
            relatives: Vec::new(),
            spares_own: false,
            failure: None,
            barred: false,
            answer: None,
            peeked: false,
            paid: Paid::Nothing,
            earmark: None,
            unclaimed: SmallVec::new(),
            handed_over: false,
        }
    }

    /// Where an admitted check was charged.
    pub fn charged(&self) -> Option<Charged> {
        match self.paid {
            Paid::Nothing => None,
            Paid::Locally => Some(Charged::Local(self.local.as_ref()?.receipt())),
            Paid::FromLease(_, after) | Paid::ToRedis(after) => {
                Some(Charged::Shared(after.to_receipt(&self.shared?.limit)))
            }
        }
    }

    /// For cutting a list into each rule's parts.
    pub(super) fn same_rule(&self, next: &Self) -> bool {
        next.role != Role::Count
    }

    pub(super) fn ask(&self) -> Ask {
        Ask { cost: self.cost, shadow: self.shadow, max_delay: self.max_delay }
    }

    /// The step that does `op` to `key`, which is this part's.
    pub(super) fn step(&self, runner: &Runner, key: &SharedKey<'_>, op: ScriptOp) -> Step {
        let step = runner.step_for(key, op);
        if let Some(curve) = &self.curve { step.on_curve(curve) } else { step }
    }

    pub(super) fn is_denied(&self) -> bool {
        self.answer.is_some_and(|answer| !answer.is_allowed())
    }

    pub(super) fn refuses(&self) -> bool {
        !self.shadow && self.is_denied()
    }

    pub(super) fn is_queue(&self) -> bool {
        self.quota.algorithm() == Algorithm::LeakyBucket
    }

    /// Whether a change is one for Redis. What an outage charged here is also given back here.
    pub fn is_in_redis(&self) -> bool {
        self.shared.is_some() && !matches!(self.op, Op::Refund(Some(Charged::Local(_))))
    }

    /// Whether a peek has found room for a cost that is yet to be charged.
    pub(super) fn is_due(&self) -> bool {
        self.peeked && matches!(self.op, Op::Take) && !self.barred && !self.is_denied()
    }

    /// Whether a local rule, or the limit for outages, is yet to be charged.
    pub(super) fn owes_locally(&self) -> bool {
        self.is_due() && (self.shared.is_none() || self.answer.is_some_and(|answer| answer.source() == Source::Outage))
    }

    pub(super) fn peek_locally(&mut self) -> Option<Result<Allowed, Denied>> {
        self.peeked = self.local.is_some();
        Some(limit_delay(self.local.as_ref()?.peek(), self.max_delay))
    }

    /// Keeps the room that a local rule's peek has found, for as long as Redis takes to answer. A
    /// request that needs no Redis only leaves alone the room that others keep.
    pub(super) fn set_aside(&mut self, earmarks: &'a Earmarks, needs_redis: bool) {
        let (Some(claim), Some(Ok(peeked))) = (&self.local, self.answer.map(|answer| answer.result())) else { return };
        match self.quota.algorithm() {
            _ if self.shadow || self.cost == 0 => {}
            _ if !needs_redis && !earmarks.may_cover(claim.bucket()) => {}
            Algorithm::TokenBucket | Algorithm::LeakyBucket if self.role != Role::Share => {
                match earmarks.take(claim.bucket(), &self.quota, &peeked, self.cost) {
                    Ok(earmark) => self.earmark = Some(earmark),
                    Err(denied) => self.answer = Some(Answer::new(Err(denied), Source::Redis)),
                }
            }
            // The others take a charge back in full.
            _ if needs_redis => pay_locally([self]),
            _ => {}
        }
    }

    /// Gives back what this part holds or has paid in this server's tables. Returns what it had
    /// paid, of which the caller gives back the rest.
    pub(super) fn take_back(&mut self) -> Paid {
        self.earmark = None;
        self.unclaimed.iter_mut().for_each(|it| it.hand_over());
        if let Paid::Locally = self.paid {
            undo(self.local.as_slice());
        }
        std::mem::replace(&mut self.paid, Paid::Nothing)
    }

    pub(super) fn hand_over(&mut self) {
        self.handed_over = true;
        self.unclaimed.iter_mut().for_each(|it| it.hand_over());
    }
}

/// A check that is dropped yields no permit, so it gives its places in flight back by itself.
impl Drop for Part<'_> {
    fn drop(&mut self) {
        if !self.handed_over && matches!((self.paid, self.quota.algorithm()), (Paid::Locally, Algorithm::Concurrent)) {
            undo(self.local.as_slice());
        }
    }
}

/// Turns peeks on this server into charges, all or nothing.
pub(super) fn pay_locally<'p, 'a: 'p>(parts: impl IntoIterator<Item = &'p mut Part<'a>>) {
    let mut parts: SmallVec<[_; 4]> = parts.into_iter().collect();
    // A place in a queue is the hardest to take back, so it is charged last.
    parts.sort_by_key(|part| part.is_queue());
    // The earmarks go first, so that no other request finds this one counted twice.
    parts.iter_mut().for_each(|part| (part.earmark, part.peeked) = (None, false));
    let mut claims: SmallVec<[_; 4]> = parts.iter_mut().filter_map(|part| part.local.take()).collect();
    let paid = if check_distinct(&mut claims) { Paid::Locally } else { Paid::Nothing };
    for (part, claim) in parts.into_iter().zip(claims) {
        if let (Some(result), Some(peek)) = (claim.answer(), part.answer) {
            part.answer = Some(Answer::new(limit_delay(result, part.max_delay), peek.source()));
        }
        (part.paid, part.local) = (paid, Some(claim));
    }
}
