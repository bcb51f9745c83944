//! Decides one request under one or more limits, all or nothing.
//!
//! What cannot be undone is charged last: this server's buckets, and on a sharded Redis the leaky queues.

use std::sync::Arc;

use smallvec::SmallVec;

use super::call::{Owner, PartReply, Sending, run};
use super::earmarks::Earmarks;
use super::part::{Paid, Part, pay_locally};
use super::unclaimed::Unclaimed;
use crate::algorithm::Figures;
use crate::counter::Counters;
use crate::policy::OnOutage;
use crate::policy::runtime::entry::{Op, Role, too_late};
use crate::redis::answer::{Answer, Source};
use crate::redis::cache::keys::{Cache, CacheAnswer};
use crate::redis::cache::table::EntryKind;
use crate::redis::script::key::SharedKey;
use crate::redis::script::quota::Kind;
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Finding, ScriptOp};
use crate::redis::transport::call::Failure;
use crate::{Allowed, Claim};

/// The places of a [`Decider`]'s counters.
pub(in crate::redis) const REDIS_CHECKS: usize = 0;
pub(in crate::redis) const OUTAGE_ANSWERS: usize = 1;
pub(in crate::redis) const OVERLOAD_ANSWERS: usize = 2;
pub(in crate::redis) const FAILED_UPDATES: usize = 3;

/// Answers the parts of all of a store's limits. Its verbs other than a check are in `update`.
pub(in crate::redis) struct Decider {
    pub runner: Arc<Runner>,
    pub cache: Arc<Cache>,
    pub earmarks: Earmarks,
    /// For the limits that have no setting of their own.
    pub on_outage: OnOutage,
    pub counters: Counters<4>,
}

/// Who answered a check's shared parts.
#[derive(Default)]
pub(in crate::redis) struct Consulted {
    redis: bool,
    outage: bool,
    /// A call was not sent, because too many were waiting.
    overloaded: bool,
}

