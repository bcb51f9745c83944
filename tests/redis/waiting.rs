//! Waiting for a shared limit.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;
use weirgate::redis::{SharedLimiter, Source};
use weirgate::{ManualClock, Quota, Reason};

use crate::servers::Server;
use crate::support::{PATIENCE, eventually};
use crate::{connected, limiter, patient};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(flavor = "multi_thread")]
async fn waiters_on_two_servers_keep_the_rate_and_do_not_crowd_redis() {
    let server = Server::redis();
    let stores = [connected(patient(&server.url())).await, connected(patient(&server.url())).await];
    for limit in ["100/s burst 1", "100/s queue 3"] {
        let (start, limiters) = (Instant::now(), stores.each_ref().map(|store| limiter(store, limit)));
        let wait = |limiter: SharedLimiter| async move { limiter.wait("k", 1, PATIENCE).await };
        let waiters: JoinSet<_> = limiters.iter().cycle().take(60).cloned().map(wait).collect();
        assert!(waiters.join_all().await.iter().all(|answer| answer.is_allowed() && answer.source() == Source::Redis));
        assert!(start.elapsed() >= Duration::from_millis(589), "{limit}: {:?}", start.elapsed());
    }
    // If all asked for each token, it would be about 30 calls for each of the 120.
    let calls: u64 = stores.iter().map(|store| store.stats().redis_checks).sum();
    assert!(calls < 120 * 8, "{calls}");
}

#[tokio::test(flavor = "multi_thread")]
async fn waiters_go_in_order_and_one_that_leaves_wastes_no_turn() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let limiter = limiter(&connected(patient(&server.url()).clock(clock.clone())).await, "1/s");
    assert!(limiter.check("k").await.is_allowed());
    let (served, mut waiters) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
    for number in 0..4 {
        let (limiter, served) = (limiter.clone(), served.clone());
        let mut waiter = Box::pin(async move {
            assert!(limiter.wait("k", 1, 100 * SECOND).await.is_allowed());
            served.lock().unwrap().push(number);
        });
        // It joins the queue here, and so in this order.
        assert!(tokio::time::timeout(Duration::from_millis(5), &mut waiter).await.is_err());
        waiters.push(tokio::spawn(waiter));
    }
    waiters[1].abort();
    let turn = |expected: &[u32]| {
        eventually("the next waiter is served", || {
            // A denial that is still on its way counts its wait from when it arrives.
            clock.advance(Duration::from_millis(50));
            served.lock().unwrap().len() >= expected.len()
        });
        assert_eq!(served.lock().unwrap()[..expected.len()], *expected);
    };
    turn(&[0, 2]);

    // A charge holds up the one that is already waiting.
    limiter.charge("k", 3).await.unwrap();
    let charged = clock.now();
    turn(&[0, 2, 3]);
    assert!(clock.now() >= charged + 3 * SECOND);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_that_cannot_end_in_time_is_denied_and_charges_nothing() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let denial = async |limiter: &SharedLimiter, cost| limiter.wait("k", cost, SECOND).await.result().unwrap_err();

    let slow = limiter(&store, "1/min burst 2");
    assert_eq!(denial(&slow, 3).await.reason(), Reason::NeverFits);
    assert!(slow.wait("k", 2, Duration::ZERO).await.is_allowed());
    assert_eq!(denial(&slow, 1).await.retry_after(), Some(60 * SECOND));

    let queue = limiter(&store, "1/min queue 5");
    assert!(queue.wait("k", 1, SECOND).await.is_allowed());
    assert_eq!(denial(&queue, 1).await.reason(), Reason::TooFast);
    assert_eq!(queue.peek("k", 0).await.result().unwrap().remaining(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_takes_more_than_the_burst_and_waits_for_a_place() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let (bytes, start) = (limiter(&store, "10000/s burst 1000"), Instant::now());
    assert!(bytes.wait("k", 4_500, PATIENCE).await.is_allowed());
    assert!(start.elapsed() >= Duration::from_millis(349), "{:?}", start.elapsed());

    let places = SharedLimiter::new(&store, "places", Quota::concurrent(1, 3_600 * SECOND)).unwrap();
    let (_, receipt) = places.check_with_receipt("k", 1).await;
    let leave = async {
        sleep(Duration::from_millis(50)).await;
        places.settle("k", receipt, 0).await.unwrap();
    };
    assert!(tokio::join!(places.wait("k", 1, PATIENCE), leave).0.is_allowed());
}
