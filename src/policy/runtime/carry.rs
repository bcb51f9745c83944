//! Carries a key's usage between the tables of one rule, when an edit has given the rule another.
//!
//! A *relative* is a table with the same rule, `by` and algorithm that this version does not count in: that of a plan
//! before the rule became adjustable, the other way round, or one whose range the limit has left. Tables hash their
//! keys differently, so one cannot be copied into another. But each call brings its key:
//!
//! 1. Before any operation, the key's own bucket is *raised* to what its relatives hold: see [`merged`]. That is one
//!    CAS, and doing it again changes nothing. So threads may race, and a process may die at any step.
//! 2. While another version counts in a relative, each charge is *mirrored* there after it is made here. That version
//!    then sees all usage, though it knows nothing of this one. Of two versions, the later one knows the earlier.
//! 3. A refund or a reset goes to the relatives first, or step 1 would bring the units back.
//!
//! Relatives keep what they hold, so going back is the same change once more. Redis follows the same steps.

use std::sync::Arc;

use smallvec::SmallVec;

use super::entry::{Charged, Entry, Op, Role};
use super::judge::rule_fits;
use super::retired::Retired;
use super::table::Table;
use crate::algorithm::{KeyLimit, Usage};
use crate::limiter::joint::check_distinct;
use crate::operation::Answer;
use crate::policy::config::Contents;
use crate::{Algorithm, Claim, Denied, Quota, Reason};

pub(crate) struct Relative {
    pub(super) retired: Arc<Retired>,
    /// The table's id, which permits record.
    pub(super) id: u64,
    /// The place of the plan whose buckets it holds, or `None` if it holds those of all.
    pub(super) plan: Option<usize>,
    /// Whether it holds counts or settled failures.
    pub(super) role: Role,
}

/// What a key has used in all, from its `own` bucket and from relatives, each with its plan or `None`.
///
/// A bucket for all plans is the base that each plan has started from, so only what a plan holds beyond it is added.
/// The result is a base of its own, and so no sequence of edits counts a unit twice.
pub(crate) fn merged(own: Usage, relatives: impl Iterator<Item = (Option<usize>, Usage)>) -> Usage {
    let mut relatives: SmallVec<[_; 4]> = relatives.collect();
    relatives.sort_unstable_by_key(|(plan, _)| *plan);
    let (mut base, mut beyond) = (own, Usage::default());
    for of_plan in relatives.chunk_by(|one, next| one.0 == next.0) {
        let most = of_plan.iter().fold(Usage::default(), |most, (_, usage)| most.max(*usage));
        match of_plan[0].0 {
            None => base = base.max(most),
            Some(_) => beyond = beyond.plus(most.beyond(base)),
        }
    }
    base.plus(beyond)
}

impl Table {
    fn is_adjustable(&self) -> bool {
        matches!(self.purpose.contents, Contents::Counts(None) | Contents::Failures(None))
    }

    /// Whether it is a bucket that earns its units back more slowly than `quota` does.
    fn is_slower_than(&self, quota: &Quota) -> bool {
        let earns = |one: &Quota, other: &Quota| u128::from(one.count()) * other.period().as_nanos();
        let is_bucket = matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket);
        is_bucket && !self.is_adjustable() && earns(&self.quota, quota) < earns(quota, &self.quota)
    }

    /// Whether its usage counts under `quota`. That of a longer period does not: it would be carried into each of the
    /// shorter ones. An adjustable bucket holds the time that a key owes, which counts under any limit.
    pub(super) fn carries_to(&self, quota: &Quota) -> bool {
        let is_bucket = matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket);
        self.quota.period() <= quota.period() || is_bucket && self.is_adjustable()
    }

    /// As much of `usage` as it can hold in the present window. Beyond that a plain one would charge the next.
    fn at_most(&self, usage: Usage) -> Usage {
        let spills = self.purpose.algorithm == Algorithm::FixedWindow && !self.is_adjustable();
        if spills { usage.min(Usage::of_units(self.quota.count())) } else { usage }
    }
}

/// A relative, as one key sees it.
struct Member {
    table: Arc<Table>,
    plan: Option<usize>,
    limit: KeyLimit,
    carries: bool,
    is_in_use: bool,
    mirror: Mirror,
    /// What it held when the key was raised.
    usage: Usage,
}

#[derive(Clone, Copy, PartialEq)]
enum Mirror {
    No,
    /// It has another limit, so it is charged only what fits.
    IfItFits,
    /// It has the key's limit, so two versions that race for the last unit meet there.
    Decides,
}

