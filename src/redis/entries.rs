//! Redis as the store that answers a policy's entries. Each entry becomes one part.

use smallvec::SmallVec;

use super::answer::Source;
use super::decision::carry::{carry, mirror};
use super::decision::check::Decider;
use super::decision::part::Part;
use super::script::key::Identity;
use super::script::quota::ScriptQuota;
use crate::Quota;
use crate::policy::Request;
use crate::policy::runtime::carry::Family;
use crate::policy::runtime::entries::Entries;
use crate::policy::runtime::entry::{Entry, Op, Role};
use crate::policy::runtime::rules::Rules;
use crate::policy::runtime::{judge, record};

/// A call's list of entries. It lies in a future, so it holds few without allocating.
pub(super) type SharedEntries<'a> = Entries<'a, 4>;

type Parts<'a> = SmallVec<[Part<'a>; 4]>;

pub(super) async fn check(decider: &Decider, entries: &mut SharedEntries<'_>, request: &Request<'_>) {
    entries.ration_shares();
    let Entries { rules, ref mut list, max_delay, has_tickets, has_relatives, locks_out, .. } = *entries;
    if has_tickets {
        record::number(list);
        rules.read_marks(list);
    }
    let mut parts = Parts::new();
    parts.extend(list.iter().map(|entry| part_of(decider, entry, max_delay)));
    // A local rule is raised before it answers. A shared one is only if Redis is asked at all.
    let families = Vec::from_iter(list.iter().take_while(|_| has_relatives).map(Family::raise));
    if !decider.begin(&mut parts) || has_nothing_to_carry(decider, list) {
        decider.check(&mut parts).await;
        list.iter_mut().zip(&parts).for_each(|(entry, part)| part.report(entry));
    } else {
        Box::pin(check_with_relatives(decider, rules, request, list, &mut parts)).await;
    }
    if !families.is_empty() && !judge::is_refused(list) {
        Family::mirror(&families, list, false);
    }
    if locks_out && list.iter().any(|entry| entry.denied().is_some()) {
        Box::pin(start_lockouts(decider, list)).await;
    }
    if has_tickets && !judge::is_refused(list) {
        rules.issue(list);
    }
}

