//! A layer that is made from a single quota.

use std::time::Duration;

use tokio::time::Instant;
use weirgate::http::{Identity, Limits, RateLimitLayer, StaleCache};
use weirgate::{Algorithm, Quota};

use crate::harness::{call, get, hello, letter};

#[tokio::test]
async fn it_counts_and_follows_a_reload() {
    let limits = Limits::from(Quota::per_day(100));
    let layer = RateLimitLayer::new(limits.clone());
    assert_eq!(letter(call(&layer, &hello(), get("/")).await), 'A');
    assert_eq!(limits.policy().stats().rules[0].counts.allowed, 1);

    limits.policy().reload("rule = [{ name = 'new', by = ['ip'], limit = '1/day' }]".parse().unwrap()).unwrap();
    for expected in ['A', 'D'] {
        assert_eq!(letter(call(&layer, &hello(), get("/")).await), expected);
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
