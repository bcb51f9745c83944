//! Servers that differ, in their release or in how they write a limit, share one set of keys.

use std::time::Duration;

use weirgate::redis::SharedLimiter;
use weirgate::{Algorithm, Limiter, ManualClock, Quota};

use crate::servers::Server;
use crate::{connected, letters, limiter, patient};

const TODAY: Duration = Duration::from_secs(1_800_000_000);

/// The released script's operations.
const TAKE: u8 = 0;
const CHARGE: u8 = 3;
const REFUND: u8 = 4;

/// Runs a step for the key `alice` of the limiter `test`, as release 0.1.1 does. Returns whether it fits.
fn released(redis: &mut redis::Connection, op: u8, (quota, tag): (Quota, &str), now: Duration, cost: u64) -> bool {
    let kind = ["fw", "sw", "cc", "sl"].iter().position(|known| *known == tag).map_or(0, |at| at as u8 + 1);
    let period = if quota == Quota::per_month(quota.count()) { 0 } else { quota.period().as_micros() as u64 };
    let numbers = [now.as_micros() as u64, quota.count(), period, quota.capacity(), cost, 0, 0, 0];
    let head = [op, kind, tag.starts_with('a').into(), 0, 1];
    let step: Vec<u8> = head.into_iter().chain(numbers.iter().flat_map(|&n| (n as f64).to_le_bytes())).collect();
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
    // A token takes a whole number of microseconds at the first rate, and not at the second.
    for (count, tick) in [(8, 1_000), (7, 997)] {
        let quota = Quota::per_second(count);
        for limit @ (quota, tag) in [
            (quota, "tb"),
            (quota, "at"),
            (quota.queue(5), "lb"),
            (quota.queue(5), "al"),
            (quota.with_algorithm(Algorithm::FixedWindow), "fw"),
            (quota.with_algorithm(Algorithm::SlidingWindow), "sw"),
            (quota.with_algorithm(Algorithm::SlidingLog), "sl"),
            (Quota::concurrent(count, quota.period()), "cc"),
            (Quota::per_month(count), "fw"),
        ] {
            server.run("FLUSHALL");
            let model = Limiter::<()>::builder(quota).max_keys(1).clock(clock.clone());
            let shared = SharedLimiter::builder(&store, "test", quota).max_keys(10);
            let (model, shared) =
                if tag.starts_with('a') { (model.adjustable(), shared.adjustable()) } else { (model, shared) };
            let (model, shared, mut admitted) = (model.build().unwrap(), shared.build().unwrap(), 0);
            for step in 0..150 {
                clock.advance(Duration::from_micros(quota.period().as_secs() * tick * rng.u64(..200)));
                let (op, cost) = ([CHARGE, REFUND].get(rng.usize(..16)).map_or(TAKE, |op| *op), rng.u64(1..3));
                let expected = match op {
                    TAKE => model.check_n(&(), cost).is_ok(),
                    CHARGE => model.charge(&(), cost).is_ok(),
                    _ => {
                        model.refund(&(), cost);
                        true
                    }
                };
                let found = match (op, rng.bool()) {
                    (_, true) => released(&mut redis, op, limit, clock.now(), cost),
                    (TAKE, _) => shared.check_n("alice", cost).await.is_allowed(),
                    (CHARGE, _) => shared.charge("alice", cost).await.is_ok(),
                    _ => shared.refund("alice", cost).await.is_ok(),
                };
                if op == REFUND {
                    // Ends this server's cached denial, which cannot know of another's refund.
                    shared.refund("alice", 0).await.unwrap();
                }
                assert_eq!(found, expected, "{tag} {quota}, step {step}");
                admitted += u32::from(found);
            }
            assert!((30..140).contains(&admitted), "{tag}: {admitted}");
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

/// Each key uses some of one limit, and is then charged and refunded under others.
#[tokio::test(flavor = "multi_thread")]
async fn overdrafts_across_changes_of_a_limit_are_those_of_a_local_limiter() {
    let (server, clock, mut rng) = (Server::redis(), ManualClock::new(), fastrand::Rng::with_seed(3));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let kinds: [&dyn Fn(u64) -> Quota; 7] = [
        &Quota::per_month,
        &Quota::per_day,
        &|count| Quota::per_day(count).queue(count - 1),
        &|count| Quota::per_day(count).with_algorithm(Algorithm::FixedWindow),
        &|count| Quota::per_day(count).with_algorithm(Algorithm::SlidingWindow),
        &|count| Quota::per_day(count).with_algorithm(Algorithm::SlidingLog),
        &|count| Quota::concurrent(count, Duration::from_secs(86_400)),
    ];
    for (case, quota_of) in kinds.iter().cycle().take(140).enumerate() {
        clock.set(TODAY);
        let local = Limiter::<()>::builder(quota_of(50)).max_keys(1).clock(clock.clone()).build().unwrap();
        let under = |count| SharedLimiter::builder(&store, &case.to_string(), quota_of(count)).max_keys(1).build();
        let mut story = Vec::new();
        for count in [50, 10, [10, 5, 20, 50, 80][rng.usize(..5)]] {
            let (shared, charge, refund) = (under(count).unwrap(), rng.u64(..70) * rng.u64(..2), rng.u64(..20));
            local.set_quota(quota_of(count)).unwrap();
            local.charge(&(), charge).unwrap();
            shared.charge("k", charge).await.unwrap();
            local.refund(&(), refund);
            shared.refund("k", refund).await.unwrap();
            story.push((count, charge, refund));
        }
        let shared = under(story[2].0).unwrap();
        for step in 0..8 {
            let figures =
                |it: weirgate::Allowed| (it.remaining(), it.overdrawn(), it.reset_after().as_secs_f64().round());
            let [expected, found] = [local.peek(&(), 0), shared.peek("k", 0).await.result()].map(|it| it.map(figures));
            assert_eq!(found, expected, "{:?} after {story:?}, step {step}", local.quota());
            clock.advance(local.quota().period() * 5 / 8);
        }
    }
}
