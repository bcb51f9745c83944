//! Policies, through the public API and on a manual clock.

mod allocation;
mod bans;
mod cases;
mod counting;
mod deciding;
#[cfg(all(feature = "file", target_os = "linux"))]
mod directory;
#[cfg(all(feature = "file", target_os = "linux"))]
mod edits;
mod file;
mod matching;
mod mounts;
mod reloading;
#[cfg(all(feature = "file", target_os = "linux"))]
mod rollbacks;
mod scenarios;
mod scoping;
#[cfg(feature = "cli")]
mod validate;
mod verbs;

use std::net::IpAddr;

use weirgate::ManualClock;
use weirgate::policy::{Counts, Policy, Request};

/// A `[[rule]]` with a small table. `by` is the inside of its list, and `more` is further lines.
fn rule(name: &str, by: &str, limit: &str, more: &str) -> String {
    let size = if more.contains("max_keys") { "" } else { "max_keys = 500" };
    format!("[[rule]]\nname = '{name}'\nby = [{by}]\nlimit = '{limit}'\n{size}\n{more}\n")
}

fn on_clock(text: &str) -> (Policy, ManualClock) {
    let clock = ManualClock::new();
    (Policy::with_clock(text.parse().unwrap(), clock.clone()).unwrap(), clock)
}

/// A policy for which no time passes.
fn frozen(text: &str) -> Policy {
    on_clock(text).0
}

fn from(ip: &str) -> Request<'static> {
    Request::new().ip(ip.parse::<IpAddr>().unwrap())
}

fn user(name: &str) -> Request<'_> {
    Request::new().user(name)
}

fn path(path: &str) -> Request<'_> {
    Request::new().path(path)
}

/// A letter for each request: Allowed, Denied, Exempt, or `-` if no rule decided.
fn run<'a>(policy: &Policy, requests: impl IntoIterator<Item = Request<'a>>) -> String {
    let letter = |request| {
        let verdict = policy.check(&request);
        match verdict.answer() {
            Some(Ok(_)) => 'A',
            Some(Err(_)) => 'D',
            None if verdict.is_exempt() => 'E',
            None => '-',
        }
    };
    requests.into_iter().map(letter).collect()
}

/// A rule's allowed, denied, shadow-denied and exempt counts.
fn counts(policy: &Policy, rule: &str) -> [u64; 4] {
    let stats = policy.stats().rules.into_iter().find(|stats| stats.name == rule);
    let Counts { allowed, denied, shadow_denied, exempt, .. } = stats.unwrap().counts;
    [allowed, denied, shadow_denied, exempt]
}
