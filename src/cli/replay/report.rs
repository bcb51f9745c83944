//! The report for people.

use std::cmp::Reverse;
use std::io::{self, Write};

use weirgate::policy::RuleStats;

use super::chart::{is_relative, seconds, utc};
use super::engine::{Peak, Subject};
use super::summary::Summary;
use super::traffic::Traffic;
use crate::text::{counted, duration, grouped, percent, printable, table};

/// How many of the most-denied clients the report lists.
const CLIENTS: usize = 5;
/// How many rules it lists. Of more, those with the most denials.
const RULES: usize = 25;

pub fn write(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    let mut sections = vec![heading(summary), totals(summary)];
    if let Subject::Policy { rules, .. } = &summary.usage.of {
        sections.push(by_rule(rules));
    }
    if summary.totals.denied > 0 {
        sections.extend([most_denied(summary), summary.chart.to_string()]);
    }
    sections.extend(notes(summary));
    out.write_all(sections.join("\n").as_bytes())
}

fn heading(summary: &Summary) -> String {
    let limits = match &summary.usage.of {
        Subject::Quota { quota, .. } => format!("{quota} for each client ({})", quota.algorithm()),
        Subject::Policy { name, rules } => {
            format!("{} ({})", printable(name.as_bytes(), usize::MAX), counted(rules.len() as u64, "rule"))
        }
    };
    let traffic = summary.traffic;
    let (first, last) = (traffic.first().time, traffic.last().time);
    let from = if is_relative(last) { seconds(first) } else { utc(first, "%F %T") };
    format!("{limits}\n{from} to {}\n", moment(traffic, last))
}

/// With the date only where the traffic covers several.
fn moment(traffic: &Traffic, time: u64) -> String {
    let (first, last) = (traffic.first().time, traffic.last().time);
    if is_relative(last) {
        seconds(time)
    } else if utc(first, "%F") == utc(last, "%F") {
        utc(time, "%T UTC")
    } else {
        utc(time, "%F %T UTC")
    }
}

fn totals(summary: &Summary) -> String {
    let (traffic, totals) = (summary.traffic, &summary.totals);
    let share =
        |name: &str, count, remark: String| [name.into(), grouped(count), percent(count, totals.requests), remark];
    let plain = |name: &str, count, remark| [name.into(), grouped(count), String::new(), remark];
    let from = |clients| format!("from {}", counted(clients, "client"));

    let mut rows = vec![
        plain("Requests", totals.requests, from(traffic.clients.len() as u64)),
        share("Allowed", totals.requests - totals.denied, String::new()),
    ];
    if totals.exempt > 0 {
        rows.push(share("  exempt", totals.exempt, String::new()));
    }
    if totals.delayed > 0 {
        let longest = format!("by up to {}", duration(totals.longest_delay));
        rows.push(share("  delayed", totals.delayed, longest));
    }
    let denied = (totals.denied > 0).then(|| from(summary.clients_denied));
    rows.push(share("Denied", totals.denied, denied.unwrap_or_default()));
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

fn by_rule(rules: &[(RuleStats, Peak)]) -> String {
    let titles = ["Rule", "Limit", "Allowed", "Denied", "Peak keys", "Evictions", ""];
    let mut rows = vec![titles.map(String::from)];
    let denied = |rule: &RuleStats| rule.counts.denied + rule.counts.shadow_denied;
    let mut listed: Vec<_> = rules.iter().collect();
    if listed.len() > RULES {
        listed.sort_by_key(|(rule, _)| Reverse((denied(rule), rule.evictions, rule.counts.allowed)));
        listed.truncate(RULES);
    }
    rows.extend(listed.iter().map(|(rule, peak)| {
        [
            rule.name.clone(),
            rule.quota.to_string(),
            grouped(rule.counts.allowed),
            grouped(denied(rule)),
            grouped(peak.keys),
            grouped(rule.evictions),
            if rule.shadow { "shadow" } else { "" }.into(),
        ]
    }));
    let table = table(&rows, &[0, 1, 6]);
    match rules.len() - listed.len() {
        0 => table,
        more => format!("{table}  and {} with no more denials; --json lists all\n", counted(more as u64, "rule")),
    }
}

fn most_denied(summary: &Summary) -> String {
    let mut rows = vec![["Most denied", "Requests", "Denied", ""].map(String::from)];
    for (client, totals) in summary.most_denied.iter().take(CLIENTS) {
        let name = summary.traffic.clients.name(*client);
        let (requests, denied) = (totals.requests.into(), totals.denied.into());
        rows.push([
            name.map_or("(no key)".into(), |name| printable(name.as_bytes(), 44)),
            grouped(requests),
            grouped(denied),
            percent(denied, requests),
        ]);
    }
    table(&rows, &[0])
}

fn notes(summary: &Summary) -> Vec<String> {
    let totals = &summary.totals;
    let mut notes = Vec::new();
    if totals.doubtful > 0 {
        notes.push(format!(
            "Note: one-second timestamps exaggerate bursts, because all requests of a second\n\
             seem to arrive at once. {} came less than a second too early.\n",
            counted(totals.doubtful, "denied request")
        ));
    }
    if totals.never_fit > 0 {
        let requests = counted(totals.never_fit, "request");
        notes.push(format!("Note: {requests} cost more than the limit can ever hold.\n"));
    }
    if let Subject::Policy { rules, .. } = &summary.usage.of {
        let idle =
            rules.iter().filter(|(rule, _)| rule.counts.allowed + rule.counts.denied + rule.counts.shadow_denied == 0);
        let idle = idle.count() as u64;
        if idle > 0 {
            notes.push(format!(
                "Note: {} decided nothing. A rule skips requests that miss its methods or paths,\n\
                 or lack what it counts by: logs have no headers, and a trace needs `ip` or `user`.\n",
                counted(idle, "rule")
            ));
        }
    }
    notes
}
