//! Compares what a store answered with what the model does.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use weirgate::policy::{Ban, BanTarget, Counts, Decision, Error, Stats, Verdict};
use weirgate::{Allowed, Denied, Reason};

use super::checking::{Expected, Ruling};
use super::ledger::FOREVER;
use super::leeway::Span;
use super::model::{Mistakes, Model};
use super::script::Kind;

/// Redis counts in microseconds, and a table in ticks that a changed quota leaves uneven. The manual promises exact
/// decisions on whole milliseconds.
const ROUNDING: u64 = 50_000;

/// Nothing, or how the two differ.
pub type Agreement = Result<(), String>;

pub fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Agreement {
    ensure(found == expected, || format!("{what} is {found:?}, but in the model {expected:?}"))
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Agreement {
    if holds { Ok(()) } else { Err(otherwise()) }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(FOREVER.into()) as u64
}

fn is_near(found: Duration, [least, most]: Span) -> bool {
    (least.saturating_sub(ROUNDING)..=most.saturating_add(ROUNDING)).contains(&nanos(found))
}

/// The longest of the rules' waits. A cost that can never fit counts as the longest.
fn longest<'a>(rules: impl Iterator<Item = &'a Ruling>) -> Span {
    let waits = rules.map(|it| it.answer.wait.unwrap_or([u64::MAX; 2]));
    waits.fold([0; 2], |longest, wait| [0, 1].map(|end| longest[end].max(wait[end])))
}

/// Gives both answers, or nothing if both refused for the same cause.
pub fn both<F, E>(found: &Result<F, Error>, expected: Result<E, Mistakes>) -> Result<Option<(&F, E)>, String> {
    match (found, expected) {
        (Ok(found), Ok(expected)) => Ok(Some((found, expected))),
        (Err(error), Err(mistakes)) if mistakes.contains(&error.kind()) => Ok(None),
        (found, expected) => {
            let found = found.as_ref().map(drop).map_err(|error| (error.kind(), error.to_string()));
            Err(format!("the result is {found:?}, but in the model {:?}", expected.map(drop)))
        }
    }
}

/// Compares a check. Where several rules may decide a denial, the model counts it under the one that did.
pub fn check(model: &mut Model, found: &Verdict, decision: Option<&Decision>, expected: &Expected) -> Agreement {
    verdict(found, expected)?;
    if let Some(decision) = decision {
        rules(decision, expected, expected.is_allowed())?;
        same("the verdict's permit", found.permit(), decision.permit())?;
    }
    if let Some(rule) = found.rule().filter(|_| !found.is_allowed()) {
        model.count(model.policy.rule(rule).expect("it has decided").name, "denied");
    }
    same("whether there is a permit", found.permit().is_some(), expected.has_permit)
}

pub fn peek(decision: &Decision, expected: &Expected) -> Agreement {
    verdict(&decision.verdict(), expected)?;
    rules(decision, expected, true)
}

/// Compares the denial of an `acquire`, which does not say whose it is.
pub fn gave_up(found: Denied, expected: &Expected, paused_for: u64) -> Agreement {
    let denying = || expected.rules.iter().filter(|it| it.refuses());
    // Behind a pause, the wait for a place is left out.
    let known = longest(denying().filter(|it| it.claim.id.kind != Kind::Concurrent)).map(|wait| wait.max(paused_for));
    let is_explained = match found.retry_after() {
        _ if expected.blocked => found.reason() == Reason::Blocked,
        Some(wait) if paused_for > 0 => is_near(wait, known),
        _ => denying().any(|ruling| answer(Err(found), ruling).is_ok()),
    };
    ensure(is_explained, || {
        format!("{found:?}, but the model has a pause of {paused_for} ns and {}", expected.answers())
    })
}

