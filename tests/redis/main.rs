//! The shared store against real servers. `redis-server`, `valkey-server`, `openssl` and
//! `faketime` must be on PATH.

#[path = "../support/mod.rs"]
mod support;

#[path = "../policy/scenarios/mod.rs"]
mod scenarios;

#[cfg(all(feature = "file", feature = "tower"))]
mod acquire;
mod bans;
mod cases;
mod connections;
mod edits;
mod fleet;
mod floods;
mod format;
#[cfg(feature = "tower")]
mod layer;
mod leases;
mod outages;
mod policies;
mod proxy;
mod refusals;
#[cfg(feature = "cli")]
mod serve;
mod servers;
mod upgrade;
mod verbs;
mod verdicts;
mod waiting;

use std::time::Duration;

use weirgate::policy::Config;
use weirgate::redis::{Answer, SharedLimiter, SharedPolicy, Source, Store, StoreBuilder};

/// Settings for tests that are not about deadlines, which a loaded machine must not fail.
fn patient(url: &str) -> StoreBuilder {
    Store::builder(url).deadline(Duration::from_secs(30))
}

async fn connected(builder: StoreBuilder) -> Store {
    let store = builder.build().unwrap();
    store.connected(support::PATIENCE).await.unwrap();
    store
}

fn limiter(store: &Store, limit: &str) -> SharedLimiter {
    SharedLimiter::builder(store, "test", limit.parse().unwrap()).max_keys(1_000).build().unwrap()
}

fn policy(store: &Store, text: &str) -> SharedPolicy {
    SharedPolicy::new(store, text.parse::<Config>().unwrap()).unwrap()
}

/// `A` or `D`, in lower case if the outage setting answered.
fn letter(answer: Answer) -> char {
    mark(answer.is_allowed(), answer.source() == Source::Outage)
}

fn mark(allowed: bool, outage: bool) -> char {
    let letter = if allowed { 'A' } else { 'D' };
    if outage { letter.to_ascii_lowercase() } else { letter }
}

/// The letters of `count` checks of one key.
async fn letters(limiter: &SharedLimiter, key: &str, count: usize) -> String {
    let mut letters = String::new();
    for _ in 0..count {
        letters.push(letter(limiter.check(key).await));
    }
    letters
}

/// The letters of `count` checks of one request.
async fn verdicts(policy: &SharedPolicy, request: weirgate::policy::Request<'_>, count: usize) -> String {
    let mut letters = String::new();
    for _ in 0..count {
        let verdict = policy.check(&request).await;
        letters.push(mark(verdict.is_allowed(), verdict.is_outage()));
    }
    letters
}
