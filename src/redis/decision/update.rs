//! The verbs that admit nothing: a peek, and changes to what a key has used.

use std::sync::Arc;

use super::call::{PartReply, StepCall};
use super::fallback::unavailable;
use super::part::Part;
use crate::policy::commit::{Charged, Op};
use crate::redis::answer::{Answer, Source};
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Ask, Record, ScriptOp};
use crate::redis::store::{FAILED_UPDATES, StoreInner};

/// Reads where a key stands.
const LOOK: ScriptOp = ScriptOp::Peek(Ask { cost: 0, shadow: false, max_delay: u64::MAX });

impl StoreInner {
    /// Decides each part's cost in Redis, never in the cache, and changes nothing.
    pub(super) async fn peek(self: &Arc<Self>, parts: &mut [Part<'_>]) {
        let call = |(index, part): (usize, &Part<'_>)| {
            let step = self.step_for(part.shared.as_ref()?, ScriptOp::Peek(part.ask()));
            Some(StepCall { part: Some(index), ..step.into() })
        };
        let calls: Vec<_> = parts.iter().enumerate().filter_map(call).collect();
        self.run(calls, |reply| self.accept(&mut parts[reply.part], reply, 0)).await;
        for part in parts.iter_mut().filter(|part| part.answer.is_none()) {
            match part.shared {
                Some(_) => part.answer_in_outage(),
                None => part.answer = part.peek_locally().map(|result| Answer::new(result, Source::Redis)),
            }
        }
    }

    /// Applies charges, refunds and resets. One that Redis does not confirm is answered as
    /// unavailable, and is applied to this server's table for outages.
    pub(super) async fn update(self: &Arc<Self>, parts: &mut [Part<'_>]) {
        // A lockout that was cleared before its count would be started again by a request in between.
        let apart = self.router.is_sharded();
        self.update_in_redis(parts, |part| !(apart && part.is_lockout)).await;
        self.update_in_redis(parts, |part| apart && part.is_lockout).await;

        let mut failed = false;
        for part in parts.iter_mut().rev().filter(|part| part.answer.is_none()) {
            let local = part.local.as_ref().and_then(|claim| part.op.apply(claim));
            let Some(key) = part.shared.filter(|_| part.is_in_redis()) else {
                part.answer = local.map(|result| Answer::new(result, Source::Redis));
                continue;
            };
            // Redis may have run it all the same.
            self.forget(&key, matches!(part.op, Op::Reset));
            part.answer = Some(Answer::new(Err(unavailable(&key.limit)), Source::Outage));
            failed = true;
        }
        if failed {
            self.counters.add(FAILED_UPDATES);
        }
    }

    async fn update_in_redis(self: &Arc<Self>, parts: &mut [Part<'_>], chosen: impl Fn(&Part<'_>) -> bool) {
        let mut calls = Vec::new();
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| part.is_in_redis() && chosen(part)) {
            let (Some(key), units) = (&part.shared, part.cost) else { continue };
            let (change, answered) = match part.op {
                Op::Take | Op::Probe | Op::Peek => continue,
                Op::Charge => (None, ScriptOp::Charge { units }),
                Op::Reset => (None, ScriptOp::Reset),
                Op::Refund(Some(Charged::Shared(receipt))) => {
                    (Some(ScriptOp::Settle { units, after: KeyState::from_receipt(receipt) }), LOOK)
                }
                Op::Refund(_) => (Some(ScriptOp::Refund { units }), LOOK),
            };
            calls.extend(change.map(|op| self.step_for(key, op).into()));
            calls.push(StepCall { part: Some(index), ..self.step_for(key, answered).into() });
        }
        if !calls.is_empty() {
            self.run(calls, |reply| self.accept_update(&mut parts[reply.part], &reply)).await;
        }
    }

    fn accept_update(&self, part: &mut Part<'_>, reply: &PartReply) {
        let Some(key) = &part.shared else { return };
        let Record::Fits { units, before } = reply.record else { return self.report_foreign(key) };
        let after = before.charged(&key.limit, units);
        self.forget(key, matches!(part.op, Op::Reset));
        // Following Redis only ever lowers the table for outages, so what comes back is applied first.
        if let Some(fallback) = part.fallback().filter(|_| !matches!(part.op, Op::Charge)) {
            part.op.apply(fallback);
        }
        part.follow(after);
        part.answer = Some(Answer::new(Ok(after.peeked(&key.limit, 0)), Source::Redis));
    }
}
