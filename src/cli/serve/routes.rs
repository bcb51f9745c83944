//! Which route answers a request.

use std::net::IpAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use weirgate::http::Problem;

use super::check::{self, Dialect};
use super::connection::Deadline;
use super::json;
use super::refusal::{Cause, Refusal};
use super::server::{Server, require_trust};

/// The body of `/v1/check`.
const BODY_LIMIT: usize = 64 * 1024;

/// Says why a request was not decided, for proxies that see no body.
const REASON: HeaderName = HeaderName::from_static("weirgate-reason");

pub async fn answer(
    server: &Server,
    peer: IpAddr,
    request: Request<Incoming>,
    deadline: &Deadline,
) -> Response<Full<Bytes>> {
    let response = route(server, peer, request, deadline).await.unwrap_or_else(|refusal| {
        server.telemetry.report(peer, &refusal);
        let mut response = Problem::new(refusal.cause.status(), refusal.detail).into_response();
        state_reason(&mut response, refusal.cause.label());
        response
    });
    response.map(Full::new)
}

async fn route(
    server: &Server,
    peer: IpAddr,
    mut request: Request<Incoming>,
    deadline: &Deadline,
) -> Result<Response<Bytes>, Refusal> {
    if request.method() == Method::POST && request.uri().path() == "/v1/check" {
        require_trust(server.policy.snapshot().client(), peer)?;
        // A pipelined request has been read along with the one before it.
        deadline.begin_request();
        let body = read_body(request.body_mut()).await?;
        deadline.lift();
        return json::check(server, &body).await;
    }

    deadline.lift();
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    Ok(match request.uri().path() {
        // Any method: some proxies ask with the client's.
        "/check" => check::answer(server, peer, request.headers(), Dialect::Forward).await?,
        "/check/nginx" => check::answer(server, peer, request.headers(), Dialect::Nginx).await?,
        "/v1/check" => wrong_method("POST"),
        "/v1/denied" | "/metrics" | "/healthz" if !reads => wrong_method("GET, HEAD"),
        "/v1/denied" => {
            require_trust(server.policy.snapshot().client(), peer)?;
            json::response(&server.most_denied.report())
        }
        "/metrics" => ok(weirgate::metrics::CONTENT_TYPE, server.telemetry.scrape().await),
        "/healthz" => ok("text/plain", "ok\n"),
        _ => {
            let detail = "the routes are /check, /check/nginx, /v1/check, /v1/denied, /metrics and /healthz";
            Problem::new(StatusCode::NOT_FOUND, detail).into_response()
        }
    })
}

async fn read_body(body: &mut Incoming) -> Result<Bytes, Refusal> {
    let too_large = || Refusal::new(Cause::TooLarge, format!("the body is over {BODY_LIMIT} bytes"));
    if body.size_hint().lower() > BODY_LIMIT as u64 {
        return Err(too_large());
    }
    match Limited::new(body, BODY_LIMIT).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Refusal::new(Cause::Malformed, error)),
    }
}

pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn state_reason(response: &mut Response<Bytes>, reason: &'static str) {
    response.headers_mut().insert(REASON, HeaderValue::from_static(reason));
}

fn wrong_method(allowed: &'static str) -> Response<Bytes> {
    let detail = format!("this route takes {allowed}");
    let mut response = Problem::new(StatusCode::METHOD_NOT_ALLOWED, detail).into_response();
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}
