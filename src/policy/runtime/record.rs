//! The record of permits in this process's memory or directory, by which each settles once. Redis keeps
//! its own in the same way.
//!
//! It is one table of states that expire by themselves, as lockouts do, and holds two kinds of key:
//!
//! - A *ticket* stands for one rule's part of a permit that has not been settled. A check adds it, and a
//!   settlement removes it with one CAS, so of any number of settlements exactly one finds it. It outlasts the time
//!   until which its permit is guarded. So if it is missing before that time, the settlement is a repeat.
//! - A *mark* stands for the resets of one bucket. Each reset raises its state. A check notes the state before it
//!   charges, and a settlement that finds another gives nothing back.

use super::entry::Entry;
use super::rules::{ActiveRule, Plan, Rules};
use crate::algorithm::KeyLimit;
use crate::clock::nanos;
use crate::operation::Verb;
use crate::policy::permit::GUARD;
use crate::quota::terms::TICKS_IN_NANOSECOND;
use crate::stable_hash::random_words;
use crate::{Claim, Denied};

/// How much longer its ticket is kept, in nanoseconds, which covers clocks that differ a little.
pub(crate) const SLACK: u64 = 60_000_000_000;

/// A key that keeps the record from being empty for as long as a settlement could be repeated. An empty record is
/// dropped with the last rule that needs it. A rollback would then start a new one, which would let a repeat through.
const KEEPER: u64 = 0;

/// What a store finds when a settlement hands its ticket in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Redeemed {
    /// This is the first time, or nobody can tell.
    Now,
    /// As `Now`, but the key has been reset since the check.
    AfterReset,
    Before,
}

impl ActiveRule {
    /// The nanoseconds for which a permit is guarded. A place can be held for twice its `hold`.
    pub(crate) fn guard(&self) -> u64 {
        nanos(if self.is_concurrent() { GUARD.max(2 * self.quota().period()) } else { GUARD })
    }
}

