//! Servers that differ, in their release or in how they write a limit, share one set of keys.

use std::time::Duration;

use weirgate::redis::SharedLimiter;
use weirgate::{Algorithm, Limiter, ManualClock, Quota};

use crate::servers::Server;
use crate::{connected, letters, limiter, patient};

const TODAY: Duration = Duration::from_secs(1_800_000_000);

/// Checks `cost` for the key `alice` of the limiter `test`, as release 0.1.1 does with its script.
fn released_check(redis: &mut redis::Connection, quota: Quota, now: Duration, cost: u64) -> bool {
    let (kind, tag) = match quota.algorithm() {
        Algorithm::TokenBucket => (0, "tb"),
        Algorithm::LeakyBucket => (0, "lb"),
        Algorithm::FixedWindow => (1, "fw"),
        Algorithm::SlidingWindow => (2, "sw"),
        _ => (4, "sl"),
    };
    let numbers =
        [now.as_micros() as u64, quota.count(), quota.period().as_micros() as u64, quota.capacity(), cost, 0, 0, 0];
    let step: Vec<u8> =
        [0, kind, 0, 0, 1].into_iter().chain(numbers.iter().flat_map(|&n| (n as f64).to_le_bytes())).collect();
    let key = format!("weirgate:v1:test:{tag}:2bd806c97f0e00af1a1fc3328fa763a9");
    let record: Vec<u8> =
        redis::Script::new(include_str!("release-0.1.1.lua")).key(key).arg(step).invoke(redis).unwrap();
    let granted = f64::from_le_bytes(*record.first_chunk().unwrap());
    assert!(granted >= -1.0, "the released script takes the value for a foreign one");
    granted >= 0.0
}

#[tokio::test(flavor = "multi_thread")]
async fn the_released_script_and_this_one_hold_one_limit() {
    let (server, clock) = (Server::redis(), ManualClock::at(TODAY));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let (mut redis, mut rng) = (server.connection(), fastrand::Rng::with_seed(9));
    for &algorithm in Algorithm::ALL {
        // A token takes a whole number of microseconds at the first rate, and not at the second.
        for (count, unit) in [(8, 1_000), (7, 997)] {
            server.run("FLUSHALL");
            let quota = Quota::per_second(count).with_algorithm(algorithm);
            let quota = if algorithm == Algorithm::LeakyBucket { quota.queue(5) } else { quota };
            let model = Limiter::<()>::builder(quota).max_keys(1).clock(clock.clone()).build().unwrap();
            let shared = SharedLimiter::builder(&store, "test", quota).max_keys(10).build().unwrap();
            let mut admitted = 0;
            for step in 0..200 {
                clock.advance(Duration::from_micros(unit * rng.u64(..200)));
                let cost = rng.u64(1..3);
                let found = match rng.bool() {
                    true => shared.check_n("alice", cost).await.is_allowed(),
                    false => released_check(&mut redis, quota, clock.now(), cost),
                };
                assert_eq!(found, model.check_n(&(), cost).is_ok(), "{algorithm} {quota}, step {step}");
                admitted += u32::from(found);
            }
            assert!((50..180).contains(&admitted), "{admitted}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_rate_written_with_two_periods_is_one_limit() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let (minute, second) = (limiter(&store, "60/min burst 3"), limiter(&store, "1/s burst 3"));
    for (key, one, other, times, expected) in
        [("a", &minute, &second, [1_010, 1_720], "AD"), ("b", &second, &minute, [1_900, 2_000], "AA")]
    {
        clock.set(TODAY);
        assert_eq!(letters(one, key, 3).await, "AAA");
        let mut seen = String::new();
        for (limiter, millis) in [one, other].into_iter().zip(times) {
            clock.set(TODAY + Duration::from_millis(millis));
            seen += &letters(limiter, key, 1).await;
        }
        assert_eq!(seen, expected);
    }

    // At this rate a token is no whole number of microseconds, and what is left over is stored too.
    let (day, second) = (limiter(&store, "700000/day burst 3"), limiter(&store, "8/s burst 3"));
    clock.set(TODAY);
    assert_eq!(letters(&day, "c", 3).await, "AAA");
    clock.advance(Duration::from_millis(124));
    assert_eq!(letters(&day, "c", 1).await, "A");
    clock.advance(Duration::from_millis(120));
    assert_eq!(letters(&second, "c", 1).await, "D");
}
