//! Inputs on which other Redis limiters have failed.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use weirgate::policy::Request;
use weirgate::redis::{SharedLimiter, Source, Store};
use weirgate::{Algorithm, Quota};

use crate::servers::{Cluster, REDIS, Server, VALKEY};
use crate::support::{PATIENCE, eventually};
use crate::{connected, letter, letters, limiter, patient, policy, verdicts};

/// Tests start in the order of their names, so this one waits while the others run.
#[tokio::test(flavor = "multi_thread")]
async fn a_drained_key_is_still_denied_after_more_than_a_minute() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let limiter = limiter(&store, "1/hour");
    assert_eq!(letters(&limiter, "k", 2).await, "AD");
    tokio::time::sleep(Duration::from_secs(62)).await;
    let answer = limiter.check("k").await;
    assert_eq!((answer.is_allowed(), answer.source()), (false, Source::Redis));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flushed_script_costs_no_error_and_no_second_charge() {
    for program in [REDIS, VALKEY] {
        let server = Server::start(program, "");
        let store = connected(patient(&server.url())).await;
        let small = limiter(&store, "2/min");
        assert_eq!(letters(&small, "k", 1).await, "A");
        server.run("SCRIPT FLUSH");
        assert_eq!(letters(&small, "k", 2).await, "AD");

        let large = limiter(&store, "1000/year");
        server.run("SCRIPT FLUSH");
        let check = |large: SharedLimiter| tokio::spawn(async move { letter(large.check("many").await) });
        for task in (0..300).map(|_| check(large.clone())).collect::<Vec<_>>() {
            assert_eq!(task.await.unwrap(), 'A');
        }
        assert_eq!(large.peek("many", 0).await.result().unwrap().remaining(), 700);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn braces_in_a_user_do_not_upset_cluster() {
    let cluster = Cluster::start();
    let store = connected(patient(&cluster.url())).await;
    let rules = r#"rule = [
        { name = "{address}", by = ["ip"], limit = "2/min" },
        { name = "user", by = ["user"], limit = "2/min" },
    ]"#;
    let policy = policy(&store, rules);
    for (host, user) in [(1, "{x}"), (2, "a}b")] {
        assert_eq!(verdicts(&policy, Request::new().ip([192, 0, 2, host]).user(user), 3).await, "AAD");
    }
    for host in 3..60 {
        assert_eq!(verdicts(&policy, Request::new().ip([192, 0, 2, host]), 1).await, "A");
    }
    assert!(cluster.nodes.iter().all(|node| node.keys().len() >= 10), "the keys spread over the shards");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_outlives_a_debt_of_under_a_second() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let limiter = limiter(&store, "1000/min");
    let start = Instant::now();
    for key in (0..).map(|attempt: u32| attempt.to_be_bytes()) {
        let first = Instant::now();
        let answers = [limiter.check(key).await, limiter.check(key).await];
        if first.elapsed() < Duration::from_millis(60) {
            return assert_eq!(answers.map(|answer| answer.result().unwrap().remaining()), [999, 998]);
        }
        assert!(start.elapsed() < PATIENCE, "no two checks came within 60 ms");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_expire_just_after_they_are_full_again() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let millis = || {
        let (seconds, micros): (u64, u64) = server.query("TIME");
        seconds * 1_000 + micros / 1_000
    };
    for &algorithm in Algorithm::ALL {
        // A year is more milliseconds than 32 bits hold.
        for period in [Duration::from_secs(1_000_003), Duration::from_secs(365 * 86_400)] {
            let quota = Quota::new(7, period).with_algorithm(algorithm);
            let limiter = SharedLimiter::builder(&store, "test", quota).max_keys(10).build().unwrap();
            let before = millis();
            let full = limiter.check("k").await.result().unwrap().reset_after().as_millis() as u64;
            let after = millis();
            let expiry: u64 = server.query(&format!("PEXPIRETIME {}", server.keys()[0]));
            assert!((before + full + 1..=after + full + 3).contains(&expiry), "{algorithm} {period:?}");
            limiter.refund("k", 1).await.unwrap();
            assert_eq!(server.keys(), [""; 0], "a full {algorithm} holds no key");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cached_denial_covers_only_costs_at_least_as_large() {
    let server = Server::redis();
    let clock = weirgate::ManualClock::new();
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let limiter = limiter(&store, "10/min");
    let check = async |cost| {
        let answer = limiter.check_n("k", cost).await;
        (answer.result().err().map(|denied| denied.retry_after().unwrap().as_millis()), answer.source())
    };
    assert_eq!(check(5).await, (None, Source::Redis));
    assert_eq!(check(8).await, (Some(18_000), Source::Redis));
    clock.advance(Duration::from_millis(999));
    let reads = server.calls("get");
    assert_eq!(check(8).await, (Some(17_001), Source::Cache));
    assert_eq!(check(9).await, (Some(23_001), Source::Cache));
    assert_eq!(server.calls("get"), reads);
    assert_eq!(check(1).await, (None, Source::Redis));

    // It lasts for a second, or until the retry time if that is sooner.
    clock.set(Duration::from_millis(1_000));
    assert_eq!(check(8).await, (Some(23_000), Source::Redis));
    clock.set(Duration::from_millis(23_700));
    assert_eq!(check(8).await, (Some(300), Source::Redis));
    clock.set(Duration::from_millis(23_999));
    assert_eq!(check(8).await, (Some(1), Source::Cache));
    clock.set(Duration::from_millis(24_000));
    assert_eq!(check(8).await, (None, Source::Redis));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_server_costs_one_deadline_and_hears_of_no_check() {
    let mut quickest = Duration::MAX;
    // The best of several, as the machine may be busy.
    for _ in 0..10 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = Store::new(&format!("redis://{}", listener.local_addr().unwrap())).unwrap();
        let limiter = limiter(&store, "2/min");
        let start = Instant::now();
        assert_eq!(letters(&limiter, "k", 5).await, "aaddd");
        assert!(start.elapsed() >= Duration::from_millis(50));
        quickest = quickest.min(start.elapsed());
        assert_eq!(store.stats().outage_answers, 5);

        let (mut socket, mut heard) = (listener.accept().unwrap().0, Vec::new());
        drop((limiter, store));
        socket.read_to_end(&mut heard).unwrap();
        assert!(!String::from_utf8_lossy(&heard).contains("weirgate:v1:test"));
    }
    assert!(quickest < Duration::from_millis(100), "{quickest:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_replayed_when_a_stopped_server_goes_on() {
    let mut server = Server::redis();
    let store = connected(Store::builder(&server.url()).deadline(Duration::from_millis(200))).await;
    let witness = limiter(&connected(patient(&server.url())).await, "100/year");
    let limiter = limiter(&store, "100/year");
    server.process.signal("STOP");
    assert_eq!(letters(&limiter, "k", 20).await, "a".repeat(20));
    // Long enough for the connection to be given up.
    tokio::time::sleep(Duration::from_millis(1_500)).await;
    server.process.signal("CONT");
    eventually("the store recovers", || store.stats().up);
    // The first call may have been in the server's socket all along.
    let remaining = witness.peek("k", 0).await.result().unwrap().remaining();
    assert!(remaining >= 99, "{remaining}");
}
