//! Takes a call to the server that holds its keys.
//!
//! The redis crate's own cluster client is not used: it sends a call again after an I/O error,
//! which can charge twice, and it has no breaker for each shard.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};

use super::call::{Call, Failure, Reply};
use super::connect::Connector;
use super::deadline::within;
use super::node::Node;
use super::pipeline::Delivery;
use super::topology::{self, Shard, TopologyPoller};
use super::url::{Address, Layout};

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
pub(in crate::redis) struct Pending(Result<(Arc<Node>, oneshot::Receiver<Delivery>), Failure>);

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
        if let Layout::Single | Layout::Sharded = target.layout {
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
        if let Some(slot) = first_gap(shards.iter().map(|(slots, _)| slots)) {
            self.connector.report(&"the cluster", &format_args!("slot {slot} is assigned to no shard"));
        }
        // A node that no longer holds the slot of its probe cannot be probed, so it is started anew.
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner).retain(|address, node| {
            shards.iter().any(|(slots, master)| master == address && slots.contains(&node.probe_slot()))
        });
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

    /// Whether keys may lie on different shards, so that each needs a call of its own.
    pub fn is_sharded(&self) -> bool {
        self.connector.target.layout.is_sharded()
    }

    /// For each shard that is known, a key there that is `start` and a hash tag.
    pub fn a_key_on_each_shard(&self, start: &[u8]) -> Vec<Vec<u8>> {
        let mut routes = Vec::clone(&self.routes.load());
        routes.sort_by_key(|(_, node)| Arc::as_ptr(node));
        routes.dedup_by_key(|(_, node)| Arc::as_ptr(node));
        let keys = || (0..u32::MAX).map(|n| [start, format!("{{{n}}}").as_bytes()].concat());
        routes.iter().filter_map(|(slots, _)| keys().find(|key| slots.contains(&topology::slot(key)))).collect()
    }

    /// Whether every slot has a shard, and every shard answers.
    pub fn is_up(&self) -> bool {
        let routes = self.routes.load();
        first_gap(routes.iter().map(|(slots, _)| slots)).is_none() && routes.iter().all(|(_, node)| node.is_up())
    }

    /// Waits for the layout, for one deadline at most, if it has never been asked for.
    pub async fn ready(&self) {
        if self.routes.load().is_empty() {
            let mut surveyed = self.surveyed.subscribe();
            let survey = async { drop(surveyed.wait_for(|&done| done).await) };
            if Box::pin(within(self.connector.deadline, pin!(survey))).await.is_none() {
                // Later calls need not wait as well.
                self.surveyed.send_replace(true);
            }
        }
    }

    fn node_of(&self, key: Option<&[u8]>) -> Option<Arc<Node>> {
        let slot = match (&self.connector.target.layout, key) {
            (Layout::Cluster, Some(key)) => topology::slot(key),
            _ => 0,
        };
        let routes = self.routes.load();
        let (slots, node) = routes.get(routes.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then(|| node.clone())
    }

    /// The address of the server that holds `key`, unless that is down.
    pub(super) fn holder(&self, key: &[u8]) -> Option<Address> {
        self.node_of(Some(key)).filter(|node| !node.is_down()).map(|node| node.address().clone())
    }

    /// Queues a call for the server that holds its keys.
    pub fn send(&self, call: Call) -> Pending {
        let node = self.node_of(call.keys.first().map(Vec::as_slice)).ok_or(Failure::Unavailable);
        Pending(node.and_then(|node| node.send(call, false).map(|delivery| (node, delivery))))
    }

    /// Waits for the reply to a call, and follows redirects. Each of them has a deadline of its own.
    pub async fn receive(&self, pending: Pending) -> Result<Reply, Failure> {
        let (mut node, mut delivery) = pending.0?;
        let mut redirects = 0..REDIRECTS;
        loop {
            match node.receive(delivery).await.ok_or(Failure::Unavailable)? {
                Delivery::Done(reply) => return Ok(reply),
                Delivery::Shed => return Err(Failure::Overloaded),
                Delivery::Elsewhere { address, slot, asking, call } => {
                    self.stale.fetch_or(!asking, Relaxed);
                    redirects.next().ok_or(Failure::Unavailable)?;
                    let slot = slot % topology::SLOTS;
                    node = self.node(address, slot..=slot);
                    delivery = node.send(call, asking)?;
                }
            }
        }
    }
}

/// The first slot that is in none of `runs`, which are sorted.
fn first_gap<'a>(mut runs: impl Iterator<Item = &'a RangeInclusive<u16>>) -> Option<u16> {
    match runs.try_fold(0, |next, run| if *run.start() > next { Err(next) } else { Ok(next.max(run.end() + 1)) }) {
        Ok(topology::SLOTS) => None,
        Ok(slot) | Err(slot) => Some(slot),
    }
}
