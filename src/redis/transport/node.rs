//! One Redis server: its connection, the pipelining of calls to it, and its breaker.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{RedisError, RedisResult, Value};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::connect::Connector;
use super::url::{Address, Layout};
use crate::redis::script::wire::{self, Records, Script, Step, Steps};

/// Pipelines that may await their replies at once. Calls that arrive meanwhile join the next one.
const FLIGHTS: usize = 4;
/// Calls in one pipeline.
const FLIGHT_CALLS: usize = 128;
/// Calls in one run of the script, which blocks the server for a few microseconds a call.
const SCRIPT_CALLS: usize = 32;
/// An idle connection is probed this often, so that no request is the first to find it dead.
const HEARTBEAT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls queue up until the first connection is made or fails.
const STARTING: u8 = 0;
const UP: u8 = 1;
/// The breaker is open: calls fail at once, and only probes are sent.
const DOWN: u8 = 2;

pub(in crate::redis) enum Reply {
    Done(Records),
    /// The call was not run, because its key lives on another shard.
    Elsewhere {
        address: Address,
        slot: u16,
        asking: bool,
        steps: Steps,
    },
}

/// Dropping a call fails it.
struct Call {
    steps: Steps,
    asking: bool,
    deadline: Instant,
    reply: oneshot::Sender<Reply>,
}

impl Call {
    fn is_awaited(&self, now: Instant) -> bool {
        now < self.deadline && !self.reply.is_closed()
    }
}

pub(in crate::redis) struct Node {
    link: Arc<Link>,
    calls: mpsc::UnboundedSender<Call>,
    task: AbortHandle,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Node {
    /// `probe_key` must be unused, and on Cluster belong to this server.
    pub fn spawn(runtime: &Handle, connector: Arc<Connector>, address: Address, probe_key: Vec<u8>) -> Self {
        let link = Arc::new(Link {
            connector,
            address,
            probe: Step::probe(probe_key),
            health: AtomicU8::new(STARTING),
            tripped: Notify::new(),
            warned: AtomicBool::new(false),
        });
        // The queue is as long as there are callers waiting, and none joins it while the breaker
        // is open.
        let (calls, queue) = mpsc::unbounded_channel();
        let task = runtime.spawn(link.clone().run(queue)).abort_handle();
        Self { link, calls, task }
    }

    pub fn address(&self) -> &Address {
        &self.link.address
    }

    pub fn is_up(&self) -> bool {
        self.link.health.load(Relaxed) == UP
    }

    pub fn is_down(&self) -> bool {
        self.link.health.load(Relaxed) == DOWN
    }

    /// Queues a call, unless the breaker is open.
    pub fn send(&self, steps: Steps, asking: bool, deadline: Instant) -> Option<oneshot::Receiver<Reply>> {
        if self.is_down() {
            return None;
        }
        let (reply, receiver) = oneshot::channel();
        self.calls.send(Call { steps, asking, deadline, reply }).ok()?;
        Some(receiver)
    }

    /// Waits for the reply to a call, and opens the breaker if it is late.
    pub async fn receive(&self, mut reply: oneshot::Receiver<Reply>, deadline: Instant) -> Option<Reply> {
        let mut outcome = timeout_at(deadline, &mut reply).await;
        // A timer that fires late means that this process was paused, and the reply may be waiting
        // in the socket. That is no outage.
        let grace = self.link.connector.deadline / 5;
        if outcome.is_err() && deadline.elapsed() > grace {
            outcome = tokio::time::timeout(grace, reply).await;
        }
        if outcome.is_err() {
            self.link.trip(&self.link.too_slow());
        }
        outcome.ok()?.ok()
    }
}

/// The part of a node that its tasks share.
struct Link {
    connector: Arc<Connector>,
    address: Address,
    probe: Step,
    /// Relaxed throughout: it guards no data, and a stale reading costs one call.
    health: AtomicU8,
    tripped: Notify,
    warned: AtomicBool,
}

impl Link {
    fn is_cluster(&self) -> bool {
        matches!(self.connector.target.layout, Layout::Cluster)
    }

    fn too_slow(&self) -> String {
        format!("no reply within {:?}", self.connector.deadline)
    }

    fn trip(&self, cause: &dyn Display) {
        if self.health.swap(DOWN, Relaxed) != DOWN {
            self.report(cause);
            self.tripped.notify_one();
        }
    }

    fn report(&self, cause: &dyn Display) {
        if self.connector.report(&self.address, cause) {
            self.warned.store(true, Relaxed);
        }
    }

    fn explain(&self, error: &RedisError) -> String {
        match error.code() {
            Some("MOVED" | "CROSSSLOT") if !self.is_cluster() => {
                "this is a Redis Cluster, so the URL needs +cluster after its scheme".to_owned()
            }
            _ => error.to_string(),
        }
    }

