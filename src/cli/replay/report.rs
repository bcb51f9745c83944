//! The report for people.

use std::cmp::Reverse;
use std::io::{self, Write};

use weirgate::policy::RuleStats;

use super::chart::{moment, span};
use super::engine::{RuleUsage, Subject};
use super::summary::{ClientTotals, Ranking, Summary};
use crate::text::{counted, duration, grouped, note, percent, printable, table};
use crate::traffic::formats_text;

/// How many clients each list of the report has.
const CLIENTS: usize = 5;
/// How many rules it lists. Of more, those with the most denials.
const RULES: usize = 25;

pub fn write(out: &mut impl Write, summary: &Summary, notes: &[String]) -> io::Result<()> {
    let mut sections = vec![heading(summary), totals(summary)];
    if let Subject::Policy { rules, .. } = &summary.usage.of {
        sections.push(by_rule(rules));
        sections.extend((summary.totals.shadow_denied > 0).then(|| shadow_denied(summary, rules)));
    }
    sections.push(clients(summary, "Heaviest", &summary.heaviest));
    if summary.totals.denied > 0 {
        sections.extend([clients(summary, "Most denied", &summary.denied), summary.chart.to_string()]);
    }
    sections.extend(notes.iter().map(|text| note(text)));
    out.write_all(sections.join("\n").as_bytes())
}

fn heading(summary: &Summary) -> String {
    let limits = match &summary.usage.of {
        Subject::Quota { quota, .. } => format!("{quota} for each client ({})", quota.algorithm()),
        Subject::Policy { name, rules } => {
            format!("{} ({})", printable(name.as_bytes(), usize::MAX), counted(rules.len() as u64, "rule"))
        }
    };
    format!("{limits}\n{}\n{}", span(summary.traffic), formats_text(summary.traffic))
}

fn totals(summary: &Summary) -> String {
    let (traffic, totals) = (summary.traffic, &summary.totals);
    let share =
        |name: &str, count, remark: String| [name.into(), grouped(count), percent(count, totals.requests), remark];
    let plain = |name: &str, count, remark| [name.into(), grouped(count), String::new(), remark];
    let from = |clients| format!("from {}", counted(clients, "client"));

    let mut rows = vec![
        plain("Requests", totals.requests, from(traffic.clients.count())),
        share("Allowed", totals.requests - totals.denied, String::new()),
    ];
    if totals.exempt > 0 {
        rows.push(share("  exempt", totals.exempt, String::new()));
    }
    if totals.delayed > 0 {
        let longest = format!("by up to {}", duration(totals.longest_delay));
        rows.push(share("  delayed", totals.delayed, longest));
    }
    let denied = (totals.denied > 0).then(|| from(summary.denied.clients));
    rows.push(share("Denied", totals.denied, denied.unwrap_or_default()));
    for (name, count) in
        [("  blocked", totals.blocked), ("  locked out", totals.locked_out), ("  over share", totals.over_share)]
    {
        rows.extend((count > 0).then(|| share(name, count, String::new())));
    }
    if totals.shadow_denied > 0 {
        rows.push(share("Shadow-denied", totals.shadow_denied, "not enforced".into()));
    }
    if traffic.skipped > 0 {
        rows.push(plain("Unreadable lines", traffic.skipped, "skipped".into()));
    }
    if let Subject::Quota { peak, .. } = &summary.usage.of {
        let when = (peak.keys > 0).then(|| format!("at {}", moment(traffic, peak.time)));
        rows.push(plain("Peak keys in debt", peak.keys, when.unwrap_or_default()));
    }
    table(&rows, &[0, 3])
}

fn by_rule(rules: &[RuleUsage]) -> String {
    let titles = ["Rule", "Limit", "Allowed", "Denied", "Peak keys", "Evictions", "", ""];
    let mut rows = vec![titles.map(String::from)];
    let denied = |rule: &RuleStats| rule.counts.denied + rule.counts.shadow_denied;
    let mut listed: Vec<_> = rules.iter().collect();
    if listed.len() > RULES {
        listed
            .sort_by_key(|RuleUsage { stats: rule, .. }| Reverse((denied(rule), rule.evictions, rule.counts.allowed)));
        listed.truncate(RULES);
    }
    rows.extend(listed.iter().map(|RuleUsage { stats: rule, peak, .. }| {
        [
            rule.name.clone(),
            rule.quota.to_string(),
            grouped(rule.counts.allowed),
            grouped(denied(rule)),
            grouped(*peak),
            grouped(rule.evictions),
            match (rule.shadow, rule.fair_by.is_empty()) {
                (true, true) => "shadow",
                (true, false) => "fair, shadow",
                (false, false) => "fair",
                (false, true) => "",
            }
            .into(),
            if rule.log_merges > 0 { counted(rule.log_merges, "merge") } else { String::new() },
        ]
    }));
    let table = table(&rows, &[0, 1, 6, 7]);
    match rules.len() - listed.len() {
        0 => table,
        more => format!("{table}  and {} with no more denials; --json lists all\n", counted(more as u64, "rule")),
    }
}

fn client_row(summary: &Summary, &(client, totals): &(u32, ClientTotals)) -> [String; 4] {
    let (requests, denied) = (totals.requests.into(), totals.denied.into());
    [summary.traffic.clients.label(client), grouped(requests), grouped(denied), percent(denied, requests)]
}

fn clients(summary: &Summary, title: &str, ranking: &Ranking) -> String {
    let mut rows = vec![[title, "Requests", "Denied", ""].map(String::from)];
    rows.extend(ranking.top.iter().take(CLIENTS).map(|client| client_row(summary, client)));
    table(&rows, &[0])
}

fn shadow_denied(summary: &Summary, rules: &[RuleUsage]) -> String {
    let mut rows = vec![["Shadow rule", "Would deny", "Requests", "Denied", ""].map(String::from)];
    let mut listed: Vec<_> = summary.shadow_denied.iter().map(|(&place, hit)| (&rules[place].stats, hit)).collect();
    listed.sort_by_key(|(rule, _)| Reverse(rule.counts.shadow_denied));
    for (rule, ranking) in listed.into_iter().take(RULES) {
        let mut name = rule.name.clone();
        for client in ranking.top.iter().take(CLIENTS) {
            let [client, requests, denied, share] = client_row(summary, client);
            rows.push([std::mem::take(&mut name), client, requests, denied, share]);
        }
        if let more @ 1.. = ranking.clients.saturating_sub(CLIENTS as u64) {
            rows.push(["", &format!("and {} more", grouped(more)), "", "", ""].map(String::from));
        }
    }
    table(&rows, &[0, 1])
}
