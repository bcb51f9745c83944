//! Sending calls in pipelines, and telling a late reply from a server that is down.
//!
//! - A call's deadline runs from when it is sent. Its wait for a turn is this server's doing.
//! - A pipeline that misses its deadline fails, and nothing more is sent until its reply has come.
//!   The pipelines behind it go on waiting, as they are only held up.
//! - The breaker opens on an error, when a reply is missing for two deadlines, or when more replies
//!   in a row are late than one stall explains.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use redis::{Cmd, RedisError, RedisResult, Value};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until};

use super::breaker::Breaker;
use super::call::{Call, Reply};
use super::connection::{Connection, as_string};
use super::deadline::{SLICES, TICK};
use super::url::{Address, Layout};

/// Pipelines that may await their replies at once. Calls that arrive meanwhile join the next one.
const PIPELINES: usize = 4;
/// Calls in one pipeline.
pub(super) const PIPELINE_CALLS: usize = 128;
/// Calls in one run of the script, which blocks the server for a few microseconds a call.
const SCRIPT_CALLS: usize = 32;

pub(super) enum Delivery {
    Done(Reply),
    /// The call waited too long for its turn.
    Shed,
    /// The call was not run, because its key lives on another shard.
    Elsewhere {
        address: Address,
        slot: u16,
        asking: bool,
        call: Call,
    },
}

/// A call and its caller. Dropping it fails the call.
pub(super) struct Queued {
    pub call: Call,
    /// Whether Cluster has asked for this one call to be sent here.
    pub asking: bool,
    pub since: Instant,
    pub caller: oneshot::Sender<Delivery>,
}

/// Commands that were sent together, and still lack replies.
struct Pipeline {
    /// The calls that wait for those replies.
    calls: VecDeque<Queued>,
    payload: Payload,
    replies: usize,
    is_past_asking: bool,
    sent: Instant,
    due: Instant,
    /// How many deadlines it has missed. At [`GIVEN_UP`] nobody waits for it.
    missed: u8,
}

const GIVEN_UP: u8 = 2;

enum Payload {
    /// Runs the script by its digest, and gathers the calls that found the server without it.
    Run(Vec<Queued>),
    /// Runs it from its source. Only a call that the server says it did not run is sent a second time.
    Rerun,
    Probe(Vec<Value>),
}

/// The pipelines of one connection, oldest first.
pub(super) struct Pipelines<'a> {
    breaker: &'a Breaker,
    connection: &'a mut Connection,
    in_flight: VecDeque<Pipeline>,
    late_in_a_row: usize,
    /// One timer keeps all the deadlines, and is left running when a reply comes. To set a timer
    /// for each pipeline would cost a system call.
    alarm: Pin<Box<Sleep>>,
    is_armed: bool,
}

impl Drop for Pipelines<'_> {
    fn drop(&mut self) {
        self.connection.abandoned += self.in_flight.iter().map(|pipeline| pipeline.replies).sum::<usize>();
    }
}

impl<'a> Pipelines<'a> {
    pub fn new(breaker: &'a Breaker, connection: &'a mut Connection) -> Self {
        let alarm = Box::pin(sleep_until(Instant::now()));
        Self { breaker, connection, in_flight: VecDeque::new(), late_in_a_row: 0, alarm, is_armed: false }
    }

    /// Whether no reply is waited for.
    pub fn is_idle(&self) -> bool {
        self.in_flight.iter().all(|pipeline| pipeline.missed == GIVEN_UP)
    }

    pub fn is_stalled(&self) -> bool {
        self.in_flight.iter().any(|pipeline| pipeline.missed > 0)
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.len() < PIPELINES && !self.is_stalled()
    }

    pub fn probe(&mut self, probe: &redis::Pipeline) {
        probe.cmd_iter().for_each(|command| self.connection.queue(command));
        self.await_replies(probe.len(), Vec::new(), Payload::Probe(Vec::new()));
    }

    pub fn send(&mut self, calls: Vec<Queued>) {
        self.run(calls, Payload::Run(Vec::new()));
    }

    fn run(&mut self, mut calls: Vec<Queued>, payload: Payload) {
        let script = self.breaker.connector.script;
        let (verb, script) =
            if let Payload::Rerun = payload { ("EVAL", script.source) } else { ("EVALSHA", &*script.digest) };
        calls.retain(|queued| !(queued.call.sheddable && queued.caller.is_closed()));
        let mut replies = 0;
        for calls in calls.chunks(per_script(self.breaker)) {
            if calls[0].asking {
                self.connection.queue(&redis::cmd("ASKING"));
            }
            self.connection.queue(&command(verb, script, calls));
            replies += 1 + usize::from(calls[0].asking);
        }
        if replies > 0 {
            self.await_replies(replies, calls, payload);
        }
    }

    fn await_replies(&mut self, replies: usize, calls: Vec<Queued>, payload: Payload) {
        let (sent, deadline) = (Instant::now(), self.breaker.connector.deadline);
        let (calls, due) = (calls.into(), sent + deadline);
        self.in_flight.push_back(Pipeline { calls, payload, replies, is_past_asking: false, sent, due, missed: 0 });
        if !std::mem::replace(&mut self.is_armed, true) {
            self.alarm.as_mut().reset(sent + deadline / SLICES);
        }
    }