fn refused(parts: &[Part<'_>]) -> bool {
    parts.iter().any(Part::refuses)
}

/// Whether an answer is missing that could change the verdict, or start a lockout.
fn is_open(parts: &[Part<'_>]) -> bool {
    let refused = refused(parts);
    let outlasts_refusal = |part: &Part<'_>| part.may_lock_out && !part.shadow && !part.barred;
    parts.iter().any(|part| part.answer.is_none() && (!refused || outlasts_refusal(part)))
}

/// The shared queue to charge next. The fullest goes first, as the likeliest to refuse after all.
fn next_queue<'a, 'b>(parts: &'a mut [Part<'b>]) -> Option<&'a mut Part<'b>> {
    let room = |part: &Part<'_>| Some(part.answer?.result().ok()?.remaining() / part.cost);
    parts.iter_mut().filter(|part| part.is_due() && !part.owes_locally()).min_by_key(|part| (part.shadow, room(part)))
}

/// A rule is charged all or nothing, even where it is a shadow and the request goes on.
fn bar_denied_rules(parts: &mut [Part<'_>]) {
    for of_rule in parts.chunk_by_mut(Part::same_rule).filter(|of_rule| of_rule.iter().any(Part::is_denied)) {
        of_rule.iter_mut().for_each(|part| part.barred = true);
    }
}

impl Decider {
    /// Decides the parts of a check that has [begun](Self::begin), and counts who answered it.
    pub async fn check<'a>(&'a self, parts: &mut [Part<'a>]) {
        let Consulted { redis, outage, overloaded } = self.decide(parts).await;
        let counts = [(REDIS_CHECKS, redis), (OUTAGE_ANSWERS, outage), (OVERLOAD_ANSWERS, outage && overloaded)];
        counts.into_iter().filter(|&(_, happened)| happened).for_each(|(which, _)| self.counters.add(which));
    }

    /// Step 1 of a check: what this server can answer, and room in its own buckets for as long as Redis takes.
    /// Returns whether Redis has to be asked.
    pub fn begin<'a>(&'a self, parts: &mut [Part<'a>]) -> bool {
        self.decide_here(parts);
        let needs_redis = parts.iter().any(|part| part.answer.is_none());
        for index in 0..parts.len() {
            if parts[index].owes_locally() && !refused(parts) {
                parts[index].set_aside(&self.earmarks, needs_redis);
            }
        }
        is_open(parts)
    }

    /// The other steps. If any enforced part refuses, none stays charged.
    pub async fn decide<'a>(&'a self, parts: &mut [Part<'a>]) -> Consulted {
        let mut consulted = Consulted::default();
        // 2. The rest, from Redis or by the outage setting.
        while is_open(parts) {
            self.ask_redis(parts, &mut consulted).await;
            if is_open(parts) {
                for part in parts.iter_mut().filter(|part| part.answer.is_none()) {
                    consulted.outage = true;
                    part.answer_in_outage();
                }
            }
            bar_denied_rules(parts);
            if !refused(parts)
                && let Some(queue) = next_queue(parts)
            {
                (queue.peeked, queue.answer) = (false, None);
            }
        }
        // 3. This server's tables. A shadow rule sees only what the others admit.
        if parts.iter().any(Part::owes_locally) && !refused(parts) {
            pay_locally(parts.iter_mut().filter(|part| part.owes_locally() && !part.shadow));
        }
        let refused = refused(parts);
        for part in parts.iter_mut().filter(|part| part.owes_locally() && !refused) {
            pay_locally([part]);
        }
        // 4. Whatever was paid for nothing goes back.
        let mut calls = Vec::new();
        for part in parts.iter_mut().filter(|part| refused || part.barred || part.is_denied()) {
            calls.extend(part.withdraw(&self.runner));
            let after = match part.take_back() {
                Paid::Nothing | Paid::Locally => continue,
                Paid::FromLease(lease, _) if self.cache.table.unspend(lease, part.cost) => continue,
                Paid::FromLease(_, after) | Paid::ToRedis(after) => after,
            };
            let undo = ScriptOp::Undo { units: part.cost, after };
            calls.extend(part.shared.iter().map(|key| self.runner.step_for(key, undo).awaited_by(None)));
        }
        if !calls.is_empty() {
            let _ = Box::pin(run(&self.runner, calls, drop)).await;
        }
        parts.iter_mut().for_each(Part::hand_over);
        consulted
    }

    /// Local rules, cached denials and leases.
    fn decide_here(&self, parts: &mut [Part<'_>]) {
        for of_rule in parts.chunk_by_mut(Part::same_rule) {
            let mut is_locked_out = false;
            for part in of_rule.iter_mut().rev() {
                part.answer = match &part.shared {
                    None => part.peek_locally().map(|result| Answer::new(result, Source::Redis)),
                    // A cached denial may be from before a reset on another server.
                    Some(_) if part.may_lock_out && !is_locked_out => None,
                    Some(key) => match self.cache.ask(key, part.cost) {
                        CacheAnswer::Denied(denied) => Some(Answer::new(Err(denied), Source::Cache)),
                        CacheAnswer::Spent(allowed, lease, after) => {
                            part.paid = Paid::FromLease(lease, after);
                            Some(Answer::new(Ok(allowed), Source::Lease))
                        }
                        CacheAnswer::Nothing => None,
                    },
                };
                is_locked_out |= part.is_denied();
            }
            // A share means nothing without its bucket.
            if let [bucket, share @ Part { role: Role::Share, answer: None, .. }] = of_rule
                && bucket.is_denied()
            {
                share.answer = Some(Answer::new(Ok(Allowed::from_figures(Figures::default())), Source::Cache));
            }
        }
        bar_denied_rules(parts);
    }

    /// Asks about the parts that have no answer, in one round trip.
    async fn ask_redis(&self, parts: &mut [Part<'_>], consulted: &mut Consulted) {
        if let Some(failure) = parts[0].failure {
            return consulted.overloaded |= failure == Failure::Overloaded;
        }
        let (runner, asked, refused) = (&self.runner, self.runner.clock.read(), refused(parts));
        // Shards charge apart from each other, so a queue is only peeked at until it is asked alone.
        let apart = runner.router.is_sharded() && parts.iter().filter(|part| part.answer.is_none()).count() > 1;
        let mut calls = SmallVec::<[Sending; 1]>::new();
        for (index, part) in parts.iter_mut().enumerate() {
            let (Some(key), None) = (&part.shared, &part.answer) else { continue };
            // The reply updates it.
            part.fallback().into_iter().for_each(|claim| claim.again().locate()());
            let goes_on = !refused && !part.barred;
            let (ask, pays) = (part.ask(), matches!(part.op, Op::Take) && part.cost > 0 && goes_on);
            let renewal = (pays && key.lease).then(|| self.cache.renew(runner, key, ask.cost, asked)).flatten();
            let (extra, leftover) = renewal.as_ref().map_or((0, None), |renewal| (renewal.extra, renewal.leftover));
            calls.extend(leftover.map(|op| runner.step_for(key, op).awaited_by(None)));
            part.peeked = pays && apart && part.is_queue();
            let op = if pays && !part.peeked { ScriptOp::Take { ask, extra } } else { ScriptOp::Condition(ask) };
            let step = part.step(runner, key, op);
            let unclaimed = (pays && key.limit.kind == Kind::Concurrent).then(|| Unclaimed::of(runner, &step));
            calls.push(step.owned_by(Owner {
                part: Some(index),
                shadow: ask.shadow,
                of_ticket: false,
                renewal,
                unclaimed,
            }));
            if part.ticket.is_some() && goes_on && !part.peeked {
                calls.extend(part.issue(runner, index));
            }
        }

        let accept = |mut reply: PartReply| {
            consulted.redis = true;
            parts[reply.part].unclaimed.extend(reply.unclaimed.take());
            match &mut parts[reply.part] {
                part if reply.of_ticket => part.accept_ticket(reply.finding, reply.charged),
                part => self.accept(part, reply, asked, false),
            }
        };
        let result = run(runner, calls, accept).await;
        consulted.overloaded |= result == Err(Failure::Overloaded);
        parts.iter_mut().filter(|part| part.answer.is_none()).for_each(|part| part.peeked = false);
    }

    /// Turns the reply to a peek or a check that was sent at `asked`, into the part's answer.
    pub(super) fn accept(
        &self,
        part: &mut Part<'_>,
        PartReply { finding, charged, .. }: PartReply,
        asked: u64,
        is_peek: bool,
    ) {
        let Some(key) = &part.shared else { return };
        let (limit, cost) = (&key.limit, part.cost);
        let (result, state) = match finding {
            Finding::Fits { units: units @ 1.., before } if charged => {
                let after = before.charged(limit, units);
                part.paid = self.payment(key, cost, units, after);
                (Ok(after.allowed(limit, cost, units.saturating_sub(cost), 0)), after)
            }
            Finding::Fits { before, .. } => (Ok(before.peeked(limit, cost)), before),
            Finding::Refused(state) => (Err(state.denied(limit, cost, cost, 0)), state),
            Finding::TooLate(state) => (Err(too_late(&state.peeked(limit, cost), part.max_delay)), state),
            Finding::Foreign | Finding::Repeat(_) => return self.runner.report_foreign(key),
        };
        let is_current = !self.cache.was_cleared(key, asked);
        match (finding, &result) {
            // So that a check which follows a peek agrees with it.
            (_, Ok(_)) if is_peek => self.cache.forget_denial(key, cost),
            _ if is_peek || !is_current => {}
            (Finding::Refused(_), Err(denied)) => {
                let of_share = part.curve.as_ref().map(|share| share.0.at_the_earliest(denied, cost));
                self.cache.keep_denial(key, cost, state, of_share.as_ref().unwrap_or(denied), asked);
            }
            _ => {
                part.fallback().filter(|_| self.cache.was_relieved(key, cost, asked)).into_iter().for_each(Claim::reset)
            }
        }
        if is_current && (!is_peek || part.follows_peek) {
            part.follow(state);
        }
        part.peeked &= result.is_ok();
        part.answer = Some(Answer::new(result, Source::Redis));
    }

    /// A cost that came with a batch goes back into its lease. Redis caps each undo at what the
    /// charge still owes, so two undos of one charge could together give back too much.
    fn payment(&self, key: &SharedKey<'_>, cost: u64, units: u64, after: KeyState) -> Paid {
        match (units > cost).then(|| self.cache.table.find(key.id)).flatten() {
            Some((entry, lease)) if entry.kind == EntryKind::Lease && entry.key_state().time == after.time => {
                Paid::FromLease(lease, after.without(units - cost))
            }
            _ => Paid::ToRedis(after.without(units - cost.min(units))),
        }
    }
}
