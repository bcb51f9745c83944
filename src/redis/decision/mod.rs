//! Decides one request under one or more limits, all or nothing.
//!
//! What cannot be undone is charged last: this server's buckets, and on Cluster the leaky queues.

mod call;
mod fallback;
pub(super) mod holds;
pub(super) mod part;

use std::sync::Arc;

use smallvec::SmallVec;

use self::call::StepCall;
use self::part::{Paid, Part};
use crate::policy::OnOutage;
use crate::redis::answer::{Answer, Source};
use crate::redis::cache::leases::CacheAnswer;
use crate::redis::cache::table::EntryKind;
use crate::redis::script::key;
use crate::redis::script::key::SharedKey;
use crate::redis::script::state::{KeyState, ScriptQuota};
use crate::redis::script::wire::{Op, Record, Step};
use crate::redis::store::{OUTAGE_ANSWERS, OVERLOAD_ANSWERS, REDIS_CHECKS, StoreInner};
use crate::redis::transport::call::Failure;
use crate::{Allowed, Denied, Reason};

/// Nanoseconds after which a request that was denied for an outage should try again.
const OUTAGE_RETRY: u64 = 1_000_000_000;

fn refused(parts: &[Part<'_>]) -> bool {
    parts.iter().any(Part::refuses)
}

/// The shared queue to charge next. The fullest goes first, as the likeliest to refuse after all.
fn next_queue<'a, 'b>(parts: &'a mut [Part<'b>]) -> Option<&'a mut Part<'b>> {
    let room = |part: &Part<'_>| Some(part.answer?.result().ok()?.remaining() / part.cost);
    parts.iter_mut().filter(|part| part.peeked && !part.owes_locally()).min_by_key(|part| (part.shadow, room(part)))
}

/// The part to charge next on this server. A shadow rule sees only what the others admit.
fn next_local<'a, 'b>(parts: &'a mut [Part<'b>]) -> Option<&'a mut Part<'b>> {
    parts.iter_mut().filter(|part| part.owes_locally()).min_by_key(|part| (part.shadow, part.is_queue()))
}

impl StoreInner {
    pub fn step_for(&self, subject: &SharedKey<'_>, op: Op) -> Step {
        self.step(self.key_of(subject), &subject.shape, op)
    }

    pub fn key_of(&self, subject: &SharedKey<'_>) -> Vec<u8> {
        key::key(&self.router.connector.stem, subject.name, subject.shape.kind, subject.identity)
    }

    /// Leaves an answer in each part that was asked. If any refuses, none stays charged.
    pub async fn decide<'a>(self: &'a Arc<Self>, parts: &mut [Part<'a>]) {
        self.decide_here(parts);
        let needs_redis = parts.iter().any(|part| part.answer.is_none());
        for index in 0..parts.len() {
            if parts[index].owes_locally() && !refused(parts) {
                parts[index].set_aside(&self.holds, needs_redis);
            }
        }
        if needs_redis && !refused(parts) {
            self.decide_shared(parts).await;
        }
        while !refused(parts)
            && let Some(part) = next_local(parts)
        {
            part.pay_locally();
        }
        if refused(parts) {
            self.undo(parts).await;
        }
    }

