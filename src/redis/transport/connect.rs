//! Opening connections, and saying what went wrong with them.

use std::fmt::Display;
use std::io;
use std::pin::pin;
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use futures_util::future::{FutureExt, select_ok};
use redis::{FromRedisValue, InfoDict, Pipeline, RedisConnectionInfo, RedisError, RedisResult, Value};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::Instant;

use super::call::Script;
use super::connection::Connection;
use super::deadline::within;
use super::tls::{self, Tls};
use super::url::{Address, Layout, Target};
use crate::Error;

/// A link that flaps would otherwise fill the log.
const WARNING_GAP: Duration = Duration::from_secs(5);

/// What all the connections of one store have in common.
pub(in crate::redis) struct Connector {
    pub target: Target,
    /// What every key begins with.
    pub stem: String,
    pub deadline: Duration,
    /// How many calls may wait for their turn on one connection.
    pub max_pending: usize,
    pub script: &'static Script,
    pub(super) tls: Option<Tls>,
    fault: Mutex<Option<Fault>>,
    overload_warned_at: Mutex<Option<Instant>>,
    eviction_warning: Once,
}

struct Fault {
    cause: String,
    warned_at: Instant,
}

impl Connector {
    pub fn new(
        target: Target,
        stem: String,
        deadline: Duration,
        max_pending: usize,
        script: &'static Script,
    ) -> Result<Self, Error> {
        // Certificates that do not parse are a mistake to report now, and not an outage.
        let tls = target.tls.as_ref().map(|options| Tls::new(options, &target.seeds)).transpose();
        let tls = tls.map_err(|error| Error::new(format!("bad Redis TLS settings: {error}")))?;
        let (fault, overload_warned_at) = Default::default();
        Ok(Self {
            target,
            stem,
            deadline,
            max_pending,
            script,
            tls,
            fault,
            overload_warned_at,
            eviction_warning: Once::new(),
        })
    }

    /// The longest wait for a connection, a probe, or a call's turn to be sent. It is longer than the
    /// deadline, since a short stall is over sooner than a new connection is made.
    pub(super) fn patience(&self) -> Duration {
        (2 * self.deadline).max(Duration::from_secs(1))
    }

    /// Fails `work` if it outlasts the [`patience`](Self::patience).
    pub(super) async fn patiently<T>(&self, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
        let timed_out = || io::Error::new(io::ErrorKind::TimedOut, format!("no reply within {:?}", self.patience()));
        within(self.patience(), pin!(work)).await.ok_or_else(timed_out)?
    }

    pub(super) async fn connect(&self, address: &Address, login: &RedisConnectionInfo) -> RedisResult<Connection> {
        self.patiently(async {
            let Some(tls) = &self.tls else { return Connection::log_in(dial(address).await?, login).await };
            let mut causes = Vec::new();
            for name in tls.names(address) {
                match tls.handshake(name, dial(address).await?).await {
                    Ok(stream) => return Connection::log_in(stream, login).await,
                    Err(error) if tls::is_wrong_name(&error) => causes.push(error.to_string()),
                    Err(error) => return Err(error.into()),
                }
            }
            Err(io::Error::other(format!("{}; give the right name as ?tls_name=", causes.join("; "))).into())
        })
        .await
    }

    /// Sends `commands`, and reads the reply to the last.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        connection: &mut Connection,
        commands: &Pipeline,
    ) -> RedisResult<T> {
        let reply = self.patiently(connection.exchange(commands)).await?.pop().unwrap_or(Value::Nil);
        Ok(redis::from_redis_value(reply.extract_error()?)?)
    }

    /// The cause of `error`, in terms of what to change in the URL where that is the cure.
    pub(super) fn explain(&self, error: &RedisError) -> String {
        match (error.code(), &self.target.layout) {
            (_, Layout::Cluster) => error.to_string(),
            (Some("MOVED"), _) => "this is a Redis Cluster, so the URL needs +cluster after its scheme".to_owned(),
            (Some("CROSSSLOT"), _) => "this Redis is sharded (CROSSSLOT), so the URL needs +cluster after its \
                                       scheme, or +sharded for one endpoint that has no CLUSTER commands"
                .to_owned(),
            _ => error.to_string(),
        }
    }

    /// Records a fault and logs it, unless one was logged lately. Returns whether it was logged.
    pub fn report(&self, place: &dyn Display, cause: &dyn Display) -> bool {
        let cause = self.target.scrub(cause.to_string());
        let cause = format!("{place}: {}", cause.replace(char::is_control, " "));
        let mut fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        let recent = fault.as_ref().map(|fault| fault.warned_at);
        let recent = recent.filter(|at| at.elapsed() < WARNING_GAP);
        *fault = Some(Fault { cause: cause.clone(), warned_at: recent.unwrap_or_else(Instant::now) });
        // A log that blocks must not hold the lock.
        drop(fault);
        if recent.is_none() {
            tracing::warn!("Redis is failing, so the outage setting applies: {cause}");
        }
        recent.is_none()
    }

    /// Logs that calls are being shed, unless that was logged lately.
    pub(super) fn report_overload(&self, address: &Address) {
        let Ok(mut warned_at) = self.overload_warned_at.try_lock() else { return };
        if warned_at.is_none_or(|at| at.elapsed() >= WARNING_GAP) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                "this server is overloaded, so the outage setting applies: more checks wait for {address} than \
                 max_pending ({}) allows, or than can be sent in {:?}",
                self.max_pending,
                self.patience()
            );
        }
    }

    /// Logs once that a server may evict keys, if its reply to `INFO memory` says so.
    pub(super) fn report_eviction(&self, address: &Address, memory: &Value) {
        let Ok(memory) = InfoDict::from_redis_value_ref(memory) else { return };
        let policy = memory.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction");
        if let Some(policy) = policy.filter(|_| memory.get("maxmemory") != Some(0)) {
            self.eviction_warning.call_once(|| {
                tracing::warn!(
                    "Redis at {address} has the maxmemory-policy {policy:?}, so it forgets usage and lockouts when it \
                     is full; set it to noeviction"
                );
            });
        }
    }

    pub fn last_fault(&self) -> Option<String> {
        let fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        fault.as_ref().map(|fault| fault.cause.clone())
    }
}

/// Connects to whichever of the host's addresses answers first.
async fn dial(address: &Address) -> io::Result<TcpStream> {
    let found = lookup_host((&*address.host, address.port)).await?;
    let attempts: Vec<_> = found.map(|found| TcpStream::connect(found).boxed()).collect();
    if attempts.is_empty() {
        return Err(io::Error::other("the host has no address"));
    }
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
