//! What the answers to a list of entries mean, whichever store gave them: which lockouts start, which
//! rule decides, what is counted and what the permit says. Nothing here touches a store.

use std::cmp::Reverse;

use super::entries::Entries;
use super::entry::{Charged, Entry, Op, Role, exceeds_limit};
use super::rules::{ActiveRule, Rules};
use super::table::Table;
use crate::algorithm::Figures;
use crate::clock::nanos;
use crate::counter::Stripe;
use crate::limiter::share::CONCURRENT_RETRY;
use crate::operation::Answer;
use crate::policy::counts::Outcome;
use crate::policy::decision::{Decision, RuleAnswer};
use crate::policy::error::{Error, ErrorKind};
use crate::policy::permit::{Head, Locator, Permit, SHARED_STORE, ShareStub, Stub, Ticket};
use crate::policy::verdict::{Note, Notes, Verdict};
use crate::{Algorithm, Denied, Reason};

/// The outcome of a check or a peek, read where the store left it. Each caller copies out only what it needs.
#[derive(Clone, Copy)]
pub(crate) struct Ruling<'a> {
    rules: &'a Rules,
    entries: &'a [Entry<'a>],
    /// The entry of the deciding rule.
    pub(crate) deciding: Option<&'a Entry<'a>>,
    is_peek: bool,
    pub(crate) is_allowed: bool,
    /// The longest delay of any enforced rule, in nanoseconds.
    pub(crate) delay: u64,
    pub(crate) has_permit: bool,
    notes: Notes,
}

impl ActiveRule {
    /// Whether exceeding the limit starts a lockout. With `count_status`, only settled failures do.
    pub(crate) fn locks_out_on_denial(&self) -> bool {
        self.lockout.is_some() && self.count_status.is_empty()
    }
}

/// Turns the entry of each lockout that starts now into a `Take`, which the store then applies alone.
/// A lockout in force denies the `Take`, so it is not extended.
#[inline(never)]
pub(crate) fn start_lockouts(entries: &mut [Entry<'_>]) {
    let is_refused = is_refused(entries);
    for of_rule in entries.chunk_by_mut(Entry::same_rule) {
        let [count, .., last] = of_rule else { continue };
        let rule = count.rule();
        let starts = match (last.role, last.op) {
            (Role::Lockout, Op::Probe) => {
                rule.locks_out_on_denial()
                    && last.allowed().is_some()
                    && count.denied().is_some_and(exceeds_limit)
                    && !(rule.shadow && is_refused)
            }
            (Role::Failures, Op::Charge) => last.allowed().is_some_and(|failures| failures.remaining() < rule.cost),
            _ => false,
        };
        // The reply to a repeat's first attempt may have been lost before it could start the lockout. If it did
        // start one, that outlasts a permit of this age.
        let is_due = |age| rule.lockout.as_ref().is_some_and(|lockout| age < nanos(lockout.duration));
        if starts && count.repeat.is_none_or(is_due) {
            *last = Entry { outage: last.outage, ..last.key.clone().entry(Role::Lockout, Op::Take, 1) };
        }
    }
}

/// Whether an enforced rule has denied the request.
pub(crate) fn is_refused(entries: &[Entry<'_>]) -> bool {
    entries.iter().any(|entry| entry.denied().is_some() && !entry.rule().shadow)
}

/// Whether nothing of the rule whose `Count` is at `place` is denied. In an admitted request, only a shadow's can be.
pub(crate) fn rule_fits(entries: &[Entry<'_>], place: usize) -> bool {
    entries[place..].chunk_by(Entry::same_rule).take(1).flatten().all(|entry| entry.denied().is_none())
}

impl<const N: usize> Entries<'_, N> {
    /// The ruling on a check or a peek. If it is known that all entries `fit`, none is searched for a denial.
    ///
    /// An admitted check is counted. A denial is left for the caller to count, who may yet answer it with
    /// something better than a refusal.
    #[inline(always)]
    pub(crate) fn ruling<const CHECK: bool>(&mut self, fit: bool) -> Ruling<'_> {
        let (rules, mut notes, entries) = (self.rules, self.notes, &mut self.list[..]);
        if !fit {
            complete_answers(entries, self.max_delay, &mut notes);
        }
        let denial = if fit { None } else { longest_denial(entries) };
        if denial.is_some() || notes.has(Note::Blocked) {
            return Ruling { is_peek: !CHECK, ..refuse(rules, entries, notes, denial) };
        }
        let is_denied = |entry: &Entry<'_>| entry.role == Role::Count && entry.denied().is_some();
        notes.add(Note::ShadowDenied, !fit && entries.iter().any(is_denied));
        if CHECK && entries.is_empty() && !notes.has(Note::Exempt) {
            rules.unmatched.add(Outcome::Allowed);
        }
        if self.has_tickets {
            count_unrecorded(entries);
        }
        Ruling { has_permit: self.has_tickets, ..admit::<CHECK, false>(rules, entries, notes, true) }
    }

    /// Whether every change of a settlement, a refund or a reset was stored.
    pub(crate) fn stored(&self) -> Result<(), Error> {
        for entry in self.list.iter().filter(|entry| !entry.rule().shadow || matches!(entry.op, Op::Reset)) {
            let rule = entry.rule().name;
            if entry.outage {
                let why = format!("rule {rule:?} may be unchanged, since the shared store did not answer");
                return Err(ErrorKind::Unavailable.error(why));
            } else if entry.role == Role::Count && entry.denied().is_some() {
                let why = format!("rule {rule:?} has no room for the key; raise its max_keys");
                return Err(ErrorKind::TableFull.error(why));
            }
        }
        Ok(())
    }
}

/// The ruling on a check of [plain](ActiveRule::is_plain) rules in local tables, whose answers are whole as they are.
/// Only if some may be `FAIR` is any entry not a `Count`.
#[inline(always)]
pub(super) fn plain<'a, const FAIR: bool>(
    rules: &'a Rules,
    entries: &'a [Entry<'a>],
    notes: Notes,
    fit: bool,
) -> Ruling<'a> {
    if fit {
        admit::<true, true>(rules, entries, notes, FAIR)
    } else {
        refuse(rules, entries, notes, longest_denial(entries))
    }
}

