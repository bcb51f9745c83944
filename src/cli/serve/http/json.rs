//! `/v1/check`: a service describes a request in JSON, and acts on the answer itself.

use std::collections::BTreeMap;
use std::net::IpAddr;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use weirgate::Reason;
use weirgate::http::{LimitHeaders, forwarded_client};
use weirgate::policy::{Client, Request, Verdict};

use super::response::{self, Response, state_reason};
use crate::serve::server::{Cause, Question, Refusal, Server, is_unavailable, trusts};

/// An unknown field is an error, because a misspelt `user` would silently skip its rules.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"ip": "192.0.2.1"}"#)]
struct Body {
    ip: Option<String>,
    /// A string or an integer.
    user: Option<Value>,
    plan: Option<String>,
    method: Option<String>,
    path: Option<String>,
    cost: Option<u64>,
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Serialize)]
struct Answer<'a> {
    allowed: bool,
    remaining: Option<u64>,
    delay: f64,
    retry_after: Option<f64>,
    rule: Option<&'a str>,
    reason: Option<&'static str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    outage: bool,
}

pub async fn check(server: &Server, body: &[u8]) -> Result<Response, Refusal> {
    // .NET and PowerShell begin UTF-8 with a byte-order mark.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let body: Body = serde_json::from_slice(body)
        .map_err(|error| Refusal::new(Cause::Malformed, format!("the body is not the JSON of a check: {error}")))?;

    let snapshot = server.snapshot();
    let ip = body.ip.filter(|ip| !ip.is_empty());
    let ip = ip.map(|ip| address(&ip, snapshot.client())).transpose()?;
    if ip.is_none() && snapshot.needs_address() {
        return Err(Refusal::new(Cause::NoAddress, "the policy needs the client's address in `ip`"));
    }
    let user = body.user.map(user_name).transpose()?;
    let headers = Vec::from_iter(body.headers.unwrap_or_default());
    let request =
        Request::new().plan(body.plan.as_deref().unwrap_or_default()).cost(body.cost.unwrap_or(1)).headers(&headers);
    let [user, method, path] =
        [&user, &body.method, &body.path].map(|text| text.as_deref().unwrap_or_default().as_bytes());

    let verdict = server.decide(&snapshot, &Question { request, ip, user, method, path }).await;
    let mut response = response::json(&Answer::of(&verdict));
    if is_unavailable(&verdict) {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        state_reason(&mut response, "unavailable");
    }
    LimitHeaders::ALL.write(response.headers_mut(), &verdict);
    Ok(response)
}

/// Reads `ip` as a forwarded address is read, since frameworks give theirs with ports and brackets.
fn address(text: &str, client: &Client) -> Result<IpAddr, Refusal> {
    forwarded_client(text, |hop| trusts(client, hop))
        .map_err(|_| Refusal::new(Cause::NoAddress, "`ip` is not an IP address"))
}

fn user_name(user: Value) -> Result<String, Refusal> {
    match user {
        Value::String(name) => Ok(name),
        Value::Number(id) if !id.is_f64() => Ok(id.to_string()),
        _ => Err(Refusal::new(Cause::Malformed, "`user` is neither a string nor a 64-bit integer")),
    }
}

impl<'a> Answer<'a> {
    fn of(verdict: &'a Verdict) -> Self {
        let denied = verdict.denied();
        Self {
            allowed: verdict.is_allowed(),
            remaining: verdict.answer().map(|answer| match answer {
                Ok(allowed) => allowed.remaining(),
                Err(denied) => denied.remaining(),
            }),
            delay: verdict.delay().as_secs_f64(),
            retry_after: denied.and_then(|denied| Some(denied.retry_after()?.as_secs_f64())),
            rule: verdict.rule(),
            reason: denied.map(|denied| match denied.reason() {
                Reason::NeverFits => "never_fits",
                Reason::TableFull => "table_full",
                Reason::Unavailable => "unavailable",
                _ => "too_fast",
            }),
            outage: verdict.is_outage(),
        }
    }
}
