//! The layer as people set it up, with curl as the client.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::connect_info::MockConnectInfo;
use axum::routing::get;
use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tower::{Layer, service_fn};
use weirgate::Quota;
use weirgate::http::RateLimitLayer;
use weirgate::policy::Policy;

use crate::harness::{Server, hello, layer, letter, peer, rule};

#[test]
fn one_line_limits_all_routes_of_axum_together() {
    let app = Router::new().route("/a", get("a")).route("/b", get("b"));
    let server = Server::axum(app.layer(RateLimitLayer::new(Quota::per_day(2))));
    let first = server.curl("/a").send();
    assert_eq!((&*first.body, first.header("content-length")), ("a", Some("1")));
    assert_eq!(first.header("ratelimit-policy"), Some(r#""default";q=2;w=86400"#));
    assert_eq!(["/b", "/a", "/b"].map(|path| letter(server.curl(path).send())), ['A', 'D', 'D']);

    let head = server.curl("/a").args(&["--head"]).send();
    assert_eq!((head.status, &*head.body), (429, ""));
}

#[test]
fn rules_see_the_whole_path_of_a_nested_router() {
    let layer = layer(&(rule("r", "ip", "1/min") + "paths = ['/api/login']"));
    let api = Router::new().route("/login", get("in")).layer(layer);
    let server = Server::axum(Router::new().nest("/api", api));
    assert_eq!([(); 2].map(|()| letter(server.curl("/api/login").send())), ['A', 'D']);
}

#[test]
fn axum_without_connect_info_is_told_how_to_mend_it() {
    let app = hello().layer(RateLimitLayer::new(Quota::per_second(100)));
    let server = Server::start(async |listener| axum::serve(listener, app).await);
    let reply = server.curl("/").send();
    assert_eq!(reply.status, 500);
    assert!(reply.body.contains("into_make_service_with_connect_info"), "{reply:?}");
}

#[test]
fn axum_s_mock_peer_counts() {
    let app = hello().layer(layer(&rule("r", "ip", "1/min")));
    let app = app.layer(MockConnectInfo(peer("192.0.2.1")));
    let server = Server::start(async |listener| axum::serve(listener, app).await);
    assert_eq!([(); 2].map(|()| letter(server.curl("/").send())), ['A', 'D']);
}

#[test]
fn plain_hyper() {
    let layer = layer(&rule("r", "ip", "1/min"));
    let hello = service_fn(|_| async { Ok::<_, Infallible>(http::Response::new(Full::new(Bytes::from("hello")))) });
    let server = Server::start(async move |listener| {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = TowerToHyperService::new(layer.layer(hello).with_peer(peer.ip()));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    assert_eq!(server.curl("/").send().body, "hello");
    let denied = server.curl("/").post("a body that is never read").send();
    assert_eq!(denied.json()["status"], 429);
    assert_eq!(denied.header("content-length"), Some(&*denied.body.len().to_string()));
    assert_eq!(server.curl("/").source("127.0.0.2").send().status, 200);
}

#[test]
fn curl_retry_waits_as_told_and_then_succeeds() {
    // Left to itself curl would wait one second. The policy's clock runs only from the denial on,
    // so a slow start cannot use up the wait.
    let (policy, clock): (Policy, _) = crate::harness::policy(&rule("r", "ip", "1/2s"));
    let server = Server::axum(hello().layer(RateLimitLayer::new(policy.clone())).layer(
        axum::middleware::map_response(move |response: axum::response::Response| {
            let clock = clock.clone();
            if response.status() == 429 {
                tokio::spawn(async move {
                    tokio::time::sleep(Duration::from_millis(1900)).await;
                    clock.advance(Duration::from_secs(2));
                });
            }
            async { response }
        }),
    ));
    assert_eq!(server.curl("/").send().status, 200);

    let start = Instant::now();
    let output = server.curl("/").args(&["--retry", "1"]).send();
    assert!(start.elapsed() >= Duration::from_secs(2));
    // Both tries are in the output.
    assert_eq!((output.status, output.header("retry-after")), (429, Some("2")));
    assert!(output.body.contains("HTTP/1.1 200 OK") && output.body.ends_with("hello"), "{output:?}");
    let counts = &policy.stats().rules[0].counts;
    assert_eq!((counts.allowed, counts.denied), (2, 1));
}

#[test]
#[should_panic(expected = "burst")]
fn an_impossible_quota_panics_with_its_cause() {
    let _ = RateLimitLayer::new(Quota::per_second(0).burst(5));
}
