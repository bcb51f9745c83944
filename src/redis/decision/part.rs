//! One limit's part in a request, and how it is charged on this server.

use super::holds::{Hold, Holds};
use crate::redis::answer::{Answer, Source};
use crate::redis::cache::table::EntryRef;
use crate::redis::script::key::SharedKey;
use crate::redis::script::state::KeyState;
use crate::{Algorithm, Allowed, Claim, Denied, Quota, limiter::claim};

pub(in crate::redis) struct Part<'a> {
    /// `None` for a rule that stays local.
    pub subject: Option<SharedKey<'a>>,
    /// The limit on this server: the only one of a local rule, and otherwise that for outages.
    pub local: Option<Claim<'a>>,
    quota: &'a Quota,
    pub cost: u64,
    pub shadow: bool,
    pub paid: Paid,
    hold: Option<Hold<'a>>,
    /// The answer is that of a peek, and the charge is still to be made.
    pub peeked: bool,
    /// Stays `None` if another limit denies the request before this one is asked.
    pub answer: Option<Answer>,
}

/// Each reading is the state that the charge left in Redis.
#[derive(Clone, Copy)]
pub(in crate::redis) enum Paid {
    Nothing,
    Locally,
    FromLease(EntryRef, KeyState),
    ToRedis(KeyState),
}

impl<'a> Part<'a> {
    pub fn new(subject: Option<SharedKey<'a>>, local: Option<Claim<'a>>, quota: &'a Quota, cost: u64) -> Self {
        let paid = Paid::Nothing;
        Self { subject, local, quota, cost, shadow: false, paid, hold: None, peeked: false, answer: None }
    }

    pub fn refuses(&self) -> bool {
        !self.shadow && self.answer.is_some_and(|answer| !answer.is_allowed())
    }

    pub fn is_queue(&self) -> bool {
        self.quota.algorithm() == Algorithm::LeakyBucket
    }

    /// Whether a local rule, or the limit for outages, is yet to be charged.
    pub fn owes_locally(&self) -> bool {
        self.peeked && (self.subject.is_none() || self.answer.is_some_and(|answer| answer.source() == Source::Outage))
    }

    pub fn peek_locally(&mut self) -> Option<Result<Allowed, Denied>> {
        self.peeked = self.local.is_some();
        self.local.as_ref().map(Claim::peek)
    }

    /// Keeps the room that a local rule's peek has found, for as long as Redis takes to answer. A
    /// request that needs no Redis only leaves alone the room that others keep.
    pub fn set_aside(&mut self, holds: &'a Holds, needs_redis: bool) {
        let (Some(claim), Some(Ok(peeked))) = (&self.local, self.answer.map(|answer| answer.result())) else { return };
        match self.quota.algorithm() {
            _ if self.shadow || self.cost == 0 => {}
            _ if !needs_redis && !holds.may_cover(claim.bucket()) => {}
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                match holds.take(claim.bucket(), self.quota, &peeked, self.cost) {
                    Ok(hold) => self.hold = Some(hold),
                    Err(denied) => self.answer = Some(Answer::new(Err(denied), Source::Redis)),
                }
            }
            // A window or a log takes a charge back in full.
            _ if needs_redis => self.pay_locally(),
            _ => {}
        }
    }

    /// Turns a peek on this server into its charge.
    pub fn pay_locally(&mut self) {
        // The hold goes first, so that no other request finds this one counted twice.
        (self.hold, self.peeked) = (None, false);
        let (Some(claim), Some(peek)) = (&mut self.local, self.answer) else { return };
        if claim::check_distinct(std::slice::from_mut(claim)).is_ok() {
            self.paid = Paid::Locally;
        }
        self.answer = claim.answer().map(|result| Answer::new(result, peek.source()));
    }

    /// Gives back what this part holds or has paid in this server's tables.
    pub fn undo_locally(&mut self) {
        self.hold = None;
        if let Paid::Locally = self.paid {
            claim::undo(self.local.as_slice());
        }
    }
}
