//! What the stale cache keeps, and who may be given it.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::any;
use bytes::Bytes;
use http::request::Builder;
use http::{HeaderName, StatusCode};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use weirgate::http::{Identity, RateLimitLayer, StaleCache};

use crate::harness::{Server, call, get, layer, peer, rule};
use crate::support::curl::Reply;

/// A cache behind a rule that allows every request but those marked as limited.
struct Cache(RateLimitLayer);

impl Cache {
    fn new() -> Self {
        Self::with(StaleCache::new(1 << 20))
    }

    fn with(settings: StaleCache) -> Self {
        Self(layer(&rule("r", "", "1000000/s")).stale_cache(settings))
    }

    async fn allowed<R>(&self, request: Builder, response: R)
    where
        R: IntoResponse + Clone + Send + Sync + 'static,
    {
        let reply = call(&self.0, &Router::new().fallback(any(response)), request).await;
        assert_eq!(reply.header("weirgate-degraded"), None);
    }

    async fn limited(&self, request: Builder) -> Reply {
        let identity = request.extensions_ref().unwrap().get::<Identity>().cloned();
        let request = request.extension(identity.unwrap_or_default().cost(u64::MAX));
        call(&self.0, &Router::new(), request).await
    }

    async fn has(&self, request: Builder) -> bool {
        let reply = self.limited(request).await;
        let is_stale = reply.header("weirgate-degraded") == Some("stale");
        assert_eq!(reply.status, if is_stale { 200 } else { 429 });
        is_stale
    }
}

const PUBLIC: ([(&str, &str); 1], &str) = ([("cache-control", "max-age=5, Public")], "page");

#[tokio::test]
async fn the_last_good_response_comes_back_marked() {
    let cache = Cache::new();
    cache.allowed(get("/"), "old").await;
    let own = [("etag", "\"2\""), ("age", "700"), ("cache-control", "max-age=900")];
    cache.allowed(get("/"), (own, "new")).await;
    for status in [500, 503, 304, 429] {
        cache.allowed(get("/"), (StatusCode::from_u16(status).unwrap(), "bad")).await;
    }

    let reply = cache.limited(get("/")).await;
    assert_eq!((reply.status, &*reply.body, reply.header("etag")), (200, "new", Some("\"2\"")));
    assert_eq!(reply.header("weirgate-degraded"), Some("stale"));
    assert_eq!(reply.header("cache-control"), Some("no-store"));
    assert!((700..760).contains(&reply.header("age").unwrap().parse().unwrap()));
}

#[tokio::test]
async fn nobody_gets_the_response_of_another() {
    let senders: [fn(&str) -> Builder; 9] = [
        |who| get("/").header("authorization", who),
        |who| get("/").header("cookie", "theme=dark").header("cookie", who),
        |who| get("/").header("x-unheard-of-token", who),
        |who| get("/").header("host", who),
        |who| get("/").header("accept-encoding", who),
        |who| get("/").extension(Identity::new().user(who.to_owned())),
        |who| get("/").extension(Identity::new().plan(who.to_owned())),
        |who| get(&format!("/?token={who}")),
        |who| get(&format!("http://{who}.example/")),
    ];
    for (case, sender) in senders.into_iter().enumerate() {
        // Not even when the application has wrongly called it public.
        let cache = Cache::new();
        cache.allowed(sender("alice"), PUBLIC).await;
        assert!(cache.has(sender("alice")).await, "{case}");
        assert!(!cache.has(sender("bob")).await, "{case}");
        assert!(!cache.has(get("/")).await, "{case}");
    }
}

#[tokio::test]
async fn fields_cannot_run_into_each_other() {
    let cache = Cache::new();
    cache.allowed(get("/").extension(Identity::new().user("ab").plan("c")), "page").await;
    assert!(!cache.has(get("/").extension(Identity::new().user("a").plan("bc"))).await);
}

#[tokio::test]
async fn only_a_public_response_goes_to_another_address() {
    let cache = Cache::new();
    cache.allowed(get("/own"), "page").await;
    cache.allowed(get("/public"), PUBLIC).await;
    assert!(!cache.has(get("/own").extension(peer("192.0.2.2"))).await);
    assert!(cache.has(get("/public").extension(peer("192.0.2.2"))).await);
}

