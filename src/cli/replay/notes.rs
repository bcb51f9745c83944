//! What a reader must know to trust the totals, a paragraph each.

use weirgate::policy::{By, RuleStats};

use super::engine::{RuleUsage, Subject};
use super::summary::Summary;
use crate::text::{counted, grouped};
use crate::traffic::{Traffic, doubts};

/// How many rules a note names.
const NAMED: usize = 8;

/// Doubts about the input, and the parts of a policy that it cannot feed. They hold for every kind of output.
pub fn caveats(traffic: &Traffic, subject: &Subject) -> Vec<String> {
    let mut notes = doubts(traffic);
    if let Subject::Policy { rules, .. } = subject {
        notes.extend(unsupported(traffic, &Vec::from_iter(rules.iter().map(|rule| &rule.stats))));
    }
    notes
}

pub fn by_header(rule: &RuleStats) -> bool {
    rule.by.iter().any(|by| matches!(by, By::Header(_)))
}

/// Names the rules that a log cannot feed, with the reason.
pub fn unsupported(traffic: &Traffic, rules: &[&RuleStats]) -> Vec<String> {
    let named = |applies: fn(&RuleStats) -> bool| names(rules.iter().copied().filter(|rule| applies(rule)));
    let mut notes = Vec::new();
    notes.extend(named(by_header).map(|rules| format!("cannot apply {rules}: a log does not have request headers.")));
    notes.extend(
        named(|rule| rule.fair_by.iter().any(|by| matches!(by, By::Header(_))))
            .map(|rules| format!("the `fair_by` of {rules} goes by address: a log does not have request headers.")),
    );
    notes.extend(named(|rule| rule.unit.is_some()).map(|rules| {
        format!("cannot apply the `unit` of {rules}: a log does not have those costs, so nothing is charged.")
    }));
    notes.extend(named(|rule| rule.concurrent).map(|rules| {
        format!("cannot apply `concurrent` in {rules}: a replay does not know how long a request took, so each ends at once.")
    }));
    if let Some(rules) = named(|rule| !rule.count_status.is_empty() || !rule.reset_status.is_empty())
        && let missing @ 1.. = traffic.details.without_status()
    {
        notes.push(format!(
            "cannot apply `count_status` or `reset_status` in {rules} to the {} without a status. They stay charged.",
            counted(missing, "request")
        ));
    }
    if let Some(rules) = named(|rule| rule.has_plans).filter(|_| !traffic.details.has_plans()) {
        notes.push(format!(
            "the input names no plans, so any `plans` or `weights` of {rules} apply to nobody. Overrides by user do apply."
        ));
    }
    notes
}

/// `the rule a`, `the rules a, b`, or `None` for no rule.
fn names<'a>(rules: impl Iterator<Item = &'a RuleStats>) -> Option<String> {
    let names: Vec<_> = rules.map(|rule| format!("\"{}\"", rule.name)).collect();
    Some(match names.len() {
        0 => return None,
        1 => format!("the rule {}", names[0]),
        2..=NAMED => format!("the rules {}", names.join(", ")),
        all => format!("the rules {} and {} more", names[..NAMED].join(", "), grouped((all - NAMED) as u64)),
    })
}

/// What explains some of the totals.
pub fn explanations(summary: &Summary) -> Vec<String> {
    let totals = &summary.totals;
    let mut notes = Vec::new();
    if totals.doubtful > 0 {
        notes.push(format!(
            "one-second timestamps exaggerate bursts, because all requests of a second\n\
             seem to arrive at once. {} came less than a second too early.",
            counted(totals.doubtful, "denied request")
        ));
    }
    if totals.never_fit > 0 {
        notes.push(format!("{} cost more than the limit can ever hold.", counted(totals.never_fit, "request")));
    }
    let Subject::Policy { rules, .. } = &summary.usage.of else { return notes };
    let stats = || rules.iter().map(|rule| &rule.stats);
    if let Some(rules) = names(stats().filter(|rule| rule.log_merges > 0)) {
        notes.push(format!(
            "the sliding log of {rules} ran out of its budget and merged {}, which can deny too early. \
             Raise `log_budget_mib`.",
            counted(summary.usage.log_merges, "timestamp")
        ));
    }
    if let Some(rules) = names(stats().filter(|rule| rule.lockouts_dropped > 0)) {
        notes.push(format!("{rules} had no room for some lockouts. Raise `max_keys`."));
    }
    let is_idle = |rule: &&RuleStats| rule.counts.allowed + rule.counts.denied + rule.counts.shadow_denied == 0;
    if let Some(rules) = names(stats().filter(is_idle)) {
        notes.push(format!(
            "{} decided nothing: {rules}. A rule skips the requests that miss its methods, paths or networks, \
             and those that lack what it counts by.",
            counted(stats().filter(is_idle).count() as u64, "rule")
        ));
    }
    notes
}

/// The warning for tables that overflowed, if any did.
pub fn overflow(rules: &[RuleUsage]) -> Option<String> {
    let overflowed = || rules.iter().filter(|rule| rule.stats.evictions + rule.stats.table_full > 0);
    Some(format!(
        "a full table forgot {} in debt and refused {}; a larger `max_keys` in {} gives other results",
        counted(overflowed().map(|rule| rule.stats.evictions).sum(), "key"),
        counted(overflowed().map(|rule| rule.stats.table_full).sum(), "request"),
        names(overflowed().map(|rule| &rule.stats))?,
    ))
}
