//! Redis down, hung, full and failing over. With `--nocapture` the tests under load print what
//! they measure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use weirgate::policy::Request;
use weirgate::redis::{OnOutage, SharedLimiter, SharedPolicy, Source, Store};
use weirgate::{Algorithm, Quota, Reason};

use crate::servers::{Cluster, Sentinel, Server};
use crate::support::{eventually, free_port};
use crate::{connected, letters, limiter, patient};

#[tokio::test(flavor = "multi_thread")]
async fn each_setting_answers_while_redis_is_down() {
    for scheme in ["redis://HOST", "redis+cluster://HOST", "redis+sentinel://HOST/main"] {
        let url = scheme.replace("HOST", &format!("127.0.0.1:{}", free_port()));
        let with = |on_outage, share| {
            limiter(&patient(&url).on_outage(on_outage).outage_share(share).build().unwrap(), "4/day")
        };
        assert_eq!(letters(&with(OnOutage::Local, 1.0), "k", 5).await, "aaaad");
        assert_eq!(letters(&with(OnOutage::Local, 0.5), "k", 5).await, "aaddd");
        assert_eq!(letters(&with(OnOutage::Local, 0.01), "k", 5).await, "adddd");
        assert_eq!(letters(&with(OnOutage::Allow, 1.0), "k", 5).await, "aaaaa");

        let reason =
            async |limiter: SharedLimiter, cost| limiter.check_n("k", cost).await.result().unwrap_err().reason();
        assert_eq!(reason(with(OnOutage::Deny, 1.0), 1).await, Reason::Unavailable);
        assert_eq!(reason(with(OnOutage::Local, 0.5), 3).await, Reason::Unavailable);
        assert_eq!(reason(with(OnOutage::Allow, 1.0), 5).await, Reason::NeverFits);
        assert!(with(OnOutage::Local, 1.0).reset("k").await.unwrap_err().to_string().contains("refused"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_starts_while_redis_is_down_and_finds_it_later() {
    let mut server = Server::redis();
    server.process.kill();
    let store = patient(&server.url()).build().unwrap();
    let limiter = limiter(&store, "1/day");
    assert_eq!(letters(&limiter, "k", 2).await, "ad");
    server.restart();
    eventually("the store connects", || store.stats().up);
    assert_eq!(letters(&limiter, "k", 2).await, "AD");

    server.process.kill();
    eventually("the store notices without a check", || !store.stats().up);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_refuses_writes_is_an_outage_until_it_takes_them() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let demote = format!("REPLICAOF 127.0.0.1 {}", free_port());
    let faults = [("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"), (&demote, "REPLICAOF NO ONE")];
    for (algorithm, (fault, cure)) in [Algorithm::SlidingLog, Algorithm::TokenBucket].into_iter().zip(faults) {
        let limiter = SharedLimiter::new(&store, "test", Quota::per_day(2).with_algorithm(algorithm)).unwrap();
        assert_eq!(letters(&limiter, "k", 1).await, "A");
        server.run(fault);
        assert_eq!(letters(&limiter, "k", 3).await, "add", "the outage starts from the one unit used");
        assert!(store.connected(Duration::from_millis(300)).await.is_err(), "the breaker stays open");
        server.run(cure);
        eventually("the store recovers", || store.stats().up);
        assert_eq!(letters(&limiter, "k", 2).await, "AD");
    }
}

const SERVERS: usize = 4;
/// Both the rate a second and the burst.
const LIMIT: f64 = 400.0;

/// Four servers with a quarter share each, which offer one key several times its limit.
struct Load {
    stores: Vec<Store>,
    tasks: Vec<JoinHandle<Seen>>,
    stop: Arc<AtomicBool>,
    /// Admissions by Redis, for each server.
    shared: Arc<[AtomicU64; SERVERS]>,
    start: Instant,
}

#[derive(Default)]
struct Seen {
    admitted_locally: u64,
    /// When outage answers were asked for and given.
    outage: Vec<Instant>,
    slowest: Duration,
}

impl Load {
    async fn start(url: &str) -> Self {
        let mut stores = Vec::new();
        for _ in 0..SERVERS {
            stores.push(connected(Store::builder(url).outage_share(0.25)).await);
        }
        let mut load =
            Self { stores, tasks: Vec::new(), stop: Arc::default(), shared: Arc::default(), start: Instant::now() };
        for (index, store) in load.stores.iter().enumerate() {
            let limiter = limiter(store, "400/s");
            for _ in 0..4 {
                load.tasks.push(tokio::spawn(Self::offer(
                    limiter.clone(),
                    load.stop.clone(),
                    load.shared.clone(),
                    index,
                )));
            }
        }
        load.until_all_are_served();
        std::thread::sleep(Duration::from_millis(500));
        load
    }

    async fn offer(
        limiter: SharedLimiter,
        stop: Arc<AtomicBool>,
        shared: Arc<[AtomicU64; SERVERS]>,
        index: usize,
    ) -> Seen {
        let mut seen = Seen::default();
        while !stop.load(Relaxed) {
            let asked = Instant::now();
            let answer = limiter.check("k").await;
            seen.slowest = seen.slowest.max(asked.elapsed());
            if answer.source() == Source::Outage {
                seen.admitted_locally += u64::from(answer.is_allowed());
                seen.outage.extend([asked, Instant::now()]);
            } else {
                shared[index].fetch_add(answer.is_allowed().into(), Relaxed);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        seen
    }

    fn until_all_are_served(&self) {
        for count in self.shared.iter() {
            let before = count.load(Relaxed);
            eventually("Redis admits through every server", || count.load(Relaxed) > before + 4);
        }
    }

    fn until_all_are_cut_off(&self) {
        for store in &self.stores {
            let before = store.stats().outage_answers;
            eventually("every server answers by itself", || store.stats().outage_answers > before);
        }
    }

    /// Holds the totals against the bound in the manual. `forgotten` is whether Redis may have lost the key.
    async fn finish(self, event: &str, forgotten: bool) {
        self.until_all_are_served();
        tokio::time::sleep(Duration::from_millis(500)).await;
        self.stop.store(true, Relaxed);
        let mut all = Seen::default();
        for task in self.tasks {
            let seen = task.await.unwrap();
            all.admitted_locally += seen.admitted_locally;
            all.outage.extend(seen.outage);
            all.slowest = all.slowest.max(seen.slowest);
        }
        let outage = *all.outage.iter().max().unwrap() - *all.outage.iter().min().unwrap();
        let limit = LIMIT + LIMIT * self.start.elapsed().as_secs_f64();
        let shared = self.shared.iter().map(|count| count.load(Relaxed)).sum::<u64>() as f64;
        let local = all.admitted_locally as f64;
        let (lost, shares) = (if forgotten { LIMIT } else { 0.0 }, LIMIT + LIMIT * outage.as_secs_f64());
        println!(
            "{event}: outage {outage:.1?}, over the limit {:.0}, bound {:.0}, slowest answer {:.0?}",
            shared + local - limit,
            shares + lost,
            all.slowest,
        );
        assert!(shared <= limit + lost, "Redis admitted {shared} of {limit}");
        assert!(local <= shares, "the servers admitted {local} of {shares}");
        assert!(all.slowest < Duration::from_secs(5), "a check hung for {:?}", all.slowest);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_kill_and_a_restart() {
    let mut server = Server::redis();
    let load = Load::start(&server.url()).await;
    server.process.kill();
    load.until_all_are_cut_off();
    std::thread::sleep(Duration::from_secs(2));
    server.restart();
    load.finish("kill, and restart 2 s later", true).await;

    let load = Load::start(&server.url()).await;
    server.restart();
    load.finish("restart at once", true).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_sigstop() {
    let mut server = Server::redis();
    let load = Load::start(&server.url()).await;
    server.process.signal("STOP");
    load.until_all_are_cut_off();
    std::thread::sleep(Duration::from_secs(2));
    server.process.signal("CONT");
    load.finish("SIGSTOP for 2 s", false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_sentinel_failover() {
    let mut group = Sentinel::start();
    let load = Load::start(&group.url()).await;
    // Stopped and not killed: it goes on accepting connections, which is harder to get away from.
    group.master.process.signal("STOP");
    load.until_all_are_cut_off();
    load.finish("Sentinel failover", true).await;
    assert!(group.replica.query::<String>("INFO replication").contains("role:master"));
    assert!(group.replica.calls("evalsha") > 0);
    assert!(group.sentinel.process.output().contains("+promoted-slave"));
}

#[tokio::test(flavor = "multi_thread")]
async fn under_load_a_cluster_failover() {
    let mut cluster = Cluster::with_replicas();
    let lasting = limiter(&connected(patient(&cluster.url())).await, "1/day");
    assert_eq!(letters(&lasting, "k", 1).await, "A");
    let holder = cluster.holder();
    lasting.reset("k").await.unwrap();

    // The only node that the URL names is the one that dies.
    let load = Load::start(&format!("redis+cluster://127.0.0.1:{}", cluster.nodes[holder].port)).await;
    cluster.nodes[holder].process.kill();
    load.until_all_are_cut_off();
    load.finish("Cluster failover", true).await;
    assert!(cluster.nodes[holder + 3].query::<String>("INFO replication").contains("role:master"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fair_rule_stays_fair_while_redis_is_down() {
    let store = patient(&format!("redis://127.0.0.1:{}", free_port())).outage_share(0.5).build().unwrap();
    let config = "rule = [{ name = 'all', by = [], limit = '200/day', fair_by = ['user'] }]".parse().unwrap();
    let policy = SharedPolicy::new(&store, config).unwrap();
    let check = async |user: &str| policy.check(&Request::new().user(user)).await;
    for _ in 0..100 {
        assert!(check("loud").await.is_outage());
    }
    assert_eq!(check("loud").await.denied().map(|denied| denied.reason()), Some(Reason::OverShare));
    assert!(check("calm").await.is_allowed());
}
