//! Takes a call to the server that holds its keys.
//!
//! The redis crate's own cluster client is not used: it sends a call again after an I/O error,
//! which can charge twice, and it has no breaker for each shard.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::connect::Connector;
use super::node::{Node, Reply};
use super::topology::{self, Shard, TopologyPoller};
use super::url::{Address, Layout};
use crate::redis::script::wire::{Records, Steps};

/// How often the layout is asked for while something is wrong with it.
const URGENT_SURVEY: Duration = Duration::from_millis(200);
/// And while nothing is. A master that has been replaced behind a partition still answers.
const ROUTINE_SURVEY: Duration = Duration::from_secs(2);
/// A MOVED, then an ASK, then one to spare.
const REDIRECTS: usize = 3;

pub(in crate::redis) struct Router {
    pub connector: Arc<Connector>,
    pub runtime: Handle,
    /// Sorted by slot.
    routes: ArcSwap<Vec<(RangeInclusive<u16>, Arc<Node>)>>,
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    /// Whether the first survey has ended, well or not.
    surveyed: watch::Sender<bool>,
    /// A server has said that `routes` is out of date. Only a hint, so Relaxed.
    stale: AtomicBool,
}

/// A call on its way. Dropping it before it has been sent withdraws it.
pub(in crate::redis) struct Pending(Option<(Arc<Node>, oneshot::Receiver<Reply>)>);

impl Router {
    pub fn start(connector: Connector, runtime: Handle) -> Arc<Self> {
        let router = Arc::new(Self {
            connector: Arc::new(connector),
            runtime,
            routes: ArcSwap::default(),
            nodes: Mutex::default(),
            surveyed: watch::Sender::new(false),
            stale: AtomicBool::new(false),
        });
        let target = &router.connector.target;
        if let Layout::Single = target.layout {
            router.adopt(topology::whole(target.seeds[0].clone()));
            router.surveyed.send_replace(true);
        } else {
            router.runtime.spawn(Self::follow(Arc::downgrade(&router), router.connector.clone()));
        }
        router
    }

    /// Keeps the routes current for as long as the router lives.
    async fn follow(router: Weak<Self>, connector: Arc<Connector>) {
        let mut poller = TopologyPoller::new(&connector);
        let mut due = Instant::now();
        while let Some(router) = router.upgrade() {
            let troubled = !router.is_up() && *router.surveyed.borrow();
            if troubled {
                poller.move_on();
            }
            if router.stale.swap(false, Relaxed) || troubled || Instant::now() >= due {
                if let Some(shards) = poller.survey(&connector).await {
                    router.adopt(shards);
                }
                router.surveyed.send_replace(true);
                due = Instant::now() + ROUTINE_SURVEY;
            }
            drop(router);
            sleep(URGENT_SURVEY).await;
        }
    }

    fn adopt(&self, mut shards: Vec<Shard>) {
        shards.sort_by_key(|(slots, _)| *slots.start());
        let route = |(slots, address): Shard| (slots.clone(), self.node(address, slots));
        let routes: Vec<_> = shards.into_iter().map(route).collect();
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|address, _| routes.iter().any(|(_, node)| node.address() == address));
        self.routes.store(Arc::new(routes));
    }

    /// The node at `address`, which holds `slots`; started if it is new.
    fn node(&self, address: Address, slots: RangeInclusive<u16>) -> Arc<Node> {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        let node = nodes.entry(address).or_insert_with_key(|address| {
            let probe_key = (0..u32::MAX)
                .map(|n| format!("{}probe:{n}", self.connector.stem).into_bytes())
                .find(|key| slots.contains(&topology::slot(key)))
                .unwrap_or_default();
            Arc::new(Node::spawn(&self.runtime, self.connector.clone(), address.clone(), probe_key))
        });
        node.clone()
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.connector.target.layout, Layout::Cluster)
    }

    /// Whether every shard answers.
    pub fn is_up(&self) -> bool {
        let routes = self.routes.load();
        !routes.is_empty() && routes.iter().all(|(_, node)| node.is_up())
    }

    /// The deadline of a call made now. If the layout is not known yet, waits for it until then.
    pub async fn prepare(&self) -> Instant {
        let deadline = Instant::now() + self.connector.deadline;
        if self.routes.load().is_empty() {
            let mut surveyed = self.surveyed.subscribe();
            if timeout_at(deadline, surveyed.wait_for(|&done| done)).await.is_err() {
                // Later calls need not wait as well.
                self.surveyed.send_replace(true);
            }
        }
        deadline
    }

    /// Queues one all-or-nothing group of steps. On Cluster they must all have the same key.
    pub fn send(&self, mut steps: Steps, deadline: Instant) -> Pending {
        let Some(last) = steps.last_mut() else { return Pending(None) };
        last.end_group();
        let slot = if self.is_cluster() { topology::slot(last.key()) } else { 0 };
        let routes = self.routes.load();
        let route = routes.get(routes.partition_point(|(slots, _)| *slots.end() < slot));
        Pending(route.and_then(|(_, node)| Some((node.clone(), node.send(steps, false, deadline)?))))
    }

    /// One record for each step, or `None` in an outage.
    pub async fn receive(&self, pending: Pending, deadline: Instant) -> Option<Records> {
        let (mut node, mut reply) = pending.0?;
        for _ in 0..=REDIRECTS {
            match node.receive(reply, deadline).await? {
                Reply::Done(records) => return Some(records),
                Reply::Elsewhere { address, slot, asking, steps } => {
                    self.stale.fetch_or(!asking, Relaxed);
                    // Another shard may have used up the time, which must not open this one's breaker.
                    if Instant::now() >= deadline {
                        return None;
                    }
                    let slot = slot % topology::SLOTS;
                    node = self.node(address, slot..=slot);
                    reply = node.send(steps, asking, deadline)?;
                }
            }
        }
        None
    }

    pub async fn call(&self, steps: Steps) -> Option<Records> {
        let deadline = self.prepare().await;
        self.receive(self.send(steps, deadline), deadline).await
    }
}

#[cfg(test)]
mod tests {
    use super::{super::url::Target, *};

    #[tokio::test]
    async fn a_redirect_after_the_deadline_opens_no_breaker() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let target = Target::parse(&format!("redis://{}", silent.local_addr().unwrap())).unwrap();
        let address = target.seeds[0].clone();
        let connector = Connector::new(target, "test:".to_owned(), Duration::from_secs(30)).unwrap();
        let router = Router::start(connector, Handle::current());
        let node = router.node(address.clone(), 0..=0);

        let (sender, reply) = oneshot::channel();
        assert!(sender.send(Reply::Elsewhere { address, slot: 0, asking: false, steps: Steps::new() }).is_ok());
        assert!(router.receive(Pending(Some((node.clone(), reply))), Instant::now()).await.is_none());
        assert!(!node.is_down());
    }
}
