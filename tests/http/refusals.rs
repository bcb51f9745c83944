//! Blocked clients, and refusals in the application's own words.

use axum::response::{Html, IntoResponse};
use http::StatusCode;
use weirgate::http::{Identity, RateLimitLayer, StaleCache};

use crate::harness::{call, get, hello, layer, peer, policy, rule};

fn blocking() -> String {
    format!("deny.users = ['mallory']\ndeny.networks = ['198.51.100.0/24']\n{}", rule("r", "ip", "1/min"))
}

#[tokio::test]
async fn a_blocked_client_gets_403_and_nothing_lesser() {
    let policy = policy(&blocking()).0;
    let layer = RateLimitLayer::new(policy.clone())
        .stale_cache(StaleCache::new(1 << 20))
        .degrade(async |_| Some(http::Response::new("lesser")));
    let public = axum::Router::new().fallback(axum::routing::any(([("cache-control", "public")], "page")));
    call(&layer, &public, get("/")).await;

    for request in [get("/").extension(peer("198.51.100.7")), get("/").extension(Identity::new().user("mallory"))] {
        let reply = call(&layer, &hello(), request).await;
        assert_eq!((reply.status, reply.header("weirgate-reason")), (403, Some("blocked")));
        assert_eq!(reply.json()["detail"], "This client is blocked.");
        assert_eq!(reply.headers.len(), 2, "{reply:?}");
    }
    assert_eq!(policy.stats().unmatched.blocked, 2);

    let grpc = get("/a.B/C").method("POST").header("content-type", "application/grpc").extension(peer("198.51.100.7"));
    assert_eq!(call(&layer, &hello(), grpc).await.header("grpc-status"), Some("7"));
}

#[tokio::test]
async fn an_own_body_keeps_the_status_and_the_headers() {
    let policy = policy(&format!("client.trusted_proxies = ['10.0.0.1']\n{}", blocking())).0;
    let layer = RateLimitLayer::new(policy.clone()).error_body(|problem, request| {
        let page = format!("{} {:?} {:?}", request.uri, problem.rule(), problem.retry_after());
        (StatusCode::IM_A_TEAPOT, [("x-own", "1"), ("retry-after", "999")], Html(page)).into_response()
    });
    assert_eq!(call(&layer, &hello(), get("/")).await.body, "hello");

    let denied = call(&layer, &hello(), get("/a")).await;
    assert_eq!((denied.status, &*denied.body), (429, "/a Some(\"r\") Some(60)"));
    let names = ["content-type", "x-own", "retry-after", "x-ratelimit-remaining"];
    assert_eq!(names.map(|name| denied.header(name).unwrap()), ["text/html; charset=utf-8", "1", "60", "0"]);
    assert_eq!(policy.stats().rules[0].counts.denied, 1);

    for (request, status, reason) in [
        (get("/a").extension(peer("198.51.100.7")), 403, Some("blocked")),
        (get("/a").extension(peer("10.0.0.1")).header("x-forwarded-for", "unknown"), 400, None),
        (http::Request::get("/a"), 500, None),
    ] {
        let reply = call(&layer, &hello(), request).await;
        assert_eq!((reply.status, reply.header("weirgate-reason"), &*reply.body), (status, reason, "/a None None"));
    }
    let grpc = call(&layer, &hello(), get("/a.B/C").method("POST").header("content-type", "application/grpc")).await;
    assert_eq!((grpc.header("grpc-status"), &*grpc.body), (Some("8"), ""));
}

#[tokio::test]
async fn degrade_takes_axums_responses_and_comes_before_the_own_body() {
    let layer = layer(&rule("r", "ip", "0/min"))
        .degrade(async |limited| {
            (limited.path() == "/lesser").then(|| Html(limited.status().to_string()).into_response())
        })
        .error_body(|problem, _| http::Response::new(problem.detail().to_owned()));
    let lesser = call(&layer, &hello(), get("/lesser")).await;
    assert_eq!((lesser.status, &*lesser.body), (200, "429 Too Many Requests"));
    let refused = call(&layer, &hello(), get("/")).await;
    assert_eq!((refused.status, &*refused.body), (429, "The limit allows no such requests."));

    // The type of the body can still be named.
    let _ = layer.degrade::<_, String>(async |_| None);
}

#[tokio::test]
async fn a_rule_can_shed_load_with_503() {
    let text = "[[rule]]\nname = 'r'\nby = []\nlimit = '100/min'\nfair_by = ['user']\nstatus = 503";
    let layer = RateLimitLayer::new(policy(text).0);
    for _ in 0..100 {
        call(&layer, &hello(), get("/")).await;
    }
    let shed = call(&layer, &hello(), get("/")).await;
    assert_eq!((shed.status, shed.header("weirgate-reason")), (503, Some("shed")));
    assert!(shed.header("retry-after").is_some() && shed.json()["violated-policies"][0] == "r", "{shed:?}");
    let grpc = get("/a.B/C").method("POST").header("content-type", "application/grpc");
    assert_eq!(call(&layer, &hello(), grpc).await.header("grpc-status"), Some("14"));
    assert_eq!(call(&layer, &hello(), get("/").extension(Identity::new().user("al"))).await.body, "hello");
}
