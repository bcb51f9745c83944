//! A SaaS API with monthly quotas, a budget of LLM tokens, exports in flight and a login lockout.
//! All of its limits are in `saas.toml`.
//!
//! ```text
//! cargo run --example saas_api --features axum
//! curl -i localhost:3000/v1/complete -H 'X-User: alice' -H 'X-Plan: pro' -d 'a prompt'
//! ```
//!
//! The two headers stand for your own authentication. A real service must not believe them.

use std::{error::Error, net::SocketAddr};

use axum::http::{StatusCode, request::Parts};
use axum::{Router, response::IntoResponse, routing::post};
use weirgate::http::{Identity, RateLimitLayer, Usage};
use weirgate::policy::Policy;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, api()?.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

pub fn api() -> Result<Router, Box<dyn Error>> {
    let limits = RateLimitLayer::new(include_str!("saas.toml").parse::<Policy>()?)
        .identify(identify)
        .error_body(|problem, _| format!("error: {}\n", problem.detail()).into_response());
    let routes = Router::new().route("/login", post(login)).route("/v1/complete", post(complete));
    Ok(routes.route("/v1/export", post("id,total\n")).layer(limits))
}

fn identify(request: &Parts) -> Identity<'_> {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    Identity::new().user(header("x-user")).plan(header("x-plan")).unit_cost("tokens", 1500)
}

async fn login(password: String) -> StatusCode {
    if password == "open sesame" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

async fn complete(usage: Usage, prompt: String) -> String {
    usage.set("tokens", 2 * prompt.len() as u64);
    prompt.to_uppercase()
}