/// The relatives of one entry's key, which has been raised.
#[derive(Default)]
pub(crate) struct Family {
    members: SmallVec<[Member; 2]>,
    hash: u64,
    /// What the key then held.
    usage: Usage,
}

impl Member {
    fn claim(&self, hash: u64, cost: u64) -> Claim<'_> {
        self.table.limiter.claim(&hash, cost).under(self.limit)
    }
}

impl Family {
    /// Step 1. It does nothing for an entry without relatives.
    pub(crate) fn raise(entry: &Entry<'_>) -> Self {
        let mut family = Self::of(entry);
        // The other version gives its places back only in its own table, so that alone counts them while it runs.
        let decides = family.members.iter().any(|member| member.mirror == Mirror::Decides);
        if !(matches!(entry.op, Op::Reset) || decides && entry.rule().is_concurrent()) {
            family.raise_key(entry);
        }
        family
    }

    /// Step 1, for a peek.
    pub(crate) fn raise_to_peek(entry: &Entry<'_>) {
        Self::of(entry).raise_key(entry);
    }

    fn of(entry: &Entry<'_>) -> Self {
        let (rule, quota) = (entry.rule(), &entry.key.limit.quota);
        if rule.relatives.is_empty() {
            return Self::default();
        }
        let place = rule.place_of(entry.key.plan.name.as_bytes());
        let member = |&Relative { ref retired, plan, .. }: &Relative| {
            retired.tend_if_due();
            let is_own_plan = plan.is_none() || plan == place;
            let is_related = |table: &Arc<Table>| table.purpose.algorithm == quota.algorithm();
            let table =
                retired.table().clone().filter(|table| is_related(table) && (rule.adjustable || is_own_plan))?;
            let limit = plan.is_none().then(|| table.limiter.key_limit(quota).ok()).flatten();
            let (carries, is_in_use) = (table.carries_to(quota), retired.is_in_use());
            let mirror = match limit.is_some() || table.quota == *quota {
                _ if !(carries && is_in_use && is_own_plan) => Mirror::No,
                true if !rule.shadow => Mirror::Decides,
                _ => Mirror::IfItFits,
            };
            let (limit, usage) = (limit.unwrap_or(KeyLimit::NONE), Usage::default());
            Some(Member { table, plan, limit, carries, is_in_use, mirror, usage })
        };
        Self {
            members: rule.relatives.iter().filter(|relative| relative.role == entry.role).filter_map(member).collect(),
            hash: entry.key.hash,
            usage: Usage::default(),
        }
    }

    /// The second round finds nothing to do, unless a window has ended meanwhile.
    fn raise_key(&mut self, entry: &Entry<'_>) {
        let _ = self.members.is_empty() || self.is_raised(entry) || self.is_raised(entry);
    }

    /// Raises the key, unless it is raised already.
    fn is_raised(&mut self, entry: &Entry<'_>) -> bool {
        let (own, hash, time) = (&entry.claim, self.hash, entry.claim.time());
        // Each table has its own idea of Unix time, and they must be read in the same window.
        let at = entry.key.limit.quota.algorithm().is_aligned().then_some(time);
        let read = |member: &Member| if member.carries { member.claim(hash, 0).usage(at) } else { Usage::default() };
        let total = |family: &Self| {
            let usages = family.members.iter().map(|member| (member.plan, member.usage));
            entry.key.plan.table.at_most(merged(family.usage, usages))
        };
        // In this order a mirrored charge is seen in the own bucket if it is seen at all.
        self.members.iter_mut().for_each(|member| member.usage = read(member));
        self.usage = own.usage(at);
        if total(self).beyond(self.usage).is_none() {
            return true;
        }
        // And in this one a refund or a reset that has reached the own bucket is seen in the relatives.
        self.members.iter_mut().for_each(|member| member.usage = member.usage.min(read(member)));
        let total = total(self);
        own.raise(total, time);
        // What another version adds to a plan shows only beyond the sum, so a plan that is in use starts from that.
        let holders = self.members.iter().filter(|member| member.plan.is_some() && !member.usage.is_none());
        if self.usage.is_none() && holders.clone().count() > 1 {
            for member in holders.filter(|member| member.is_in_use) {
                member.claim(hash, 0).raise(member.table.at_most(total), time);
            }
        }
        // A slower bucket that alone would deny the key would go on doing so after the retry time. It hands its units over.
        let quota = &entry.key.limit.quota;
        let denies = |usage: Usage| usage.units.saturating_add(own.asked()) >= quota.capacity();
        for member in self.members.iter().filter(|member| !member.is_in_use && member.table.is_slower_than(quota)) {
            if denies(member.usage) && !own.usage(None).is_none() {
                member.claim(hash, 0).subtract(member.usage);
            }
        }
        false
    }

