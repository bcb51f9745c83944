//! What Redis records of a rule's versions, so that a server which starts learns of the keys that another has left.
//!
//! A rule's *shape* is its `by`, an algorithm and whether it is adjustable: all that its keys' names depend on. While a
//! server counts in a shape, it keeps up a *marker* that outlasts what it charges. A marker is stored as a lockout is.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::call::{Sending, run};
use super::expiry::{put_off_expiry, slowest_limits};
use crate::clock::nanos;
use crate::policy::runtime::rules::{ActiveRule, Rules};
use crate::policy::runtime::shared::Shapes;
use crate::redis::script::key::{Identity, SharedKey};
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::runner::Runner;
use crate::redis::script::state::KeyState;
use crate::redis::script::wire::{Finding, LOOK, ScriptOp};
use crate::redis::transport::call::Failure;

/// How long a server goes by what it has read of the markers, at most.
const TRUST: Duration = Duration::from_secs(60);

/// How often it reads them again while it has checks. An adjustable rule with plans gets no mirror of the charges
/// in its other shape, and places have to be given back in both, so those rules have to learn of it soon.
const INTERVAL: Duration = Duration::from_secs(10);
const SHORT_INTERVAL: Duration = Duration::from_secs(1);

/// One reading of a rule's markers, which also keeps up its own.
struct Reading {
    calls: Vec<Sending>,
    /// Its name and its slowest limits.
    rule: (String, Vec<ScriptQuota>),
    shapes: Arc<Shapes>,
    due: u64,
    trusted_until: u64,
}

/// What the replies to a reading tell.
const HAS_OTHER: usize = 0;
const HAD_RULE: usize = 1;
const HAD_LIMITS: usize = 2;

impl Shapes {
    /// Whether a call under the rule needs neither relatives nor markers.
    #[inline]
    pub(in crate::redis) fn is_quiet(&self, now: u64) -> bool {
        now < self.quiet_until.load(SeqCst)
    }
}

/// The names of the markers of `rule`, as they would be if it were `adjustable` or not. Plans can differ in algorithm.
fn markers(rule: &ActiveRule, adjustable: bool) -> Vec<String> {
    let by = rule.by.iter().map(|by| format!(" {by}")).collect::<String>();
    let shape = if adjustable { "adjustable" } else { "plain" };
    let mut names =
        Vec::from_iter(rule.plans.iter().map(|plan| format!("{shape} {}{by}", plan.limit.quota.algorithm())));
    names.sort_unstable();
    names.dedup();
    names
}

/// The marker that a rule has in every shape.
const ANY_SHAPE: &str = "rule";

/// Twice the longest that one of the rule's limits takes to refill, which covers a sliding window and a long month.
fn life(rule: &ActiveRule) -> Duration {
    let quotas = rule.plans.iter().map(|plan| &plan.limit).chain(rule.overrides.values()).map(|limit| limit.quota);
    let periods = quotas
        .map(|quota| nanos(quota.period()).saturating_mul(quota.capacity().div_ceil(quota.count().max(1)).max(1)));
    2 * Duration::from_nanos(periods.max().unwrap_or(0).min(crate::quota::TEN_YEARS / 2))
}

/// Whether the rule has keys in its other shape. It waits for Redis only if what it knows is out of date.
pub(super) async fn has_other_shape(runner: &Arc<Runner>, rule: &ActiveRule) -> Result<bool, Failure> {
    let (shapes, now) = (&rule.shapes, runner.clock.read());
    let readings = shapes.readings.load(SeqCst);
    let put_off = |due| (due <= now).then(|| now + nanos(interval(rule)));
    if now >= shapes.trusted_until.load(SeqCst) {
        // A crowd shares one reading, and its failure too.
        let mut overloaded = shapes.last_reading.lock().await;
        if shapes.readings.load(SeqCst) == readings {
            *overloaded =
                read(runner, reading(runner, rule, now)).await.err().map(|failure| failure == Failure::Overloaded);
            shapes.readings.fetch_add(1, SeqCst);
        }
        match *overloaded {
            // One shard must not take all keys down with it. A server that knows nothing assumes that there are.
            Some(false) if runner.router.is_sharded() => {
                let is_first = shapes.trusted_until.fetch_max(now + nanos(SHORT_INTERVAL), SeqCst) == 0;
                shapes.has_other.fetch_or(is_first, SeqCst);
            }
            Some(overloaded) => return Err(if overloaded { Failure::Overloaded } else { Failure::Unavailable }),
            None => {}
        }
    } else if shapes.due.fetch_update(SeqCst, SeqCst, put_off).is_ok() {
        let (own, reading) = (runner.clone(), reading(runner, rule, now));
        runner.router.runtime.spawn(async move { read(&own, reading).await });
    }
    Ok(shapes.has_other.load(SeqCst))
}

