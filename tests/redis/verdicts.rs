//! The script beside the local engine, on one manual clock.

use std::time::Duration;

use weirgate::redis::{SharedLimiter, Source, Store};
use weirgate::{Algorithm, Allowed, Denied, Limiter, ManualClock, Quota};

use crate::servers::{REDIS, Server, VALKEY};
use crate::{connected, letter, letters, limiter, patient};

const TODAY: Duration = Duration::from_secs(1_800_000_000);

#[tokio::test(flavor = "multi_thread")]
async fn the_recorded_cases_hold() {
    let cases: serde_json::Value = serde_json::from_str(include_str!("../core/decisions.json")).unwrap();
    for program in [REDIS, VALKEY] {
        let (server, clock) = (Server::start(program, ""), ManualClock::new());
        let store = connected(patient(&server.url()).clock(clock.clone())).await;
        for (index, case) in cases.as_array().unwrap().iter().enumerate() {
            let text = |field: &str| case[field].as_str().unwrap();
            let quota = text("limit").parse::<Quota>().unwrap().with_algorithm(text("algorithm").parse().unwrap());
            let limiter = SharedLimiter::builder(&store, &index.to_string(), quota).max_keys(10).build().unwrap();
            let mut verdicts = String::new();
            for request in case["requests"].as_array().unwrap() {
                clock.set(TODAY + Duration::from_secs_f64(request[0].as_f64().unwrap()));
                verdicts.push(letter(limiter.check_n("k", request[1].as_u64().unwrap()).await));
            }
            assert_eq!(verdicts, text("expect"), "{program}: {}", text("name"));
        }
    }
}

/// What remains, then the delay or retry time, the next refill and the reset.
fn figures(result: Result<Allowed, Denied>) -> (bool, u64, [Duration; 3]) {
    match result {
        Ok(a) => (true, a.remaining(), [a.delay(), a.refill_after(), a.reset_after()]),
        Err(d) => (false, d.remaining(), [d.retry_after().unwrap_or(Duration::MAX), d.refill_after(), d.reset_after()]),
    }
}

