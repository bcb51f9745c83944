//! Settling in the layer. The same scenarios run on a local policy and on two servers with one Redis.

use std::io;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use http::request::Builder;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tower::{Layer, ServiceExt, service_fn};
use weirgate::Quota;
use weirgate::http::{Identity, RateLimitLayer, ResponseBody, Usage};

use crate::support::PATIENCE;

/// Makes a test of each scenario. `$fleet` gives, for a policy's text, what must stay alive and two
/// layers that share its limits.
macro_rules! tests {
    ($fleet:ident) => {
        scenarios::tests! { $fleet;
            a_place_comes_back_once_however_the_request_ends: PLACES,
            a_crowd_gets_exactly_its_places: PLACES,
            only_failed_logins_count: LOGINS,
            five_of_forty_parallel_guesses_pass: LOGINS,
            a_login_that_is_abandoned_stays_charged: LOGINS,
            a_grpc_login_goes_by_its_grpc_status: LOGINS,
            an_estimate_is_corrected_by_the_handler: TOKENS,
            use_that_is_reported_after_a_hang_up_is_charged: TOKENS,
            a_limit_given_with_the_request_keeps_the_use: MONTHLY,
        }
    };
    ($fleet:ident; $($scenario:ident: $policy:ident,)*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $scenario() {
            let (_alive, layers) = $fleet(scenarios::$policy).await;
            scenarios::$scenario(layers).await;
        }
    )*};
}
pub(crate) use tests;

pub const PLACES: &str = "rule = [{ name = 'exports', by = ['user'], concurrent = 5 }]";
pub const LOGINS: &str = "rule = [{ name = 'login', by = ['user', 'ip'], limit = '5/day', \
                          count_status = [401], reset_status = [200], lockout = '48h' }]";
pub const TOKENS: &str = "rule = [{ name = 'tokens', by = ['user'], limit = '10000/365days', unit = 'tokens' }]";
pub const MONTHLY: &str = "rule = [{ name = 'monthly', by = ['user'], limit = '3/month', adjustable = true }]";

type Reply = Response<ResponseBody<Body>>;
type Frames = UnboundedSender<io::Result<Frame<Bytes>>>;

/// The path says how to answer. `/stream` leaves the other end of its body in the response.
async fn handle(request: Request<Body>) -> io::Result<Response<Body>> {
    let usage = Usage::of(request.extensions());
    let response = Response::builder().extension(usage);
    let response = match &request.uri().path()[1..] {
        "never" => std::future::pending().await,
        "panic" => std::panic::resume_unwind(Box::new("the handler panics")),
        "error" => return Err(io::ErrorKind::Other.into()),
        "empty" => response.body(Body::empty()),
        "stream" | "grpc" => {
            let (frames, receiver): (Frames, _) = unbounded_channel();
            let kind = if request.uri().path() == "/grpc" { "application/grpc" } else { "text/plain" };
            let body = Body::new(StreamBody::new(UnboundedReceiverStream::new(receiver)));
            response.header("content-type", kind).extension(frames).body(body)
        }
        status => response.status(status).body("text".into()),
    };
    Ok(response.unwrap())
}

fn alice() -> Identity<'static> {
    Identity::new().user("alice").ip([192, 0, 2, 1].into())
}

fn request(path: &str) -> Builder {
    Request::get(path).extension(alice())
}

fn start(layer: &RateLimitLayer, request: Builder) -> impl Future<Output = io::Result<Reply>> + Send + use<> {
    layer.layer(service_fn(handle)).oneshot(request.body(Body::empty()).unwrap())
}

async fn open(layer: &RateLimitLayer, request: Builder) -> Reply {
    start(layer, request).await.unwrap()
}

/// Reads the body as a server does, and gives the head. The body is not dropped, since the request
/// must be settled by the time that the client has its end.
async fn finish(mut reply: Reply) -> Response<()> {
    reply.extensions_mut().clear();
    let (head, mut body) = reply.into_parts();
    while !http_body::Body::is_end_stream(&body) && body.frame().await.transpose().unwrap().is_some() {}
    tokio::spawn(async move {
        tokio::time::sleep(PATIENCE).await;
        drop(body);
    });
    Response::from_parts(head, ())
}

async fn send(layer: &RateLimitLayer, request: Builder) -> Response<()> {
    finish(open(layer, request).await).await
}

