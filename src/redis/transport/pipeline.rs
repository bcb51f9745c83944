//! Sending calls in pipelines, and telling a late reply from a server that is down.
//!
//! - A call's deadline runs from when it is sent. Its wait for a turn is this server's doing.
//! - A pipeline that misses its deadline fails, and nothing more is sent until its reply has come.
//!   The pipelines behind it go on waiting, as they are only held up.
//! - The breaker opens on an error, when a reply is missing for two deadlines, or when more replies
//!   in a row are late than one stall explains.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisError, Value};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::breaker::Breaker;
use super::call::{Call, Reply, Script};
use super::deadline::within;
use super::url::{Address, Layout};

/// Pipelines that may await their replies at once. Calls that arrive meanwhile join the next one.
pub(super) const PIPELINES: usize = 4;
/// Calls in one pipeline.
pub(super) const PIPELINE_CALLS: usize = 128;
/// Calls in one run of the script, which blocks the server for a few microseconds a call.
const SCRIPT_CALLS: usize = 32;

pub(super) enum Outcome {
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
    pub caller: oneshot::Sender<Outcome>,
}

/// The pipelines of one connection. One task runs them all, so the counts can be Relaxed.
pub(super) struct Pipelines<'a> {
    breaker: &'a Breaker,
    connection: MultiplexedConnection,
    /// Pipelines that are past their deadline and still without a reply.
    overdue: AtomicUsize,
    late_in_a_row: AtomicUsize,
}

impl<'a> Pipelines<'a> {
    pub fn new(breaker: &'a Breaker, connection: MultiplexedConnection) -> Self {
        Self { breaker, connection, overdue: 0.into(), late_in_a_row: 0.into() }
    }

    pub fn is_stalled(&self) -> bool {
        self.overdue.load(Relaxed) > 0
    }

    /// Sends a pipeline and waits for its replies. If it misses its deadline, `calls` are dropped.
    pub async fn exchange(&self, pipeline: &Pipeline, calls: &mut Vec<Queued>) -> Option<Vec<Value>> {
        let (breaker, mut connection) = (self.breaker, self.connection.clone());
        let mut exchange = pin!(connection.send_packed_commands(pipeline, 0, pipeline.len()));
        let mut replies = within(breaker.connector.deadline, exchange.as_mut()).await;
        if replies.is_some() {
            self.late_in_a_row.store(0, Relaxed);
        } else {
            if self.overdue.fetch_add(1, Relaxed) == 0 && !calls.is_empty() {
                breaker.report(&breaker.too_slow());
                calls.clear();
            }
            if self.late_in_a_row.fetch_add(1, Relaxed) < PIPELINES {
                replies = within(breaker.connector.deadline, exchange).await;
            }
            self.overdue.fetch_sub(1, Relaxed);
        }
        match replies {
            Some(Ok(values)) => return Some(values),
            Some(Err(error)) => breaker.open(&error),
            None => breaker.open(&breaker.too_slow()),
        }
        None
    }

    /// Sends calls as one pipeline and hands out the replies. Only a call that the server says it
    /// did not run, for want of the script, is sent a second time.
    pub async fn send(&self, mut calls: Vec<Queued>) {
        let connector = &self.breaker.connector;
        // The keys of one script must share a slot.
        let per_script = if connector.target.layout.is_sharded() { 1 } else { SCRIPT_CALLS };
        for (verb, script) in [("EVALSHA", &*connector.script.digest), ("EVAL", connector.script.source)] {
            calls.retain(|queued| !(queued.call.sheddable && queued.caller.is_closed()));
            if calls.is_empty() {
                return;
            }
            let mut pipeline = redis::pipe();
            for calls in calls.chunks(per_script) {
                if calls[0].asking {
                    pipeline.cmd("ASKING");
                }
                pipeline.add_command(command(verb, script, calls));
            }
            let Some(values) = self.exchange(&pipeline, &mut calls).await else { return };

            let (mut values, mut sent) = (values.into_iter(), std::mem::take(&mut calls).into_iter());
            while let Some(first) = sent.as_slice().first() {
                let value = values.nth(first.asking.into()).unwrap_or(Value::Nil);
                let batch = sent.by_ref().take(per_script);
                match value.extract_error() {
                    Ok(value) => self.deliver(connector.script, &value, batch),
                    Err(error) if error.code() == Some("NOSCRIPT") => calls.extend(batch),
                    Err(error) => batch.for_each(|queued| self.fail(&error, queued)),
                }
            }
        }
    }

    fn deliver(&self, script: &Script, value: &Value, calls: impl Iterator<Item = Queued>) {
        let mut rest = match value {
            Value::BulkString(bytes) => &bytes[..],
            _ => &[],
        };
        for Queued { call, caller, .. } in calls {
            match rest.split_off(..call.keys.len() * script.reply_size) {
                Some(own) => drop(caller.send(Outcome::Done(Reply::from_slice(own)))),
                None => self.breaker.open(&"the reply is not the script's"),
            }
        }
        self.breaker.set_forbidden(false);
    }

    fn fail(&self, error: &RedisError, Queued { call, caller, .. }: Queued) {
        let Breaker { connector, address, .. } = self.breaker;
        let redirect = error.redirect_node().filter(|_| matches!(connector.target.layout, Layout::Cluster));
        let redirect = redirect.and_then(|(node, slot)| {
            let (host, port) = node.rsplit_once(':')?;
            Some((address.peer(host, port.parse().ok()?), slot))
        });
        match redirect {
            Some((address, slot)) => {
                let asking = error.code() == Some("ASK");
                let _ = caller.send(Outcome::Elsewhere { address, slot, asking, call });
            }
            None if is_forbidden(error) => {
                // The calls that need no such permission go on being decided.
                self.breaker.set_forbidden(true);
                self.breaker.report(error);
            }
            None => self.breaker.open(&connector.explain(error)),
        }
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
