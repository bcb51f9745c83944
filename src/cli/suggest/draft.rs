//! The text of a policy that tries the suggested limits in shadow.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use toml::de::DeTable;
use weirgate::Quota;

/// A rule for each name and limit.
pub fn new(by: &str, limits: &[(&str, Quota)], max_keys: Option<u64>) -> String {
    let size = max_keys.map(|keys| format!("max_keys = {keys}\n")).unwrap_or_default();
    let rule = |(name, quota): &(&str, Quota)| {
        format!("[[rule]]\nname = \"{name}\"\nby = [\"{by}\"]\nlimit = \"{quota}\"\n{size}shadow = true\n")
    };
    Vec::from_iter(limits.iter().map(rule)).join("\n")
}

/// What to change in one rule.
pub struct Change {
    pub limit: Quota,
    pub max_keys: Option<u64>,
}

/// The policy `text` with the changes, one for each rule in order. Comments and layout stay.
pub fn revised(text: &str, changes: impl Iterator<Item = Option<Change>>) -> Result<String> {
    let document = DeTable::parse(text)?;
    let rules = document.get_ref().get("rule").and_then(|rules| rules.get_ref().as_array());
    let mut edits = Vec::new();
    for (rule, change) in rules.context("the policy has no list of rules")?.iter().zip(changes) {
        let (Some(table), Some(change)) = (rule.get_ref().as_table(), change) else { continue };
        let (anchor, _) = table.get_key_value("limit").context("a rule has no limit")?;
        let anchor = anchor.span().start;
        let line = &text[text[..anchor].rfind('\n').map_or(0, |end| end + 1)..anchor];
        let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
        let separator = if text[rule.span()].starts_with('{') { ", ".into() } else { format!("{newline}{line}") };

        let max_keys = change.max_keys.map(|keys| ("max_keys", keys.to_string()));
        for (key, value) in
            [("limit", format!("\"{}\"", change.limit)), ("shadow", "true".into())].into_iter().chain(max_keys)
        {
            edits.push(match table.get(key) {
                Some(old) => (old.span(), value),
                None => (anchor..anchor, format!("{key} = {value}{separator}")),
            });
        }
    }
    edits.sort_by_key(|(span, _)| Reverse(span.start));
    let mut text = text.to_owned();
    for (span, value) in edits {
        text.replace_range(span, &value);
    }
    Ok(format!("{}\n", text.trim_start_matches('\u{FEFF}').trim_end()))
}