    /// Writes what was sent, hands out the replies that have come, and keeps the deadlines. It is
    /// ready with the replies to a probe, or with an error that ends the connection.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<RedisResult<Vec<Value>>> {
        while let Poll::Ready(reply) = self.connection.poll_reply(context)? {
            let Some(mut pipeline) = self.in_flight.pop_front() else {
                return Poll::Ready(Err(std::io::Error::other("a reply came to no command").into()));
            };
            pipeline.receive(self.breaker, reply)?;
            if pipeline.replies > 0 {
                self.in_flight.push_front(pipeline);
                continue;
            }
            if pipeline.missed == 0 {
                self.late_in_a_row = 0;
            }
            match pipeline.payload {
                Payload::Run(unknown) if !unknown.is_empty() => self.run(unknown, Payload::Rerun),
                Payload::Probe(replies) => return Poll::Ready(Ok(replies)),
                Payload::Run(_) | Payload::Rerun => {}
            }
        }
        while self.is_armed && self.alarm.as_mut().poll(context).is_ready() {
            self.keep_deadlines();
        }
        Poll::Pending
    }

    /// The alarm rings several times in a deadline. The time by which it is late is this process's
    /// own delay, and is not held against Redis.
    fn keep_deadlines(&mut self) {
        let (breaker, now, deadline) = (self.breaker, Instant::now(), self.breaker.connector.deadline);
        let (mut is_held_up, mut next) = (false, now + deadline / SLICES);
        for pipeline in self.in_flight.iter_mut().filter(|pipeline| pipeline.missed < GIVEN_UP) {
            pipeline.due += now.saturating_duration_since(pipeline.sent.max(self.alarm.deadline() + TICK));
            if pipeline.due <= now {
                (pipeline.missed, pipeline.due) = (pipeline.missed + 1, now + deadline);
                self.late_in_a_row += usize::from(pipeline.missed == 1);
                if pipeline.missed == GIVEN_UP || self.late_in_a_row > PIPELINES {
                    breaker.open(&breaker.too_slow());
                    pipeline.missed = GIVEN_UP;
                    pipeline.fail_calls();
                } else if !is_held_up && !pipeline.calls.is_empty() {
                    breaker.report(&breaker.too_slow());
                    pipeline.fail_calls();
                }
            }
            (is_held_up, next) = (is_held_up || pipeline.missed > 0, next.min(pipeline.due));
        }
        self.is_armed = !self.is_idle();
        if self.is_armed {
            self.alarm.as_mut().reset(next);
        }
    }
}

impl Pipeline {
    fn fail_calls(&mut self) {
        self.calls.clear();
        if let Payload::Run(unknown) = &mut self.payload {
            unknown.clear();
        }
    }

    /// Takes the reply to its next command.
    fn receive(&mut self, breaker: &Breaker, reply: &[u8]) -> RedisResult<()> {
        self.replies -= 1;
        if let Payload::Probe(replies) = &mut self.payload {
            return redis::parse_redis_value(reply).map(|reply| replies.push(reply));
        }
        let Some(first) = self.calls.front() else { return Ok(()) };
        // The reply to ASKING comes before that of its call.
        self.is_past_asking = first.asking && !self.is_past_asking;
        if self.is_past_asking {
            return Ok(());
        }
        let calls = self.calls.drain(..per_script(breaker).min(self.calls.len()));
        if let Some(findings) = as_string(reply) {
            deliver(breaker, findings, calls);
            return Ok(());
        }
        match (redis::parse_redis_value(reply)?.extract_error(), &mut self.payload) {
            (Ok(_), _) => deliver(breaker, &[], calls),
            (Err(error), Payload::Run(unknown)) if error.code() == Some("NOSCRIPT") => unknown.extend(calls),
            (Err(error), _) => calls.for_each(|queued| fail(breaker, &error, queued)),
        }
        Ok(())
    }
}

/// How many calls share a run of the script, whose keys must share a slot.
fn per_script(breaker: &Breaker) -> usize {
    if breaker.connector.target.layout.is_sharded() { 1 } else { SCRIPT_CALLS }
}

fn deliver(breaker: &Breaker, mut findings: &[u8], calls: impl Iterator<Item = Queued>) {
    for Queued { call, caller, .. } in calls {
        match findings.split_off(..call.keys.len() * breaker.connector.script.reply_size) {
            Some(own) => drop(caller.send(Delivery::Done(Reply::from_slice(own)))),
            None => breaker.open(&"the reply is not the script's"),
        }
    }
    breaker.set_forbidden(false);
}

fn fail(breaker: &Breaker, error: &RedisError, Queued { call, caller, .. }: Queued) {
    let Breaker { connector, address, .. } = breaker;
    match address.redirect(error).filter(|_| matches!(connector.target.layout, Layout::Cluster)) {
        Some((address, slot)) => {
            let asking = error.code() == Some("ASK");
            let _ = caller.send(Delivery::Elsewhere { address, slot, asking, call });
        }
        None if is_forbidden(error) => {
            // The calls that need no such permission go on being decided.
            breaker.set_forbidden(true);
            breaker.report(error);
        }
        None => breaker.open(&connector.explain(error)),
    }
}

/// Whether the user lacks a permission. Inside a script, only the wording tells.
pub(super) fn is_forbidden(error: &RedisError) -> bool {
    let text = error.to_string();
    error.code() == Some("NOPERM") || text.contains("ACL failure") || text.contains("user executing the script")
}

/// One run of the script for all of `calls`.
fn command(verb: &str, script: &str, calls: &[Queued]) -> Cmd {
    let keys = calls.iter().flat_map(|queued| &queued.call.keys);
    let mut argument = Vec::with_capacity(calls.iter().map(|queued| queued.call.argument.len()).sum());
    calls.iter().for_each(|queued| argument.extend_from_slice(&queued.call.argument));
    let (count, size) = (keys.clone().count(), keys.clone().map(Vec::len).sum::<usize>());
    let mut command = Cmd::with_capacity(count + 4, size + argument.len() + script.len() + 16);
    command.arg(verb).arg(script).arg(count);
    for key in keys {
        command.arg(&key[..]);
    }
    command.arg(argument);
    command
}