async fn statuses(layer: &RateLimitLayer, paths: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for path in paths {
        statuses.push(send(layer, request(path)).await.status().as_u16());
    }
    statuses
}

fn number<B>(response: &Response<B>, name: &str) -> u64 {
    response.headers()[name].to_str().unwrap().parse().unwrap()
}

/// What remains after one more request, which leaves nothing behind under these policies.
async fn remaining(layer: &RateLimitLayer) -> u64 {
    number(&send(layer, request("/204")).await, "x-ratelimit-remaining")
}

/// A request that is dropped is settled in the background.
async fn eventually_remains(layer: &RateLimitLayer, expected: u64) {
    let start = Instant::now();
    while remaining(layer).await != expected {
        assert!(start.elapsed() < PATIENCE, "{} remain, not {expected}", remaining(layer).await);
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn part<T: Clone + Send + Sync + 'static>(reply: &Reply) -> T {
    reply.extensions().get::<T>().unwrap().clone()
}

async fn crowd(layers: &[RateLimitLayer; 2], path: &str) -> Vec<Reply> {
    let tasks: Vec<_> = (0..40).map(|at| tokio::spawn(start(&layers[at % 2], request(path)))).collect();
    let mut replies = Vec::new();
    for task in tasks {
        replies.push(task.await.unwrap().unwrap());
    }
    replies
}

pub async fn a_place_comes_back_once_however_the_request_ends([one, other]: [RateLimitLayer; 2]) {
    // If a place came back twice, it would take one of these with it.
    let _held = [open(&one, request("/stream")).await, open(&other, request("/stream")).await];
    assert_eq!(remaining(&other).await, 2);

    for path in ["/200", "/500", "/empty", "/stream"] {
        send(&one, request(path)).await;
        assert_eq!(remaining(&other).await, 2, "{path}");
    }

    let mut streaming = open(&one, request("/stream")).await;
    part::<Frames>(&streaming).send(Ok(Frame::data("first".into()))).unwrap();
    streaming.body_mut().frame().await.unwrap().unwrap();
    assert_eq!(remaining(&other).await, 1);
    part::<Frames>(&streaming).send(Err(io::ErrorKind::Other.into())).unwrap();
    streaming.body_mut().frame().await.unwrap().unwrap_err();
    eventually_remains(&other, 2).await;
    drop(streaming);

    start(&one, request("/error")).await.unwrap_err();
    eventually_remains(&other, 2).await;
    assert!(tokio::spawn(start(&one, request("/panic"))).await.unwrap_err().is_panic());
    eventually_remains(&other, 2).await;

    // The client hangs up: during the body, during the handler, and during the check.
    drop(open(&one, request("/stream")).await);
    eventually_remains(&other, 2).await;
    let waiting = tokio::spawn(start(&one, request("/never")));
    eventually_remains(&other, 1).await;
    waiting.abort();
    eventually_remains(&other, 2).await;
    for _ in 0..20 {
        let mut checking = std::pin::pin!(start(&one, request("/never")));
        _ = std::future::poll_fn(|cx| std::task::Poll::Ready(checking.as_mut().poll(cx))).await;
        tokio::time::sleep(Duration::ZERO).await;
    }
    eventually_remains(&one, 2).await;
}

pub async fn a_crowd_gets_exactly_its_places(layers: [RateLimitLayer; 2]) {
    let replies = crowd(&layers, "/stream").await;
    let (admitted, denied): (Vec<_>, Vec<_>) = replies.into_iter().partition(|reply| reply.status() == 200);
    assert_eq!(admitted.len(), 5);
    assert_eq!(admitted[0].headers()["ratelimit-policy"], r#""exports";q=5;qu="concurrent-requests""#);
    assert_eq!((denied[0].status().as_u16(), number(&denied[0], "retry-after")), (429, 1));
    for reply in admitted {
        finish(reply).await;
    }
    // If the other layer held all five, this one still has its denial cached.
    eventually_remains(&layers[0], 4).await;
}

pub async fn only_failed_logins_count([one, other]: [RateLimitLayer; 2]) {
    assert_eq!(statuses(&one, &["/401", "/401", "/400", "/500", "/302", "/401"]).await, [401, 401, 400, 500, 302, 401]);
    assert_eq!(remaining(&other).await, 1);
    send(&one, request("/empty")).await;
    assert_eq!(remaining(&other).await, 4);

    // A form that answers a wrong password with 200.
    let form = open(&one, request("/200")).await;
    part::<Usage>(&form).set_status(StatusCode::UNAUTHORIZED);
    finish(form).await;
    assert_eq!(statuses(&other, &["/401"; 5]).await, [401, 401, 401, 401, 429]);
    let locked = send(&one, request("/200")).await;
    assert_eq!(locked.status(), 429);
    assert!(number(&locked, "retry-after") > 47 * 3600);
}

pub async fn five_of_forty_parallel_guesses_pass(layers: [RateLimitLayer; 2]) {
    assert_eq!(crowd(&layers, "/401").await.iter().filter(|reply| reply.status() == 401).count(), 5);
}

pub async fn a_login_that_is_abandoned_stays_charged([one, other]: [RateLimitLayer; 2]) {
    start(&one, request("/error")).await.unwrap_err();
    let waiting = tokio::spawn(start(&one, request("/never")));
    eventually_remains(&other, 2).await;
    waiting.abort();
    waiting.await.unwrap_err();
    assert_eq!(statuses(&one, &["/401"; 4]).await, [401, 401, 401, 429]);
}

pub async fn a_grpc_login_goes_by_its_grpc_status([one, other]: [RateLimitLayer; 2]) {
    for (code, expected) in [("16", 3), ("16", 2), ("2", 2), ("0", 4)] {
        let call = open(&one, request("/grpc")).await;
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), HeaderValue::from_static(code))]);
        part::<Frames>(&call).send(Ok(Frame::trailers(trailers))).unwrap();
        finish(call).await;
        assert_eq!(remaining(&other).await, expected, "{code}");
    }
}

