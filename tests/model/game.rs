//! Plays a script on a store and on the model.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::time::timeout;
use weirgate::policy::{self, AcquireError, Decision, Error, Permit, Verdict};
use weirgate::{ManualClock, Reason};

use super::compare::{self, Agreement, both, same};
use super::draw::{self, Row};
use super::leeway::{Choices, Leeway};
use super::model::{Model, Store};
use super::script::*;
use super::shares::Trace;
use super::stores::{self, Server, Starter, ban_target, config, send};

/// How often each outcome was compared, and each leeway needed.
pub type Tally = BTreeMap<String, usize>;

/// Plays the script that `bytes` spell on a store that `empty_store` makes. A failure is shrunk, and given as text.
pub fn judge<'a>(
    store: Store,
    runtime: &Runtime,
    empty_store: impl Fn() -> Starter<'a>,
    bytes: &[u8],
) -> Result<Tally, String> {
    let rows = draw::rows(bytes);
    let play = |rows: &[Row]| {
        let script = draw::script(rows, store != Store::Files);
        let mut game = Game::play(store, runtime, empty_store(), &script)?;
        if store != Store::Memory && game.trace.has_shares {
            let (runtime, start) = (stores::sleepless(), stores::memory());
            let in_memory = Game::play(Store::Memory, &runtime, start, &script)?.trace;
            let failure = |length| format!("{}=> the share decides otherwise in memory", &game.log[..length]);
            let cuts = game.trace.cuts_like(&in_memory).map_err(failure)?;
            game.tally.extend((cuts > 0).then(|| ("cut as in memory".into(), cuts)));
        }
        Ok(game.tally)
    };
    play(&rows).map_err(|failure| play(&draw::shrink(rows, |rows| play(rows).is_err())).err().unwrap_or(failure))
}

struct Game<'a> {
    store: Store,
    runtime: &'a Runtime,
    /// Each state that explains all the answers so far. There is one, except where the manual gives leeway.
    models: Vec<Model>,
    clock: ManualClock,
    /// One in memory, and otherwise two.
    servers: Vec<Box<dyn Server>>,
    start: Starter<'a>,
    permits: Vec<Permit>,
    log: String,
    tally: Tally,
    trace: Trace,
}

impl<'a> Game<'a> {
    fn play(store: Store, runtime: &'a Runtime, start: Starter<'a>, script: &Script) -> Result<Self, String> {
        let (servers, permits, tally, trace) = Default::default();
        let models = vec![Model::new(store, script.policy.clone())];
        let (clock, log) =
            (ManualClock::at(Duration::from_nanos(START)), format!("{store:?}, with\n{}\n", script.policy));
        let mut game = Self { store, runtime, models, clock, servers, start, permits, log, tally, trace };
        game.start_servers(&script.policy);

        // In the end, each request is peeked at, to show a difference that no later step happened to meet.
        let mut peeks: Vec<(usize, Request)> = Vec::new();
        for (server, verb) in &script.steps {
            if let Verb::TryCheck(request) | Verb::Check(request) | Verb::Acquire(request, _) = verb {
                let bare =
                    Request { cost: 1, costs: Vec::new(), rules: Vec::new(), limits: Vec::new(), ..request.clone() };
                peeks.extend(Some((*server, bare)).filter(|peek| !peeks.contains(peek)));
            }
        }
        let peeks = peeks.into_iter().map(|(server, request)| (server, Verb::Peek(request)));

        for (server, verb) in script.steps.iter().cloned().chain(peeks) {
            let server = server % game.servers.len();
            writeln!(game.log, "{}{verb}", if server == 0 { "" } else { "on the second server, " }).unwrap();
            game.note("steps");
            let cached_denials = game.tally.get("CachedDenial").copied();
            game.step(server, &verb).map_err(|how| format!("{}=> {how}", game.log))?;
            // A peek shows at once whether an outdated denial has started a lockout.
            if let Verb::TryCheck(request) | Verb::Check(request) = verb
                && game.tally.get("CachedDenial").copied() != cached_denials
            {
                game.step(server, &Verb::Peek(request)).map_err(|how| format!("{}and a peek\n=> {how}", game.log))?;
            }
        }
        game.compare_counts().map_err(|how| format!("{}=> {how}", game.log))?;
        Ok(game)
    }