fn reading(runner: &Runner, rule: &ActiveRule, now: u64) -> Reading {
    let (life, trust) = (life(rule), trust(rule));
    let raise = ScriptOp::Raise(KeyState { used: 1, ..KeyState::default() });
    let (mut own, other, limits) =
        (markers(rule, rule.adjustable), markers(rule, !rule.adjustable), slowest_limits(rule));
    own.extend(other.iter().filter(|_| rule.shapes.was_changed.load(SeqCst)).cloned());
    let of_limits = limits.iter().map(|limit| format!(" {}/{}", limit.count, limit.period)).collect::<String>();
    let raised = own.into_iter().map(|name| (name, None));
    let raised = raised.chain([(ANY_SHAPE.into(), Some(HAD_RULE)), (format!("limits{of_limits}"), Some(HAD_LIMITS))]);
    let raised = raised.map(|(name, part)| on_marker(runner, rule, &name, life + trust, raise, part));
    let calls =
        raised.chain(other.iter().map(|name| on_marker(runner, rule, name, life, LOOK, Some(HAS_OTHER)))).collect();
    Reading {
        calls,
        rule: (rule.name.as_str().into(), limits),
        shapes: rule.shapes.clone(),
        due: now + nanos(interval(rule)),
        trusted_until: now + nanos(trust),
    }
}

fn on_marker(
    runner: &Runner,
    rule: &ActiveRule,
    name: &str,
    lasts: Duration,
    op: ScriptOp,
    part: Option<usize>,
) -> Sending {
    let (limit, identity) = (ScriptQuota::lockout(lasts), Identity::Shape(name));
    let key = SharedKey { name: rule.name.as_str(), limit, lease: false, identity, id: 0 };
    runner.step_for(&key, op).awaited_by(part)
}

async fn read(
    runner: &Arc<Runner>,
    Reading { calls, rule, shapes, due, trusted_until }: Reading,
) -> Result<(), Failure> {
    let mut found = [false; 3];
    run(runner, calls, |reply| found[reply.part] |= is_set(reply.finding)).await?;
    // A start cannot tell whether other limits were faster, so the first server to bring these assumes it.
    if !shapes.knows_limits.swap(true, SeqCst) && found[HAD_RULE] && !found[HAD_LIMITS] {
        put_off_expiry(runner, &rule.0, rule.1);
    }
    let has_other = found[HAS_OTHER];
    shapes.has_other.store(has_other, SeqCst);
    shapes.was_changed.store(false, SeqCst);
    shapes.due.fetch_max(due, SeqCst);
    shapes.trusted_until.fetch_max(trusted_until, SeqCst);
    shapes.quiet_until.store(if has_other { 0 } else { due }, SeqCst);
    Ok(())
}

/// A sentence for each rule that has been counted in Redis, but never in a shape whose usage it can take over.
pub(in crate::redis) async fn fresh_rules(runner: &Arc<Runner>, rules: &Rules) -> Vec<String> {
    let (mut calls, mut found) = (Vec::new(), vec![false; 2 * rules.rules.len()]);
    for rule in rules.rules.iter().filter(|rule| rule.is_shared) {
        let related = [true, false].into_iter().flat_map(|adjustable| markers(rule, adjustable));
        let names = related.map(|name| (name, 2 * rule.index)).chain([(ANY_SHAPE.into(), 2 * rule.index + 1)]);
        calls.extend(names.map(|(name, place)| on_marker(runner, rule, &name, TRUST, LOOK, Some(place))));
    }
    if run(runner, calls, |reply| found[reply.part] |= is_set(reply.finding)).await.is_err() {
        return Vec::new();
    }
    let fresh = rules.rules.iter().zip(found.chunks(2)).filter(|(_, found)| **found == [false, true]);
    let why = "its usage in Redis is for another `by` or another algorithm, and is kept until it has refilled";
    fresh.map(|(rule, _)| format!("rule {:?} starts fresh: {why}", rule.name)).collect()
}

fn trust(rule: &ActiveRule) -> Duration {
    life(rule).clamp(2 * SHORT_INTERVAL, TRUST)
}

fn interval(rule: &ActiveRule) -> Duration {
    if rule.adjustable && rule.plans.len() > 1 || rule.is_concurrent() {
        SHORT_INTERVAL
    } else {
        INTERVAL.min(trust(rule) / 2)
    }
}

fn is_set(finding: Finding) -> bool {
    matches!(finding, Finding::Fits { before, .. } if before.used > 0)
}