fn verdict(found: &Verdict, expected: &Expected) -> Agreement {
    let is_allowed = expected.is_allowed();
    ensure(found.is_allowed() == is_allowed, || {
        format!("{:?} answers {:?},\n   but the model has {}", found.rule(), found.answer(), expected.answers())
    })?;
    same("blocked", found.is_blocked(), expected.blocked)?;
    same("exempt", found.is_exempt(), expected.exempt)?;
    same("skipped_rules", found.skipped_rules(), expected.skipped_rules)?;
    same("is_outage", found.is_outage(), false)?;
    let shadow_denies = expected.rules.iter().any(|it| it.claim.rule.shadow && it.answer.denial.is_some());
    same("shadow_denied", found.shadow_denied(), is_allowed && shadow_denies)?;

    let deciding = || expected.rules.iter().filter(|it| !it.claim.rule.shadow && it.refuses() != is_allowed);
    let decider = deciding().find(|it| Some(it.claim.rule.name) == found.rule());
    same("is_shed", found.is_shed(), !is_allowed && decider.is_some_and(|it| it.claim.rule.sheds))?;
    let Some(decider) = decider else {
        return same("the deciding rule", found.rule(), deciding().next().map(|it| it.claim.rule.name));
    };
    let (own, longest) = (longest([decider].into_iter()), longest(deciding()));
    let is_best = match is_allowed {
        true => deciding().all(|it| decider.room()[0] <= it.room()[1]),
        // A rule that denies before Redis is asked decides, though Redis might have named a longer wait.
        false => longest[0].saturating_sub(own[1]) <= ROUNDING || decider.may_be_cached || decider.spares_redis(),
    };
    ensure(is_best, || format!("{} decides, but the model has {}", decider.claim.rule.name, expected.answers()))?;
    let delay = if is_allowed { longest } else { [0; 2] };
    ensure(is_near(found.delay(), delay), || format!("the delay is {:?}, but in the model {delay:?}", found.delay()))?;
    let mut decider = decider.clone();
    decider.answer.wait = if is_allowed { Some(delay) } else { decider.answer.wait };
    answer(found.answer().expect("a deciding rule has an answer"), &decider)
}

fn rules(decision: &Decision, expected: &Expected, has_all: bool) -> Agreement {
    let found = decision.rules().iter().map(|rule| (rule.name(), rule.cost(), rule.quota().count(), rule.is_shadow()));
    let claims = expected.rules.iter().map(|it| &it.claim);
    let rules = claims.map(|it| (it.rule.name, it.cost, it.meter.limit.count, it.rule.shadow));
    same("each rule with its cost, count and shadow", Vec::from_iter(found), Vec::from_iter(rules))?;
    decision.rules().iter().zip(&expected.rules).try_for_each(|(found, ruling)| match found.answer() {
        Some(found) => answer(found, ruling),
        None => ensure(!has_all, || format!("{} has no figures", found.name())),
    })
}

fn answer(found: Result<Allowed, Denied>, ruling: &Ruling) -> Agreement {
    let (denial, wait, remaining, overdrawn, reset_after) = match found {
        Ok(it) => (None, Some(it.delay()), it.remaining(), it.overdrawn(), it.reset_after()),
        Err(it) => (Some(it.reason()), it.retry_after(), it.remaining(), it.overdrawn(), it.reset_after()),
    };
    let rule = &ruling.claim.rule;
    // The manual gives no figures for a key that is locked out.
    let expected =
        if denial.is_some() && rule.lockout.is_some() { ruling.answer.without_figures() } else { ruling.answer };
    let is_within = |found, [least, most]: Span| (least..=most).contains(&found);
    let agrees = denial == expected.denial
        && wait
            .zip(expected.wait)
            .map_or(wait.is_none() == expected.wait.is_none(), |(wait, span)| is_near(wait, span))
        && is_within(remaining, expected.remaining)
        && is_within(overdrawn, expected.overdrawn)
        && is_near(reset_after, expected.reset_after);
    // The figures of a cached denial are up to a second old.
    let is_cached = ruling.may_be_cached && denial.and(expected.denial).is_some();
    ensure(agrees || is_cached, || format!("{} answers {found:?},\n   but in the model {expected:?}", rule.name))
}

pub fn bans(model: &Model, listed: &[Ban]) -> Agreement {
    let client = |ban: &Ban| {
        let (BanTarget::Ip(text) | BanTarget::User(text)) = &ban.target;
        (model.client(text).ok(), model.now + nanos(ban.ends_in))
    };
    let mut found = Vec::from_iter(listed.iter().map(client));
    found.sort();
    same("the list of bans", found, model.bans.iter().map(|(client, end)| (Some(client.clone()), *end)).collect())
}

pub fn counts(model: &Model, of_servers: &[Stats]) -> Agreement {
    let mut found = BTreeMap::new();
    for stats in of_servers {
        *found.entry(("", "blocked")).or_default() += stats.unmatched.blocked;
        for rule in &stats.rules {
            let Counts { allowed, denied, shadow_denied, exempt, skipped, .. } = rule.counts;
            let name = model.policy.rule(&rule.name).map_or("a rule that is gone", |rule| rule.name);
            let counters = ["allowed", "denied", "shadow_denied", "exempt", "skipped"];
            for (counter, count) in counters.into_iter().zip([allowed, denied, shadow_denied, exempt, skipped]) {
                *found.entry((name, counter)).or_default() += count;
            }
        }
    }
    found.retain(|_, count| *count > 0);
    same("what is counted", &found, &model.counts)
}
