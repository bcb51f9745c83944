//! Decides one request under one or more limits, all or nothing.

use std::sync::Arc;

use smallvec::SmallVec;

use super::notes::Place;
use super::reading::{Reading, Shape};
use super::recall::{Lease, Recalled};
use super::store::{OUTAGE_ANSWERS, REDIS_CHECKS, Shared};
use super::wire::{Op, Record, Step};
use super::{Answer, OnOutage, Source, key};
use crate::{Allowed, Claim, Denied, Reason, joint};

/// Nanoseconds after which a request that was denied for an outage should try again.
const OUTAGE_RETRY: u64 = 1_000_000_000;

/// A limit that is kept in Redis, and one key of it.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub name: &'a str,
    pub shape: Shape,
    pub lease: bool,
    /// The bytes that the Redis key is made from.
    pub identity: &'a [u8],
    /// What the key's notes go by. It differs between limits, and between quotas of one limit.
    pub id: u64,
}

/// One limit's part in a request.
pub(super) struct Part<'a> {
    /// `None` for a rule that stays local.
    subject: Option<Subject<'a>>,
    /// The limit on this server: the only one of a local rule, and otherwise that for outages.
    local: Option<Claim<'a>>,
    cost: u64,
    shadow: bool,
    paid: Paid,
    /// Whether this request fetches the key's next lease.
    renewing: bool,
    /// Stays `None` if another limit denies the request before this one is asked.
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy)]
enum Paid {
    Nothing,
    Locally,
    FromLease(Place, Reading),
    ToRedis { units: u64, after: Reading },
}

/// A step, and the part to whose `Take` its record is the reply.
type Errand = (Option<usize>, Step);

impl<'a> Part<'a> {
    pub fn new(subject: Option<Subject<'a>>, local: Option<Claim<'a>>, cost: u64, shadow: bool) -> Self {
        Self { subject, local, cost, shadow, paid: Paid::Nothing, renewing: false, answer: None }
    }

    fn refuses(&self) -> bool {
        !self.shadow && self.answer.is_some_and(|answer| !answer.is_allowed())
    }

    fn charge_locally(&mut self) -> Option<Result<Allowed, Denied>> {
        let claim = self.local.as_mut()?;
        if joint::check_distinct(std::slice::from_mut(claim)).is_ok() {
            self.paid = Paid::Locally;
        }
        claim.answer()
    }
}

impl Shared {
    pub fn step_for(&self, subject: &Subject<'_>, op: Op) -> Step {
        self.step(self.key_of(subject), &subject.shape, op)
    }

    fn key_of(&self, subject: &Subject<'_>) -> Vec<u8> {
        key::key(&self.router.connector.stem, subject.name, subject.shape.kind, subject.identity)
    }