#[tokio::test]
async fn impersonal_headers_may_differ_unless_vary_names_them() {
    let cache = Cache::with(StaleCache::new(1 << 20).ignore_header(HeaderName::from_static("x-hop")));
    for name in ["user-agent", "x-request-id", "sec-ch-ua", "x-hop"] {
        cache.allowed(get("/").header(name, "a"), "page").await;
        assert!(cache.has(get("/").header(name, "b")).await, "{name}");

        let vary = [("vary", "Accept".to_owned()), ("vary", format!("Origin, {}", name.to_uppercase()))];
        cache.allowed(get("/").header(name, "a"), (AppendHeaders(vary), "page")).await;
        assert!(cache.has(get("/").header(name, "a")).await, "{name}");
        assert!(!cache.has(get("/").header(name, "b")).await, "{name}");
        assert!(!cache.has(get("/")).await, "{name}");
    }
}

#[tokio::test]
async fn a_response_that_may_not_be_kept_also_ends_the_one_before() {
    for (status, header) in [
        (200, ("cache-control", "max-age=5,PRIVATE")),
        (200, ("cache-control", "private=\"x-name\"")),
        (200, ("cache-control", "public, no-store")),
        (200, ("cache-control", "no-cache")),
        (200, ("cache-control", "must-revalidate")),
        (200, ("set-cookie", "session=1")),
        (200, ("vary", "accept, *")),
        (200, ("vary", "not a name")),
        (200, ("trailer", "digest")),
        (206, ("content-range", "bytes 0-3/9")),
        (302, ("location", "/login")),
        (401, ("www-authenticate", "Bearer")),
        (404, ("x-own", "1")),
    ] {
        let cache = Cache::new();
        cache.allowed(get("/"), "page").await;
        cache.allowed(get("/"), PUBLIC).await;
        cache.allowed(get("/"), (StatusCode::from_u16(status).unwrap(), [header], "page")).await;
        assert!(!cache.has(get("/")).await, "{status} {header:?}");
    }
}

#[tokio::test]
async fn only_plain_gets_take_part() {
    let unusual: [fn() -> Builder; 4] = [
        || get("/").method("POST"),
        || get("/").method("HEAD"),
        || get("/").header("range", "bytes=0-1"),
        || get("/").header("cache-control", "no-store"),
    ];
    for request in unusual {
        let cache = Cache::new();
        cache.allowed(request(), "page").await;
        assert!(!cache.has(get("/")).await);
        cache.allowed(get("/"), "page").await;
        assert!(!cache.has(request()).await);
    }
}

#[tokio::test]
async fn old_and_large_responses_are_not_served() {
    let cache = Cache::with(StaleCache::new(1 << 20).max_body(4));
    for (body, kept) in [("", true), ("four", true), ("five!", false)] {
        cache.allowed(get("/"), body).await;
        assert_eq!(cache.has(get("/")).await, kept, "{body}");
    }

    let cache = Cache::with(StaleCache::new(1 << 20).max_age(Duration::from_millis(1)));
    cache.allowed(get("/"), "page").await;
    std::thread::sleep(Duration::from_millis(2));
    assert!(!cache.has(get("/")).await);
}

#[tokio::test]
async fn the_least_recently_used_make_room() {
    let cache = Cache::with(StaleCache::new(100_000));
    let page = "x".repeat(9_000);
    for number in 0..50 {
        cache.allowed(get(&format!("/{number}")), page.clone()).await;
        cache.allowed(get(&format!("/{number}")), page.clone()).await;
        assert!(cache.has(get("/0")).await);
    }
    // One that could never fit drives nothing out.
    cache.allowed(get("/huge"), "x".repeat(100_000)).await;

    let mut kept = Vec::new();
    for number in 0..50 {
        if cache.has(get(&format!("/{number}"))).await {
            kept.push(number);
        }
    }
    assert_eq!(kept, [0, 41, 42, 43, 44, 45, 46, 47, 48, 49]);
}

/// A body in pieces, where `None` is an error. It never ends by itself.
struct Pieces(VecDeque<Option<&'static str>>, Option<u64>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.0.pop_front() {
            Some(Some(piece)) => Poll::Ready(Some(Ok(Frame::data(piece.into())))),
            Some(None) => Poll::Ready(Some(Err(io::ErrorKind::BrokenPipe.into()))),
            None => Poll::Pending,
        }
    }

    fn size_hint(&self) -> SizeHint {
        self.1.map(SizeHint::with_exact).unwrap_or_default()
    }
}