/// The same for a lone entry.
#[inline(always)]
pub(super) fn alone<'a>(rules: &'a Rules, only: &'a Entry<'a>) -> Ruling<'a> {
    let entries = std::slice::from_ref(only);
    if only.allowed().is_some() {
        only.rule().tally.add(Outcome::Allowed);
        Ruling { is_allowed: true, ..Ruling::new(rules, entries, Notes::NONE, Some(only)) }
    } else {
        refuse(rules, entries, Notes::NONE, Some(only))
    }
}

#[inline(always)]
fn refuse<'a>(
    rules: &'a Rules,
    entries: &'a [Entry<'a>],
    mut notes: Notes,
    deciding: Option<&'a Entry<'a>>,
) -> Ruling<'a> {
    notes.add(Note::Shed, deciding.is_some_and(|entry| entry.rule().status == 503));
    Ruling::new(rules, entries, notes, deciding)
}

/// The ruling on entries that no enforced rule denies, which it counts if they are a `CHECK`'s. `PLAIN` says that
/// all are of [plain](ActiveRule::is_plain) rules, which only spares the tests for the rest. Unless it
/// `has_others`, every entry is a `Count`.
#[inline(always)]
fn admit<'a, const CHECK: bool, const PLAIN: bool>(
    rules: &'a Rules,
    entries: &'a [Entry<'a>],
    notes: Notes,
    has_others: bool,
) -> Ruling<'a> {
    let (stripe, mut deciding, mut delay) = (Stripe::mine(), None, 0);
    // The rule with room for the fewest further requests decides. That is what remains, divided by what one more
    // request takes. A rule of weight zero has endless room.
    let (mut least, mut its_weight) = (1, 0);
    for entry in entries.iter().filter(|entry| !has_others || entry.role == Role::Count) {
        let rule = entry.rule();
        if CHECK {
            let outcome = if PLAIN || entry.allowed().is_some() { Outcome::Allowed } else { Outcome::ShadowDenied };
            rule.tally.add_in(stripe, outcome);
        }
        if let Some(allowed) = entry.allowed().filter(|_| PLAIN || !rule.shadow) {
            let weight = if !PLAIN && rule.unit.is_some() { entry.claim.asked() } else { rule.cost };
            let remaining = allowed.remaining();
            let is_less = match weight == its_weight {
                _ if deciding.is_none() => true,
                true => remaining < least && weight > 0,
                false => u128::from(remaining) * u128::from(its_weight) < u128::from(least) * u128::from(weight),
            };
            if is_less {
                (deciding, least, its_weight) = (Some(entry), if weight == 0 { 1 } else { remaining }, weight);
            }
            if !PLAIN && rules.has_queue {
                delay = delay.max(allowed.standing.delay());
            }
        }
    }
    Ruling { is_peek: !CHECK, is_allowed: true, delay, ..Ruling::new(rules, entries, notes, deciding) }
}