    fn note(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    fn start_servers(&mut self, policy: &Policy) {
        self.servers.clear();
        let servers = if self.store == Store::Memory { 1 } else { 2 };
        self.servers = (0..servers).map(|_| (self.start)(config(policy), &self.clock)).collect();
    }

    /// Takes a step in each model, every way that there is leeway for, and keeps those that agree with the store.
    fn follow(&mut self, step: impl Fn(&mut Model) -> Agreement) -> Agreement {
        let (mut kept, mut needed, mut first_difference) = (Vec::new(), None, Ok(()));
        for before in &self.models {
            let mut next = Some(Choices::default());
            while let Some(choices) = next {
                let mut model = Model { choices, ..before.clone() };
                let agreement = step(&mut model);
                let choices = std::mem::take(&mut model.choices);
                next = choices.next();
                if agreement.is_ok() && !kept.contains(&model) {
                    kept.push(model);
                    needed.get_or_insert(choices.taken);
                }
                first_difference = first_difference.and(agreement);
            }
        }
        let Some(needed) = needed else { return first_difference };
        self.models = kept;
        self.trace.has_ended |= needed.contains(&Leeway::CachedDenial);
        needed.iter().for_each(|leeway| self.note(format!("{leeway:?}")));
        Ok(())
    }

    fn step(&mut self, server: usize, verb: &Verb) -> Agreement {
        let (subject, runtime) = (&self.servers[server], self.runtime);
        match verb {
            Verb::Check(request) => {
                let found = send(request, |it| runtime.block_on(subject.check(it)));
                self.follow(|model| match model.check(request, server) {
                    Ok(expected) => compare::check(model, &found, None, &expected),
                    Err(_) => same("the reason", found.denied().map(|it| it.reason()), Some(Reason::Invalid)),
                })?;
                self.decided(&found, None);
            }
            Verb::TryCheck(request) => {
                let found = send(request, |it| runtime.block_on(subject.try_check(it)));
                self.follow(|model| match both(&found, model.check(request, server))? {
                    Some((found, expected)) => compare::check(model, &found.verdict(), Some(found), &expected),
                    None => Ok(()),
                })?;
                self.decided_in_full(&found);
            }
            Verb::Peek(request) => {
                let found = send(request, |it| runtime.block_on(subject.peek(it)));
                self.follow(|model| {
                    both(&found, model.peek(request, server))?.map_or(Ok(()), |(a, b)| compare::peek(a, &b))
                })?;
                self.decided_in_full(&found);
            }
            Verb::Acquire(request, waits) => self.acquire(server, request, *waits)?,
            Verb::Pause(request, nanos) => {
                let found = send(request, |it| runtime.block_on(subject.pause(it, Duration::from_nanos(*nanos))));
                self.follow(|model| both(&found, model.pause(request, *nanos, server)).map(drop))?;
            }
            Verb::Reset(request) => {
                let found = send(request, |it| runtime.block_on(subject.reset(it)));
                self.follow(|model| both(&found, model.reset(request, server)).map(drop))?;
            }
            Verb::Refund(request) => {
                let found = send(request, |it| runtime.block_on(subject.refund(it)));
                self.follow(|model| both(&found, model.refund(request, server)).map(drop))?;
            }
            Verb::Settle(settlement) => {
                let Some((place, request)) = self.models[0].to_settle(settlement) else { return Ok(()) };
                let mut sent = policy::Settlement::new().used(&settlement.used);
                sent = match settlement.proof {
                    Proof::Permit | Proof::PermitAndRequest => sent.permit(&self.permits[place]),
                    Proof::Correction => sent.usage_only(),
                    Proof::Request => sent,
                };
                sent = settlement.status.map_or(sent, |status| sent.status(status));
                let found = send(&request, |it| runtime.block_on(subject.settle(it, &sent)));
                self.follow(|model| both(&found, model.settle(settlement, server)).map(drop))?;
                self.note(format!("settled by {:?}", settlement.proof));
            }
            Verb::Ban(target, nanos) => {
                let found = runtime.block_on(subject.ban(&ban_target(target), Duration::from_nanos(*nanos)));
                self.follow(|model| both(&found, model.ban(target, *nanos)).map(drop))?;
                self.compare_bans()?;
            }
            Verb::Unban(target) => {
                let found = runtime.block_on(subject.unban(&ban_target(target)));
                self.follow(|model| both(&found, model.unban(target))?.map_or(Ok(()), |(a, b)| same("lifted", *a, b)))?;
                self.compare_bans()?;
            }
            Verb::Wait(nanos) => self.wait(*nanos),
            Verb::Reload(policy) | Verb::Restart(policy) => {
                self.compare_counts()?;
                let is_restart = matches!(verb, Verb::Restart(_)) && self.store != Store::Memory;
                self.models.iter_mut().for_each(|model| model.reload(policy, is_restart));
                if is_restart {
                    self.start_servers(policy);
                }
                for server in self.servers.iter().filter(|_| !is_restart) {
                    server.reload(config(policy)).map_err(|error| error.to_string())?;
                }
                self.note("reloaded");
                self.compare_bans()?;
            }
        }
        Ok(())
    }

    fn wait(&mut self, nanos: u64) {
        self.models.iter_mut().for_each(|model| model.wait(nanos));
        self.clock.advance(Duration::from_nanos(nanos));
    }

    /// If it `waits` and the model knows for how long, the clock moves on by that much once the call has begun.
    fn acquire(&mut self, server: usize, request: &Request, waits: bool) -> Agreement {
        let turn = self.models[0].clone().turn(request, server).filter(|_| waits && self.models.len() == 1);
        let turn = Duration::from_nanos(turn.unwrap_or(0));
        let found = send(request, |it| {
            // A look at the store that the step of the clock overtakes counts the wait twice.
            let mut call = self.servers[server].acquire(it, 3 * turn);
            self.runtime.block_on(async {
                if !turn.is_zero() && timeout(Duration::from_millis(1), &mut call).await.is_ok() {
                    return Err("it did not wait");
                }
                self.clock.advance(turn);
                timeout(Duration::from_secs(20), call).await.or(Err("it still waits"))
            })
        })?;
        self.models.iter_mut().for_each(|model| model.wait(turn.as_nanos() as u64));
        let found = match found {
            Ok(decision) => Ok(Ok(decision)),
            Err(AcquireError::Denied(denied)) => Ok(Err(denied)),
            Err(AcquireError::Failed(error)) => Err(error),
        };
        self.follow(|model| match both(&found, model.acquire(request, server))? {
            Some((Ok(found), (expected, paused_for))) => {
                same("the pause", 0, paused_for)?;
                compare::check(model, &found.verdict(), Some(found), &expected)
            }
            Some((Err(denied), (expected, paused_for))) => compare::gave_up(*denied, &expected, paused_for),
            None => Ok(()),
        })?;
        match found {
            Ok(Ok(decision)) => {
                self.decided(&decision.verdict(), Some(&decision));
                self.note(if turn.is_zero() { "acquired" } else { "waited" });
            }
            Ok(Err(denied)) => {
                self.trace.push(&self.models[0], (false, false), denied.reason() == Reason::OverShare, self.log.len());
                self.note("gave up");
            }
            Err(_) => self.note("refused"),
        }
        // On a slow machine a waiter claims its key, and Redis hears of the release late. A claim ends within a second.
        self.wait(if turn.is_zero() { 0 } else { SECOND });
        Ok(())
    }

    fn decided_in_full(&mut self, found: &Result<Decision, Error>) {
        match found {
            Ok(decision) => self.decided(&decision.verdict(), Some(decision)),
            Err(_) => self.note("refused"),
        }
    }

    fn decided(&mut self, verdict: &Verdict, decision: Option<&Decision>) {
        self.permits.extend(verdict.permit().map(|permit| permit.to_string().parse::<Permit>().unwrap()));
        let answers = decision.iter().flat_map(|it| it.rules()).map(|rule| rule.answer());
        let mut denials = answers.filter(|_| verdict.is_allowed()).chain([verdict.answer()]).filter_map(|it| it?.err());
        let is_cut = denials.any(|denied| denied.reason() == Reason::OverShare);
        self.trace.push(&self.models[0], (verdict.is_allowed(), verdict.shadow_denied()), is_cut, self.log.len());
        self.note(verdict.denied().map_or("allowed", |denied| denied.reason().as_str()));
    }

    /// On Redis, this also spares the second in which a ban reaches another server, or one that has just started.
    fn compare_bans(&mut self) -> Agreement {
        let lists = Vec::from_iter(self.servers.iter().map(|server| self.runtime.block_on(server.bans())));
        self.follow(|model| {
            lists.iter().try_for_each(|list| compare::bans(model, list.as_ref().map_err(Error::to_string)?))
        })
    }

    fn compare_counts(&mut self) -> Agreement {
        let stats = Vec::from_iter(self.servers.iter().map(|server| server.stats()));
        self.follow(|model| compare::counts(model, &stats))
    }
}
