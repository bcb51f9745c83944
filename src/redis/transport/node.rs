//! One Redis server: the queue of calls to it, and the task that connects, probes and sends.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use redis::{Pipeline, RedisError, RedisResult, Value};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, MissedTickBehavior, sleep};

use super::breaker::Breaker;
use super::call::{Call, Failure};
use super::connect::Connector;
use super::connection::Connection;
use super::deadline::within;
use super::pipeline::{Delivery, PIPELINE_CALLS, Pipelines, Queued, is_forbidden};
use super::topology;
use super::url::{Address, Layout};

/// An idle connection is probed this often, so that no request is the first to find it dead.
const HEARTBEAT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Fewer calls gain less from two pipelines than the second run of the script costs.
const WORTH_HALVING: usize = 8;

type Queue = mpsc::UnboundedReceiver<Queued>;

pub(super) struct Node {
    link: Arc<Link>,
    queue: mpsc::UnboundedSender<Queued>,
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
            breaker: Breaker::new(connector, address),
            probe_key,
            pending: 0.into(),
            given_up: Notify::new(),
        });
        let (queue, receiver) = mpsc::unbounded_channel();
        let task = runtime.spawn(link.clone().run(receiver)).abort_handle();
        Self { link, queue, task }
    }

    pub fn address(&self) -> &Address {
        &self.link.breaker.address
    }

    /// The slot of the key that it is probed with.
    pub fn probe_slot(&self) -> u16 {
        topology::slot(&self.link.probe_key)
    }

    pub fn is_up(&self) -> bool {
        self.link.breaker.is_up()
    }

    pub fn is_down(&self) -> bool {
        self.link.breaker.is_open()
    }

    /// Queues a call, unless the breaker is open or the queue is full.
    pub fn send(&self, call: Call, asking: bool) -> Result<oneshot::Receiver<Delivery>, Failure> {
        let Link { breaker, pending, .. } = &*self.link;
        if breaker.is_open() {
            return Err(Failure::Unavailable);
        }
        // Checks cannot fill the queue so far that a correction finds no room.
        let room = breaker.connector.max_pending.saturating_mul(if call.sheddable { 1 } else { 2 });
        if pending.fetch_add(1, Relaxed) >= room {
            pending.fetch_sub(1, Relaxed);
            breaker.connector.report_overload(&breaker.address);
            return Err(Failure::Overloaded);
        }
        let (caller, delivery) = oneshot::channel();
        self.queue.send(Queued { call, asking, since: Instant::now(), caller }).map_err(|_| Failure::Unavailable)?;
        Ok(delivery)
    }

    /// Waits for what becomes of a call. Once there is a connection, the node's task keeps the deadline.
    pub async fn receive(&self, delivery: oneshot::Receiver<Delivery>) -> Option<Delivery> {
        let (breaker, mut delivery) = (&self.link.breaker, pin!(delivery));
        if breaker.is_starting() {
            // Boxed, so that the calls of a running store do not carry a timer around.
            match Box::pin(within(breaker.connector.deadline, delivery.as_mut())).await {
                Some(delivery) => return delivery.ok(),
                None if breaker.give_up_starting() => {
                    self.link.given_up.notify_one();
                    return None;
                }
                None => {}
            }
        }
        delivery.await.ok()
    }
}

/// The part of a node that its task shares.
struct Link {
    breaker: Breaker,
    probe_key: Vec<u8>,
    /// The length of the queue. It guards no data, so Relaxed.
    pending: AtomicUsize,
    /// Wakes the task when a caller has opened the breaker, so that it fails the queued calls.
    given_up: Notify,
}

impl Link {
    /// Connects, serves, and connects again after any error: a server that has become a replica
    /// keeps its connections open, while its name may already point to the new master.
    async fn run(self: Arc<Self>, mut queue: Queue) {
        let Breaker { connector, address, .. } = &self.breaker;
        let mut pause = FIRST_PAUSE;
        loop {
            let cause = match self.failing_calls(&mut queue, connector.connect(address, &connector.target.login)).await
            {
                Ok(connection) => self.attend(connection, &mut queue, &mut pause).await,
                Err(error) => connector.explain(&error),
            };
            self.breaker.open(&cause);
            self.failing_calls(&mut queue, sleep(pause)).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Runs `work`, and meanwhile fails the queued calls if the breaker is open.
    async fn failing_calls<T>(&self, queue: &mut Queue, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                output = &mut work => return output,
                Some(_) = queue.recv(), if self.breaker.is_open() => drop(self.pending.fetch_sub(1, Relaxed)),
                () = self.given_up.notified() => {}
            }
        }
    }

    /// Serves whenever the connection answers a probe in time. Returns the cause once it is of no more use.
    async fn attend(&self, mut connection: Connection, queue: &mut Queue, pause: &mut Duration) -> String {
        let (breaker, connector) = (&self.breaker, &self.breaker.connector);
        // A proxy in front of shards may hang up on INFO. It goes first, since a server that wants a password hangs up
        // on the script.
        let (mut probe, mut asks_memory) = (redis::pipe(), !matches!(connector.target.layout, Layout::Sharded));
        if asks_memory {
            probe.cmd("INFO").arg("memory");
        }
        probe = self.probe(probe, true);
        loop {
            let (mut replies, timely) = self
                .failing_calls(queue, async {
                    let mut replies = pin!(connection.exchange(&probe));
                    match within(connector.deadline, replies.as_mut()).await {
                        Some(replies) => (replies, true),
                        None => (connector.patiently(replies).await, false),
                    }
                })
                .await;
            if let (true, Ok(replies)) = (std::mem::take(&mut asks_memory), &mut replies) {
                connector.report_eviction(&breaker.address, &replies.remove(0));
            }
            if let Err(cause) = replies.map_err(|error| error.to_string()).and_then(|replies| self.judge(replies)) {
                return cause;
            }
            probe = self.probe(redis::pipe(), false);
            if !timely && breaker.is_open() {
                breaker.report(&breaker.too_slow());
                self.failing_calls(queue, sleep(FIRST_PAUSE)).await;
                continue;
            }
            breaker.close();
            *pause = FIRST_PAUSE;
            if let Err(error) = self.serve(Pipelines::new(breaker, &mut connection), queue, &probe).await {
                return error.to_string();
            }
        }
    }