    /// Connects, serves, and connects again after any error: a server that has become a replica
    /// keeps its connections open, while its name may already point to the new master.
    async fn run(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<Call>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let error = match self.connector.connect(&self.address, &self.connector.target.login).await {
                Ok(connection) => self.attend(connection, &mut queue, &mut pause).await,
                Err(error) => error,
            };
            self.health.store(DOWN, Relaxed);
            self.report(&self.explain(&error));
            while queue.try_recv().is_ok() {}
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Serves whenever the connection answers a probe in time, until a probe fails.
    async fn attend(
        self: &Arc<Self>,
        mut connection: MultiplexedConnection,
        queue: &mut mpsc::UnboundedReceiver<Call>,
        pause: &mut Duration,
    ) -> RedisError {
        loop {
            let sent = Instant::now();
            if let Err(error) = self.probe(&mut connection).await {
                return error;
            }
            // A breaker is closed only by a timely reply. One that is closed already stays so.
            if sent.elapsed() > self.connector.deadline && self.health.load(Relaxed) == DOWN {
                // The trip itself is not logged if it closely follows another fault.
                self.report(&self.too_slow());
                sleep(FIRST_PAUSE).await;
                continue;
            }
            self.health.store(UP, Relaxed);
            if self.warned.swap(false, Relaxed) {
                tracing::info!("Redis is answering again: {}", self.address);
            }
            *pause = FIRST_PAUSE;
            self.serve(&connection, queue).await;
        }
    }

    async fn probe(&self, connection: &mut MultiplexedConnection) -> RedisResult<()> {
        let command = wire::command(Script::Source, std::iter::once(&self.probe));
        match command.exec_async(connection).await {
            // The probe's slot has moved, which says nothing against this server.
            Err(error) if self.is_cluster() && error.redirect_node().is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns when a probe is due: the breaker has opened, or the connection is idle.
    async fn serve(self: &Arc<Self>, connection: &MultiplexedConnection, queue: &mut mpsc::UnboundedReceiver<Call>) {
        let flights = Arc::new(Semaphore::new(FLIGHTS));
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        let (mut idle, mut crowded) = (true, false);
        loop {
            let mut calls = Vec::new();
            let next = async {
                let permit = flights.clone().acquire_owned().await;
                queue.recv_many(&mut calls, FLIGHT_CALLS).await;
                permit
            };
            tokio::select! {
                biased;
                () = self.tripped.notified() => return,
                _ = heartbeat.tick() => if std::mem::replace(&mut idle, true) { return },
                permit = next => {
                    if calls.is_empty() {
                        // The node has been dropped, and this task is about to be.
                        std::future::pending::<()>().await;
                    }
                    if crowded || flights.available_permits() + 1 < FLIGHTS {
                        gather(queue, &mut calls).await;
                    }
                    (idle, crowded) = (false, calls.len() > 1);
                    let (link, connection) = (self.clone(), connection.clone());
                    tokio::spawn(async move {
                        link.fly(connection, calls).await;
                        drop(permit);
                    });
                }
            }
        }
    }

    /// Sends calls as one pipeline and hands out the replies. Only a call that the server says it
    /// did not run, for want of the script, is sent a second time.
    async fn fly(&self, mut connection: MultiplexedConnection, mut calls: Vec<Call>) {
        // The keys of one script must share a slot on Cluster.
        let per_script = if self.is_cluster() { 1 } else { SCRIPT_CALLS };
        for script in [Script::Digest, Script::Source] {
            let now = Instant::now();
            calls.retain(|call| call.is_awaited(now));
            if calls.is_empty() {
                return;
            }
            let mut pipeline = redis::pipe();
            for calls in calls.chunks(per_script) {
                if calls[0].asking {
                    pipeline.cmd("ASKING");
                }
                pipeline.add_command(wire::command(script, calls.iter().flat_map(|call| &call.steps)));
            }
            let mut values = match connection.send_packed_commands(&pipeline, 0, pipeline.len()).await {
                Ok(values) => values.into_iter(),
                Err(error) => return self.trip(&error),
            };

            let mut sent = std::mem::take(&mut calls).into_iter();
            while let Some(first) = sent.as_slice().first() {
                let value = values.nth(first.asking.into()).unwrap_or(Value::Nil);
                let batch = sent.by_ref().take(per_script);
                match value.extract_error() {
                    Ok(value) => self.deliver(&value, batch),
                    Err(error) if error.code() == Some("NOSCRIPT") => calls.extend(batch),
                    Err(error) => batch.for_each(|call| self.fail(&error, call)),
                }
            }
        }
    }

    fn deliver(&self, value: &Value, calls: impl Iterator<Item = Call>) {
        let mut records = wire::records(value);
        for call in calls {
            let own: Records = records.by_ref().take(call.steps.len()).collect();
            if own.len() == call.steps.len() {
                let _ = call.reply.send(Reply::Done(own));
            } else {
                self.trip(&"the reply is not the script's");
            }
        }
    }

    fn fail(&self, error: &RedisError, call: Call) {
        let redirect = error.redirect_node().filter(|_| self.is_cluster());
        let redirect = redirect.and_then(|(node, slot)| {
            let (host, port) = node.rsplit_once(':')?;
            Some((self.address.peer(host, port.parse().ok()?), slot))
        });
        match redirect {
            Some((address, slot)) => {
                let asking = error.code() == Some("ASK");
                let _ = call.reply.send(Reply::Elsewhere { address, slot, asking, steps: call.steps });
            }
            None => self.trip(&self.explain(error)),
        }
    }
}

/// Lets the callers that are ready to run add their calls. The first one's wakes the node's task
/// ahead of them all, and would otherwise take a pipeline and a run of the script for itself.
async fn gather(queue: &mut mpsc::UnboundedReceiver<Call>, calls: &mut Vec<Call>) {
    let room = FLIGHT_CALLS - calls.len();
    if room > 0 {
        tokio::task::yield_now().await;
        calls.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
    }
}
