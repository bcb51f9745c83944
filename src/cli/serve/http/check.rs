//! The routes under `/check`: a proxy describes a request in headers, and reads the status.

use std::net::IpAddr;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use weirgate::http::{LimitHeaders, Problem, forwarded_address};
use weirgate::policy::{Client, Request, Verdict};

use super::peer::Peer;
use super::response::{self, Response, state_reason};
use crate::serve::server::{Cause, Question, Server, ServerRefusal, is_unavailable, require_trust, trusts};

/// The seconds for which the proxy will wait. nginx passes a request for which it waited in vain.
const MAX_DELAY: HeaderName = HeaderName::from_static("weirgate-max-delay");

/// What the asking proxy sends and understands.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Caddy and Traefik hand a denial to the client as it is.
    Forward,
    /// `auth_request` turns a 429 into a 500, and closes the connection after any body.
    Nginx,
    /// As nginx, but with `auth-keepalive` it also turns any admission but 200 into a 500.
    IngressNginx,
}

/// The names of the headers that are believed.
struct Sources<'a> {
    address: &'a str,
    method: &'a str,
    path: &'a str,
    user: Option<&'a str>,
    plan: Option<&'a str>,
}

impl Dialect {
    fn sources(self, client: &Client) -> Sources<'_> {
        match self {
            // It passes on all of the client's headers but those that it writes itself. So any that the policy
            // names could be forged.
            Self::IngressNginx => Sources {
                address: "x-real-ip",
                method: "x-original-method",
                path: "x-original-url",
                user: None,
                plan: None,
            },
            Self::Forward | Self::Nginx => Sources {
                address: client.address_header(),
                method: client.method_header(),
                path: client.path_header(),
                user: client.user_header(),
                plan: client.plan_header(),
            },
        }
    }
}

pub async fn answer(
    server: &Server,
    peer: &Peer<'_>,
    headers: &HeaderMap,
    dialect: Dialect,
) -> Result<Response, ServerRefusal> {
    let snapshot = server.snapshot();
    require_trust(snapshot.client(), peer.ip)?;
    let sources = dialect.sources(snapshot.client());
    let ip = address(snapshot.client(), headers, sources.address)?;
    let (client, max_delay) = (snapshot.client().group(ip), max_delay(headers)?);
    let max_delay = if server.holds.has_room(client) { max_delay } else { Duration::ZERO };
    let question = question(&sources, headers, ip, max_delay);
    let verdict = server.check_for_proxy(&snapshot, peer.ip, &question).await?;
    drop(snapshot);

    let delay = verdict.delay();
    if !delay.is_zero() {
        let Some(_hold) = server.holds.take(client) else {
            return Ok(cannot_hold(server, peer.ip, delay, dialect));
        };
        // Boxed, so that the future of every other request stays small.
        if tokio::time::timeout(delay, Box::pin(peer.departure())).await.is_ok() {
            let detail = format!("the peer hung up on a request that was held for {delay:.1?}");
            return Err(ServerRefusal::new(Cause::Abandoned, detail));
        }
    }

    let mut response = match dialect {
        Dialect::Forward => Problem::denied(&verdict).map(Problem::into_response).unwrap_or_default(),
        Dialect::Nginx => nginx_response(&verdict, StatusCode::NO_CONTENT),
        Dialect::IngressNginx => nginx_response(&verdict, StatusCode::OK),
    };
    LimitHeaders::ALL.write(response.headers_mut(), &verdict);
    Ok(response)
}

fn address(client: &Client, headers: &HeaderMap, name: &str) -> Result<IpAddr, ServerRefusal> {
    forwarded_address(headers, name, |hop| trusts(client, hop))
        .map_err(|error| ServerRefusal::new(Cause::NoAddress, format!("{name}: {error}")))
}

fn max_delay(headers: &HeaderMap) -> Result<Duration, ServerRefusal> {
    let Some(line) = headers.get(MAX_DELAY) else { return Ok(Duration::MAX) };
    let seconds = line.to_str().ok().and_then(|text| Duration::try_from_secs_f64(text.parse().ok()?).ok());
    seconds.ok_or_else(|| ServerRefusal::new(Cause::Malformed, format!("{MAX_DELAY} is not a number of seconds")))
}

fn question<'a>(sources: &Sources<'_>, headers: &'a HeaderMap, ip: IpAddr, max_delay: Duration) -> Question<'a> {
    // Of several lines, the last is the one that a proxy added to the client's.
    let last_line = |name: &str| headers.get_all(name).iter().next_back().map_or(&[][..], HeaderValue::as_bytes);
    let [user, plan] = [sources.user, sources.plan].map(|name| name.map(last_line).unwrap_or_default());
    Question {
        request: Request::new().plan(plan).headers(headers).max_delay(max_delay),
        ip: Some(ip),
        user,
        method: last_line(sources.method),
        path: without_origin(last_line(sources.path)),
    }
}

/// The path and query of an absolute URL, such as ingress-nginx sends.
///
/// The proxy has pasted the client's `Host` into it. nginx lets that hold `?` and `#`, which would
/// hide the path from a reader of URLs, but never `/`. So the path begins at the third slash.
fn without_origin(url: &[u8]) -> &[u8] {
    if url.starts_with(b"/") {
        return url;
    }
    let mut parts = url.splitn(4, |&byte| byte == b'/');
    match (parts.next(), parts.next(), parts.nth(1)) {
        (Some([.., b':']), Some([]), Some(rest)) => &url[url.len() - rest.len() - 1..],
        _ => url,
    }
}

/// Denies a request that has a turn in a leaky bucket, but no room to wait for it.
fn cannot_hold(server: &Server, peer: IpAddr, delay: Duration, dialect: Dialect) -> Response {
    let detail = format!("the request's turn comes in {delay:.1?}, and too many requests are waiting");
    let refusal = ServerRefusal::new(Cause::CannotHold, detail);
    server.telemetry.report(peer, &refusal);

    let mut response = response::refused(refusal);
    response.headers_mut().insert(RETRY_AFTER, (delay.as_secs() + 1).into());
    if dialect != Dialect::Forward {
        *response.status_mut() = StatusCode::FORBIDDEN;
        response.headers_mut().remove(CONTENT_TYPE);
        response.body_mut().clear();
    }
    response
}

fn nginx_response(verdict: &Verdict, admitted: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = if verdict.is_allowed() { admitted } else { StatusCode::FORBIDDEN };
    if is_unavailable(verdict) {
        state_reason(&mut response, "unavailable");
    } else if verdict.is_blocked() {
        state_reason(&mut response, "blocked");
    } else if verdict.is_shed() {
        state_reason(&mut response, "shed");
    }
    response
}