/// Runs random checks, peeks, refunds and resets through both engines.
async fn compare(store: &Store, clock: &ManualClock, quota: Quota, rng: &mut fastrand::Rng) {
    let local = Limiter::<str>::builder(quota).max_keys(10).clock(clock.clone()).build().unwrap();
    let shared = SharedLimiter::builder(store, &rng.u64(..).to_string(), quota).max_keys(10).build().unwrap();
    let (period, capacity) = (quota.period().as_millis() as u64, quota.capacity());
    for step in 0..120 {
        let longest = [0, 0, period / 200, period / 20, period / 3][rng.usize(..5)];
        let longest = if rng.u8(..40) == 0 { 3 * period } else { longest };
        clock.advance(Duration::from_millis(rng.u64(..=longest)));
        let cost =
            [0, 1, 1, rng.u64(..=capacity / 8), rng.u64(..=capacity / 2), rng.u64(..=capacity + 1)][rng.usize(..6)];
        let (expected, answer) = match rng.u8(..40) {
            0 => {
                local.reset("k");
                shared.reset("k").await.unwrap();
                continue;
            }
            1..4 => {
                local.refund("k", cost);
                shared.refund("k", cost).await.unwrap();
                continue;
            }
            4..10 => (local.peek("k", cost), shared.peek("k", cost).await),
            _ => (local.check_n("k", cost), shared.check_n("k", cost).await),
        };
        let context = format!("{} {quota}, step {step}, cost {cost}: {expected:?} but {answer:?}", quota.algorithm());
        let (expected, found) = (figures(expected), figures(answer.result()));
        assert_eq!(expected.0, found.0, "{context}");
        if answer.source() == Source::Redis {
            // The local clock's ticks and Redis's microseconds are rounded differently.
            let slack = Duration::from_micros(2) + quota.period() / 1_000_000_000;
            assert_eq!(expected.1, found.1, "{context}");
            assert!(expected.2.iter().zip(found.2).all(|(a, b)| a.abs_diff(b) <= slack), "{context}");
        } else {
            assert_eq!(answer.source(), Source::Cache);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn uneven_and_huge_rates_get_the_local_answers() {
    for (seed, program) in [(1, REDIS), (2, VALKEY)] {
        let server = Server::start(program, "");
        let mut rng = fastrand::Rng::with_seed(seed);
        let clock = ManualClock::new();
        let store = connected(patient(&server.url()).clock(clock.clone())).await;
        for round in 0..60 {
            clock.set(TODAY);
            let algorithm = Algorithm::ALL[round % Algorithm::ALL.len()];
            let millis = [7, 1_000, 60_000, 86_400_000, 7 * 86_400_000][rng.usize(..5)];
            // The local engine is exact on these two kinds of rate. The second overflows a double.
            let count = match algorithm {
                _ if round % 3 > 0 => [rng.u64(1..10), rng.u64(1..=1_000)][rng.usize(..2)],
                Algorithm::SlidingWindow => rng.u64(1..millis.min(1_000) * 1_000),
                _ => millis * rng.u64(1..1_000_000),
            };
            let quota = Quota::new(count, Duration::from_millis(millis)).with_algorithm(algorithm);
            let quota = match algorithm {
                Algorithm::TokenBucket => quota.burst(rng.u64(1..=count + 20)),
                Algorithm::LeakyBucket => quota.queue(rng.u64(..=count + 20)),
                _ => quota,
            };
            compare(&store, &clock, quota, &mut rng).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_month_turns_on_its_first_microsecond() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let limiter = limiter(&store, "1/month");
    let mut start = Duration::ZERO;
    for month in 0..132 * 12 {
        let year = 1970 + month / 12;
        let leap = u32::from(year % 4 == 0 && year != 2100);
        let length = [31, 28 + leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month % 12] * Duration::from_secs(86_400);
        if (2027..2033).contains(&year) || year >= 2099 {
            clock.set(start);
            assert_eq!(limiter.check("k").await.result().unwrap().reset_after(), length, "{year}, month {month}");
            // A manual clock adds an hour.
            let hours = server.query::<u64>(&format!("TTL {}", server.keys()[0])).div_ceil(3_600) - 1;
            assert_eq!(hours, length.as_secs() / 3_600);
            clock.set(start + length - Duration::from_micros(1));
            assert_eq!(letters(&limiter, "k", 1).await, "D");
        }
        start += length;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_adjustable_bucket_is_exact_where_a_token_is_no_whole_microsecond() {
    let (server, clock) = (Server::redis(), ManualClock::at(TODAY));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let limiter = SharedLimiter::builder(&store, "test", Quota::per_second(7)).adjustable().build().unwrap();
    for _ in 0..20 {
        assert_eq!(letters(&limiter, "k", 8).await, "AAAAAAAD");
        clock.advance(Duration::from_secs(1));
    }
    let fast = limiter.with_quota(Quota::per_second(3_000_000)).unwrap();
    assert_eq!(fast.check_n("k", 2_999_999).await.result().unwrap().remaining(), 1);
    assert_eq!(letters(&fast, "k", 2).await, "AD");

    // A limit of zero denies all, and leaves alone what the key owes.
    let none = limiter.with_quota(Quota::per_second(0)).unwrap();
    none.refund("k", 9).await.unwrap();
    assert_eq!(letters(&none, "k", 1).await + &letters(&limiter, "k", 1).await, "DD");

    let refusal = |limiter: &SharedLimiter, quota| limiter.with_quota(quota).unwrap_err().to_string();
    assert!(refusal(&crate::limiter(&store, "1/s"), Quota::per_second(2)).contains("adjustable()"));
    assert!(refusal(&limiter, Quota::per_month(2)).contains("token-bucket"));
    let leasing = SharedLimiter::builder(&store, "test", Quota::per_second(7)).adjustable().lease(true);
    assert!(leasing.build().unwrap_err().to_string().contains("no leases"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_largest_numbers_are_exact_to_the_token() {
    let (server, clock) = (Server::redis(), ManualClock::at(TODAY));
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    let (count, year) = (999_999_999_999_989, 365 * 86_400 * 1_000_000);
    let limiter = limiter(&store, &format!("{count}/year"));
    assert!(limiter.check_n("k", count).await.is_allowed());
    let (mut rng, mut elapsed, mut spent) = (fastrand::Rng::with_seed(3), 0, 0);
    for _ in 0..100 {
        elapsed += rng.u64(1..year / 10);
        clock.set(TODAY + Duration::from_micros(elapsed));
        let due = (u128::from(elapsed) * u128::from(count) / u128::from(year)) as u64 - spent;
        assert_eq!([letter(limiter.peek("k", due + 1).await), letter(limiter.check_n("k", due).await)], ['D', 'A']);
        spent += due;
    }

    let refusal = |quota| SharedLimiter::new(&store, "test", quota).unwrap_err().to_string();
    assert!(refusal(Quota::per_second(1).burst(count + 12)).contains("1000000000000000"));
    assert!(refusal(Quota::new(1, Duration::from_nanos(1_500))).contains("microseconds"));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_cost_makes_the_script_fail() {
    let server = Server::redis();
    let store = connected(patient(&server.url())).await;
    let quotas = |count| {
        let others = [Quota::per_month(count), Quota::concurrent(count, Duration::from_secs(3_600))];
        Algorithm::ALL.iter().map(move |&algorithm| Quota::per_day(count).with_algorithm(algorithm)).chain(others)
    };
    for (index, quota) in quotas(0).chain(quotas(3)).enumerate() {
        let builder = |name: &str| SharedLimiter::builder(&store, &format!("{name}{index}"), quota).max_keys(10);
        for limiter in [builder("plain"), builder("adjustable").adjustable()].map(|builder| builder.build().unwrap()) {
            for _ in 0..3 {
                limiter.charge("k", u64::MAX).await.unwrap();
                limiter.refund("k", 1).await.unwrap();
            }
            for cost in [1, u64::MAX] {
                assert_eq!(letter(limiter.check_n("k", cost).await), 'D', "{limiter:?}");
            }
            limiter.refund("k", u64::MAX).await.unwrap();
            assert_eq!(limiter.peek("k", 0).await.result().unwrap().remaining(), quota.capacity(), "{limiter:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn time_that_goes_back_mints_nothing() {
    let (server, clock) = (Server::redis(), ManualClock::new());
    let store = connected(patient(&server.url()).clock(clock.clone())).await;
    for &algorithm in Algorithm::ALL {
        let quota = Quota::per_second(3).with_algorithm(algorithm);
        let limiter = SharedLimiter::builder(&store, "test", quota).max_keys(10).build().unwrap();
        let mut admitted = 0;
        for step in 0..20 {
            clock.set(TODAY + Duration::from_secs([10, 5][step % 2]));
            admitted += u64::from(limiter.check("k").await.is_allowed());
        }
        assert_eq!(admitted, quota.capacity(), "{algorithm}");
        clock.advance(limiter.peek("k", 1).await.result().unwrap_err().retry_after().unwrap());
        assert!(limiter.peek("k", 1).await.is_allowed(), "{algorithm}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_limit_keeps_what_each_key_has_used() {
    let (server, clock) = (Server::redis(), ManualClock::at(TODAY));
    let store = connected(patient(&server.url()).clock(clock)).await;
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let limiter = |count| {
            let quota = Quota::per_minute(count).with_algorithm(algorithm);
            SharedLimiter::builder(&store, "test", quota).max_keys(10).build().unwrap()
        };
        assert!(limiter(10).check_n("k", 8).await.is_allowed());
        assert_eq!(limiter(5).check("k").await.result().unwrap_err().remaining(), 0);
        assert_eq!(letters(&limiter(0), "k", 1).await, "D");
        assert_eq!(letters(&limiter(12), "k", 5).await, "AAAAD", "{algorithm}");
    }
}
