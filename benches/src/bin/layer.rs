//! What the layer adds to a request, beside tower_governor.
//!
//! ```text
//! cargo run --release -p weirgate-benches --features layer --bin layer
//! ```
//!
//! Requests are made, answered and dropped on one thread, with no socket. Each round times the bare
//! service and both limiters, one after another; a figure is the median over the rounds of a
//! limiter's time less the bare one's. An argument keeps only the rows whose name contains it.
//!
//! For callgrind, a second argument of `bare`, `weirgate` or `governor` sends 100,000 requests to
//! that subject alone, and times nothing.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use axum::response::IntoResponse;
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use weirgate::Quota;
use weirgate::http::{LimitHeaders, RateLimitLayer};
use weirgate::policy::Policy;

const CLIENTS: u32 = 10_000;
const REQUESTS: u32 = 2_000;
const ROUNDS: usize = 101;

struct Row {
    name: &'static str,
    ours: LimitHeaders,
    their_headers: bool,
    admitted: bool,
}

/// Times one round, in nanoseconds a request, and counts the requests that were admitted.
type Subject = Box<dyn FnMut() -> (f64, u32)>;

fn subject<S, B>(mut service: S) -> Subject
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    let mut random = fastrand::Rng::with_seed(1);
    Box::new(move || {
        let mut cx = Context::from_waker(Waker::noop());
        let mut admitted = 0;
        let start = Instant::now();
        for _ in 0..REQUESTS {
            let client = Ipv4Addr::from_bits(0x0a00_0000 + random.u32(..CLIENTS));
            let mut request = Request::new(Body::empty());
            request.extensions_mut().insert(ConnectInfo(SocketAddr::from((client, 4711))));
            assert!(service.poll_ready(&mut cx).is_ready());
            let Poll::Ready(Ok(response)) = pin!(service.call(black_box(request))).poll(&mut cx) else {
                panic!("nothing here waits");
            };
            admitted += u32::from(black_box(&response).status().is_success());
        }
        (start.elapsed().as_nanos() as f64 / f64::from(REQUESTS), admitted)
    })
}

/// The bare service, weirgate and tower_governor, around a plain service or in an axum router.
fn subjects(row: &Row, in_router: bool) -> [Subject; 3] {
    let (interval, burst) =
        if row.admitted { (Duration::from_millis(1), 2_000) } else { (Duration::from_secs(3_600), 1) };
    let quota = Quota::new(1, interval).burst(burst.into());
    let ours = RateLimitLayer::new(Policy::from_quota(quota).unwrap()).headers(row.ours);
    let mut builder = GovernorConfigBuilder::default();
    builder.period(interval).burst_size(burst);

    let plain = service_fn(|_| std::future::ready(Ok(black_box("hello").into_response())));
    let router = || Router::new().route("/", axum::routing::get("hello"));
    macro_rules! behind {
        ($layer:expr) => {
            if in_router { subject(router().layer($layer).with_state(())) } else { subject($layer.layer(plain)) }
        };
    }
    [
        // A router boxes whatever layer it is given, and that is neither limiter's doing.
        behind!(tower::layer::util::Identity::new()),
        behind!(ours),
        if row.their_headers {
            behind!(GovernorLayer::<_, _, Body>::new(builder.use_headers().finish().unwrap()))
        } else {
            behind!(GovernorLayer::<_, _, Body>::new(builder.finish().unwrap()))
        },
    ]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn measure(name: &str, mut subjects: [Subject; 3]) {
    // Until every client has been seen, so that tables have grown and small buckets are empty.
    for subject in &mut subjects {
        (0..80).for_each(|_| _ = subject());
    }
    let rounds: Vec<[(f64, u32); 3]> = (0..ROUNDS).map(|_| subjects.each_mut().map(|subject| subject())).collect();

    let bare = median(rounds.iter().map(|round| round[0].0).collect());
    let [ours, theirs] = [1, 2].map(|at| median(rounds.iter().map(|round| round[at].0 - round[0].0).collect()));
    let [our_share, their_share] = [1, 2].map(|at| {
        let admitted: u32 = rounds.iter().map(|round| round[at].1).sum();
        100.0 * f64::from(admitted) / (f64::from(REQUESTS) * ROUNDS as f64)
    });
    println!(
        "| {name} | {our_share:.0}%, {their_share:.0}% | {bare:.0} | {ours:.0} | {theirs:.0} | {:.2} |",
        ours / theirs
    );
}

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let alone = std::env::args().nth(2).map(|subject| {
        ["bare", "weirgate", "governor"].iter().position(|name| *name == subject).expect("bare, weirgate or governor")
    });
    // The two that tower_governor's `use_headers` puts on an allowed response.
    let same = LimitHeaders::X_LIMIT | LimitHeaders::X_REMAINING;
    let row = |name, ours, their_headers, admitted| Row { name, ours, their_headers, admitted };
    let rows = [
        row("the same two headers", same, true, true),
        row("no headers", LimitHeaders::NONE, false, true),
        row("our five headers, their two", LimitHeaders::ALL, true, true),
        row("denied, the same headers", same | LimitHeaders::X_RESET, true, false),
    ];

    println!("One thread, {CLIENTS} addresses at random; nanoseconds a request.\n");
    println!("| Work | Admitted | Bare | weirgate adds | tower_governor adds | Ratio |");
    println!("|---|---|--:|--:|--:|--:|");
    for (place, in_router) in [("service", false), ("router", true)] {
        for row in &rows {
            let name = format!("{place}: {}", row.name);
            if !name.contains(&filter) {
                continue;
            }
            let mut subjects = subjects(row, in_router);
            match alone {
                Some(at) => (0..100_000 / REQUESTS).for_each(|_| _ = subjects[at]()),
                None => measure(&name, subjects),
            }
        }
    }
}