#[tokio::test]
async fn pieces_pass_at_once_and_only_a_whole_body_is_kept() {
    for (pieces, length, kept) in [
        (vec![Some("ab"), Some("cd")], Some(4), true),
        (vec![Some("ab"), Some("cd")], None, false),
        (vec![Some("ab"), Some("cd")], Some(3), false),
        (vec![Some("ab"), None, Some("cd")], Some(4), false),
        (vec![Some("ab")], Some(4), false),
    ] {
        let cache = Cache::new();
        let service = cache.0.layer(tower::service_fn(|_| {
            std::future::ready(http::Response::builder().body(Pieces(pieces.clone().into(), length)))
        }));
        let response = service.oneshot(get("/").body(Body::empty()).unwrap()).await.unwrap();
        let mut body = response.into_body();
        for piece in &pieces {
            let frame = body.frame().await.unwrap().ok();
            assert_eq!(frame.map(|frame| frame.into_data().unwrap()), piece.map(Bytes::from));
        }
        drop(body);
        let reply = cache.limited(get("/")).await;
        assert_eq!((reply.status, reply.body == "abcd"), (if kept { 200 } else { 429 }, kept));
    }
}

#[test]
fn nested_routers_do_not_share_a_path() {
    let layer = layer(&rule("r", "ip", "1/min")).stale_cache(StaleCache::new(1 << 20));
    let part = |text| Router::new().route("/page", any(text)).layer(layer.clone());
    let server = Server::axum(Router::new().nest("/a", part("a")).nest("/b", part("b")));
    assert_eq!(server.curl("/a/page").send().status, 200);
    assert_eq!(server.curl("/b/page").send().status, 429);
    let stale = server.curl("/a/page").send();
    assert_eq!((&*stale.body, stale.header("weirgate-degraded")), ("a", Some("stale")));
}

#[tokio::test]
async fn clients_behind_an_untrusted_proxy_are_kept_apart() {
    for name in ["x-forwarded-for", "x-real-ip", "true-client-ip", "cf-connecting-ip"] {
        let layer = RateLimitLayer::new(weirgate::Quota::per_day(1)).stale_cache(StaleCache::new(1 << 20));
        for (client, status) in [("10.0.0.5", 200), ("203.0.113.9", 429), ("10.0.0.5", 200)] {
            let reply = call(&layer, &crate::harness::hello(), get("/").header(name, client)).await;
            assert_eq!(reply.status, status, "{name}: {client}");
        }
    }
}

#[tokio::test]
async fn a_get_with_a_body_is_neither_kept_nor_answered() {
    for (bodies, expected) in [(["a", "b"], 429), (["", "b"], 429), (["a", ""], 429), (["", ""], 200)] {
        let layer = RateLimitLayer::new(weirgate::Quota::per_day(1)).stale_cache(StaleCache::new(1 << 20));
        let app = crate::harness::hello().layer(layer);
        let send = |body| tower::ServiceExt::oneshot(app.clone(), get("/").body(String::from(body)).unwrap());
        http_body_util::BodyExt::collect(send(bodies[0]).await.unwrap().into_body()).await.unwrap();
        assert_eq!(send(bodies[1]).await.unwrap().status(), expected, "{bodies:?}");
    }
}

#[tokio::test]
async fn a_response_that_is_no_longer_public_ends_the_public_one() {
    let layer = RateLimitLayer::new(weirgate::Quota::per_day(2)).stale_cache(StaleCache::new(1 << 20));
    let app = |directive| axum::Router::new().fallback(axum::routing::any(([("cache-control", directive)], "hello")));
    let other = |path| get(path).extension(crate::harness::peer("192.0.2.2"));
    call(&layer, &app("public"), get("/")).await;
    for (path, status) in [("/a", 200), ("/a", 200), ("/", 200)] {
        assert_eq!(call(&layer, &app("public"), other(path)).await.status, status);
    }
    call(&layer, &app("max-age=1"), get("/")).await;
    assert_eq!(call(&layer, &app("public"), other("/")).await.status, 429);
}