async fn estimated(layer: &RateLimitLayer) -> Reply {
    open(layer, request("/stream").extension(alice().unit_cost("tokens", 1500))).await
}

pub async fn an_estimate_is_corrected_by_the_handler([one, other]: [RateLimitLayer; 2]) {
    finish(estimated(&one).await).await;
    assert_eq!(remaining(&other).await, 8500);

    let mut reply = estimated(&one).await;
    for _ in 0..2 {
        part::<Usage>(&reply).add("tokens", 100);
        part::<Frames>(&reply).send(Ok(Frame::data("words".into()))).unwrap();
        assert_eq!(reply.body_mut().frame().await.unwrap().unwrap().into_data().unwrap(), "words");
    }
    assert_eq!(remaining(&other).await, 7000);
    finish(reply).await;
    assert_eq!(remaining(&other).await, 8300);

    let reply = estimated(&one).await;
    part::<Usage>(&reply).add("tokens", 7);
    part::<Usage>(&reply).set("tokens", 48_300);
    finish(reply).await;
    let denied = send(&other, request("/200")).await;
    // It is 40,000 overdrawn, which is four periods.
    assert_eq!((denied.status().as_u16(), number(&denied, "retry-after") / (365 * 86_400)), (429, 4));
}

pub async fn use_that_is_reported_after_a_hang_up_is_charged([one, other]: [RateLimitLayer; 2]) {
    for (early, at_the_hang_up, in_the_end) in [(Some(100), 9900, 7000), (None, 5500, 4000)] {
        let reply = estimated(&one).await;
        let usage = part::<Usage>(&reply);
        early.inspect(|&early| usage.add("tokens", early));
        drop(reply);
        eventually_remains(&other, at_the_hang_up).await;
        usage.set("tokens", 3000);
        drop(usage);
        eventually_remains(&other, in_the_end).await;
    }
}

pub async fn a_limit_given_with_the_request_keeps_the_use([one, other]: [RateLimitLayer; 2]) {
    assert_eq!(statuses(&one, &["/200"; 4]).await, [200, 200, 200, 429]);
    let raised = || request("/200").extension(alice().limit("monthly", Quota::per_month(5)));
    let first = send(&one, raised()).await;
    assert_eq!(first.headers()["ratelimit-policy"], r#""monthly";q=5"#);
    assert_eq!(
        [first, send(&other, raised()).await, send(&other, raised()).await].map(|it| it.status()),
        [200, 200, 429]
    );
}
