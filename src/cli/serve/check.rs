//! `/check` and `/check/nginx`: a proxy describes a request in headers, and reads the status.

use std::net::IpAddr;

use bytes::Bytes;
use hyper::header::{AsHeaderName, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use weirgate::http::{LimitHeaders, Problem, forwarded_address, forwarded_identity};
use weirgate::policy::{Client, Verdict};

use super::refusal::{Cause, Refusal};
use super::routes::state_reason;
use super::server::{Question, Server, is_unavailable, require_trust, trusts};

const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// What the asking proxy understands.
#[derive(Clone, Copy)]
pub enum Dialect {
    /// Caddy and Traefik hand a denial to the client as it is.
    Forward,
    /// `auth_request` turns a 429 into a 500, and closes the connection after any body.
    Nginx,
}

pub async fn answer(
    server: &Server,
    peer: IpAddr,
    headers: &HeaderMap,
    dialect: Dialect,
) -> Result<Response<Bytes>, Refusal> {
    // The snapshot ends with this block, so that a held request keeps no old tables alive.
    let verdict = {
        let snapshot = server.policy.snapshot();
        require_trust(snapshot.client(), peer)?;
        server.decide(&snapshot, question(snapshot.client(), headers)?).await
    };
    if !verdict.delay().is_zero() {
        tokio::time::sleep(verdict.delay()).await;
    }

    let mut response = match dialect {
        Dialect::Forward => Problem::denied(&verdict).map(Problem::into_response).unwrap_or_default(),
        Dialect::Nginx => nginx_response(&verdict),
    };
    LimitHeaders::ALL.write(response.headers_mut(), &verdict);
    Ok(response)
}

fn question<'a>(client: &Client, headers: &'a HeaderMap) -> Result<Question<'a>, Refusal> {
    let name = client.address_header();
    let ip = forwarded_address(headers, name, |hop| trusts(client, hop))
        .map_err(|error| Refusal::new(Cause::NoAddress, format!("{name}: {error}")))?;
    let request = forwarded_identity(headers, client)
        .method(last_line(headers, FORWARDED_METHOD).unwrap_or_default())
        .path(last_line(headers, FORWARDED_URI).unwrap_or_default());
    let user = client.user_header().and_then(|name| last_line(headers, name));
    Ok(Question { request, ip: Some(ip), user })
}

/// Of several lines, the last is the one that a proxy added to the client's.
fn last_line(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&[u8]> {
    headers.get_all(name).iter().next_back().map(HeaderValue::as_bytes)
}

fn nginx_response(verdict: &Verdict) -> Response<Bytes> {
    let mut response = Response::default();
    *response.status_mut() = if verdict.is_allowed() { StatusCode::NO_CONTENT } else { StatusCode::FORBIDDEN };
    if is_unavailable(verdict) {
        state_reason(&mut response, "unavailable");
    }
    response
}
