//! Carries a key's usage between a rule's two shapes in Redis, by the steps of the policy's own `carry`.
//!
//! The keys lie in different slots, so they are read in a round trip of their own, and raised in another. Redis cannot
//! tell whether a server still counts in a relative, so charges are mirrored for as long as its marker lasts. The
//! exception is a rule with plans that is no longer adjustable, whose plans would then stay one bucket.

use super::call::{Sending, run};
use super::check::Decider;
use super::part::Part;
use super::shapes::has_other_shape;
use crate::algorithm::Usage;
use crate::policy::runtime::carry::merged;
use crate::policy::runtime::entry::{Charged, Entry, Op, Role};
use crate::policy::runtime::judge::rule_fits;
use crate::policy::runtime::rules::Rules;
use crate::policy::{OnOutage, Request};
use crate::redis::script::key::{Identity, SharedKey};
use crate::redis::script::quota::{Kind, ScriptQuota};
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Ask, Finding, LOOK, ScriptOp};
use crate::redis::transport::call::Failure;

/// Less than a thousandth of a unit is the rounding of a bucket's two stored forms.
fn matters(lead: Usage) -> bool {
    lead.units | lead.earlier | lead.fraction >> 54 > 0
}

/// What is left to do for a check once its keys are raised.
#[derive(Default)]
pub(in crate::redis) struct Mirrors<'a> {
    /// Parts that are charged with the others, each with the place of the entry that it answers for.
    pub deciding: Vec<(usize, Part<'a>)>,
    /// Keys under another limit, which are charged afterwards if the cost fits.
    others: Vec<(usize, SharedKey<'a>)>,
}

struct Member<'a> {
    key: SharedKey<'a>,
    plan: Option<usize>,
    is_mirror: bool,
    state: KeyState,
}

impl Member<'_> {
    fn usage(&self) -> Usage {
        self.state.usage(&self.key.limit)
    }
}

/// Raises the keys of the rules that have relatives, and tells their parts what else a change has to reach.
pub(in crate::redis) async fn carry<'a>(
    decider: &Decider,
    rules: &Rules,
    request: &Request<'_>,
    entries: &[Entry<'a>],
    parts: &mut [Part<'a>],
) -> Mirrors<'a> {
    let (mut mirrors, mut failure) = (Mirrors::default(), None);
    for (place, (entry, part)) in entries.iter().zip(&mut *parts).enumerate() {
        if entry.rule().is_shared && matches!(entry.role, Role::Count | Role::Failures) && failure.is_none() {
            failure = carry_key(decider, rules, request, (place, entry), part, &mut mirrors).await.err();
        }
    }
    // A key that is not raised would be decided without its usage, so the outage setting answers. A change is still sent.
    parts.iter_mut().for_each(|part| part.failure = failure);
    if failure.is_some() { Mirrors::default() } else { mirrors }
}

