//! What allowed and denied responses say.

use std::time::Duration;

use serde_json::json;
use weirgate::http::{Identity, LimitHeaders, RateLimitLayer};

use crate::harness::{call, get, hello, layer, peer, policy, rule};
use crate::support::curl::Reply;

const NAMES: [&str; 6] =
    ["ratelimit-policy", "ratelimit", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"];

fn told(reply: &Reply) -> [&str; 6] {
    NAMES.map(|name| reply.header(name).unwrap_or("-"))
}

#[tokio::test]
async fn a_bucket_from_full_to_denied() {
    let (policy, clock) = policy(&rule("per ip", "ip", "10/min burst 2"));
    let (layer, app) = (RateLimitLayer::new(policy.clone()), hello());
    let quota = r#""per ip";q=10;w=60"#;

    let first = call(&layer, &app, get("/")).await;
    assert_eq!((first.status, &*first.body), (200, "hello"));
    assert_eq!(told(&first), [quota, r#""per ip";r=1;t=6"#, "2", "1", "6", "-"]);
    let second = call(&layer, &app, get("/")).await;
    assert_eq!(told(&second), [quota, r#""per ip";r=0;t=6"#, "2", "0", "12", "-"]);

    clock.advance(Duration::from_millis(1500));
    let denied = call(&layer, &app, get("/")).await;
    assert_eq!(denied.status, 429);
    assert_eq!(told(&denied), [quota, r#""per ip";r=0;t=5"#, "2", "0", "11", "5"]);
    assert_eq!(denied.header("content-type"), Some("application/problem+json"));
    assert_eq!(
        denied.json(),
        json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Too Many Requests",
            "status": 429,
            "detail": "Too many requests. Retry in 5 s.",
            "violated-policies": ["per ip"],
        })
    );

    clock.advance(Duration::from_secs(5));
    assert_eq!(call(&layer, &app, get("/")).await.status, 200);
    let counts = &policy.stats().rules[0].counts;
    assert_eq!((counts.allowed, counts.denied, counts.degraded), (3, 1, 0));
}

#[tokio::test]
async fn the_window_is_whole_seconds() {
    for (limit, expected) in [
        ("5/500ms", "q=10;w=1"),
        ("3/1500ms", "q=6;w=3"),
        ("1/7ms", "q=1000;w=7"),
        ("5000/day", "q=5000;w=86400"),
        ("12500000000/s", "q=12500000000;w=1"),
    ] {
        let reply = call(&layer(&rule("r", "ip", limit)), &hello(), get("/")).await;
        assert_eq!(told(&reply)[0], format!("\"r\";{expected}"), "{limit}");
    }
}

#[tokio::test]
async fn an_admission_invites_no_more_than_the_lasting_rate() {
    let state = async |text: String| told(&call(&layer(&text), &hello(), get("/")).await)[1].to_owned();
    assert_eq!(state(rule("r", "ip", "10000/day")).await, r#""r";r=9999;t=86392"#);
    assert_eq!(state(rule("r", "ip", "10/s burst 100")).await, r#""r";r=99;t=10"#);
    assert_eq!(state(rule("r", "ip", "1/hour")).await, r#""r";r=0;t=3600"#);
    // The test's clock stands at 08:00, and a fixed window may be spent before it ends.
    let fixed = rule("r", "ip", "10000/day") + "algorithm = 'fixed-window'";
    assert_eq!(state(fixed).await, r#""r";r=9999;t=57600"#);

    let (policy, clock) = policy(&(rule("r", "ip", "100/min") + "algorithm = 'sliding-log'"));
    let log = RateLimitLayer::new(policy);
    call(&log, &hello(), get("/")).await;
    clock.advance(Duration::from_secs(59));
    assert_eq!(told(&call(&log, &hello(), get("/")).await)[1], r#""r";r=98;t=59"#);

    let single = call(&RateLimitLayer::new(weirgate::Quota::per_day(10_000)), &hello(), get("/")).await;
    assert_eq!(told(&single)[1], r#""default";r=9999;t=86392"#);
}

#[tokio::test]
async fn numbers_of_every_length_are_written_in_full() {
    let layer = layer(&rule("r", "ip", "1000000/s"));
    let remainders = [0, 9, 10, 99, 100, 999, 1_000, 9_999, 10_000, 999_999];
    for (client, remaining) in remainders.into_iter().enumerate() {
        let request = get("/").extension(peer(&format!("192.0.2.{client}")));
        let request = request.extension(Identity::new().cost(1_000_000 - remaining));
        let reply = call(&layer, &hello(), request).await;
        assert_eq!(told(&reply)[1..4], [&format!("\"r\";r={remaining};t=1"), "1000000", &remaining.to_string()]);
    }
}

#[tokio::test]
async fn the_tightest_rule_speaks() {
    let (wide, tight) = (rule("wide", "", "100/min"), rule("tight", "ip", "3/min"));
    for text in [format!("{wide}{tight}"), format!("{tight}{wide}")] {
        let reply = call(&layer(&text), &hello(), get("/")).await;
        assert_eq!(told(&reply)[1], r#""tight";r=2;t=40"#);
    }
}

#[tokio::test]
async fn the_tightest_of_two_layers_speaks() {
    let (wide, tight) = (rule("wide", "", "100/min"), rule("tight", "ip", "1/min"));
    for (outer, inner) in [(&wide, &tight), (&tight, &wide)] {
        let (outer, app) = (layer(outer), hello().layer(layer(inner)));
        for retry_after in ["-", "60"] {
            let reply = call(&outer, &app, get("/")).await;
            let expected = [r#""tight";q=1;w=60"#, r#""tight";r=0;t=60"#, "1", "0", "60", retry_after];
            assert_eq!(told(&reply), expected);
        }
    }
}

#[tokio::test]
async fn the_service_s_own_headers_stay() {
    let own = [("set-cookie", "a=1"), ("x-own", "b"), ("set-cookie", "c=2")];
    let app = axum::Router::new().fallback(axum::routing::any((axum::response::AppendHeaders(own), "")));
    let reply = call(&layer(&rule("r", "ip", "2/min")), &app, get("/")).await;
    let cookies = reply.headers.iter().filter(|(name, _)| name == "set-cookie");
    assert!(cookies.map(|(_, value)| value).eq(["a=1", "c=2"]));
    assert_eq!((reply.header("x-own"), told(&reply)[3]), (Some("b"), "1"));
}

#[tokio::test]
async fn exempt_unmatched_and_shadowed_requests_are_told_nothing() {
    let (real, shadow) = (rule("real", "ip", "1/min"), rule("shadow", "ip", "1/min"));
    let layer = layer(&format!("exempt.paths = ['/a']\n{real}paths = ['/a']\n{shadow}shadow = true"));
    for path in ["/a", "/a", "/b", "/b"] {
        let reply = call(&layer, &hello(), get(path)).await;
        assert_eq!((reply.status, told(&reply)), (200, ["-"; 6]));
    }
}

#[tokio::test]
async fn a_cost_that_never_fits_has_no_retry_time() {
    let request = get("/").extension(Identity::new().cost(u64::MAX));
    let reply = call(&layer(&rule("r", "ip", "5/min")), &hello(), request).await;
    assert_eq!((reply.status, told(&reply)[1], told(&reply)[5]), (429, r#""r";r=5"#, "-"));
    assert!(reply.body.contains("costs more"), "{reply:?}");
}

#[tokio::test]
async fn a_full_table_says_so_and_when_to_retry() {
    let layer = layer(&(rule("r", "ip", "1/hour").replace("1000", "4") + "when_full = 'deny'"));
    let app = hello();
    for client in 0..=u16::MAX {
        let address = format!("2001:db8:{client:x}::1");
        let reply = call(&layer, &app, get("/").extension(peer(&address))).await;
        if reply.status != 200 {
            assert_eq!((reply.status, told(&reply)[5]), (429, "3600"));
            assert_eq!(reply.json()["type"], "about:blank");
            assert!(reply.body.contains("Too many clients"), "{reply:?}");
            return;
        }
    }
    panic!("the table never filled");
}

#[tokio::test]
async fn headers_can_be_left_out_but_not_retry_after() {
    for (chosen, expected) in [
        (LimitHeaders::NONE, [false, false, false, false, false, true]),
        (LimitHeaders::IETF, [true, true, false, false, false, true]),
        (LimitHeaders::X_LIMIT | LimitHeaders::X_RESET, [false, false, true, false, true, true]),
        (LimitHeaders::X_REMAINING, [false, false, false, true, false, true]),
    ] {
        let layer = layer(&rule("r", "ip", "1/min")).headers(chosen);
        let allowed = call(&layer, &hello(), get("/")).await;
        assert_eq!(told(&allowed).map(|value| value != "-")[..5], expected[..5]);
        let denied = call(&layer, &hello(), get("/")).await;
        assert_eq!(told(&denied).map(|value| value != "-"), expected);
    }
}

#[tokio::test]
async fn a_reload_reaches_a_running_layer() {
    let (policy, _clock) = policy(&rule("r", "ip", "2/min"));
    let layer = RateLimitLayer::new(policy.clone());
    assert_eq!(told(&call(&layer, &hello(), get("/")).await)[0], r#""r";q=2;w=60"#);
    policy.reload(rule("r", "ip", "5/min").parse().unwrap()).unwrap();
    let reply = call(&layer, &hello(), get("/")).await;
    assert_eq!((told(&reply)[0], told(&reply)[3]), (r#""r";q=5;w=60"#, "3"));
    policy.reload(rule("s", "ip", "5/min").parse().unwrap()).unwrap();
    assert_eq!(told(&call(&layer, &hello(), get("/")).await)[0], r#""s";q=5;w=60"#);
}
