//! An axum shop with limits by address, user and endpoint, two plans, and degraded answers.
//!
//! ```text
//! cargo run --example axum_shop --features axum
//! curl -i localhost:3000/orders -H 'Authorization: Bearer alice-token'
//! ```
//!
//! Repeat a request to reach its limit. `/orders` and `POST /login` then answer 429,
//! `/recommendations` falls back to the best sellers, and `/catalog` is served stale.

use std::error::Error;
use std::net::SocketAddr;

use axum::extract::Request;
use axum::http::{Response, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use tokio::net::TcpListener;
use weirgate::http::{Identity, Limited, RateLimitLayer, StaleCache};
use weirgate::policy::Policy;

const POLICY: &str = r#"
[exempt]
paths = ["/healthz"]

[[rule]]
name = "per-address"
by = ["ip"]
limit = "20/s burst 100"

[[rule]]
name = "per-user"
by = ["user"]
limit = "5/min"
plans = { pro = "60/min" }

[[rule]]
name = "login"
by = ["ip", "endpoint"]
methods = ["POST"]
paths = ["/login"]
algorithm = "sliding-log"
limit = "3/min"

[[rule]]
name = "expensive"
by = ["ip", "endpoint"]
paths = ["/catalog", "/recommendations"]
limit = "2/min"
"#;

#[derive(Clone, Copy)]
struct Account {
    name: &'static str,
    plan: &'static str,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, shop()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

pub fn shop() -> Result<Router, Box<dyn Error>> {
    let limits = RateLimitLayer::new(POLICY.parse::<Policy>()?)
        .identify(|request| match request.extensions.get::<Account>() {
            Some(account) => Identity::new().user(account.name).plan(account.plan),
            None => Identity::new(),
        })
        .degrade(best_sellers)
        .stale_cache(StaleCache::new(16 << 20));

    // The layer added last runs first, so the account is known by the time the limits are checked.
    Ok(Router::new()
        .route("/healthz", get("ok\n"))
        .route("/login", post("welcome\n"))
        .route("/orders", get(orders))
        .route("/catalog", get(([(header::CACHE_CONTROL, "public")], "gates, pumps, weirs\n")))
        .route("/recommendations", get("picked for you: a brass sluice\n"))
        .layer(limits)
        .layer(middleware::map_request(authenticate)))
}

/// Stands for your own authentication. It turns nobody away, so guesses at a token are limited too.
async fn authenticate(mut request: Request) -> Request {
    let account = match request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes()) {
        Some(b"Bearer alice-token") => Account { name: "alice", plan: "free" },
        Some(b"Bearer bob-token") => Account { name: "bob", plan: "pro" },
        _ => return request,
    };
    request.extensions_mut().insert(account);
    request
}

async fn orders(account: Option<Extension<Account>>) -> Result<impl IntoResponse, StatusCode> {
    let Extension(account) = account.ok_or(StatusCode::UNAUTHORIZED)?;
    // Old orders would mislead, so they stay out of the stale cache.
    Ok(([(header::CACHE_CONTROL, "no-store")], format!("no orders yet for {}\n", account.name)))
}

async fn best_sellers(limited: Limited) -> Option<Response<&'static str>> {
    (limited.path() == "/recommendations").then(|| Response::new("best sellers: pumps\n"))
}
