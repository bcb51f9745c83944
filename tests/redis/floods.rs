//! A client that has used up its limit gains nothing from a crowd, a late reply or a pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;
use weirgate::policy::Request;
use weirgate::redis::{Answer, OnOutage, SharedLimiter, Source, Store};
use weirgate::{Algorithm, ManualClock, Quota, Reason};

use crate::proxy::Proxy;
use crate::servers::Server;
use crate::support::{PATIENCE, eventually};
use crate::{connected, letter, letters, limiter, patient, policy, verdicts};

const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

async fn with_deadline(url: &str, deadline: u64) -> Store {
    connected(Store::builder(url).deadline(millis(deadline))).await
}

/// One check each for `size` new keys, all at once.
fn crowd(limiter: &SharedLimiter, size: usize) -> JoinSet<Answer> {
    let check = |limiter: SharedLimiter| async move { limiter.check(fastrand::u64(..).to_be_bytes()).await };
    (0..size).map(|_| check(limiter.clone())).collect()
}

#[tokio::test]
async fn waiting_for_a_turn_or_for_a_busy_runtime_is_no_outage() {
    let server = Server::redis();
    let proxy = Proxy::to(&server);
    let store = with_deadline(&proxy.url, 500).await;
    let limiter = limiter(&store, "5/hour");
    // At 512 calls a round trip, the last of the crowd waits for longer than the deadline.
    proxy.delay(|| millis(100));
    crowd(&limiter, 2_600).join_all().await;
    // On a slow machine some may be shed, which is not Redis's fault either.
    let stats = store.stats();
    assert_eq!((stats.up, stats.outage_answers), (true, stats.overload_answers));
    assert_eq!(stats.redis_checks + stats.overload_answers, 2_600);

    // The only thread is blocked for three deadlines while the reply is on its way.
    let block = async {
        sleep(millis(20)).await;
        std::thread::sleep(millis(1_500));
    };
    assert_eq!(tokio::join!(letters(&limiter, "k", 1), block).0, "A");
}

