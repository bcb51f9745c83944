//! The JSON that a verb answers with.

use hyper::StatusCode;
use serde::Serialize;
use weirgate::http::LimitHeaders;
use weirgate::policy::{Decision, Permit, RuleAnswer};

use crate::serve::http::response::{self, Response, state_reason};
use crate::serve::server::is_unavailable;

#[derive(Serialize)]
struct DecisionJson<'a> {
    allowed: bool,
    remaining: Option<u64>,
    delay: f64,
    retry_after: Option<f64>,
    rule: Option<&'a str>,
    reason: Option<&'static str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    outage: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shed: bool,
    rules: Vec<Standing<'a>>,
    shadow_denied: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    permit: Option<String>,
}

/// Where the key stands under one rule. The figures are null if the rule was not consulted.
#[derive(Serialize)]
struct Standing<'a> {
    name: &'a str,
    limit: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
    allowed: Option<bool>,
    remaining: Option<u64>,
    overdrawn: Option<u64>,
    retry_after: Option<f64>,
    reset_after: Option<f64>,
    reason: Option<&'static str>,
}

impl<'a> Standing<'a> {
    fn of(rule: &'a RuleAnswer) -> Self {
        let denied = rule.answer().and_then(Result::err);
        // Where a limit could not be checked, nobody knows what remains of it.
        let known = denied.is_none_or(|denied| denied.reason() != weirgate::Reason::Unavailable);
        Self {
            name: rule.name(),
            limit: rule.quota().to_string(),
            shadow: rule.is_shadow(),
            allowed: rule.is_allowed(),
            remaining: rule.remaining().filter(|_| known),
            overdrawn: rule.overdrawn().filter(|_| known),
            retry_after: rule.retry_after().map(|time| time.as_secs_f64()),
            reset_after: rule.reset_after().filter(|_| known).map(|time| time.as_secs_f64()),
            reason: denied.map(|denied| denied.reason().as_str()),
        }
    }
}

/// The answer to a check or a peek.
pub fn decided(decision: &Decision) -> Response {
    let verdict = decision.verdict();
    let denied = verdict.denied();
    let mut response = response::json(&DecisionJson {
        allowed: verdict.is_allowed(),
        remaining: verdict.rule().and(verdict.answer()).map(|answer| match answer {
            Ok(allowed) => allowed.remaining(),
            Err(denied) => denied.remaining(),
        }),
        delay: verdict.delay().as_secs_f64(),
        retry_after: denied.and_then(|denied| Some(denied.retry_after()?.as_secs_f64())),
        rule: verdict.rule(),
        reason: denied.map(|denied| denied.reason().as_str()),
        outage: verdict.is_outage(),
        shed: verdict.is_shed(),
        rules: decision.rules().iter().map(Standing::of).collect(),
        shadow_denied: decision.shadow_denied().collect(),
        permit: decision.permit().map(Permit::to_string),
    });
    if is_unavailable(&verdict) {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        state_reason(&mut response, "unavailable");
    }
    LimitHeaders::ALL.write(response.headers_mut(), &verdict);
    response
}

/// The answer to a settlement or a reset.
pub fn done() -> Response {
    response::ok("application/json", "{}\n")
}
