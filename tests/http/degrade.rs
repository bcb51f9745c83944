//! A handler's answers to denied requests.

use http::Response;
use weirgate::http::{RateLimitLayer, StaleCache};

use crate::harness::{call, get, hello, policy, rule};

#[tokio::test]
async fn handler_then_stale_then_refusal() {
    let (policy, _clock) = policy(&rule("r", "ip", "2/min"));
    let layer = RateLimitLayer::new(policy.clone()).stale_cache(StaleCache::new(1 << 20)).degrade(async |limited| {
        tokio::task::yield_now().await;
        let body = format!("{} by {:?}", limited.request().method, limited.verdict().rule());
        match limited.path() {
            "/handled" => Some(Response::new(body)),
            "/reworded" => Response::builder().status(429).body("slow down".into()).ok(),
            _ => None,
        }
    });
    for (path, status, source, body) in [
        ("/handled", 200, None, "hello"),
        ("/seen", 200, None, "hello"),
        ("/handled", 200, Some("handler"), "GET by Some(\"r\")"),
        ("/seen", 200, Some("stale"), "hello"),
        ("/reworded", 429, None, "slow down"),
        ("/unseen", 429, None, "quota-exceeded"),
    ] {
        let reply = call(&layer, &hello(), get(path)).await;
        assert_eq!((reply.status, reply.header("weirgate-degraded")), (status, source), "{path}");
        assert!(reply.body.contains(body), "{reply:?}");
        assert_eq!(reply.header("cache-control"), source.and(Some("no-store")));
        let is_limited = source.is_some() || status == 429;
        assert_eq!(reply.header("retry-after"), is_limited.then_some("30"));
    }
    let counts = &policy.stats().rules[0].counts;
    assert_eq!((counts.allowed, counts.degraded, counts.denied), (2, 2, 2));
    #[cfg(feature = "metrics")]
    assert!(weirgate::metrics::render(&policy).contains("{rule=\"r\",outcome=\"degraded\"} 2\n"));
}
