//! The core, used through its public interface.

mod cases;
mod clocks;
mod exactness;
mod fair;
#[cfg(all(feature = "file", target_os = "linux"))]
mod file;
mod filling;
mod growth;
mod joint;
mod kinds;
mod logs;
mod model;
mod operations;
mod pacing;
mod quotas;
mod room;
mod threads;
mod usage;
mod verbs;

use std::time::Duration;

use weirgate::{Algorithm, Allowed, Builder, Denied, Limiter, ManualClock, Quota};

fn quota(limit: &str, algorithm: Algorithm) -> Quota {
    limit.parse::<Quota>().unwrap().with_algorithm(algorithm)
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

/// A small limiter's builder, on a manual clock that shows zero.
fn on_manual_clock(quota: Quota) -> (Builder<u64>, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(quota).max_keys(1_000).clock(clock.clone()), clock)
}

fn limiter_of(limit: &str, algorithm: Algorithm) -> (Limiter<u64>, ManualClock) {
    let (builder, clock) = on_manual_clock(quota(limit, algorithm));
    (builder.build().unwrap(), clock)
}

fn bucket(limit: &str) -> (Limiter<u64>, ManualClock) {
    limiter_of(limit, Algorithm::TokenBucket)
}

/// A for each admission and D for each denial.
fn letters(answers: impl IntoIterator<Item = Result<Allowed, Denied>>) -> String {
    answers.into_iter().map(|answer| if answer.is_ok() { 'A' } else { 'D' }).collect()
}

/// The verdicts of `times` checks of key 0.
fn checks(limiter: &Limiter<u64>, times: usize) -> String {
    letters((0..times).map(|_| limiter.check(&0)))
}

fn remaining(limiter: &Limiter<u64>, key: u64) -> u64 {
    limiter.peek(&key, 0).unwrap().remaining()
}

/// A quota of `count` for each `period` under every algorithm, each with a capacity of `count`.
fn every_algorithm(count: u64, period: Duration) -> impl Iterator<Item = Quota> {
    Algorithm::ALL.iter().map(move |&algorithm| match algorithm {
        Algorithm::LeakyBucket => Quota::new(count, period).queue(count - 1),
        _ => Quota::new(count, period).with_algorithm(algorithm),
    })
}
