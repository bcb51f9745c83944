//! The tower layer on a shared policy.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use weirgate::http::{Identity, LimitHeaders, RateLimitLayer, StaleCache};
use weirgate::redis::{OnOutage, SharedPolicy};

use crate::servers::Server;
use crate::support::free_port;
use crate::{connected, patient, policy};

#[path = "../http/settling/scenarios.rs"]
mod scenarios;

scenarios::tests!(two_layers);

async fn two_layers(rules: &str) -> (Server, [RateLimitLayer; 2]) {
    let server = Server::redis();
    let layers = fleet(&server, rules).await.map(RateLimitLayer::new);
    (server, layers)
}

const TWO_A_DAY: &str = "rule = [{ name = 'r', by = ['ip'], limit = '2/day' }]";

/// Sends `request` from 192.0.2.1 to a service that answers `hello`.
async fn send(layer: &RateLimitLayer, request: http::request::Builder) -> Response<String> {
    let hello = service_fn(async |_: Request<String>| Ok::<_, Infallible>(Response::new(String::from("hello"))));
    let service = layer.layer(hello).with_peer([192, 0, 2, 1].into());
    let (head, body) = service.oneshot(request.body(String::new()).unwrap()).await.unwrap().into_parts();
    Response::from_parts(head, String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
}

async fn get(layer: &RateLimitLayer) -> Response<String> {
    send(layer, Request::get("/")).await
}

/// The status, and these headers or nothing in their place.
fn outline<'a, const N: usize>(response: &'a Response<String>, names: [&str; N]) -> (u16, [&'a str; N]) {
    let value = |name| response.headers().get(name).map_or("", |value| value.to_str().unwrap());
    (response.status().as_u16(), names.map(value))
}

async fn fleet(server: &Server, rules: &str) -> [SharedPolicy; 2] {
    let store = async || connected(patient(&server.url())).await;
    [policy(&store().await, rules), policy(&store().await, rules)]
}

#[tokio::test(flavor = "multi_thread")]
async fn two_layers_hold_one_limit() {
    let server = Server::redis();
    let policies = fleet(&server, &format!("exempt.paths = ['/open']\n{TWO_A_DAY}")).await;
    let [one, other] = policies.clone().map(RateLimitLayer::new);
    let names = ["x-ratelimit-remaining", "weirgate-outage"];
    assert_eq!(outline(&get(&one).await, names), (200, ["1", ""]));
    assert_eq!(outline(&get(&other).await, names), (200, ["0", ""]));
    let denied = get(&one).await;
    assert_eq!(outline(&denied, names), (429, ["0", ""]));
    assert!(denied.headers().contains_key("retry-after") && denied.body().contains("quota-exceeded"));
    assert_eq!(outline(&send(&one, Request::get("/open")).await, names), (200, ["", ""]));

    let counts = policies[0].stats().rules[0].counts;
    assert_eq!((counts.allowed, counts.denied, counts.exempt), (1, 1, 1));
    policies[0].reload(TWO_A_DAY.replace("2/day", "3/day").parse().unwrap()).unwrap();
    assert_eq!(outline(&get(&one).await, names), (200, ["0", ""]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_identity_and_the_proxy_count_as_they_do_locally() {
    let server = Server::redis();
    let rules = "client.trusted_proxies = ['192.0.2.1']\n\
                 rule = [{ name = 'r', by = ['ip', 'user'], limit = '1/day', plans = { pro = '10/day' } }]";
    let [by_extension, by_closure] = fleet(&server, rules).await.map(RateLimitLayer::new);
    let by_closure = by_closure.identify(|_| Identity::new().user("al").plan("pro").cost(3));
    let from = |client: &str| Request::get("/").header("x-forwarded-for", client);
    let names = ["x-ratelimit-remaining"];

    let request = from("203.0.113.7").extension(Identity::new().user("al").plan("pro"));
    assert_eq!(outline(&send(&by_extension, request).await, names), (200, ["9"]));
    assert_eq!(outline(&send(&by_closure, from("203.0.113.7")).await, names), (200, ["6"]));
    assert_eq!(outline(&send(&by_closure, from("203.0.113.8")).await, names), (200, ["7"]));
    assert_eq!(outline(&send(&by_closure, from("unknown")).await, names), (400, [""]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leaky_bucket_paces_the_fleet() {
    let server = Server::redis();
    let rules = "rule = [{ name = 'r', by = [], algorithm = 'leaky-bucket', limit = '5/s queue 4' }]";
    let [one, other] = fleet(&server, rules).await.map(RateLimitLayer::new);
    let start = Instant::now();
    let (first, second, third) = tokio::join!(get(&one), get(&other), get(&one));
    assert!([first, second, third].iter().all(|response| response.body() == "hello"));
    assert!(start.elapsed() >= Duration::from_millis(399), "{:?}", start.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn outage_answers_are_marked_and_a_denial_for_one_is_503() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    let layer = |setting| RateLimitLayer::new(policy(&patient(&url).on_outage(setting).build().unwrap(), TWO_A_DAY));
    let names = ["weirgate-outage", "weirgate-reason", "x-ratelimit-remaining"];

    let local = layer(OnOutage::Local);
    for (status, remaining) in [(200, "1"), (200, "0"), (429, "0")] {
        assert_eq!(outline(&get(&local).await, names), (status, ["true", "", remaining]));
    }
    assert_eq!(outline(&get(&layer(OnOutage::Allow)).await, names), (200, ["true", "", "2"]));
    assert_eq!(outline(&get(&local.headers(LimitHeaders::NONE)).await, names), (429, [""; 3]));

    let deny = layer(OnOutage::Deny);
    let refused = get(&deny).await;
    assert_eq!(outline(&refused, names), (503, ["true", "unavailable", ""]));
    assert_eq!(outline(&refused, ["retry-after", "content-type"]).1, ["1", "application/problem+json"]);
    let call = send(&deny, Request::post("/a.B/C").header("content-type", "application/grpc")).await;
    assert_eq!(outline(&call, ["grpc-status"]), (200, ["14"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hooks_can_tell_an_outage_from_a_limit() {
    let store = patient(&format!("redis://127.0.0.1:{}", free_port())).on_outage(OnOutage::Deny).build().unwrap();
    let layer = RateLimitLayer::new(policy(&store, TWO_A_DAY))
        .degrade(async |limited| (limited.status() == 429).then(|| Response::new("less")))
        .error_body(|_, _| Response::new(String::from("sorry")));
    let refused = get(&layer).await;
    assert_eq!(outline(&refused, ["weirgate-reason", "retry-after"]), (503, ["unavailable", "1"]));
    assert_eq!(refused.body(), "sorry");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_is_degraded_before_it_is_refused() {
    let mut server = Server::redis();
    let policy = policy(&connected(patient(&server.url()).on_outage(OnOutage::Deny)).await, TWO_A_DAY);
    let layer = RateLimitLayer::new(policy.clone())
        .stale_cache(StaleCache::new(1 << 20))
        .degrade(async |limited| (limited.path() == "/lesser").then(|| Response::new("less")));
    assert_eq!(get(&layer).await.body(), "hello");

    server.process.kill();
    for (path, expected) in [("/", (200, "stale")), ("/lesser", (200, "handler")), ("/new", (503, ""))] {
        let response = send(&layer, Request::get(path)).await;
        assert_eq!(outline(&response, ["weirgate-degraded", "weirgate-outage"]), (expected.0, [expected.1, "true"]));
    }
    let counts = policy.stats().rules[0].counts;
    assert_eq!((counts.degraded, counts.denied, policy.store().stats().outage_answers), (2, 1, 3));
}