#[tokio::test]
async fn a_successful_write_invalidates_its_url_for_everyone() {
    let reader = |path| get(path).header("host", "Shop.example:443").header("authorization", "alice");
    let writer = |method, url| get(url).method(method).header("authorization", "bob").extension(peer("192.0.2.2"));
    for (method, url, status, kept) in [
        ("DELETE", "https://shop.example/item?id=1", 204, false),
        ("PUT", "https://shop.example/item?id=1", 200, false),
        ("POST", "https://shop.example/item?id=1", 303, false),
        ("PURGE", "https://shop.example/item?id=1", 200, false),
        ("DELETE", "https://shop.example/item?id=1", 403, true),
        ("DELETE", "https://shop.example/item?id=1", 500, true),
        ("OPTIONS", "https://shop.example/item?id=1", 200, true),
        ("DELETE", "https://shop.example/item?id=2", 204, true),
        ("DELETE", "https://other.example/item?id=1", 204, true),
    ] {
        let cache = Cache::new();
        cache.allowed(reader("/item?id=1"), "page").await;
        cache.allowed(writer(method, url), StatusCode::from_u16(status).unwrap()).await;
        assert_eq!(cache.has(reader("/item?id=1")).await, kept, "{method} {url} {status}");
        cache.allowed(reader("/item?id=1"), "page").await;
        assert!(cache.has(reader("/item?id=1")).await);
    }

    for (host, location, kept) in [
        ("https://shop.example/new", "/item", false),
        ("https://shop.example/new", "https://shop.example/item", false),
        ("https://other.example/new", "https://shop.example/item", true),
    ] {
        let cache = Cache::new();
        cache.allowed(reader("/item"), PUBLIC).await;
        cache.allowed(writer("POST", host), (StatusCode::CREATED, [("location", location)])).await;
        assert_eq!(cache.has(reader("/item")).await, kept, "{host} {location}");
    }
}

#[tokio::test]
async fn a_write_counts_if_its_client_hangs_up_and_not_if_it_is_denied() {
    let cache = Cache::new();
    cache.allowed(get("/"), "page").await;
    assert_eq!(cache.limited(get("/").method("DELETE")).await.status, 429);
    assert!(cache.has(get("/")).await);

    let mut service = cache.0.layer(Router::new().fallback(any(std::future::pending::<()>)));
    drop(tower::Service::call(&mut service, get("/").method("DELETE").body(Body::empty()).unwrap()));
    assert!(!cache.has(get("/")).await);
}

#[tokio::test]
async fn nothing_is_served_past_its_s_maxage() {
    for (control, age, kept) in [
        ("s-maxage=600", "0", true),
        ("public, S-MaxAge=\"600\"", "10, 900", true),
        ("s-maxage=99999999999999999999999", "0", true),
        ("s-maxage=0", "0", false),
        ("s-maxage=600", "600", false),
        ("s-maxage=600, s-maxage=0", "0", false),
        ("s-maxage=soon", "0", false),
        ("s-maxage", "0", false),
    ] {
        let cache = Cache::new();
        cache.allowed(get("/"), "older").await;
        cache.allowed(get("/"), ([("cache-control", control), ("age", age)], "page")).await;
        assert_eq!(cache.has(get("/")).await, kept, "{control}, age {age}");
    }

    let cache = Cache::new();
    cache.allowed(get("/"), "older").await;
    cache.allowed(get("/"), ([("cache-control", "public, s-maxage=5"), ("age", "4")], "page")).await;
    std::thread::sleep(Duration::from_secs(1));
    assert!(!cache.has(get("/")).await);
}

#[tokio::test]
async fn no_other_cache_is_told_to_keep_a_stale_answer() {
    let names =
        ["cdn-cache-control", "cloudflare-cdn-cache-control", "surrogate-control", "x-accel-expires", "expires"];
    let cache = Cache::new();
    cache.allowed(get("/"), (names.map(|name| (name, "max-age=3600")), "page")).await;
    let reply = cache.limited(get("/")).await;
    assert_eq!((&*reply.body, reply.header("cache-control")), ("page", Some("no-store")));
    assert_eq!(names.map(|name| reply.header(name)), [None; 5]);
}

#[tokio::test]
async fn a_slow_response_does_not_outlive_a_removal() {
    // The later request comes before the slow one has its head, or before its body is read.
    for after_the_head in [false, true] {
        for (control, method, status, kept) in [
            ("max-age=5", "DELETE", 204, false),
            ("max-age=5", "GET", 404, false),
            ("public", "DELETE", 204, false),
            ("public", "GET", 404, false),
            ("public", "GET", 500, true),
        ] {
            let cache = Cache::new();
            let later = || cache.allowed(get("/").method(method), StatusCode::from_u16(status).unwrap());
            let mut service = cache.0.layer(Router::new().fallback(any(([("cache-control", control)], "deleted"))));
            let slow = tower::Service::call(&mut service, get("/").body(Body::empty()).unwrap());
            if !after_the_head {
                later().await;
            }
            let body = slow.await.unwrap().into_body();
            if after_the_head {
                later().await;
            }
            body.collect().await.unwrap();
            assert_eq!(cache.has(get("/")).await, kept, "{control} {method} {status} {after_the_head}");
        }
    }
}
