//! Each algorithm in exact arithmetic, written from its definition and sharing nothing with the engine.
//!
//! A ledger says only whether a cost fits at a time. Every other figure is found by searching.

use weirgate::{Algorithm, Quota};

/// Bucket debts count in this fraction of a token. Every period that is tried divides it, in nanoseconds.
const PARTS: u128 = 7 * 365 * 86_400 * 1_000_000_000;

/// One key's use.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// The time that the rest is up to date for.
    at: u64,
    /// Buckets: the debt, in parts of a token.
    debt: u128,
    /// Windows: the use of the window that holds `at`. A fixed window carries what is above its count.
    current: u64,
    previous: u64,
    /// Fixed window: the highest count that was in force in this window.
    highest: u64,
    /// Fixed window: the use at which a late charge passed a lowered count, and so began an overdraft.
    overdrawn_at: Option<u64>,
    /// Sliding log: times and costs.
    log: Vec<(u64, u64)>,
}

fn period(quota: &Quota) -> u64 {
    quota.period().as_nanos() as u64
}

/// The first number from `low` to `high` that passes `test`, which never fails after it has passed.
fn first(mut low: u64, mut high: u64, test: impl Fn(u64) -> bool) -> u64 {
    if test(low) {
        return low;
    }
    while low < high {
        let middle = low + (high - low) / 2;
        if test(middle) { high = middle } else { low = middle + 1 }
    }
    low
}

impl Ledger {
    /// The ledger at `time`, with nothing charged meanwhile.
    pub fn at(&self, quota: &Quota, time: u64) -> Self {
        let mut next = Self { at: time.max(self.at), ..self.clone() };
        let windows = next.at / period(quota) - self.at / period(quota);
        match quota.algorithm() {
            Algorithm::FixedWindow if windows > 0 => {
                let cleared = (windows - 1).saturating_mul(quota.count()).saturating_add(self.step(quota));
                (next.current, next.highest, next.overdrawn_at) = (self.current.saturating_sub(cleared), 0, None);
            }
            Algorithm::SlidingWindow if windows > 0 => {
                (next.current, next.previous) = (0, if windows == 1 { self.current } else { 0 });
            }
            Algorithm::SlidingLog => next.log.retain(|(then, _)| then + period(quota) > time),
            _ => {
                let rate = u128::from(quota.count()) * (PARTS / u128::from(period(quota)));
                next.debt = self.debt.saturating_sub(u128::from(next.at - self.at).saturating_mul(rate));
            }
        }
        next
    }

    fn step(&self, quota: &Quota) -> u64 {
        self.overdrawn_at.unwrap_or(self.highest).max(quota.count())
    }

    fn overdraw(&mut self, quota: &Quota, from: Option<u64>) {
        let from = from.map(|from| from.max(quota.count()));
        self.overdrawn_at = from.filter(|from| *from < self.current.min(self.highest));
    }

    /// Brings the ledger up to the moment at which `old` is replaced.
    pub fn leave(&mut self, old: &Quota, now: u64) {
        *self = self.at(old, now);
        self.highest = self.highest.max(old.count());
    }

    pub fn fits(&self, quota: &Quota, time: u64, cost: u64) -> bool {
        let (ledger, period) = (self.at(quota, time), period(quota));
        let [cost, capacity, current, previous] =
            [cost, quota.capacity(), ledger.current, ledger.previous].map(u128::from);
        match quota.algorithm() {
            _ if cost == 0 => true,
            Algorithm::FixedWindow => current + cost <= capacity,
            Algorithm::SlidingWindow => {
                let [left, whole] = [period - time % period, period].map(u128::from);
                ledger.at / period == time / period && previous * left + (current + cost) * whole <= capacity * whole
            }
            Algorithm::SlidingLog => {
                let used: u128 = ledger.log.iter().map(|(_, cost)| u128::from(*cost)).sum();
                used + cost <= capacity && ledger.log.iter().all(|(then, _)| *then <= time)
            }
            _ => ledger.debt + cost * PARTS <= capacity * PARTS,
        }
    }

    pub fn remaining(&self, quota: &Quota, now: u64) -> u64 {
        first(1, quota.capacity() + 1, |cost| !self.fits(quota, now, cost)) - 1
    }

    /// The nanoseconds until `cost` fits.
    pub fn wait_for(&self, quota: &Quota, now: u64, cost: u64) -> Option<u64> {
        (cost <= quota.capacity()).then(|| first(0, 1 << 63, |wait| self.fits(quota, now + wait, cost)))
    }

    /// The nanoseconds until a leaky bucket has sent on all that it holds.
    pub fn queued(&self, quota: &Quota, now: u64) -> u64 {
        let is_leaky = quota.algorithm() == Algorithm::LeakyBucket;
        if is_leaky { self.wait_for(quota, now, quota.capacity()).unwrap_or(0) } else { 0 }
    }

    /// Charges `cost` for the time `turn`, which is `now` but for a reservation.
    pub fn charge(&mut self, quota: &Quota, now: u64, turn: u64, cost: u64) {
        *self = self.at(quota, now);
        match quota.algorithm() {
            _ if cost == 0 => {}
            Algorithm::FixedWindow => {
                let windows = turn / period(quota) - now / period(quota);
                let passed = windows.checked_sub(1).map_or(0, |more| self.step(quota) + more * quota.count());
                let (before, unused) = (self.current, self.highest.saturating_sub(self.step(quota)));
                self.current = self.current.max(passed) + cost;
                if windows == 0 {
                    self.overdraw(quota, self.overdrawn_at.or(Some(before)));
                } else {
                    (self.current, self.overdrawn_at) = (self.current + unused, None);
                }
            }
            Algorithm::SlidingWindow => {
                *self = self.at(quota, turn);
                self.current += cost;
            }
            Algorithm::SlidingLog => self.log.push((self.log.last().map_or(turn, |(last, _)| turn.max(*last)), cost)),
            _ => self.debt += u128::from(cost) * PARTS,
        }
    }

    pub fn refund(&mut self, quota: &Quota, now: u64, cost: u64) {
        *self = self.at(quota, now);
        self.debt = self.debt.saturating_sub(u128::from(cost) * PARTS);
        let mut left = cost;
        let logged = self.log.iter_mut().rev().map(|(_, units)| units);
        for units in [&mut self.current, &mut self.previous].into_iter().chain(logged) {
            let taken = left.min(*units);
            (*units, left) = (*units - taken, left - taken);
        }
        self.log.retain(|(_, units)| *units > 0);
        self.overdraw(quota, self.overdrawn_at);
        if self.current == 0 && self.previous == 0 {
            self.at = now;
        }
    }

    pub fn reset(&mut self, quota: &Quota, now: u64) {
        self.refund(quota, now, u64::MAX);
    }
}