    /// Adds the commands that show whether checks can be decided. The `first` on a connection also
    /// leaves the script in the server's cache.
    fn probe(&self, mut probe: Pipeline, first: bool) -> Pipeline {
        let Connector { target, script, .. } = &*self.breaker.connector;
        if let Layout::Sentinel { .. } = target.layout {
            probe.cmd("ROLE");
        }
        let mut keys = vec![self.probe_key.clone()];
        if !target.layout.is_sharded() {
            // A key in another slot, which a server that is sharded after all refuses.
            keys.push([&self.probe_key, &b"+"[..]].concat());
        }
        probe.cmd("EVAL").arg(script.probe).arg(keys.len()).arg(keys);
        if first {
            probe.cmd("EVAL").arg(script.source).arg(1).arg(&self.probe_key[..]).arg("");
        }
        probe
    }

    /// The fault that the replies to a probe show, if any.
    fn judge(&self, replies: Vec<Value>) -> Result<(), String> {
        let connector = &self.breaker.connector;
        let mut replies = replies.into_iter().map(Value::extract_error);
        if let Layout::Sentinel { .. } = connector.target.layout {
            match replies.next() {
                Some(Ok(Value::Array(role))) if role.first() != Some(&Value::BulkString(b"master".into())) => {
                    return Err("Sentinel names it as the master, but its ROLE is another".to_owned());
                }
                // For a user who may not ask, the probe's write still finds a read-only replica.
                Some(Err(error)) if !is_forbidden(&error) => return Err(error.to_string()),
                _ => {}
            }
        }
        // A probe whose slot has moved says nothing against this server.
        let moved =
            |error: &RedisError| matches!(connector.target.layout, Layout::Cluster) && error.redirect_node().is_some();
        replies
            .filter_map(Result::err)
            .find(|error| !moved(error))
            .map_or(Ok(()), |error| Err(connector.explain(&error)))
    }

    /// Sends the queued calls until the breaker opens or the connection fails.
    async fn serve(&self, mut pipelines: Pipelines<'_>, queue: &mut Queue, probe: &Pipeline) -> RedisResult<()> {
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut calls = Vec::new();
        let (mut idle, mut crowded, mut halved) = (true, false, false);
        poll_fn(|context| {
            loop {
                while let Poll::Ready(replies) = pipelines.poll(context) {
                    // The breaker opens before the calls in flight fail, so that their callers send no more.
                    let replies = replies.inspect_err(|error| self.breaker.open(error))?;
                    self.judge(replies).unwrap_or_else(|cause| self.breaker.open(&cause));
                }
                if self.breaker.is_open() {
                    calls.clear();
                    while let Poll::Ready(Some(_)) = queue.poll_recv(context) {
                        self.pending.fetch_sub(1, Relaxed);
                    }
                    // An error in one pipeline is no reason to lose the replies of the others.
                    return if pipelines.is_idle() { Poll::Ready(Ok(())) } else { Poll::Pending };
                }
                if heartbeat.poll_tick(context).is_ready() {
                    // It also ends the warning of a late reply, once replies are timely again.
                    if !pipelines.is_stalled() {
                        self.breaker.close();
                    }
                    if std::mem::replace(&mut idle, true) && pipelines.is_idle() {
                        pipelines.probe(probe);
                    }
                    continue;
                }
                if std::mem::take(&mut halved) {
                    // The first half is on its way. Others may yet join the second.
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                if !pipelines.has_room() {
                    return Poll::Pending;
                }
                let (gathered, room) = (!calls.is_empty(), PIPELINE_CALLS - calls.len());
                if let Poll::Ready(count) = queue.poll_recv_many(context, &mut calls, room) {
                    self.pending.fetch_sub(count, Relaxed);
                }
                if calls.is_empty() {
                    return Poll::Pending;
                }
                if !gathered && calls.len() < PIPELINE_CALLS && (crowded || !pipelines.is_idle()) {
                    // Lets the callers that are ready to run add their calls. The first one's wakes
                    // this task ahead of them all, and would otherwise take a pipeline for itself.
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                (idle, crowded) = (false, calls.len() > 1);
                self.shed_overdue(&mut calls);
                // Callers that all share one pipeline wait while Redis works, and Redis waits while they
                // do. In two halves they take turns.
                halved = pipelines.is_idle() && calls.len() >= WORTH_HALVING;
                let later = if halved { calls.split_off(calls.len() / 2) } else { Vec::new() };
                pipelines.send(std::mem::replace(&mut calls, later));
            }
        })
        .await
    }

    /// Fails the calls that have waited too long for their turn.
    fn shed_overdue(&self, calls: &mut Vec<Queued>) {
        let Breaker { connector, address, .. } = &self.breaker;
        let (now, patience) = (Instant::now(), connector.patience());
        for queued in calls.extract_if(.., |queued| queued.call.sheddable && now - queued.since > patience) {
            connector.report_overload(address);
            let _ = queued.caller.send(Delivery::Shed);
        }
    }
}
