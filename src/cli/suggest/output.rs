//! Advice as text for people, and as JSON.

use serde_json::{Value, json};

use super::advice::{Advice, DeniedKey, Trial};
use crate::text::{counted, grouped, percent, table};
use crate::traffic::Traffic;

/// The width of the longest bar.
const BAR: u64 = 16;
/// How many of the most-denied clients the text lists.
const CLIENTS: usize = 5;

/// `17 of 1,753 clients (1.0%) and 260 of 10,000 requests (2.6%)`.
pub fn effect(advice: &Advice, trial: &Trial, noun: &str) -> String {
    let of = |part, whole, noun| format!("{} of {} ({})", grouped(part), counted(whole, noun), percent(part, whole));
    format!("{} and {}", of(trial.keys_denied, advice.keys, noun), of(trial.denied, advice.requests, "request"))
}

/// Each limit with a bar for its share of `heading`, the clients or keys.
pub fn trade_off(traffic: &Traffic, advice: &Advice, heading: &str) -> String {
    let most = advice.table.iter().map(|trial| trial.keys_denied).max().unwrap_or(0).max(1);
    let mut rows = vec![["", "Limit", heading, "", "", "Requests", "", "Newly denied"].map(String::from)];
    let mut above = 0;
    for trial in &advice.table {
        // Rounded up, so that a single client shows.
        let eighths = (trial.keys_denied * BAR * 8).div_ceil(most) as usize;
        let bar = "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
        let first = trial.newly_denied.first().map(|key| traffic.clients.label(key.client)).unwrap_or_default();
        rows.push([
            if trial.quota == advice.suggested().quota { "→" } else { "" }.into(),
            trial.quota.to_string(),
            grouped(trial.keys_denied),
            percent(trial.keys_denied, advice.keys),
            bar,
            grouped(trial.denied),
            percent(trial.denied, advice.requests),
            match trial.keys_denied.saturating_sub(above) {
                0 | 1 => first,
                new => format!("{first} and {} more", grouped(new - 1)),
            },
        ]);
        above = trial.keys_denied;
    }
    table(&rows, &[0, 4, 7])
}

pub fn most_denied(traffic: &Traffic, advice: &Advice) -> Option<String> {
    let heading = format!("Most denied at {}", advice.suggested().quota);
    let mut rows = vec![[&heading, "Requests", "Denied", ""].map(String::from)];
    for key in advice.most_denied.iter().take(CLIENTS) {
        let (requests, denied) = (key.requests.into(), key.denied.into());
        rows.push([traffic.clients.label(key.client), grouped(requests), grouped(denied), percent(denied, requests)]);
    }
    (rows.len() > 1).then(|| table(&rows, &[0]))
}

fn keys_json(traffic: &Traffic, keys: &[DeniedKey]) -> Value {
    let object = |key: &DeniedKey| json!({"key": traffic.clients.name(key.client), "requests": key.requests, "denied": key.denied});
    keys.iter().map(object).collect()
}

pub fn trial_json(trial: &Trial) -> Value {
    json!({"limit": trial.quota.to_string(), "denied": trial.denied, "keys_denied": trial.keys_denied})
}

pub fn advice_json(traffic: &Traffic, advice: &Advice) -> Value {
    let row = |trial: &Trial| {
        let mut row = trial_json(trial);
        row["newly_denied"] = keys_json(traffic, &trial.newly_denied);
        row
    };
    let mut object = trial_json(advice.suggested());
    object["requests"] = advice.requests.into();
    object["keys"] = advice.keys.into();
    object["most_denied"] = keys_json(traffic, &advice.most_denied);
    object["peak_keys_in_debt"] = advice.peak.into();
    object["max_keys"] = advice.max_keys.into();
    object["table"] = advice.table.iter().map(row).collect();
    object
}