/// Leaves each rule's whole answer in its `Count`.
#[inline(never)]
fn complete_answers(entries: &mut [Entry<'_>], max_delay: u64, notes: &mut Notes) {
    for of_rule in entries.chunk_by_mut(Entry::same_rule) {
        notes.add(Note::Outage, of_rule.iter().any(|entry| entry.outage));
        let [count, others @ ..] = of_rule else { continue };
        if let Some(Err(denied)) = &mut count.claim.answer {
            advise(denied, count.key.limit.quota.algorithm(), max_delay);
        }
        if let Some(lockout) = others.last().filter(|last| last.role == Role::Lockout) {
            count.claim.answer = with_lockout(count, lockout);
        } else if let [share] = others {
            super::fair::fold(count, share);
        }
    }
}

/// The denial that decides: that of the enforced rule with the longest wait.
#[inline(always)]
fn longest_denial<'e, 'a>(entries: &'e [Entry<'a>]) -> Option<&'e Entry<'a>> {
    let denies = |entry: &&Entry<'_>| entry.role == Role::Count && entry.denied().is_some() && !entry.rule().shadow;
    let wait = |entry: &&Entry<'_>| Reverse(entry.denied().and_then(Denied::retry_nanos).unwrap_or(u64::MAX));
    // A lone denial's wait is not worked out.
    entries.iter().filter(denies).reduce(|longest, next| std::cmp::min_by_key(longest, next, wait))
}

/// The answer of a rule, from that of its limit and that of its lockout.
fn with_lockout(count: &Entry<'_>, lockout: &Entry<'_>) -> Option<Answer> {
    let (answer, starts) = (count.claim.answer, matches!(lockout.op, Op::Take));
    let (reason, left) = match lockout.claim.answer {
        Some(Ok(taken)) if starts => (Reason::TooFast, taken.reset_after()),
        Some(Err(denied)) if denied.reason() == Reason::TooFast => {
            (if starts { Reason::TooFast } else { Reason::LockedOut }, denied.reset_after())
        }
        // The lockout could not be read.
        Some(Err(denied)) if !starts && count.denied().is_none() => return Some(Err(denied)),
        _ => return answer,
    };
    let figures = match answer {
        None => Figures { capacity: count.key.limit.quota.capacity(), ..Figures::default() },
        Some(Ok(allowed)) => allowed.standing.figures(0),
        Some(Err(denied)) if denied.reason() == Reason::NeverFits => return answer,
        Some(Err(denied)) => denied.standing.figures(denied.retry_nanos().unwrap_or(0)),
    };
    // The wait covers both, since a retry that the limit denies could start another lockout.
    let [wait, refill, reset] = [figures.wait, figures.refill, figures.reset].map(|time| time.max(nanos(left)));
    Some(Err(Denied::stating(reason, Figures { remaining: 0, wait, refill, reset, ..figures })))
}

/// Corrects the wait of a denial where the time until its cost fits is poor advice.
#[inline(always)]
fn advise(denied: &mut Denied, algorithm: Algorithm, max_delay: u64) {
    let wait = match algorithm {
        Algorithm::Concurrent if exceeds_limit(denied) => denied.retry_nanos().min(Some(CONCURRENT_RETRY)),
        // The queue also has to be short enough for this caller.
        Algorithm::LeakyBucket if max_delay < u64::MAX && exceeds_limit(denied) => {
            denied.retry_nanos().max(denied.standing.reset().checked_sub(max_delay))
        }
        _ => return,
    };
    *denied = Denied::from_figures(denied.standing.figures(wait.unwrap_or(0)), denied.cost());
}

/// The id of the store that `entry` was charged in, which is `table` or the shared one, the cost and the receipt.
fn payment(entry: &Entry<'_>, table: &Table) -> (u64, u64, [u64; 2]) {
    match entry.charged.unwrap_or(Charged::Local(entry.claim.receipt())) {
        Charged::Shared(receipt) => (SHARED_STORE, entry.claim.asked(), receipt),
        // If nothing was paid, settling charges all that was used.
        Charged::Local(receipt) | Charged::Retired(_, receipt) => (table.id, receipt.cost(), receipt.to_words()),
    }
}

/// The entries of each rule that the permit speaks for. A shadow rule that would have denied the request has nothing to settle.
fn permitted<'e, 'a>(entries: &'e [Entry<'a>]) -> impl Iterator<Item = (&'e [Entry<'a>], Ticket)> {
    let admitted = entries.chunk_by(Entry::same_rule).filter(|of_rule| of_rule[0].allowed().is_some());
    admitted.filter_map(|of_rule| Some((of_rule, of_rule[0].ticket?)))
}