#[inline]
fn has_nothing_to_carry(decider: &Decider, entries: &[Entry<'_>]) -> bool {
    let now = decider.runner.clock.read();
    entries.iter().all(|entry| !entry.rule().is_shared || entry.rule().shapes.is_quiet(now))
}

async fn check_with_relatives<'r: 'a, 'a>(
    decider: &'a Decider,
    rules: &Rules,
    request: &Request<'_>,
    list: &mut [Entry<'r>],
    parts: &mut Parts<'a>,
) {
    let mut mirrors = carry(decider, rules, request, list, parts).await;
    let (places, deciding): (Vec<_>, Vec<_>) = mirrors.deciding.drain(..).unzip();
    parts.extend(deciding);
    decider.check(parts).await;
    list.iter_mut().zip(&*parts).for_each(|(entry, part)| part.report(entry));
    for (place, other) in places.into_iter().zip(&parts[list.len()..]) {
        if let (None, Some(Err(denied))) = (list[place].denied(), other.answer.map(|answer| answer.result())) {
            list[place].claim.answer = Some(Err(denied));
        }
    }
    if !judge::is_refused(list) {
        mirror(&decider.runner, mirrors, list).await;
    }
}

pub(super) async fn peek(decider: &Decider, entries: &mut SharedEntries<'_>, request: &Request<'_>) {
    entries.ration_shares();
    let mut parts: Parts<'_> = entries.list.iter().map(|entry| part_of(decider, entry, entries.max_delay)).collect();
    entries.list.iter().for_each(Family::raise_to_peek);
    if !has_nothing_to_carry(decider, &entries.list) {
        Box::pin(carry(decider, entries.rules, request, &entries.list, &mut parts)).await;
    }
    decider.peek(&mut parts).await;
    entries.list.iter_mut().zip(&parts).for_each(|(entry, part)| part.report(entry));
}

/// Applies a settlement, a refund or a reset. What Redis does not confirm goes to the tables for outages.
pub(super) async fn change(decider: &Decider, entries: &mut SharedEntries<'_>, request: &Request<'_>) {
    let Entries { rules, ref mut list, .. } = *entries;
    let mut parts: Parts<'_> = list.iter().map(|entry| part_of(decider, entry, u64::MAX)).collect();
    if !has_nothing_to_carry(decider, list) {
        Box::pin(carry(decider, rules, request, list, &mut parts)).await;
    }
    decider.update(&mut parts).await;
    list.iter_mut().zip(&parts).for_each(|(entry, part)| part.report(entry));
    for of_rule in list.chunk_by_mut(Entry::same_rule) {
        if !of_rule[0].rule().is_shared {
            rules.change_rule(of_rule);
        } else if of_rule[0].repeat.is_none() && (!of_rule[0].outage || rules.is_first_here(&of_rule[0])) {
            let open = of_rule.iter_mut().filter(|entry| entry.outage || entry.claim.answer.is_none());
            open.for_each(|entry| entry.claim.answer = Some(entry.op.apply(&entry.claim)));
        }
    }
    start_lockouts(decider, list).await;
}

async fn start_lockouts(decider: &Decider, entries: &mut [Entry<'_>]) {
    judge::start_lockouts(entries);
    for entry in entries.iter_mut().filter(|entry| entry.starts_lockout()) {
        let mut part = part_of(decider, entry, u64::MAX);
        // Redis has just failed to answer, and is not waited for again.
        part.shared.take_if(|_| entry.outage);
        decider.begin(std::slice::from_mut(&mut part));
        decider.decide(std::slice::from_mut(&mut part)).await;
        part.report(entry);
    }
}

fn part_of<'a>(decider: &Decider, entry: &Entry<'a>, max_delay: u64) -> Part<'a> {
    let (rule, role) = (entry.rule(), entry.role);
    let lockout = rule.lockout.as_ref().filter(|_| role == Role::Lockout).map(|lockout| lockout.duration);
    let quota = lockout.map_or(entry.key.limit.quota, |duration| Quota::new(1, duration));
    let share = rule.fair.as_ref().zip(entry.key.sharer).filter(|_| role == Role::Share);
    let share = share.map(|(fair, sharer)| (*fair.curve::<false>(&entry.key), sharer));
    let shared = entry.key.digests.map(|digests| {
        let (limit, digest) = match lockout {
            Some(duration) => (ScriptQuota::lockout(duration), digests.of_lockout),
            None => (ScriptQuota::of(&quota, rule.adjustable), entry.key.issuer().digest),
        };
        let (limit, identity) = match share {
            Some((curve, sharer)) => (limit.of_share(&curve), Identity::Share(digest, sharer.hash)),
            None => (limit, Identity::of(role, digest)),
        };
        decider.cache.key(rule.name.as_str(), limit, rule.lease, identity)
    });
    let (op, on_outage) = ((entry.op, entry.claim.asked()), rule.on_outage.unwrap_or(decider.on_outage));
    let mut part = Part::new(shared, Some(entry.claim.again()), quota, op, on_outage);
    (part.role, part.shadow, part.max_delay) = (role, rule.shadow, max_delay);
    part.curve = share.map(|(curve, sharer)| Box::new((curve, sharer.handicap)));
    part.may_lock_out = role == Role::Count && rule.locks_out_on_denial();
    if role == Role::Count && rule.settles && rule.is_shared {
        (part.ticket, part.guard) = (entry.ticket, rule.guard());
        part.marks_always = rule.unit.is_some() && matches!(entry.op, Op::Reset);
    }
    part
}

impl Part<'_> {
    fn report(&self, entry: &mut Entry<'_>) {
        entry.claim.answer = self.answer.map(|answer| answer.result());
        entry.outage |= self.answer.is_some_and(|answer| answer.source() == Source::Outage);
        (entry.charged, entry.repeat, entry.ticket) = (self.charged(), self.repeat, self.ticket.or(entry.ticket));
    }
}
