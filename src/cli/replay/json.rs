//! Output for programs. Times and waits are in seconds.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use weirgate::Reason;

use super::engine::{Decision, Subject, micros};
use super::parse::SECOND;
use super::summary::Summary;
use super::traffic::{Record, Traffic};

#[derive(Serialize)]
struct Line<'a> {
    file: &'a str,
    line: u32,
    time: f64,
    key: Option<Cow<'a, str>>,
    allowed: bool,
    remaining: Option<u64>,
    delay: f64,
    retry_after: Option<f64>,
    reason: Option<&'static str>,
    #[serde(flatten)]
    policy: Option<PolicyFields<'a>>,
}

#[derive(Serialize)]
struct PolicyFields<'a> {
    rule: Option<&'a str>,
    exempt: bool,
    shadow_denied: bool,
}

pub fn write_decision(out: &mut impl Write, traffic: &Traffic, record: &Record, decision: &Decision) -> io::Result<()> {
    let denied = decision.denied();
    let line = Line {
        file: &traffic.files[record.file as usize],
        line: record.line,
        time: unix(record.time),
        key: traffic.clients.name(record.client),
        allowed: denied.is_none(),
        remaining: decision.answer.map(|answer| match answer {
            Ok(allowed) => allowed.remaining(),
            Err(denied) => denied.remaining(),
        }),
        delay: seconds(decision.delay),
        retry_after: denied.and_then(|denied| denied.retry_after()).map(seconds),
        reason: denied.map(|denied| match denied.reason() {
            Reason::NeverFits => "never_fits",
            Reason::TableFull => "table_full",
            _ => "too_fast",
        }),
        policy: decision.verdict.as_ref().map(|verdict| PolicyFields {
            rule: verdict.rule(),
            exempt: verdict.is_exempt(),
            shadow_denied: verdict.shadow_denied(),
        }),
    };
    serde_json::to_writer(&mut *out, &line)?;
    out.write_all(b"\n")
}

pub fn write_summary(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let (traffic, totals) = (summary.traffic, &summary.totals);
    let most_denied = summary.most_denied.iter().map(|(client, totals)| {
        let key = traffic.clients.name(*client);
        json!({"key": key, "requests": totals.requests, "denied": totals.denied})
    });
    let mut object = json!({
        "requests": totals.requests,
        "allowed": totals.requests - totals.denied,
        "denied": totals.denied,
        "skipped": traffic.skipped,
        "keys": traffic.clients.len(),
        "keys_denied": summary.clients_denied,
        "delayed": totals.delayed,
        "longest_delay": seconds(totals.longest_delay),
        "denied_within_a_second": totals.doubtful,
        "evictions": summary.usage.evictions,
        "first_time": unix(traffic.first().time),
        "last_time": unix(traffic.last().time),
        "most_denied": Value::from_iter(most_denied),
    });
    match &summary.usage.of {
        Subject::Quota { quota, peak } => {
            object["limit"] = quota.to_string().into();
            object["algorithm"] = quota.algorithm().to_string().into();
            object["peak_keys_in_debt"] = peak.keys.into();
        }
        Subject::Policy { rules, .. } => {
            object["exempt"] = totals.exempt.into();
            object["shadow_denied"] = totals.shadow_denied.into();
            object["rules"] = Value::from_iter(rules.iter().map(|(rule, peak)| {
                json!({
                    "name": rule.name,
                    "limit": rule.quota.to_string(),
                    "algorithm": rule.quota.algorithm().to_string(),
                    "shadow": rule.shadow,
                    "allowed": rule.counts.allowed,
                    "denied": rule.counts.denied,
                    "shadow_denied": rule.counts.shadow_denied,
                    "peak_keys_in_debt": peak.keys,
                    "evictions": rule.evictions,
                })
            }));
        }
    }
    writeln!(out, "{object}")
}

fn unix(time: u64) -> f64 {
    time as f64 / SECOND as f64
}

fn seconds(wait: Duration) -> f64 {
    unix(micros(wait))
}
