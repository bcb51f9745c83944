//! The calls that admit nothing: a peek, and changes to what a key has used.

use super::call::{Owner, PartReply, Sending, run};
use super::check::{Decider, FAILED_UPDATES};
use super::fallback::unavailable;
use super::part::Part;
use crate::policy::runtime::entry::{Charged, Op, Role};
use crate::redis::answer::{Answer, Source};
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Finding, LOOK, ScriptOp};

impl Decider {
    /// Decides each part's cost in Redis, never in the cache, and charges nothing.
    pub async fn peek(&self, parts: &mut [Part<'_>]) {
        let call = |(index, part): (usize, &Part<'_>)| {
            let key = part.shared.as_ref().filter(|_| part.failure.is_none())?;
            Some(part.step(&self.runner, key, ScriptOp::Peek(part.ask())).awaited_by(index))
        };
        let calls: Vec<_> = parts.iter().enumerate().filter_map(call).collect();
        let asked = self.runner.clock.read();
        let _ = run(&self.runner, calls, |reply| self.accept(&mut parts[reply.part], reply, asked, true)).await;
        for part in parts.iter_mut().filter(|part| part.answer.is_none()) {
            match part.shared {
                Some(_) => part.answer_in_outage(),
                None => part.answer = part.peek_locally().map(|result| Answer::new(result, Source::Redis)),
            }
        }
    }

    /// Applies the charges, refunds and resets that are for Redis. One that it does not confirm is answered as
    /// unavailable. The caller applies that to this server's table, as it does those that get no answer.
    pub async fn update(&self, parts: &mut [Part<'_>]) {
        // A rule is one script call. On a sharded Redis only its count's slot is: a ticket from another slot
        // goes before that, and the lockout after it, or a request in between would start it again.
        let is_apart = |part: &Part<'_>| self.runner.router.is_sharded() && part.role == Role::Lockout;
        let (mut early, mut first, mut calls) = (Vec::new(), 0, Vec::new());
        for of_rule in parts.chunk_by(Part::same_rule) {
            let (count, start) = (&of_rule[0], calls.len());
            calls.extend(count.redeem(&self.runner, first));
            calls.extend(count.mark(&self.runner));
            for (index, part) in (first..).zip(of_rule).filter(|(_, part)| !is_apart(part)) {
                self.add_update(index, part, &mut calls);
            }
            if let [ticket @ Sending { owner: Owner { of_ticket: true, part: Some(_), .. }, .. }, rest @ ..] =
                &calls[start..]
                && self.runner.router.is_sharded()
                && !rest.iter().all(|call| ticket.shares_slot(call))
            {
                early.push((calls.remove(start), calls.split_off(start)));
            }
            calls.get_mut(start).into_iter().for_each(|call| call.starts_group = true);
            first += of_rule.len();
        }
        for (ticket, mut rest) in early {
            let count = ticket.owner.part.unwrap_or(0);
            if self.send_updates(parts, vec![ticket]).await && parts[count].repeat.is_none() {
                // After a reset nothing goes back, and the steps that would do so are those that nobody waits for.
                let was_reset = matches!(parts[count].op, Op::Refund(_)) && parts[count].cost == 0;
                rest.retain(|call| !was_reset || call.owner.part.is_some());
                self.send_updates(parts, rest).await;
            }
        }
        self.send_updates(parts, calls).await;

        let (mut calls, mut is_repeat, mut failed) = (Vec::new(), false, false);
        for (index, part) in parts.iter_mut().enumerate() {
            is_repeat = if part.role == Role::Count { part.repeat.is_some() } else { is_repeat };
            if is_repeat {
                part.shared = None;
            } else if is_apart(part) {
                self.add_update(index, part, &mut calls);
            }
        }
        self.send_updates(parts, calls).await;

        for part in parts.iter_mut().filter(|part| part.answer.is_none() && part.is_in_redis()) {
            let Some(key) = part.shared else { continue };
            // Redis may have run it all the same.
            self.cache.forget(&key, matches!(part.op, Op::Reset));
            (part.answer, failed) = (Some(Answer::new(Err(unavailable(&key.limit)), Source::Outage)), true);
        }
        if failed {
            self.counters.add(FAILED_UPDATES);
        }
    }

    fn add_update(&self, index: usize, part: &Part<'_>, calls: &mut Vec<Sending>) {
        let (Some(key), units) = (part.shared.as_ref().filter(|_| part.is_in_redis()), part.cost) else { return };
        let (change, answered) = match part.op {
            Op::Take | Op::Probe => return,
            Op::Charge => (None, ScriptOp::Charge { units }),
            Op::Reset => (None, ScriptOp::Reset),
            Op::Refund(Some(Charged::Shared(receipt))) => {
                (Some(ScriptOp::Settle { units, after: KeyState::from_receipt(receipt) }), LOOK)
            }
            Op::Refund(_) => (Some(ScriptOp::Refund { units }), LOOK),
        };
        // A refund or a reset goes to the relatives first, or they would raise the key again.
        let to_relatives = part.relatives.iter().map(move |relative| {
            self.cache.forget(relative, true);
            self.runner.step_for(relative, change.unwrap_or(answered)).awaited_by(None)
        });
        let (change, answered) = if part.spares_own { (None, LOOK) } else { (change, answered) };
        let start = calls.len();
        calls.extend(change.map(|op| part.step(&self.runner, key, op).awaited_by(None)));
        calls.push(self.runner.step_for(key, answered).awaited_by(index));
        calls.splice(start..start, to_relatives);
    }

    /// Returns whether Redis answered them all.
    async fn send_updates(&self, parts: &mut [Part<'_>], calls: Vec<Sending>) -> bool {
        run(&self.runner, calls, |reply| self.accept_update(parts, &reply)).await.is_ok()
    }

    fn accept_update(&self, parts: &mut [Part<'_>], reply: &PartReply) {
        let count = parts[..=reply.part].iter().rfind(|part| part.role == Role::Count);
        let (is_repeat, part) = (count.is_some_and(|count| count.repeat.is_some()), &mut parts[reply.part]);
        if reply.of_ticket {
            return part.accept_ticket(reply.finding, false);
        }
        let Some(key) = &part.shared else { return };
        let Finding::Fits { units, before } = reply.finding else { return self.runner.report_foreign(key) };
        let after = before.charged(&key.limit, units);
        self.cache.forget(key, matches!(part.op, Op::Reset));
        // Following Redis only ever lowers the table for outages, so what comes back is applied first.
        if let Some(fallback) = part.fallback().filter(|_| !is_repeat && !matches!(part.op, Op::Charge)) {
            let _ = part.op.apply(fallback);
        }
        part.follow(after);
        part.answer = Some(Answer::new(Ok(after.peeked(&key.limit, 0)), Source::Redis));
    }
}