#[tokio::test]
async fn past_the_bound_checks_are_answered_at_once_and_counted_as_overload() {
    let mut server = Server::redis();
    for (index, on_outage) in [OnOutage::Local, OnOutage::Deny].into_iter().enumerate() {
        let (clock, builder) = (ManualClock::new(), patient(&server.url()).prefix(&index.to_string()));
        let store = connected(builder.on_outage(on_outage).max_pending(100).clock(clock.clone())).await;
        let limiter = SharedLimiter::new(&store, "test", Quota::per_hour(5)).unwrap();
        assert_eq!(letters(&limiter, "drained", 6).await, "AAAAAD");
        clock.advance(Duration::from_secs(2));

        server.process.signal("STOP");
        let mut waiting = JoinSet::new();
        // Four pipelines are on their way, and then the queue fills.
        for size in [1, 1, 1, 1, 150] {
            let crowd = crowd(&limiter, size);
            waiting.spawn(crowd.join_all());
            // Unlike a sleep, this lets every task run however busy the machine is.
            for _ in 0..50 {
                tokio::task::yield_now().await;
            }
        }
        let refused = limiter.check("drained").await;
        let reason = [Reason::TooFast, Reason::Unavailable][index];
        assert_eq!((letter(refused), refused.result().unwrap_err().reason()), ('d', reason));
        let (refund, ()) = tokio::join!(limiter.refund("drained", 1), async { server.process.signal("CONT") });
        refund.expect("checks leave room for a correction");

        let answers = waiting.join_all().await.concat();
        let shed = answers.iter().filter(|answer| answer.source() == Source::Outage).count() as u64;
        assert!((50..=54).contains(&shed), "{shed}");
        let stats = store.stats();
        assert_eq!((stats.up, stats.outage_answers, stats.overload_answers), (true, shed + 1, shed + 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_far_redis_within_its_deadline_is_no_outage() {
    let server = Server::redis();
    let proxy = Proxy::to(&server);
    let store = with_deadline(&proxy.url, 1_000).await;
    let limiter = limiter(&store, "100/hour");
    proxy.delay(|| millis(600));
    let mut checks = Vec::new();
    for _ in 0..5 {
        checks.push(crowd(&limiter, 1));
        sleep(millis(15)).await;
    }
    for check in checks {
        assert_eq!(letter(check.join_all().await[0]), 'A');
    }

    let before = proxy.sent();
    eventually("the idle connection is probed", || proxy.sent() > before);
    assert!(proxy.sent() - before < 500, "the probe is short");
    assert_eq!(letters(&limiter, "k", 1).await, "A");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_late_reply_fails_its_own_call_and_leaves_the_breaker_closed() {
    let server = Server::redis();
    let proxy = Proxy::to(&server);
    let store = with_deadline(&proxy.url, 1_000).await;
    let limiter = limiter(&store, "5/hour");
    assert_eq!(letters(&limiter, "k", 5).await, "AAAAA");
    proxy.delay_next(millis(1_400));
    let behind = async {
        sleep(millis(200)).await;
        letters(&limiter, "other", 1).await
    };
    let late = async { (letters(&limiter, "k", 1).await, store.stats().up, letters(&limiter, "k", 1).await) };
    let ((late, up, next), behind) = tokio::join!(late, behind);
    assert_eq!((&*late, up, &*next, &*behind), ("d", true, "D", "A"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_is_always_late_opens_the_breaker() {
    let server = Server::redis();
    let proxy = Proxy::to(&server);
    let store = with_deadline(&proxy.url, 200).await;
    proxy.delay(|| millis(330));
    // It takes five checks, or more on a machine so busy that some replies do not count as late.
    let (limiter, start) = (limiter(&store, "1000/hour"), Instant::now());
    while store.stats().up {
        assert!(limiter.check("k").await.is_allowed() && start.elapsed() < PATIENCE);
    }
    proxy.delay(|| Duration::ZERO);
    eventually("the store recovers", || store.stats().up);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_starts_from_what_this_server_has_seen() {
    let (mut server, clock) = (Server::redis(), ManualClock::new());
    let store = async |share| connected(patient(&server.url()).outage_share(share).clock(clock.clone())).await;
    let (here, half, elsewhere) = (store(1.0).await, store(0.5).await, store(1.0).await);
    let mut limiters = Vec::new();
    for &algorithm in Algorithm::ALL {
        let quota = Quota::per_hour(10).with_algorithm(algorithm);
        let quota = if algorithm == Algorithm::LeakyBucket { quota.queue(9) } else { quota };
        let [here, half, elsewhere] = [&here, &half, &elsewhere]
            .map(|store| SharedLimiter::builder(store, "test", quota).max_keys(100).build().unwrap());
        for key in ["drained", "reset"] {
            assert!(elsewhere.check_n(key, 10).await.is_allowed());
            assert_eq!(letters(&here, key, 1).await + &letters(&half, key, 1).await, "DD");
        }
        assert!(elsewhere.check_n("begun", 4).await.is_allowed());
        assert_eq!(letters(&half, "begun", 2).await + &letters(&here, "begun", 1).await, "AAA");
        elsewhere.reset("reset").await.unwrap();
        limiters.push((here, half));
    }
    let shared = policy(&here, "rule = [{ name = 'u', by = ['user'], limit = '5/hour' }]");
    assert_eq!(verdicts(&shared, Request::new().user("m"), 4).await, "AAAA");
    clock.advance(Duration::from_secs(2));
    for (here, _) in &limiters {
        assert_eq!(letters(here, "reset", 8).await, "AAAAAAAA");
    }

    server.process.kill();
    for (here, half) in &limiters {
        assert_eq!(letters(here, "drained", 1).await + &letters(half, "drained", 1).await, "dd");
        assert_eq!(letters(here, "begun", 4).await + &letters(half, "begun", 3).await, "aaadaad");
        assert_eq!(letters(here, "reset", 3).await, "aad");
    }
    assert_eq!(verdicts(&shared, Request::new().user("m"), 2).await, "ad");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_that_flaps_hands_out_the_share_only_once() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let limiter = limiter(&store, "5/hour");
    let mut seen = String::new();
    for _ in 0..3 {
        server.run("CONFIG SET maxmemory 1");
        seen += &letters(&limiter, "k", 6).await;
        server.run("CONFIG SET maxmemory 0");
        eventually("the store recovers", || store.stats().up);
        seen += &letters(&limiter, "k", 1).await;
    }
    assert_eq!(seen, "aaaaadAddddddAddddddA");
}

/// Run it with `--ignored --nocapture` on an idle machine: a busy one makes far more replies late.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement"]
async fn late_replies_stay_within_a_tenth_of_the_limit() {
    let (server, stop, mut callers) = (Server::redis(), Arc::new(AtomicBool::new(false)), JoinSet::new());
    let mut stores = Vec::new();
    for seed in 0..3 {
        let (proxy, mut rng) = (Proxy::to(&server), fastrand::Rng::with_seed(seed));
        stores.push(connected(Store::builder(&proxy.url)).await);
        proxy.delay(move || millis(if rng.u8(..100) == 0 { 80 } else { 0 }));
    }
    let start = Instant::now();
    for store in &stores {
        let limiter = limiter(store, "5/s");
        for key in 0..200_u32 {
            let (limiter, stop) = (limiter.clone(), stop.clone());
            callers.spawn(async move {
                let mut admitted = 0;
                while !stop.load(Relaxed) {
                    admitted += u32::from(limiter.check(key.to_be_bytes()).await.is_allowed());
                    sleep(millis(fastrand::u64(..100))).await;
                }
                admitted
            });
        }
    }
    sleep(Duration::from_secs(15)).await;
    stop.store(true, Relaxed);
    let limit = 200.0 * (5.0 + 5.0 * start.elapsed().as_secs_f64());
    let ratio = f64::from(callers.join_all().await.iter().sum::<u32>()) / limit;
    println!("{ratio:.3} times the limit: {:?}", stores.iter().map(Store::stats).collect::<Vec<_>>());
    assert!((0.9..1.1).contains(&ratio));
}