    /// Leaves an answer in each part that was asked. If any refuses, none stays charged.
    pub async fn decide(self: &Arc<Self>, parts: &mut [Part<'_>]) {
        self.decide_here(parts);
        if !parts.iter().any(Part::refuses) && parts.iter().any(|part| part.answer.is_none()) {
            let asked = self.clock.read();
            self.ask_redis(parts, asked).await;
            self.decide_without_redis(parts);
            if !parts.iter().any(Part::refuses) {
                return self.keep_leases(parts, asked);
            }
        }
        if parts.iter().any(Part::refuses) {
            self.undo(parts).await;
        }
    }

    /// Local rules, cached denials and leases.
    fn decide_here(&self, parts: &mut [Part<'_>]) {
        for part in parts {
            part.answer = match &part.subject {
                None => part.charge_locally().map(|result| Answer::new(result, Source::Redis)),
                Some(subject) => match self.recall(subject.id, &subject.shape, part.cost) {
                    Recalled::Denied(denied) => Some(Answer::new(Err(denied), Source::Cache)),
                    Recalled::Spent(allowed, place, after) => {
                        part.paid = Paid::FromLease(place, after);
                        Some(Answer::new(Ok(allowed), Source::Lease))
                    }
                    Recalled::Nothing => None,
                },
            };
        }
    }

    async fn ask_redis(&self, parts: &mut [Part<'_>], asked: u64) {
        let mut errands = SmallVec::<[Errand; 2]>::new();
        for (index, part) in parts.iter_mut().enumerate() {
            let (Some(subject), None) = (&part.subject, &part.answer) else { continue };
            let renewal = (subject.lease && part.cost > 0).then(|| self.renew(subject.id, part.cost)).flatten();
            part.renewing = renewal.is_some();
            let renewal = renewal.unwrap_or_default();
            errands.extend(renewal.leftover.map(|op| (None, self.step_for(subject, op))));
            let take = Op::Take { cost: part.cost, extra: renewal.extra, shadow: part.shadow };
            errands.push((Some(index), self.step_for(subject, take)));
        }

        let mut answered = false;
        self.run(errands, |group| {
            answered = true;
            let refused =
                group.iter().any(|&(index, record)| matches!(record, Record::Refused(_)) && !parts[index].shadow);
            for &(index, record) in group {
                self.accept(&mut parts[index], record, !refused, asked);
            }
        })
        .await;
        if answered {
            self.counters.add(REDIS_CHECKS);
        }
    }

    /// Sends errands as one group, or on Cluster as a group for each key, all at once. Hands the
    /// records of each group that is answered in time to `receive`.
    async fn run(&self, errands: impl IntoIterator<Item = Errand>, mut receive: impl FnMut(&[(usize, Record)])) {
        let router = &self.router;
        let deadline = router.prepare().await;
        let mut groups = SmallVec::<[_; 1]>::new();
        let (mut owners, mut steps) = (SmallVec::<[Option<usize>; 2]>::new(), Vec::with_capacity(1));
        let mut errands = errands.into_iter().peekable();
        while let Some((owner, step)) = errands.next() {
            let ends = errands.peek().is_none_or(|(_, next)| router.is_cluster() && next.key() != step.key());
            owners.push(owner);
            steps.push(step);
            if ends {
                groups.push((std::mem::take(&mut owners), router.send(std::mem::take(&mut steps), deadline)));
            }
        }
        for (owners, pending) in groups {
            if let Some(records) = router.receive(pending, deadline).await {
                let owned = owners.into_iter().zip(records).filter_map(|(owner, record)| Some((owner?, record)));
                receive(&owned.collect::<SmallVec<[_; 4]>>());
            }
        }
    }

    fn accept(&self, part: &mut Part<'_>, record: Record, charged: bool, asked: u64) {
        let Some(subject) = &part.subject else { return };
        let (shape, cost) = (&subject.shape, part.cost);
        let result = match record {
            Record::Fits { units, before } => {
                let after = before.charged(shape, units);
                if charged && units > 0 {
                    part.paid = Paid::ToRedis { units, after };
                }
                Ok(after.allowed(shape, cost, units.saturating_sub(cost), 0))
            }
            Record::Refused(reading) => {
                let denied = reading.denied(shape, cost, cost, 0);
                self.keep_denial(subject.id, cost, reading, &denied, asked);
                Err(denied)
            }
            Record::Foreign => return self.report_foreign(subject),
        };
        part.answer = Some(Answer::new(result, Source::Redis));
    }

    pub fn report_foreign(&self, subject: &Subject<'_>) {
        let key = self.key_of(subject);
        let cause = "the key holds something that weirgate did not write; delete it, or choose another prefix";
        self.router.connector.report(&String::from_utf8_lossy(&key), &cause);
    }

    /// Applies the outage setting to the parts that Redis left unanswered.
    fn decide_without_redis(&self, parts: &mut [Part<'_>]) {
        if parts.iter().any(Part::refuses) || parts.iter().all(|part| part.answer.is_some()) {
            return;
        }
        self.counters.add(OUTAGE_ANSWERS);
        for part in parts.iter_mut().filter(|part| part.answer.is_none()) {
            if let Some(Subject { shape, .. }) = part.subject {
                part.answer = Some(self.outage_answer(&shape, part.cost, || part.charge_locally()));
            }
        }
    }

    pub fn outage_answer(
        &self,
        shape: &Shape,
        cost: u64,
        local: impl FnOnce() -> Option<Result<Allowed, Denied>>,
    ) -> Answer {
        let unavailable = Denied::because(Reason::Unavailable, shape.capacity, OUTAGE_RETRY);
        let result = match self.on_outage {
            _ if cost > shape.capacity => Err(Reading::default().denied(shape, cost, cost, 0)),
            OnOutage::Local => match local() {
                // Too large for this server's share, but not for the limit.
                Some(Err(denied)) if denied.reason() == Reason::NeverFits => Err(unavailable),
                result => result.unwrap_or(Err(unavailable)),
            },
            OnOutage::Deny if cost > 0 => Err(unavailable),
            OnOutage::Allow | OnOutage::Deny => Ok(Reading::default().allowed(shape, 0, 0, 0)),
        };
        Answer::new(result, Source::Outage)
    }

    fn keep_leases(self: &Arc<Self>, parts: &[Part<'_>], asked: u64) {
        for part in parts.iter().filter(|part| part.renewing) {
            if let (Some(subject), Paid::ToRedis { units, after }) = (&part.subject, part.paid) {
                let tokens = units.saturating_sub(part.cost);
                let key = if tokens > 0 { self.key_of(subject) } else { Vec::new() };
                self.keep_lease(Lease { id: subject.id, shape: subject.shape, key, units, tokens, after, asked });
            }
        }
    }

    async fn undo(&self, parts: &mut [Part<'_>]) {
        let mut errands = Vec::new();
        for part in parts {
            let op = match part.paid {
                Paid::Nothing => continue,
                Paid::Locally => {
                    joint::undo(part.local.as_slice());
                    continue;
                }
                Paid::FromLease(place, _) if self.notes.unspend(place, part.cost) => continue,
                Paid::FromLease(_, after) => Op::Undo { units: part.cost, after },
                Paid::ToRedis { units, after } => Op::Undo { units, after },
            };
            errands.extend(part.subject.iter().map(|subject| (None, self.step_for(subject, op))));
        }
        if !errands.is_empty() {
            self.run(errands, |_| ()).await;
        }
    }
}
