//! Waiting for a shared limit. The waiters for a key line up on this server, so that a thousand of
//! them cost Redis no more calls than one.

use std::time::Duration;

use crate::policy::acquire::line::Lines;
use crate::redis::answer::Answer;
use crate::{Algorithm, Clock, Quota};

/// The first waiter asks again after this many nanoseconds at most, so that it sees a refund or a reset.
const LONGEST_SLEEP: u64 = 1_000_000_000;
/// How often a waiter looks at a manual clock, which can move at any moment.
const MANUAL_POLL: Duration = Duration::from_millis(1);

/// A line for each key. Its lock guards the number of units that the last admission left. A waiter that those
/// cover gives up the lock before it asks Redis, so that the next need not wait for its round trip.
pub(super) type Waiters = Lines<u64, u64>;

/// Calls `take` with a cost and the longest delay in a leaky bucket, until all of `cost` is
/// admitted or cannot be within `patience`. Times are in nanoseconds.
pub(super) async fn wait<F: Future<Output = Answer>>(
    waiters: &Waiters,
    clock: &Clock,
    id: u64,
    quota: &Quota,
    cost: u64,
    patience: u64,
    take: impl Fn(u64, u64) -> F,
) -> Answer {
    let deadline = clock.read().saturating_add(patience);
    let left = || deadline.saturating_sub(clock.read());
    if least_time(quota, cost) > u128::from(patience) {
        return take(cost, 0).await;
    }

    let line = waiters.join(id);
    let (mut owed, mut first) = (cost, None);
    loop {
        if first.is_none() {
            first = tokio::select! {
                biased;
                first = line.front.lock() => Some(first),
                // Out of time: one try, as a plain check would have.
                () = sleep_until(clock, deadline) => None,
            };
        }
        if let Some(mut spare) = first.take_if(|spare| **spare >= owed) {
            *spare -= owed;
        }
        let piece = owed.min(quota.capacity());
        let (asked, answer) = (clock.read(), take(piece, left()).await);
        let retry = match answer.result() {
            Ok(allowed) if piece == owed => {
                first.into_iter().for_each(|mut spare| *spare = allowed.remaining());
                sleep_until(clock, clock.read().saturating_add(allowed.standing.delay())).await;
                return answer;
            }
            Ok(_) => {
                owed -= piece;
                continue;
            }
            Err(denied) => denied.retry_nanos().unwrap_or(u64::MAX),
        };
        first.iter_mut().for_each(|spare| **spare = 0);
        let hopeless = match quota.algorithm() {
            // A place can come back at any moment.
            Algorithm::Concurrent => left() == 0,
            _ => retry > left() || left() == 0,
        };
        if hopeless {
            return answer;
        }
        if first.is_some() {
            // A manual clock may have made its only step while Redis answered.
            let from = if clock.is_manual() { asked } else { clock.read() };
            sleep_until(clock, from + retry.min(LONGEST_SLEEP).min(left())).await;
        }
    }
}

/// A lower bound on the time that the part of `cost` above the capacity needs.
fn least_time(quota: &Quota, cost: u64) -> u128 {
    let (beyond, count) = (u128::from(cost.saturating_sub(quota.capacity())), u128::from(quota.count()));
    let period = u128::from(quota.period_nanos());
    match quota.algorithm() {
        _ if beyond == 0 => 0,
        _ if count == 0 => u128::MAX,
        Algorithm::Concurrent => u128::MAX,
        Algorithm::TokenBucket | Algorithm::LeakyBucket => beyond * period / count,
        // The present window may be about to end.
        _ => (beyond - 1) / count * period,
    }
}

async fn sleep_until(clock: &Clock, time: u64) {
    while let left @ 1.. = time.saturating_sub(clock.read()) {
        let left = Duration::from_nanos(left);
        tokio::time::sleep(if clock.is_manual() { left.min(MANUAL_POLL) } else { left }).await;
    }
}
