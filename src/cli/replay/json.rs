//! Output for programs. Times and waits are in seconds.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::debts::micros;
use super::engine::{Decision, RuleUsage, Subject};
use super::summary::{Ranking, Summary};
use crate::text::write_json;
use crate::traffic::{Record, SECOND, Traffic, formats_json};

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
    shadow_rules: Vec<&'a str>,
}

pub fn write_decision(out: &mut impl Write, traffic: &Traffic, record: &Record, decision: &Decision) -> io::Result<()> {
    let denied = decision.denied();
    let verdict = decision.policy.map(|decision| decision.verdict());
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
        reason: denied.map(|denied| denied.reason().as_str()),
        policy: decision.policy.zip(verdict.as_ref()).map(|(decision, verdict)| PolicyFields {
            rule: verdict.rule(),
            exempt: verdict.is_exempt(),
            shadow_denied: verdict.shadow_denied(),
            shadow_rules: decision.shadow_denied().collect(),
        }),
    };
    write_json(out, &line)
}

pub fn write_summary(out: &mut impl Write, summary: &Summary, notes: &[String]) -> io::Result<()> {
    let (traffic, totals) = (summary.traffic, &summary.totals);
    let clients = |ranking: &Ranking| {
        Value::from_iter(ranking.top.iter().map(|(client, totals)| {
            json!({"key": traffic.clients.name(*client), "requests": totals.requests, "denied": totals.denied})
        }))
    };
    let mut object = json!({
        "requests": totals.requests,
        "allowed": totals.requests - totals.denied,
        "denied": totals.denied,
        "skipped": traffic.skipped,
        "keys": traffic.clients.count(),
        "keys_denied": summary.denied.clients,
        "delayed": totals.delayed,
        "longest_delay": seconds(totals.longest_delay),
        "denied_within_a_second": totals.doubtful,
        "evictions": summary.usage.evictions,
        "log_merges": summary.usage.log_merges,
        "first_time": unix(traffic.first().time),
        "last_time": unix(traffic.last().time),
        "heaviest": clients(&summary.heaviest),
        "most_denied": clients(&summary.denied),
        "formats": formats_json(traffic),
        "notes": notes,
    });
    match &summary.usage.of {
        Subject::Quota { quota, peak } => {
            object["limit"] = quota.to_string().into();
            object["algorithm"] = quota.algorithm().to_string().into();
            object["peak_keys_in_debt"] = peak.keys.into();
        }
        Subject::Policy { rules, .. } => {
            object["exempt"] = totals.exempt.into();
            object["blocked"] = totals.blocked.into();
            object["locked_out"] = totals.locked_out.into();
            object["over_share"] = totals.over_share.into();
            object["shadow_denied"] = totals.shadow_denied.into();
            object["rules"] =
                Value::from_iter(rules.iter().enumerate().map(|(place, RuleUsage { stats: rule, peak, held })| {
                    let shadow_denied = summary.shadow_denied.get(&place);
                    json!({
                        "name": rule.name,
                        "limit": rule.quota.to_string(),
                        "algorithm": rule.quota.algorithm().to_string(),
                        "shadow": rule.shadow,
                        "allowed": rule.counts.allowed,
                        "denied": rule.counts.denied,
                        "shadow_denied": rule.counts.shadow_denied,
                        "keys_shadow_denied": shadow_denied.map_or(0, |ranking| ranking.clients),
                        "most_shadow_denied": shadow_denied.map_or(json!([]), clients),
                        "peak_keys": peak,
                        "peak_keys_in_debt": held,
                        "evictions": rule.evictions,
                        "log_merges": rule.log_merges,
                    })
                }));
        }
    }
    write_json(out, &object)
}

fn unix(time: u64) -> f64 {
    time as f64 / SECOND as f64
}

fn seconds(wait: Duration) -> f64 {
    unix(micros(wait))
}