#[inline(never)]
fn count_unrecorded(entries: &[Entry<'_>]) {
    for (of_rule, _) in permitted(entries).filter(|(_, ticket)| ticket.until == 0) {
        of_rule[0].rule().tally.add(Outcome::Unrecorded);
    }
}

impl<'a> Ruling<'a> {
    /// A ruling that denies a check. An admission or a peek overrides the fields that differ.
    #[inline(always)]
    fn new(rules: &'a Rules, entries: &'a [Entry<'a>], notes: Notes, deciding: Option<&'a Entry<'a>>) -> Self {
        Self { rules, entries, deciding, is_peek: false, is_allowed: false, delay: 0, has_permit: false, notes }
    }

    /// Counts the denial, if this is one.
    #[inline(always)]
    pub(crate) fn counted(&self) -> &Self {
        if let (false, Some(entry)) = (self.is_allowed, self.deciding) {
            entry.rule().tally.add(Outcome::Denied);
        }
        self
    }

    #[cfg(feature = "tower")]
    pub(crate) fn is_outage(&self) -> bool {
        self.notes.has(Note::Outage)
    }

    /// The deciding rule's admission, but for its delay.
    #[inline(always)]
    #[cfg(feature = "tower")]
    pub(crate) fn allowed(&self) -> Option<&'a crate::Allowed> {
        self.deciding?.allowed()
    }

    #[inline(always)]
    pub(crate) fn verdict(&self) -> Verdict {
        match self.deciding {
            // The usual case is apart, so that each part of it is copied once, to where the caller wants it.
            Some(entry) if !self.has_permit && self.delay == 0 => self.verdict_of(entry),
            _ => { *self }.any_verdict(),
        }
    }

    #[inline(always)]
    fn verdict_of(&self, deciding: &Entry<'_>) -> Verdict {
        let (rule, Self { is_allowed, notes, .. }) = (deciding.rule(), *self);
        let quota = deciding.key.limit.quota;
        Verdict {
            is_allowed,
            answer: deciding.claim.answer,
            name: rule.name,
            index: rule.index,
            quota,
            notes,
            permit: None,
        }
    }

    #[inline(never)]
    fn any_verdict(self) -> Verdict {
        let mut verdict = self.deciding.map_or_else(|| Verdict::undecided(self.notes), |entry| self.verdict_of(entry));
        if let Some(Ok(allowed)) = &mut verdict.answer {
            *allowed = allowed.with_delay(self.delay);
        }
        verdict.permit = self.permit();
        verdict
    }

    /// The verdict with each rule's own answer.
    pub(crate) fn decision(&self) -> Decision {
        let mut decision = Decision { verdict: self.verdict(), rules: Default::default() };
        self.add_answers(&mut decision);
        decision
    }

    #[inline(never)]
    pub(crate) fn add_answers(&self, decision: &mut Decision) {
        for entry in self.entries.iter().filter(|entry| entry.role == Role::Count) {
            let rule = entry.rule();
            // After a denial, the figures of a rule that had room would count a cost that it was not charged.
            let is_known = self.is_allowed || self.is_peek || (entry.denied().is_some() && !rule.shadow);
            decision.rules.push(RuleAnswer {
                name: rule.name,
                index: rule.index,
                bucket: entry.key.hash ^ entry.key.plan.table.id,
                quota: entry.key.limit.quota,
                cost: if let Op::Probe = entry.op { 0 } else { entry.claim.asked() },
                shadow: rule.shadow,
                answer: entry.claim.answer.filter(|_| is_known),
            });
        }
        decision.rules.sort_unstable_by_key(|rule| rule.index);
    }

    /// The permit of an admitted check, if one of its rules has to be settled.
    pub(crate) fn permit(&self) -> Option<Permit> {
        let (rules, id) =
            (self.rules, self.entries.iter().find_map(|entry| entry.ticket.filter(|_| self.has_permit))?.id);
        let record = rules.record.as_ref().map_or(0, |record| record.id);
        let mut permit = Permit::new(Head { id, origin: rules.origin(), units: rules.unit_bits, record });
        for (of_rule, ticket) in permitted(self.entries) {
            let key = &of_rule[0].key;
            let (table, cost, receipt) = payment(&of_rule[0], &key.plan.table);
            let share = key.rule.fair.as_ref().zip(key.sharer).zip(of_rule.last()).map(|((fair, sharer), entry)| {
                let (table, _, receipt) = payment(entry, &fair.table);
                ShareStub { client: sharer.hash, table, receipt }
            });
            let ticket = Ticket { issuer: key.digests.map(|_| key.issuer()), ..ticket };
            let limit = (!std::ptr::eq(&*key.limit, &key.plan.limit)).then(|| key.limit.quota);
            let locator = Locator {
                rule: key.rule.id,
                plan: key.plan.id(),
                hash: key.hash,
                digests: key.digests,
                limit,
                ticket,
                share,
            };
            permit.push(&Stub { fingerprint: key.fingerprint, table, cost, receipt, locator: Some(locator) });
        }
        Some(permit)
    }
}
