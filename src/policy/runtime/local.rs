//! The store that answers entries from this process's tables, in memory or in files.

use smallvec::SmallVec;

use super::carry::Family;
use super::entries::Entries;
use super::entry::{Entry, Op, limit_delay};
use super::judge::{self, Ruling};
use super::record::Redeemed;
use super::rules::Rules;
use crate::limiter::joint::{check_distinct, undo};
use crate::policy::error::Error;
use crate::policy::request::Request;
use crate::policy::verdict::Verdict;

/// A call's list of entries, which holds this many without allocating.
pub(crate) type LocalEntries<'a> = Entries<'a, 16>;

impl Rules {
    /// Charges `request`, and lends the ruling to `then`.
    #[inline(always)]
    pub(crate) fn check<T>(&self, request: &Request<'_>, then: impl FnOnce(&Ruling<'_>) -> T) -> Result<T, Error> {
        let mut entries = LocalEntries::new(self);
        let fit = entries.list_and_charge(request)?;
        Ok(then(&entries.ruling::<true>(fit)))
    }

    /// Charges `request`, and counts the outcome.
    #[inline(never)]
    pub(crate) fn verdict(&self, request: &Request<'_>) -> Verdict {
        // Not through `check`, whose result would be copied once more.
        let mut entries = LocalEntries::new(self);
        match entries.list_and_charge(request) {
            Ok(fit) => entries.ruling::<true>(fit).counted().verdict(),
            Err(error) => Verdict::invalid(error),
        }
    }

    /// Lends `then` the ruling that a check would get.
    pub(crate) fn peek<T>(&self, request: &Request<'_>, then: impl FnOnce(&Ruling<'_>) -> T) -> Result<T, Error> {
        let mut entries = LocalEntries::new(self);
        entries.peek(request)?;
        entries.list.iter().for_each(Family::raise_to_peek);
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
        let redeemed = self.redeem(count);
        match (redeemed, count.op) {
            (Redeemed::Before, _) => return,
            (Redeemed::AfterReset, Op::Refund(_)) => return apply(others),
            // Marked on both sides, so that no permit misses a reset that has cleared its charge.
            (_, Op::Reset) => self.mark_reset(count),
            _ => {}
        }
        count.claim.answer = Some(Family::raise(count).change(count));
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
    /// Returns whether every entry fits.
    #[inline(never)]
    fn list_and_charge(&mut self, request: &Request<'_>) -> Result<bool, Error> {
        self.check(request)?;
        let (rules, entries) = (self.rules, &mut self.list[..]);
        let max_delay = if rules.has_queue { self.max_delay } else { u64::MAX };
        if self.has_tickets {
            rules.read_marks(entries);
        }
        let fit = match entries {
            _ if rules.has_relatives => charge_with_relatives(entries, max_delay),
            // Alone, and with no receipt to keep, a cost takes the limiter's own fast path.
            [entry] if !entry.rule().settles && max_delay == u64::MAX => {
                return Ok(entry.claim.answer.insert(entry.claim.check()).is_ok());
            }
            [.., last] if last.rule().shadow => charge_with_shadows(entries, max_delay),
            _ => charge_together(entries, max_delay),
        };
        if !fit {
            start_lockouts(entries);
        }
        if self.has_tickets && (fit || !judge::is_refused(entries)) {
            super::record::number(entries);
            rules.issue(entries);
        }
        Ok(fit)
    }
}

fn apply(entries: &mut [Entry<'_>]) {
    entries.iter_mut().for_each(|entry| entry.claim.answer = Some(entry.op.apply(&entry.claim)));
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
    charge_together(enforced, max_delay) && shadows.fold(true, |fit, rule| charge_together(rule, max_delay) & fit)
}

/// As [`charge_with_shadows`], with each key raised first and each charge mirrored.
#[cold]
fn charge_with_relatives(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    let families: SmallVec<[_; 4]> = entries.iter().map(Family::raise).collect();
    let (enforced, shadows) = entries.split_at_mut(entries.partition_point(|entry| !entry.rule().shadow));
    if !charge_together(enforced, max_delay) {
        return false;
    }
    if let Err((place, denied)) = Family::mirror_together(&families, enforced) {
        undo(enforced);
        enforced[place].claim.answer = Some(Err(denied));
        return false;
    }
    let fit = charge_with_shadows(shadows, max_delay);
    families.iter().zip(&*entries).for_each(|(family, entry)| family.mirror(entry, true));
    fit
}

/// Charges all of `entries` or none, and tells which.
#[inline(always)]
fn charge_together(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    if max_delay == u64::MAX { check_distinct(entries).is_ok() } else { charge_in_time(entries, max_delay) }
}

/// A turn in a queue is hard to give back, so the delays are looked at first.
#[inline(never)]
fn charge_in_time(entries: &mut [Entry<'_>], max_delay: u64) -> bool {
    if !peek(entries, max_delay) || check_distinct(entries).is_err() {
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
