use std::time::Duration;

use weirgate::redis::{SharedLimiter, Source, Store};
use weirgate::{Algorithm, ManualClock, Quota};

use crate::servers::Server;
use crate::{connected, letters, patient};

const LEASABLE: [Algorithm; 4] =
    [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::SlidingLog];

fn leasing(store: &Store, quota: Quota) -> SharedLimiter {
    SharedLimiter::builder(store, "test", quota).lease(true).max_keys(10).build().unwrap()
}

/// What Redis counts as used, leased tokens included.
async fn used(limiter: &SharedLimiter) -> u64 {
    limiter.quota().capacity() - limiter.peek("k", 0).await.result().unwrap().remaining()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_key_seldom_asks_redis_and_gives_back_what_it_does_not_spend() {
    let server = Server::redis();
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    for algorithm in LEASABLE {
        let limiter = leasing(&store, Quota::per_day(1_000_000).with_algorithm(algorithm));
        let mut asked = 0;
        for spent in 1..=5_000 {
            let answer = limiter.check_n("k", 3).await;
            assert_eq!(answer.result().unwrap().remaining(), 1_000_000 - 3 * spent);
            asked += u32::from(answer.source() != Source::Lease);
        }
        assert!(asked < 100, "{algorithm}: {asked}");

        // Charges on top of the lease, which a sliding log must keep as they are.
        let other = SharedLimiter::builder(&store, "test", limiter.quota()).max_keys(10).build().unwrap();
        assert!(other.check_n("k", 7).await.is_allowed());
        store.drain().await;
        assert_eq!(used(&limiter).await, 15_007, "{algorithm}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_key_takes_only_its_cost() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let limiter = leasing(&store, Quota::per_day(1_000).with_algorithm(Algorithm::FixedWindow));
    for spent in 1..=20 {
        assert!(limiter.check("k").await.is_allowed());
        assert_eq!(used(&limiter).await, spent);
        clock.advance(Duration::from_millis(200));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_ends_with_its_window() {
    let (server, clock) = (Server::redis(), ManualClock::at(Duration::from_millis(990)));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let limiter = leasing(&store, Quota::per_second(1_000).with_algorithm(Algorithm::FixedWindow));
    for _ in 0..70 {
        assert!(limiter.check("k").await.is_allowed());
    }
    clock.set(Duration::from_secs(1));
    let mut admitted = 0;
    while limiter.check("k").await.is_allowed() {
        admitted += 1;
    }
    assert_eq!(admitted, 1_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn servers_with_leases_stay_within_the_stated_error() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let mut servers = Vec::new();
    for _ in 0..3 {
        let store = connected(patient(&server.url()).clock(clock.clone())).await;
        servers.push(leasing(&store, Quota::per_second(1_000)));
    }
    // Lulls that leave leases unspent while the bucket refills, and floods that spend both.
    let (mut rng, mut admitted) = (fastrand::Rng::with_seed(5), Vec::new());
    for _ in 0..40 {
        let before = admitted.len();
        for _ in 0..[60, 300, 2_000][rng.usize(..3)] {
            if servers[rng.usize(..3)].check("k").await.is_allowed() {
                admitted.push(clock.now().as_millis() as usize);
            }
        }
        assert!(admitted.len() > before);
        clock.advance(Duration::from_millis(rng.u64(50..600)));
    }
    for (first, &from) in admitted.iter().enumerate().step_by(10) {
        // A token a millisecond. Each server holds at most a tenth of the burst.
        let leased = if first == 0 { 0 } else { 3 * 100 };
        assert!(admitted[first..].iter().enumerate().all(|(more, &to)| more < 1_000 + (to - from) + leased));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leaky_bucket_takes_no_leases() {
    let server = Server::redis();
    let builder =
        SharedLimiter::builder(&patient(&server.url()).build().unwrap(), "test", Quota::per_second(5).queue(5));
    assert!(builder.lease(true).build().unwrap_err().to_string().contains("no leases"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_huge_leased_cost_goes_back_when_another_shard_refuses() {
    const COST: u64 = 3_000_000_000;
    let server = Server::redis();
    let url = server.url().replace("://", "+sharded://");
    let store = connected(patient(&url).clock(ManualClock::new())).await;
    let rules = "rule = [{ name = 'all', by = [], limit = '1000000000000/day', lease = true },
                         { name = 'u', by = ['user'], limit = '0/day' }]";
    let policy = crate::policy(&store, rules);
    let request = weirgate::policy::Request::new().cost(COST);
    assert_eq!(crate::verdicts(&policy, request, 1).await, "A");
    assert_eq!(crate::verdicts(&policy, request.user("m"), 1).await, "D");
    store.drain().await;
    let left = policy.check(&request).await.answer().unwrap().unwrap().remaining();
    assert_eq!(left, 1_000_000_000_000 - 2 * COST);
}

#[tokio::test]
async fn a_batch_goes_back_though_its_caller_has_gone() {
    let mut server = Server::redis();
    let store = connected(patient(&server.url()).clock(ManualClock::new())).await;
    let limiter = leasing(&store, Quota::per_day(1_000_000));
    let mut admitted = 100;
    assert_eq!(letters(&limiter, "k", 100).await, "A".repeat(100));

    server.process.signal("STOP");
    while tokio::time::timeout(Duration::from_millis(50), limiter.check("k")).await.is_ok() {
        admitted += 1;
    }
    server.process.signal("CONT");
    store.drain().await;
    // The dropped request's own cost stands, if its call was sent.
    let used = used(&limiter).await;
    assert!((admitted..=admitted + 1).contains(&used), "{used} used for {admitted}");
}