    fn mirrors(&self, entry: &Entry<'_>, which: impl Fn(Mirror) -> bool) -> impl Iterator<Item = Claim<'_>> {
        let cost = if matches!(entry.op, Op::Take) && entry.allowed().is_some() { entry.claim.asked() } else { 0 };
        let members = self.members.iter().filter(move |member| cost > 0 && which(member.mirror));
        members.map(move |member| member.claim(self.hash, cost))
    }

    /// Step 2, for the relatives that decide. Their entries have been charged. If one denies, none is charged, and
    /// the result is the place of its entry.
    pub(super) fn mirror_together(families: &[Self], entries: &[Entry<'_>]) -> Result<(), (usize, Denied)> {
        let (mut places, mut claims) = (SmallVec::<[usize; 4]>::new(), SmallVec::<[Claim<'_>; 4]>::new());
        for (place, (family, entry)) in families.iter().zip(entries).enumerate() {
            claims.extend(family.mirrors(entry, |mirror| mirror == Mirror::Decides));
            places.resize(claims.len(), place);
        }
        if !check_distinct(&mut claims) {
            let mut denials =
                claims.iter().zip(places).filter_map(|(claim, place)| Some((place, claim.answer?.err()?)));
            if let Some(denial) = denials.find(|(_, denied)| denied.reason() == Reason::TooFast) {
                return Err(denial);
            }
            // A relative that has no room for a key denies nobody.
            claims.iter().for_each(|claim| _ = claim.check());
        }
        Ok(())
    }

    /// Step 2, for the other relatives, and for those that decide unless they have been charged `together`.
    pub(crate) fn mirror(families: &[Self], entries: &[Entry<'_>], together: bool) {
        let is_due = |mirror| mirror == Mirror::IfItFits || mirror == Mirror::Decides && !together;
        for (place, family) in families.iter().enumerate().filter(|(place, _)| rule_fits(entries, *place)) {
            family.mirrors(&entries[place], is_due).for_each(|claim| _ = claim.check());
        }
    }

    /// Applies a charge, a refund or a reset to the key and its relatives.
    pub(super) fn change(&self, entry: &Entry<'_>) -> Answer {
        let (own, cost) = (&entry.claim, entry.claim.asked());
        match entry.op {
            _ if self.members.is_empty() => {}
            Op::Take | Op::Probe => {}
            Op::Reset => self.members.iter().for_each(|member| member.claim(self.hash, 0).reset()),
            Op::Charge => {
                let answer = own.charge();
                for member in self.members.iter().filter(|member| member.mirror != Mirror::No) {
                    let fitting = member.table.at_most(member.usage.plus(Usage::of_units(cost))).beyond(member.usage);
                    let _ = member
                        .claim(self.hash, if member.mirror == Mirror::Decides { cost } else { fitting.units })
                        .charge();
                }
                return answer;
            }
            Op::Refund(Some(Charged::Retired(id, receipt))) => {
                let home = self.members.iter().find(|member| member.table.id == id);
                let (claim, mark) = (home.map(|home| home.claim(self.hash, cost)), Some(receipt.mark()));
                let back = claim.as_ref().filter(|_| home.is_some_and(|home| home.carries));
                let back = back.map_or_else(Usage::default, |claim| claim.refundable(mark));
                let _ = claim.map(|claim| claim.refund(mark));
                self.lower_relatives(back, id);
                own.subtract(back);
            }
            Op::Refund(Some(Charged::Local(receipt))) => self.lower_relatives(own.refundable(Some(receipt.mark())), 0),
            Op::Refund(_) => self.lower_relatives(own.refundable(None), 0),
        }
        entry.op.apply(own)
    }

    /// Step 3, but for the table `done`. One that has no mirror of the charge loses only what would raise the key again.
    fn lower_relatives(&self, back: Usage, done: u64) {
        for member in self.members.iter().filter(|member| member.carries && member.table.id != done) {
            let excess = member.usage.beyond(self.usage.beyond(back));
            member.claim(self.hash, 0).subtract(if member.mirror == Mirror::No { back.min(excess) } else { back });
        }
    }
}