/// Gives a check's tickets the identity of their permit.
pub(crate) fn number(entries: &mut [Entry<'_>]) {
    let [id] = random_words();
    entries.iter_mut().flat_map(|entry| &mut entry.ticket).for_each(|ticket| ticket.id = id);
}

/// Keeps the key of `claim` for `time` more nanoseconds, and in any case changes its state. Returns the present
/// time, unless the record is full.
fn prolong(claim: &Claim<'_>, time: u64) -> Option<u64> {
    let (answer, receipt) = claim.apply(Verb::Charge(time.saturating_mul(TICKS_IN_NANOSECOND).max(1)));
    answer.is_ok().then_some(receipt.time)
}

/// The state of the key of `claim`, or zero if it has expired, and the nanoseconds until it does.
fn look(claim: &Claim<'_>) -> (u64, u64) {
    let (answer, receipt) = claim.apply(Verb::Peek(0));
    let left = answer.map_or(0, |allowed| allowed.standing.reset());
    (if left > 0 { receipt.before } else { 0 }, left)
}

/// Keeps the key of `claim` for as long as a ticket of `rule` that is issued now.
fn renew(claim: &Claim<'_>, rule: &ActiveRule) {
    prolong(claim, (rule.guard() + SLACK).saturating_sub(look(claim).1));
}

impl Rules {
    /// A key of the record, under a limit that makes each unit one tick of its clock.
    fn in_record(&self, key: u64) -> Option<Claim<'_>> {
        Some(self.record.as_ref()?.limiter.claim(&key, 0).under(KeyLimit::count(1)))
    }

    fn ticket_of(&self, count: &Entry<'_>) -> Option<Claim<'_>> {
        self.in_record(count.ticket?.id ^ count.rule().id)
    }

    /// Each plan has its own, also in an adjustable rule, so that a mark means the same after an edit.
    fn mark_of(&self, count: &Entry<'_>, plan: &Plan) -> Option<Claim<'_>> {
        self.in_record(count.key.hash ^ count.rule().id.rotate_left(1) ^ plan.id()).filter(|_| count.rule().settles)
    }

    /// Notes the marks of a check's local rules, before it charges them.
    #[inline(never)]
    pub(crate) fn read_marks(&self, entries: &mut [Entry<'_>]) {
        for count in entries.iter_mut().filter(|entry| entry.ticket.is_some() && !entry.rule().is_shared) {
            let mark = self.mark_of(count, count.key.plan).map_or(0, |mark| look(&mark).0);
            count.ticket.iter_mut().for_each(|ticket| ticket.mark = mark);
        }
    }

    /// Records the tickets of an admitted check's local rules, as far as there is room.
    #[inline(never)]
    pub(crate) fn issue(&self, entries: &mut [Entry<'_>]) {
        for of_rule in entries.chunk_by_mut(Entry::same_rule) {
            let (count, guard) = (&of_rule[0], of_rule[0].rule().guard());
            if !count.rule().is_shared
                && of_rule.iter().all(|entry| entry.allowed().is_some())
                && let Some(now) = self.ticket_of(count).and_then(|ticket| prolong(&ticket, guard + SLACK))
            {
                of_rule[0].ticket.iter_mut().for_each(|ticket| ticket.until = now.saturating_add(guard));
            }
        }
    }

    /// Hands in the ticket of a settlement's entry. It fails if this process cannot map all of the record.
    pub(super) fn redeem(&self, count: &Entry<'_>) -> Result<Redeemed, Denied> {
        let Some(ticket) = count.ticket.filter(|ticket| ticket.id != 0 && !count.rule().is_shared) else {
            return Ok(Redeemed::Now);
        };
        if let Some(claim) = self.ticket_of(count).filter(|_| ticket.until > 0) {
            // The time is read after the state, so a ticket that has just expired is no repeat.
            let (answer, removed) = claim.apply(Verb::Reset);
            if answer.map(|_| removed.before)? == 0 && removed.time < ticket.until {
                return Ok(Redeemed::Before);
            }
            if let Some(keeper) = self.in_record(KEEPER)
                && look(&keeper).1 < count.rule().guard()
            {
                renew(&keeper, count.rule());
            }
        }
        match self.mark_of(count, count.key.plan).map_or(0, |mark| look(&mark).0) {
            mark if mark == 0 || mark == ticket.mark => Ok(Redeemed::Now),
            _ => Ok(Redeemed::AfterReset),
        }
    }

    /// Records a ticket again whose settlement could not be stored, so that a retry is no repeat.
    pub(super) fn hand_back(&self, count: &Entry<'_>) {
        if count.ticket.is_some_and(|ticket| ticket.until > 0) {
            self.ticket_of(count).and_then(|ticket| prolong(&ticket, count.rule().guard() + SLACK));
        }
    }

    /// For a settlement that a shared store has not confirmed: whether this is the first attempt that this
    /// process's table for outages sees. Here a ticket stands for one that has been handed in.
    #[cfg(feature = "redis")]
    pub(crate) fn is_first_here(&self, count: &Entry<'_>) -> bool {
        let spent = self.ticket_of(count).filter(|_| count.ticket.is_some_and(|ticket| ticket.until > 0));
        spent.is_none_or(|spent| spent.apply(Verb::Charge(nanos(GUARD) * TICKS_IN_NANOSECOND)).1.before == 0)
    }

    /// Raises the mark of a bucket that is reset.
    pub(super) fn mark_reset(&self, count: &Entry<'_>) {
        let plans = if count.rule().adjustable { &count.rule().plans } else { std::slice::from_ref(count.key.plan) };
        for mark in plans.iter().filter_map(|plan| self.mark_of(count, plan)) {
            renew(&mark, count.rule());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Policy, Request, Settlement};

    #[test]
    fn a_full_record_admits_and_settles_unguarded_and_counts_that() {
        let config = "rule = [{ name = 'r', by = [], limit = '1000/day', unit = 'tokens' }]".parse().unwrap();
        let (policy, request) = (Policy::with_clock(config, crate::ManualClock::new()).unwrap(), Request::new());
        let (early, snapshot) = (policy.check(&request), policy.snapshot());
        let (rules, record) = (snapshot.rules(), snapshot.rules().record.as_ref().unwrap());
        record.limiter.engine().set_sizing(false, Some(crate::WhenFull::Deny));
        // Each of these fails only once its candidate slots are all taken, so it takes many to fill the last.
        for key in 1..=8 * record.limiter.max_keys() as u64 {
            prolong(&rules.in_record(key).unwrap(), nanos(GUARD));
        }
        let late = policy.check(&request);
        assert_eq!(policy.stats().rules[0].counts.unrecorded, 1);
        for (verdict, used) in [(&early, 1), (&early, 1), (&late, 10), (&late, 10)] {
            let used = [("tokens", used)];
            policy.settle(&request, &Settlement::new().permit(verdict.permit().unwrap()).used(&used)).unwrap();
        }
        assert_eq!(policy.peek(&request).unwrap().rules()[0].remaining(), Some(1000 - 1 - 2 * 10));
    }
}
