//! The store that answers entries from this process's tables, in memory or in files.

use smallvec::SmallVec;

use super::carry::Family;
use super::entries::Entries;
use super::entry::{Entry, Op, limit_delay};
use super::fair;
use super::judge::{self, Ruling};
use super::record::Redeemed;
use super::rules::Rules;
use super::select::Facts;
use crate::limiter::joint::{check_distinct, check_rationed, undo};
use crate::policy::error::Error;
use crate::policy::request::Request;
use crate::policy::verdict::{Note, Verdict};

/// A call's list of entries, which holds this many without allocating.
pub(crate) type LocalEntries<'a> = Entries<'a, 16>;

impl Rules {
    /// Charges `request`, and lends the ruling to `then`. The error of a mistaken request goes to `fail`.
    #[inline(always)]
    pub(crate) fn check<T>(
        &self,
        request: &Request<'_>,
        then: impl FnOnce(&Ruling<'_>) -> T,
        fail: impl FnOnce(Error) -> T,
    ) -> T {
        if request.has_names() || self.blocks(request) {
            return self.check_any(request, then, fail);
        }
        self.with_facts(
            request,
            #[inline(always)]
            |facts| {
                // A lone entry needs no list, so it can stay in registers and take the limiter's own fast path.
                if let Some((rule, endpoint)) = self.only_candidate(facts)
                    && rule.fixed_methods & facts.quick_method != 0
                    && !facts.exempt
                    && let Some(hash) = facts.key(rule, endpoint).hash(&self.seed)
                {
                    let mut only = rule.plain_entry(facts, hash);
                    only.claim.answer = Some(only.claim.check());
                    return then(&judge::alone(self, &only));
                }
                self.check_listed(facts, then)
            },
        )
    }

    #[inline(never)]
    fn check_listed<T>(&self, facts: &Facts<'_>, then: impl FnOnce(&Ruling<'_>) -> T) -> T {
        let mut entries = LocalEntries::new(self);
        entries.add_all::<true>(facts);
        // Plain entries need only one step of `charge_any`, and the judge is compiled once more for them.
        if entries.is_plain && !entries.list.spilled() && !entries.list.is_empty() {
            if entries.has_shares {
                return entries.charge_shares(then);
            }
            let list = &mut entries.list[..];
            let fit = charge_together(list);
            return then(&judge::plain::<false>(self, list, entries.notes, fit));
        }
        entries.charge(then)
    }

    #[inline(never)]
    fn check_any<T>(
        &self,
        request: &Request<'_>,
        then: impl FnOnce(&Ruling<'_>) -> T,
        fail: impl FnOnce(Error) -> T,
    ) -> T {
        let mut entries = LocalEntries::new(self);
        match entries.check(request) {
            Ok(()) => entries.charge(then),
            Err(error) => fail(error),
        }
    }

    /// Charges `request`, and counts the outcome.
    #[inline(never)]
    pub(crate) fn verdict(&self, request: &Request<'_>) -> Verdict {
        self.check(
            request,
            #[inline(always)]
            |ruling| ruling.counted().verdict(),
            Verdict::invalid,
        )
    }

    /// Lends `then` the ruling that a check would get.
    pub(crate) fn peek<T>(&self, request: &Request<'_>, then: impl FnOnce(&Ruling<'_>) -> T) -> Result<T, Error> {
        let mut entries = LocalEntries::new(self);
        entries.peek(request)?;
        entries.list.iter().for_each(Family::raise_to_peek);
        entries.ration_shares();
        peek(&mut entries.list, entries.max_delay);
        Ok(then(&entries.ruling::<false>(false)))
    }

