//! The record of permits in Redis, by which each settles once. It works as that of a local policy does, but each
//! bucket has its own, in its own slot. So a ticket changes in the same script call as the count.

use std::sync::{Arc, Once};

use super::call::{Owner, Sending};
use super::part::Part;
use super::unclaimed::Unclaimed;
use crate::Quota;
use crate::policy::permit::Ticket;
use crate::policy::runtime::entry::{Charged, Op};
use crate::redis::script::key::{Identity, SharedKey};
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::runner::Runner;
use crate::redis::script::wire::{Finding, ScriptOp};

static UNREADABLE: Once = Once::new();

impl Part<'_> {
    /// The step that records a check's ticket, if its group is admitted.
    pub(super) fn issue(&self, runner: &Arc<Runner>, index: usize) -> Option<Sending> {
        let mut issue = self.on_record(self.shared?, runner, Some(index), ScriptOp::Issue(self.ticket?))?;
        issue.owner.unclaimed = Some(Unclaimed::of(runner, &issue.step));
        Some(issue)
    }

    /// The step that removes the ticket of a check that is refused after all.
    pub(super) fn withdraw(&self, runner: &Runner) -> Option<Sending> {
        let ticket = self.ticket.filter(|ticket| ticket.until > 0)?;
        self.on_record(self.shared?, runner, None, ScriptOp::Withdraw(ticket))
    }

    /// The step that hands the ticket in, ahead of those that a repeat must not run.
    pub(super) fn redeem(&self, runner: &Runner, index: usize) -> Option<Sending> {
        let ticket =
            self.ticket.filter(|ticket| ticket.until > 0 || matches!(self.op, Op::Refund(Some(Charged::Shared(_)))))?;
        self.on_record(self.shared?, runner, Some(index), ScriptOp::Redeem(ticket))
    }

    /// The steps that note a reset, also for the permits of the rule's other shape.
    pub(super) fn mark(&self, runner: &Runner) -> impl Iterator<Item = Sending> {
        let is_due = self.guard > 0 && matches!(self.op, Op::Reset);
        let buckets = self.shared.iter().chain(&self.relatives).filter(move |_| is_due);
        buckets.filter_map(|bucket| self.on_record(*bucket, runner, None, ScriptOp::Mark { always: self.marks_always }))
    }

    fn on_record(&self, bucket: SharedKey<'_>, runner: &Runner, part: Option<usize>, op: ScriptOp) -> Option<Sending> {
        let key = match (op, bucket.identity) {
            // The rule may have had another shape at the check.
            (ScriptOp::Redeem(Ticket { issuer: Some(issuer), .. }), _) => {
                let limit = ScriptQuota::of(&Quota::per_second(1).with_algorithm(issuer.algorithm), issuer.adjustable);
                SharedKey { limit, identity: Identity::Permits(issuer.digest), ..bucket }
            }
            (_, Identity::Digest(digest)) => SharedKey { identity: Identity::Permits(digest), ..bucket },
            _ => return None,
        };
        let step = runner.step(runner.key_of(&key), &ScriptQuota::permits(self.guard), op);
        Some(step.owned_by(Owner { part, shadow: true, of_ticket: true, ..Owner::default() }))
    }

    /// Takes in the reply to an `Issue`, whose group was `charged` or not, or to a `Redeem`.
    pub(super) fn accept_ticket(&mut self, finding: Finding, charged: bool) {
        let (Some(ticket), guard) = (&mut self.ticket, self.guard / 1_000) else { return };
        match finding {
            Finding::Repeat(state) => self.repeat = Some((state.time + guard).saturating_sub(ticket.until) * 1_000),
            Finding::Fits { units: 1, before } if charged => {
                (ticket.mark, ticket.until) = (before.carry, before.time + guard)
            }
            // The bucket has been reset since the check.
            Finding::Fits { before, .. }
                if matches!(self.op, Op::Refund(_)) && ![0, ticket.mark].contains(&before.carry) =>
            {
                self.cost = 0
            }
            Finding::Refused(state) => ticket.mark = state.carry,
            Finding::Foreign => UNREADABLE.call_once(|| {
                tracing::warn!(
                    "Redis refuses the record of permits, so a permit can be settled twice; allow this user \
                     ZADD, ZREM, ZSCORE, ZCOUNT and ZREMRANGEBYSCORE"
                );
            }),
            _ => {}
        }
    }
}
