//! Leaky-bucket delays, on tokio's paused clock.

use std::convert::Infallible;
use std::time::Duration;

use http::{Request, Response};
use tokio::time::Instant;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::harness::{get, layer, rule};

fn paced() -> weirgate::http::RateLimitLayer {
    layer(&(rule("r", "ip", "1/2s queue 2") + "algorithm = 'leaky-bucket'\npaths = ['/paced']"))
}

fn request(path: &str) -> Request<String> {
    get(path).body(format!("body of {path}")).unwrap()
}

#[tokio::test(start_paused = true)]
async fn requests_reach_the_service_one_interval_apart() {
    let start = Instant::now();
    // The time is read in `call` itself: a service must not even be called early.
    let mut service = paced().layer(service_fn(move |request: Request<String>| {
        assert_eq!(request.body(), "body of /paced");
        let response = Response::builder().header("called-at", start.elapsed().as_secs());
        std::future::ready(response.body(String::new()))
    }));

    let mut pending = Vec::new();
    for _ in 0..4 {
        pending.push(tokio::spawn(service.ready().await.unwrap().call(request("/paced"))));
    }
    let denied = pending.pop().unwrap().await.unwrap().unwrap();
    assert_eq!((denied.status().as_u16(), start.elapsed()), (429, Duration::ZERO));
    for (response, second) in pending.into_iter().zip(["0", "2", "4"]) {
        let response = response.await.unwrap().unwrap();
        assert_eq!(response.headers()["called-at"], second);
        assert!(response.headers().contains_key("ratelimit"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_request_keeps_no_place_from_others() {
    let inner = service_fn(|_| async { Ok::<_, Infallible>(Response::new(String::new())) });
    let mut service = paced().layer(ConcurrencyLimit::new(inner, 1));
    let start = Instant::now();

    service.ready().await.unwrap().call(request("/paced")).await.unwrap();
    let waiting = tokio::spawn(service.ready().await.unwrap().call(request("/paced")));
    let other = service.clone().oneshot(request("/free"));
    tokio::time::timeout(Duration::from_secs(1), other).await.unwrap().unwrap();

    let waited = tokio::time::timeout(Duration::from_secs(9), waiting).await.unwrap();
    assert_eq!(waited.unwrap().unwrap().status(), 200);
    assert_eq!(start.elapsed().as_secs(), 2);
}
