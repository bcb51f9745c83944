//! A single quota takes a shorter path than a policy, and must answer as a policy of one rule does.

use std::time::Duration;

use tokio::time::Instant;
use weirgate::http::{Identity, RateLimitLayer, StaleCache};
use weirgate::policy::Policy;
use weirgate::{Algorithm, Quota};

use crate::harness::{call, get, hello, letter, peer};

#[tokio::test]
async fn it_answers_as_a_policy_does() {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let clients = ["192.0.2.1", "::ffff:192.0.2.1", "192.0.2.1", "2001:db8::1", "2001:db8::2", "2001:db8::3"];
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let quota = Quota::new(2, YEAR).with_algorithm(algorithm);
        let [single, whole] = [RateLimitLayer::new(quota), RateLimitLayer::new(Policy::from_quota(quota).unwrap())];
        let mut verdicts = String::new();
        for client in clients {
            let request = || get("/").extension(peer(client));
            let (ours, theirs) = (call(&single, &hello(), request()).await, call(&whole, &hello(), request()).await);
            for name in ["ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining"] {
                assert_eq!(ours.header(name), theirs.header(name), "{algorithm:?}, {client}");
            }
            // The others hold times, which move between the two calls.
            assert!(ours.headers.iter().map(|(name, _)| name).eq(theirs.headers.iter().map(|(name, _)| name)));
            verdicts.push(letter(ours));
        }
        assert_eq!(verdicts, "AADAAD", "{algorithm:?}");
    }
}

#[tokio::test]
async fn an_identity_and_a_stale_cache_still_count() {
    let layer = || RateLimitLayer::new(Quota::per_day(3));
    let (by_extension, by_closure) = (layer(), layer().identify(|_| Identity::new().cost(2)));
    for expected in ['A', 'D'] {
        let request = get("/").extension(Identity::new().cost(2));
        assert_eq!(letter(call(&by_extension, &hello(), request).await), expected);
        assert_eq!(letter(call(&by_closure, &hello(), get("/")).await), expected);
    }

    let cached = layer().stale_cache(StaleCache::new(1 << 20));
    for expected in [None, None, None, Some("stale")] {
        assert_eq!(call(&cached, &hello(), get("/")).await.header("weirgate-degraded"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_still_delays() {
    let layer = RateLimitLayer::new(Quota::per_hour(1).with_algorithm(Algorithm::LeakyBucket).queue(1));
    let start = Instant::now();
    for expected in ['A', 'A', 'D'] {
        assert_eq!(letter(call(&layer, &hello(), get("/")).await), expected);
    }
    assert!(start.elapsed() > Duration::from_secs(3_400));
}

#[tokio::test]
async fn places_are_still_given_back() {
    let layer = RateLimitLayer::new(Quota::concurrent(1, Duration::from_secs(600)));
    for _ in 0..3 {
        assert_eq!(letter(call(&layer, &hello(), get("/")).await), 'A');
    }
}
