//! Plays a script on a store and on the model, and compares every answer.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::net::IpAddr;
use std::time::Duration;

use weirgate::policy::{self, Config, Decision, Error, Permit, Stats, Verdict};
use weirgate::{Allowed, Denied, ManualClock, Quota, Reason};

use super::draw::{self, Row};
use super::model::{Answer, Expected, Model, Open, Ruling, Stop, Store};
use super::script::*;

/// Redis counts in microseconds, and a table in ticks that a changed quota leaves uneven. The manual promises exact
/// decisions on whole milliseconds.
const ROUNDING: u64 = 50_000;

/// One server's policy.
pub trait Server {
    fn check(&self, request: &policy::Request<'_>) -> Verdict;
    fn try_check(&self, request: &policy::Request<'_>) -> Result<Decision, Error>;
    fn peek(&self, request: &policy::Request<'_>) -> Result<Decision, Error>;
    fn settle(&self, request: &policy::Request<'_>, settlement: &policy::Settlement<'_>) -> Result<(), Error>;
    fn reset(&self, request: &policy::Request<'_>) -> Result<(), Error>;
    fn refund(&self, request: &policy::Request<'_>) -> Result<(), Error>;
    fn reload(&self, config: Config) -> Result<(), Error>;
    fn stats(&self) -> Stats;
}

/// Starts a server on one store.
pub type Starter<'a> = Box<dyn Fn(Config, &ManualClock) -> Box<dyn Server + 'a> + 'a>;

/// How often each outcome was compared, and each open case left out.
pub type Tally = BTreeMap<String, usize>;

/// Plays the script that `bytes` spell on a store that `empty_store` makes. A failure is shrunk, and given as text.
pub fn judge<'a>(store: Store, empty_store: impl Fn() -> Starter<'a>, bytes: &[u8]) -> Result<Tally, String> {
    let rows = draw::rows(bytes);
    let play = |rows: &[Row]| Game::play(store, empty_store(), draw::script(rows, store != Store::Files));
    play(&rows).map_err(|failure| play(&draw::shrink(rows, |rows| play(rows).is_err())).err().unwrap_or(failure))
}

struct Game<'a> {
    store: Store,
    model: Model,
    clock: ManualClock,
    /// One in memory, and otherwise two.
    servers: Vec<Box<dyn Server + 'a>>,
    start: Starter<'a>,
    permits: Vec<Permit>,
    tally: Tally,
}

/// Why a step was not compared, or how it differed.
enum Miss {
    Open(Open),
    Differs(String),
}

fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<(), Miss> {
    ensure(found == expected, || format!("{what} is {found:?}, but in the model {expected:?}"))
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Miss> {
    if holds { Ok(()) } else { Err(Miss::Differs(otherwise())) }
}

impl<'a> Game<'a> {
    fn play(store: Store, start: Starter<'a>, script: Script) -> Result<Tally, String> {
        let mut game = Self {
            store,
            model: Model::new(store, script.policy.clone()),
            clock: ManualClock::at(Duration::from_nanos(START)),
            servers: Vec::new(),
            start,
            permits: Vec::new(),
            tally: Tally::new(),
        };
        game.start_servers(&script.policy);

        // In the end, each request is peeked at, to show a difference that no later step happened to meet.
        let mut peeks: Vec<(usize, Request)> = Vec::new();
        for (server, verb) in &script.steps {
            if let Verb::TryCheck(request) | Verb::Check(request) = verb {
                let bare =
                    Request { cost: 1, costs: Vec::new(), rules: Vec::new(), limits: Vec::new(), ..request.clone() };
                peeks.extend(Some((*server, bare)).filter(|peek| !peeks.contains(peek)));
            }
        }
        let peeks = peeks.into_iter().map(|(server, request)| (server, Verb::Peek(request)));

        let mut log = format!("{store:?}, with\n{}\n", script.policy);
        let steps = script.steps.len();
        for (number, (server, verb)) in script.steps.into_iter().chain(peeks).enumerate() {
            let (server, before) = (server % game.servers.len(), game.model.clone());
            let line = format!("{}{verb}", if server == 0 { "" } else { "on the second server, " });
            match game.step(server, &verb) {
                Ok(()) if number >= steps => {}
                Ok(()) => writeln!(log, "{line}").unwrap(),
                Err(Miss::Open(open)) => {
                    game.model = before;
                    game.note(format!("open: {open:?}"));
                }
                Err(Miss::Differs(how)) => return Err(format!("{log}{line}\n=> {how}")),
            }
        }
        match game.compare_counts() {
            Err(Miss::Differs(how)) => Err(format!("{log}=> {how}")),
            _ => Ok(game.tally),
        }
    }

    fn note(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn start_servers(&mut self, policy: &Policy) {
        self.servers.clear();
        let servers = if self.store == Store::Memory { 1 } else { 2 };
        self.servers = (0..servers).map(|_| (self.start)(config(policy), &self.clock)).collect();
    }

    fn step(&mut self, server: usize, verb: &Verb) -> Result<(), Miss> {
        let subject = &self.servers[server];
        match verb {
            Verb::TryCheck(request) | Verb::Check(request) => {
                return self.check(server, request, matches!(verb, Verb::TryCheck(_)));
            }
            Verb::Peek(request) => {
                if let Some((decision, expected)) =
                    both(self.model.peek(request, server), || send(request, |it| subject.peek(it)))?
                {
                    compare_verdict(&decision.verdict(), &expected)?;
                    compare_rules(&decision, &expected, true)?;
                }
            }
            Verb::Reset(request) => {
                both(self.model.reset(request, server), || send(request, |it| subject.reset(it)))?;
            }
            Verb::Refund(request) => {
                both(self.model.refund(request, server), || send(request, |it| subject.refund(it)))?;
            }
            Verb::Settle(settlement) => {
                let Some((place, request)) = self.model.to_settle(settlement) else { return Ok(()) };
                let mut sent = policy::Settlement::new().used(&settlement.used);
                sent = match settlement.proof {
                    Proof::Permit | Proof::PermitAndRequest => sent.permit(&self.permits[place]),
                    Proof::Correction => sent.usage_only(),
                    Proof::Request => sent,
                };
                sent = settlement.status.map_or(sent, |status| sent.status(status));
                both(self.model.settle(settlement, server), || send(&request, |it| subject.settle(it, &sent)))?;
                self.note(format!("settled by {:?}", settlement.proof));
            }
            Verb::Wait(nanos) => {
                self.model.wait(*nanos);
                self.clock.advance(Duration::from_nanos(*nanos));
            }
            Verb::Reload(policy) | Verb::Restart(policy) => {
                self.compare_counts()?;
                let is_restart = matches!(verb, Verb::Restart(_)) && self.store != Store::Memory;
                self.model.reload(policy, is_restart).map_err(Miss::Open)?;
                if is_restart {
                    self.start_servers(policy);
                }
                for server in self.servers.iter().filter(|_| !is_restart) {
                    server.reload(config(policy)).map_err(|error| Miss::Differs(error.to_string()))?;
                }
                self.note("reloaded");
            }
        }
        Ok(())
    }

    fn check(&mut self, server: usize, request: &Request, in_full: bool) -> Result<(), Miss> {
        let (subject, before) = (&self.servers[server], self.model.clone());
        let outcome = self.model.check(request, server, false);
        let ask = |request: &policy::Request<'_>| match in_full {
            true => subject.try_check(request).map(|decision| (decision.verdict(), Some(decision))),
            false => Ok((subject.check(request), None)),
        };
        if matches!(outcome, Err(Stop::Error(_))) && !in_full {
            self.model = before;
            let reason = send(request, |it| subject.check(it)).denied().map(|denied| denied.reason());
            return same("the reason", reason, Some(Reason::Invalid));
        }
        let Some(((verdict, decision), expected)) = both(outcome, || send(request, ask))? else {
            self.model = before;
            self.note("refused");
            return Ok(());
        };

        // The one difference that is played through: a denial that a server has cached stands for its second, though
        // another server has made room. It charges nothing, and the lockouts that start are still the model's.
        let decider = expected.rules.iter().find(|rule| Some(rule.name) == verdict.rule());
        if !verdict.is_allowed() && decider.is_some_and(|rule| rule.may_be_outdated) {
            self.model = before;
            self.model.check(request, server, true).expect("as before");
            self.note("outdated denial");
        } else {
            compare_verdict(&verdict, &expected)?;
            if let Some(decision) = &decision {
                compare_rules(decision, &expected, false)?;
                same("the verdict's permit", verdict.permit(), decision.permit())?;
            }
            same("whether there is a permit", verdict.permit().is_some(), expected.has_permit)?;
            self.permits.extend(verdict.permit().map(|permit| permit.to_string().parse::<Permit>().unwrap()));
        }
        if let Some(rule) = decider.filter(|_| !verdict.is_allowed()) {
            self.model.count(rule.name, "denied");
        }
        self.note(verdict.denied().map_or("allowed", |denied| denied.reason().as_str()));
        Ok(())
    }

    fn compare_counts(&self) -> Result<(), Miss> {
        let mut found = BTreeMap::new();
        for rule in self.servers.iter().flat_map(|server| server.stats().rules) {
            let policy::Counts { allowed, denied, shadow_denied, exempt, skipped, .. } = rule.counts;
            let counters = ["allowed", "denied", "shadow_denied", "exempt", "skipped"];
            for (counter, count) in counters.into_iter().zip([allowed, denied, shadow_denied, exempt, skipped]) {
                let name = self.model.policy.rule(&rule.name).map_or("a rule that is gone", |rule| rule.name);
                *found.entry((name, counter)).or_default() += count;
            }
        }
        found.retain(|_, count| *count > 0);
        same("what is counted", &found, &self.model.counts)
    }
}

/// Asks the store unless the case is open. Gives both answers, or nothing if both refused for the same cause.
fn both<F: Debug, E: Debug>(
    expected: Result<E, Stop>,
    ask: impl FnOnce() -> Result<F, Error>,
) -> Result<Option<(F, E)>, Miss> {
    if let Err(Stop::Open(open)) = expected {
        return Err(Miss::Open(open));
    }
    match (ask(), expected) {
        (Ok(found), Ok(expected)) => Ok(Some((found, expected))),
        (Err(error), Err(Stop::Error(kind))) if error.kind() == kind => Ok(None),
        (found, expected) => {
            let found = found.map(drop).map_err(|error| (error.kind(), error.to_string()));
            Err(Miss::Differs(format!("the result is {found:?}, but in the model {:?}", expected.map(drop))))
        }
    }
}

fn compare_verdict(verdict: &Verdict, expected: &Expected) -> Result<(), Miss> {
    let is_allowed = expected.is_allowed();
    ensure(verdict.is_allowed() == is_allowed, || {
        format!("{:?} answers {:?},\n   but the model has {}", verdict.rule(), verdict.answer(), expected.answers())
    })?;
    same("blocked", verdict.is_blocked(), expected.blocked)?;
    same("exempt", verdict.is_exempt(), expected.exempt)?;
    same("skipped_rules", verdict.skipped_rules(), expected.skipped_rules)?;
    same("is_outage", verdict.is_outage(), false)?;
    let shadow_denies = expected.rules.iter().any(|rule| rule.shadow && rule.answer.denial.is_some());
    same("shadow_denied", verdict.shadow_denied(), is_allowed && shadow_denies)?;

    let deciding = || expected.rules.iter().filter(|rule| !rule.shadow && rule.answer.denial.is_none() == is_allowed);
    let Some(decider) = deciding().find(|rule| Some(rule.name) == verdict.rule()) else {
        return same("the deciding rule", verdict.rule(), deciding().next().map(|rule| rule.name));
    };
    let wait = |rule: &Ruling| rule.answer.wait.unwrap_or(u64::MAX);
    let longest = deciding().map(wait).max().unwrap_or(0);
    // A rule that denies before Redis is asked decides, though Redis might have named a longer wait.
    let is_best = match is_allowed {
        true => deciding().all(|rule| decider.room <= rule.room),
        false => longest - wait(decider) <= ROUNDING || decider.may_be_cached || decider.spares_redis,
    };
    ensure(is_best, || format!("{} decides, but the model has {}", decider.name, expected.answers()))?;
    let delay = if is_allowed { longest } else { 0 };
    ensure(nanos(verdict.delay()).abs_diff(delay) <= ROUNDING, || {
        format!("the delay is {:?}, but in the model {delay} ns", verdict.delay())
    })?;
    let answer = Answer { wait: if is_allowed { Some(delay) } else { decider.answer.wait }, ..decider.answer };
    compare_answer(verdict.answer().expect("a deciding rule has an answer"), &Ruling { answer, ..decider.clone() })
}

fn compare_rules(decision: &Decision, expected: &Expected, is_peek: bool) -> Result<(), Miss> {
    let found = decision.rules().iter().map(|rule| (rule.name(), rule.cost(), rule.quota().count(), rule.is_shadow()));
    let rules = expected.rules.iter().map(|rule| (rule.name, rule.cost, rule.limit.count, rule.shadow));
    same("each rule with its cost, count and shadow", Vec::from_iter(found), Vec::from_iter(rules))?;
    let has_all = is_peek || expected.is_allowed();
    for (found, rule) in decision.rules().iter().zip(&expected.rules) {
        match found.answer() {
            Some(_) if rule.may_be_outdated && !has_all => {}
            Some(answer) => compare_answer(answer, rule)?,
            None => ensure(!has_all, || format!("{} has no figures", rule.name))?,
        }
    }
    Ok(())
}

fn compare_answer(answer: Result<Allowed, Denied>, rule: &Ruling) -> Result<(), Miss> {
    let (denial, wait, remaining, overdrawn, reset_after) = match answer {
        Ok(it) => (None, Some(it.delay()), it.remaining(), it.overdrawn(), it.reset_after()),
        Err(it) => (Some(it.reason()), it.retry_after(), it.remaining(), it.overdrawn(), it.reset_after()),
    };
    let found = Answer { denial, wait: wait.map(nanos), remaining, overdrawn, reset_after: nanos(reset_after) };
    let expected = rule.answer;
    let near = |a: u64, b: u64| a.abs_diff(b) <= ROUNDING;
    let has_same_wait =
        found.wait.is_some() == expected.wait.is_some() && near(found.wait.unwrap_or(0), expected.wait.unwrap_or(0));
    let has_same_figures = (remaining, overdrawn) == (expected.remaining, expected.overdrawn)
        && near(found.reset_after, expected.reset_after);
    let agrees = match expected.denial {
        // The figures of a cached denial are up to a second old.
        Some(_) if rule.may_be_cached => denial.is_some(),
        // The manual gives no figures for a key that is locked out.
        Some(_) if rule.has_lockout => denial == expected.denial && has_same_wait,
        _ => denial == expected.denial && has_same_wait && has_same_figures,
    };
    ensure(agrees, || format!("{} answers {found:?},\n   but in the model {expected:?}", rule.name))
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn config(policy: &Policy) -> Config {
    policy.to_string().parse().unwrap_or_else(|error| panic!("{error}\n{policy}"))
}

/// Lends `request` in the library's form.
fn send<T>(request: &Request, to: impl FnOnce(&policy::Request<'_>) -> T) -> T {
    let quota = |limit: &Limit| match limit.kind {
        Kind::Concurrent => Quota::concurrent(limit.count, Duration::from_nanos(limit.period)),
        _ => limit.to_string().trim_matches('\'').parse().unwrap(),
    };
    let limits: Vec<_> = request.limits.iter().map(|(rule, limit)| (*rule, quota(limit))).collect();
    let (target, headers) = (request.target(), [("X-Key", request.header)]);
    let mut sent = policy::Request::new().user(request.user).plan(request.plan).method(request.method).path(&target);
    sent = sent.headers(&headers).cost(request.cost).costs(&request.costs).limits(&limits);
    sent = request.ip.parse::<IpAddr>().map_or(sent, |ip| sent.ip(ip));
    sent = request.max_delay.map_or(sent, |nanos| sent.max_delay(Duration::from_nanos(nanos)));
    sent = if request.rules.is_empty() { sent } else { sent.rules(&request.rules) };
    to(&if request.can_settle { sent } else { sent.without_settling() })
}

/// Implements [`Server`] for a type with the methods of a `Policy`. `$finish` makes a result of what they return.
macro_rules! server {
    ($type:ty, |$server:ident| $policy:expr, |$call:ident| $finish:expr) => {
        const _: () = {
            use weirgate::policy::{Config, Decision, Error, Request, Settlement, Stats, Verdict};
            macro_rules! verb {
                ($name:ident, $result:ty) => {
                    fn $name(&self, request: &Request<'_>) -> $result {
                        let $server = self;
                        let $call = $policy.$name(request);
                        $finish
                    }
                };
            }
            impl Server for $type {
                verb!(check, Verdict);
                verb!(try_check, Result<Decision, Error>);
                verb!(peek, Result<Decision, Error>);
                verb!(reset, Result<(), Error>);
                verb!(refund, Result<(), Error>);

                fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
                    let $server = self;
                    let $call = $policy.settle(request, settlement);
                    $finish
                }

                fn reload(&self, config: Config) -> Result<(), Error> {
                    let $server = self;
                    $policy.reload(config).map(drop)
                }

                fn stats(&self) -> Stats {
                    let $server = self;
                    $policy.stats()
                }
            }
        };
    };
}

server!(policy::Policy, |policy| policy, |result| result);

pub fn memory() -> Starter<'static> {
    Box::new(|config, clock| Box::new(policy::Policy::with_clock(config, clock.clone()).unwrap()))
}

#[cfg(all(feature = "file", target_os = "linux"))]
pub fn files() -> Starter<'static> {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    Box::new(move |config, clock| Box::new(policy::Policy::open_with_clock(config, &directory, clock.clone()).unwrap()))
}