async fn carry_key<'a>(
    Decider { runner, cache, .. }: &Decider,
    rules: &Rules,
    request: &Request<'_>,
    (place, entry): (usize, &Entry<'a>),
    part: &mut Part<'a>,
    mirrors: &mut Mirrors<'a>,
) -> Result<(), Failure> {
    let (Some(own), rule) = (part.shared.filter(|_| part.is_in_redis()), entry.rule()) else { return Ok(()) };
    let for_reset = |failure| if matches!(part.op, Op::Reset) { Ok(true) } else { Err(failure) };
    if part.answer.is_some() || !has_other_shape(runner, rule).await.or_else(for_reset)? {
        return Ok(());
    }
    let own_plan = rule.place_of(entry.key.plan.name.as_bytes());
    let (digests, is_whole) = entry.key.digests_of_relatives(rules, request);
    let member = |(plan, digest): (Option<usize>, u128)| {
        // Its own plan's key is read under its own limit, so that it refills no more slowly.
        let quota = &plan.filter(|_| plan != own_plan).map_or(&*entry.key.limit, |plan| &rule.plans[plan].limit).quota;
        let key = cache.key(
            rule.name.as_str(),
            ScriptQuota::of(quota, plan.is_none()),
            false,
            Identity::of(entry.role, digest),
        );
        let is_mirror = if plan.is_some() { plan == own_plan } else { rule.plans.len() == 1 };
        Member { key, plan, is_mirror, state: KeyState::default() }
    };
    let mut family: Vec<_> = digests.into_iter().map(member).collect();
    if let Op::Reset = part.op {
        part.relatives = family.iter().map(|member| member.key).collect();
        return Ok(());
    }

    // In this order a mirrored charge is seen in the own bucket if it is seen at all.
    family.push(Member { key: own, plan: None, is_mirror: false, state: KeyState::default() });
    read_states(runner, &mut family).await?;
    // Shards apply a change one by one, so only a lead that lasts is a relative's own.
    if let [relatives @ .., own] = &family[..]
        && runner.router.is_sharded()
        && !own.usage().is_none()
        && relatives.iter().any(|relative| matters(relative.usage().beyond(own.usage())))
    {
        read_states(runner, &mut family).await?;
    }
    // Shards have clocks of their own, and the earliest can only name a window that has ended.
    let time = family.iter().map(|member| member.state.time).min().unwrap_or(0);
    let mut held = family.pop().map_or_else(Usage::default, |own| own.usage());

    let total = merged(held, family.iter().map(|member| (member.plan, member.usage())));
    let is_whole = is_whole || entry.role == Role::Failures;
    if !is_whole && held.is_none() {
        // A permit names only its own plan's key. The sum waits for a request, and the relative is settled alone.
        part.relatives = family.iter().map(|member| member.key).collect();
        part.spares_own = true;
        return Ok(());
    } else if is_whole && matters(total.beyond(held)) {
        // What another version adds to a plan shows only beyond the sum, so each plan starts from that.
        let holders = family.iter().filter(|member| !member.usage().is_none());
        let plans = holders.clone().filter(|_| held.is_none() && holders.clone().count() > 1);
        let keys = std::iter::once(&own).chain(plans.map(|member| &member.key));
        let raise = |key: &SharedKey<'_>| {
            Some(runner.step_for(key, ScriptOp::Raise(KeyState::holding(total, &key.limit, time)?)).awaited_by(None))
        };
        let calls: Vec<Sending> = keys.filter_map(raise).collect();
        run(runner, calls, drop).await?;
        held = total;
    }

    // A log's units lie under another time than their charge's, once they are carried.
    if let (Kind::Log, Op::Refund(Some(Charged::Shared([charged, _])))) = (own.limit.kind, part.op)
        && charged.saturating_add(own.limit.period) > time
    {
        part.op = Op::Refund(None);
    }
    let total_of = |usage: Usage| usage.units.saturating_add(usage.earlier);
    let has_limit = |member: &Member<'_>| member.plan.is_none() || entry.key.limit.quota == entry.key.plan.limit.quota;
    for member in family.iter().filter(|_| part.cost > 0) {
        let would_raise = || total_of(member.usage()) > total_of(held).saturating_sub(part.cost);
        match part.op {
            Op::Take if member.is_mirror && has_limit(member) && !part.shadow => {
                let (quota, op) = (entry.key.limit.quota, (Op::Take, part.cost));
                mirrors.deciding.push((place, Part::new(Some(member.key), None, quota, op, OnOutage::Allow)));
            }
            Op::Take if member.is_mirror => {
                let limit =
                    member.plan.map_or(member.key.limit, |_| ScriptQuota::of(&entry.key.plan.limit.quota, false));
                // A slower bucket that holds as much as the key's own would come to deny it.
                let would_deny = limit.capacity >= own.limit.capacity
                    && !has_limit(member)
                    && matches!(limit.kind, Kind::Bucket | Kind::Leaky);
                if !would_deny && member.state.balance(&limit).0 >= part.cost {
                    mirrors.others.push((place, SharedKey { limit, ..member.key }));
                }
            }
            Op::Charge if member.is_mirror && has_limit(member) => part.relatives.push(member.key),
            Op::Refund(_) if member.is_mirror || would_raise() => part.relatives.push(member.key),
            _ => {}
        }
    }
    Ok(())
}

async fn read_states(runner: &Runner, family: &mut [Member<'_>]) -> Result<(), Failure> {
    let looks = family.iter().enumerate().map(|(place, member)| runner.step_for(&member.key, LOOK).awaited_by(place));
    run(runner, Vec::from_iter(looks), |reply| {
        if let Finding::Fits { before, .. } = reply.finding {
            family[reply.part].state = before;
        }
    })
    .await
}

/// Mirrors what an admitted check has charged to the keys that have another limit.
pub(in crate::redis) async fn mirror(runner: &Runner, mirrors: Mirrors<'_>, entries: &[Entry<'_>]) {
    let take = |(place, key): &(usize, SharedKey<'_>)| {
        let entry = Some(&entries[*place])
            .filter(|entry| entry.allowed().is_some() && !entry.outage && rule_fits(entries, *place))?;
        let ask = Ask { cost: entry.claim.asked(), shadow: true, max_delay: u64::MAX };
        Some(runner.step_for(key, ScriptOp::Take { ask, extra: 0 }).awaited_by(None))
    };
    let calls: Vec<Sending> = mirrors.others.iter().filter_map(take).collect();
    let _ = run(runner, calls, drop).await;
}