    /// Applies the settlement, the refund or the reset that `list` lists.
    pub(crate) fn change(&self, list: impl FnOnce(&mut LocalEntries<'_>) -> Result<(), Error>) -> Result<(), Error> {
        let mut entries = LocalEntries::new(self);
        list(&mut entries)?;
        entries.list.chunk_by_mut(Entry::same_rule).for_each(|of_rule| self.change_rule(of_rule));
        start_lockouts(&mut entries.list);
        entries.stored()
    }

    /// Applies one rule's part of a change, unless its ticket has been handed in before.
    pub(crate) fn change_rule(&self, entries: &mut [Entry<'_>]) {
        let [count, others @ ..] = entries else { return };
        match (self.redeem(count), count.op) {
            (Err(denied), _) => return count.claim.answer = Some(Err(denied)),
            (Ok(Redeemed::Before), _) => return,
            (Ok(Redeemed::AfterReset), Op::Refund(_)) => return apply(others),
            // Marked on both sides, so that no permit misses a reset that has cleared its charge.
            (_, Op::Reset) => self.mark_reset(count),
            _ => {}
        }
        apply(std::slice::from_mut(count));
        if count.denied().is_some() {
            return self.hand_back(count);
        }
        apply(others);
        if let Op::Reset = count.op {
            self.mark_reset(count);
        }
    }
}

impl LocalEntries<'_> {
    /// As [`charge`](Self::charge), for plain entries and the shares of those that are fair.
    #[inline(never)]
    fn charge_shares<T>(&mut self, then: impl FnOnce(&Ruling<'_>) -> T) -> T {
        let fit = check_rationed(
            &mut self.list,
            #[inline(always)]
            |count, share| fair::ration(count, share),
        );
        if !fit {
            self.each_share(|count, share| fair::fold(count, share));
        }
        match &self.list[..] {
            [count, _] if !self.notes.has(Note::Skipped) => then(&judge::alone(self.rules, count)),
            list => then(&judge::plain::<true>(self.rules, list, self.notes, fit)),
        }
    }

    /// Answers the entries of a check, and lends the ruling to `then`.
    #[inline(never)]
    fn charge<T>(&mut self, then: impl FnOnce(&Ruling<'_>) -> T) -> T {
        let fit = self.charge_any();
        then(&self.ruling::<true>(fit))
    }

    /// Returns whether every entry fits.
    #[inline(never)]
    fn charge_any(&mut self) -> bool {
        self.ration_shares();
        let (rules, entries) = (self.rules, &mut self.list[..]);
        let max_delay = if rules.has_queue { self.max_delay } else { u64::MAX };
        if self.has_tickets {
            rules.read_marks(entries);
        }
        if rules.needs.shadows {
            // Where they lie last already, as they mostly do, this moves nothing.
            entries.sort_by_key(|entry| entry.rule().shadow);
        }
        let fit = match entries {
            _ if self.has_relatives => charge_with_relatives(entries, max_delay),
            [.., last] if last.rule().shadow => charge_with_shadows(entries, max_delay),
            _ => charge_in_time(entries, max_delay),
        };
        if !fit && self.locks_out {
            start_lockouts(entries);
        }
        if self.has_tickets && (fit || !judge::is_refused(entries)) {
            super::record::number(entries);
            rules.issue(entries);
        }
        fit
    }
}

fn apply(entries: &mut [Entry<'_>]) {
    entries.iter_mut().for_each(|entry| entry.claim.answer = Some(Family::raise(entry).change(entry)));
}

fn start_lockouts(entries: &mut [Entry<'_>]) {
    judge::start_lockouts(entries);
    entries.iter_mut().filter(|entry| entry.starts_lockout()).for_each(|entry| apply(std::slice::from_mut(entry)));
}

/// Decides each cost and changes nothing. Returns whether all fit.
fn peek(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    entries.iter_mut().for_each(|entry| entry.claim.answer = Some(limit_delay(entry.claim.peek(), max_delay)));
    entries.iter().all(|entry| entry.allowed().is_some())
}

/// A shadow rule sees what it would see if it were enforced: a denied request costs it nothing.
#[inline(never)]
fn charge_with_shadows(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    let (enforced, shadows) = entries.split_at_mut(entries.partition_point(|entry| !entry.rule().shadow));
    let shadows = shadows.chunk_by_mut(Entry::same_rule);
    charge_in_time(enforced, max_delay) && shadows.fold(true, |fit, rule| charge_in_time(rule, max_delay) & fit)
}

/// As [`charge_with_shadows`], with each key raised first and each charge mirrored.
#[cold]
fn charge_with_relatives(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    let families: SmallVec<[_; 4]> = entries.iter().map(Family::raise).collect();
    let (enforced, shadows) = entries.split_at_mut(entries.partition_point(|entry| !entry.rule().shadow));
    if !charge_in_time(enforced, max_delay) {
        return false;
    }
    if let Err((place, denied)) = Family::mirror_together(&families, enforced) {
        undo(enforced);
        enforced[place].claim.answer = Some(Err(denied));
        return false;
    }
    let fit = charge_with_shadows(shadows, max_delay);
    Family::mirror(&families, entries, true);
    fit
}

/// Charges all of `entries` or none, and tells which.
#[inline(never)]
fn charge_together(entries: &mut [Entry<'_>]) -> bool {
    check_distinct(entries)
}

/// The same for a caller who can wait only so long in a queue. A turn is hard to give back, so it looks first.
fn charge_in_time(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    if max_delay == u64::MAX {
        return charge_together(entries);
    } else if !peek(entries, max_delay) || !charge_together(entries) {
        return false;
    }
    // Another request may have lengthened a queue since.
    let claims = entries.iter_mut().map(|entry| &mut entry.claim);
    claims.for_each(|claim| claim.answer = claim.answer.map(|answer| limit_delay(answer, max_delay)));
    let fit = entries.iter().all(|entry| entry.allowed().is_some());
    if !fit {
        undo(entries);
    }
    fit
}