    /// Local rules, cached denials and leases.
    fn decide_here(&self, parts: &mut [Part<'_>]) {
        for part in parts {
            let Some(subject) = &part.subject else {
                part.answer = part.peek_locally().map(|result| Answer::new(result, Source::Redis));
                continue;
            };
            part.answer = match self.recall(subject.id, &subject.shape, part.cost) {
                CacheAnswer::Denied(denied) => Some(Answer::new(Err(denied), Source::Cache)),
                CacheAnswer::Spent(allowed, place, after) => {
                    part.paid = Paid::FromLease(place, after);
                    Some(Answer::new(Ok(allowed), Source::Lease))
                }
                CacheAnswer::Nothing => None,
            };
        }
    }

    /// Answers the remaining parts from Redis, or else by the outage setting.
    async fn decide_shared(self: &Arc<Self>, parts: &mut [Part<'_>]) {
        let (mut answered, mut outage, mut failure) = (false, false, None);
        loop {
            failure = self.ask_redis(parts, &mut answered).await.or(failure);
            outage |= self.decide_without_redis(parts);
            if refused(parts) {
                break;
            }
            let Some(queue) = next_queue(parts) else { break };
            (queue.peeked, queue.answer) = (false, None);
        }
        if answered {
            self.counters.add(REDIS_CHECKS);
        }
        if outage {
            self.counters.add(OUTAGE_ANSWERS);
            if failure == Some(Failure::Overloaded) {
                self.counters.add(OVERLOAD_ANSWERS);
            }
        }
    }

    /// Asks about the parts that have no answer. Sets `answered` if any reply came.
    async fn ask_redis(self: &Arc<Self>, parts: &mut [Part<'_>], answered: &mut bool) -> Option<Failure> {
        let asked = self.clock.read();
        // Shards charge apart from each other, so a queue is only peeked at until it is asked alone.
        let apart = self.router.is_sharded() && parts.iter().filter(|part| part.answer.is_none()).count() > 1;
        let mut calls = SmallVec::<[StepCall; 1]>::new();
        for (index, part) in parts.iter_mut().enumerate() {
            let (Some(subject), None) = (&part.subject, &part.answer) else { continue };
            let (cost, shadow) = (part.cost, part.shadow);
            let renewal = (subject.lease && cost > 0).then(|| self.renew(subject, cost, asked)).flatten();
            let (extra, leftover) = renewal.as_ref().map_or((0, None), |renewal| (renewal.extra, renewal.leftover));
            calls.extend(leftover.map(|op| self.step_for(subject, op).into()));
            part.peeked = apart && part.is_queue() && cost > 0;
            let op = if part.peeked { Op::Peek { cost } } else { Op::Take { cost, extra, shadow } };
            calls.push(StepCall { step: self.step_for(subject, op), part: Some(index), shadow, renewal });
        }

        let failure = self
            .run(calls, |index, record, charged| {
                *answered = true;
                self.accept(&mut parts[index], record, charged, asked);
            })
            .await;
        parts.iter_mut().filter(|part| part.answer.is_none()).for_each(|part| part.peeked = false);
        failure
    }

    fn accept(&self, part: &mut Part<'_>, record: Record, charged: bool, asked: u64) {
        let Some(subject) = &part.subject else { return };
        let (shape, cost) = (&subject.shape, part.cost);
        if let (OnOutage::Local, Some(local)) = (self.on_outage, &part.local) {
            match record {
                Record::Fits { units, before } => {
                    if self.was_relieved(subject.id, shape, cost, asked) {
                        local.reset();
                    }
                    let units = if charged { units } else { 0 };
                    fallback::follow(local, before.charged(shape, units).remaining(shape), shape.capacity);
                }
                Record::Refused(state) => fallback::follow(local, state.remaining(shape), shape.capacity),
                Record::Foreign => {}
            }
        }
        let result = match record {
            Record::Fits { before, .. } if part.peeked => Ok(before.peeked(shape, cost)),
            Record::Fits { units, before } => {
                let after = before.charged(shape, units);
                if charged && units > 0 {
                    part.paid = self.payment(subject.id, cost, units, after);
                }
                Ok(after.allowed(shape, cost, units.saturating_sub(cost), 0))
            }
            Record::Refused(reading) => {
                let denied = reading.denied(shape, cost, cost, 0);
                self.keep_denial(subject.id, cost, reading, &denied, asked);
                part.peeked = false;
                Err(denied)
            }
            Record::Foreign => return self.report_foreign(subject),
        };
        part.answer = Some(Answer::new(result, Source::Redis));
    }

    /// A cost that came with a batch goes back into its lease. Redis caps each undo at what the
    /// charge still owes, so two undos of one charge could together give back too much.
    fn payment(&self, id: u64, cost: u64, units: u64, after: KeyState) -> Paid {
        match (units > cost).then(|| self.cache.find(id)).flatten() {
            Some((entry, place))
                if entry.kind == EntryKind::Lease && KeyState::from_words(entry.state).time == after.time =>
            {
                Paid::FromLease(place, after.without(units - cost))
            }
            _ => Paid::ToRedis(after.without(units - cost.min(units))),
        }
    }

    pub fn report_foreign(&self, subject: &SharedKey<'_>) {
        let key = self.key_of(subject);
        let cause = "the key holds something that weirgate did not write; delete it, or choose another prefix";
        self.router.connector.report(&String::from_utf8_lossy(&key), &cause);
    }

    /// Applies the outage setting to the parts that Redis left unanswered, and returns whether it did.
    fn decide_without_redis(&self, parts: &mut [Part<'_>]) -> bool {
        if refused(parts) || parts.iter().all(|part| part.answer.is_some()) {
            return false;
        }
        for part in parts.iter_mut().filter(|part| part.answer.is_none()) {
            if let Some(SharedKey { shape, .. }) = part.subject {
                part.answer = Some(self.outage_answer(&shape, part.cost, || part.peek_locally()));
            }
        }
        true
    }

    pub fn outage_answer(
        &self,
        shape: &ScriptQuota,
        cost: u64,
        local: impl FnOnce() -> Option<Result<Allowed, Denied>>,
    ) -> Answer {
        let unavailable = Denied::because(Reason::Unavailable, shape.capacity, OUTAGE_RETRY);
        let result = match self.on_outage {
            _ if cost > shape.capacity => Err(KeyState::default().denied(shape, cost, cost, 0)),
            OnOutage::Local => match local() {
                // Too large for this server's share, but not for the limit.
                Some(Err(denied)) if denied.reason() == Reason::NeverFits => Err(unavailable),
                result => result.unwrap_or(Err(unavailable)),
            },
            OnOutage::Deny if cost > 0 => Err(unavailable),
            OnOutage::Allow | OnOutage::Deny => Ok(KeyState::default().allowed(shape, 0, 0, 0)),
        };
        Answer::new(result, Source::Outage)
    }

    async fn undo(self: &Arc<Self>, parts: &mut [Part<'_>]) {
        let mut calls = Vec::<StepCall>::new();
        for part in parts {
            part.undo_locally();
            let op = match part.paid {
                Paid::Nothing | Paid::Locally => continue,
                Paid::FromLease(place, _) if self.cache.unspend(place, part.cost) => continue,
                Paid::FromLease(_, after) | Paid::ToRedis(after) => Op::Undo { units: part.cost, after },
            };
            calls.extend(part.subject.iter().map(|subject| self.step_for(subject, op).into()));
        }
        if !calls.is_empty() {
            self.run(calls, |_, _, _| ()).await;
        }
    }
}
