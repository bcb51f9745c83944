//! Quotas given with the call, months, places, lockouts and settling, against their definitions.
//!
//! The model shares nothing with the engine. It says only whether a cost fits at a time, and every
//! other figure is found by searching. The property tests feed [`run`] seeded random bytes, and the
//! fuzz targets feed it theirs.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use weirgate::{Algorithm, Allowed, Denied, Limiter, ManualClock, Quota, Reason, Receipt, check_all};

const MS: u64 = 1_000_000;
const DAY: u64 = 86_400_000 * MS;
const KEYS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each fuzz target uses one kind")]
pub enum Kind {
    Adjustable,
    Month,
    Concurrent,
    Lockout,
}

/// The calendar month that holds `time`, by counting days from 1970.
fn month(time: u64) -> u64 {
    static ENDS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        let end = |days: &mut u64, month: u64| {
            let year = 1970 + month / 12;
            let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
            *days += [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month as usize % 12];
            Some(*days)
        };
        (0..600 * 12).scan(0, end).collect()
    });
    ENDS.partition_point(|end| *end <= time / DAY) as u64
}

fn period(quota: &Quota) -> u64 {
    quota.period().as_nanos() as u64
}

fn is_bucket(quota: &Quota) -> bool {
    matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket)
}

/// The time that one unit costs, in sixteenths of a nanosecond.
fn interval(quota: &Quota) -> u64 {
    (16 * period(quota)).checked_div(quota.count()).unwrap_or(1)
}

/// What a charge at `time` is filed under: its window, or in a log the time itself.
fn window(quota: &Quota, time: u64) -> u64 {
    match quota.algorithm() {
        _ if quota.is_monthly() => month(time),
        Algorithm::SlidingLog => time,
        _ => time / period(quota),
    }
}

/// One key's use.
#[derive(Clone, Debug, Default)]
struct Usage {
    /// Buckets: when the bucket is full again, in sixteenths of a nanosecond.
    full_at: u128,
    /// The others: the units charged in each window.
    charged: BTreeMap<u64, u64>,
    /// Whether use beyond the count falls into the following windows.
    carries: bool,
}

impl Usage {
    /// The units in use at `time`, rounded up.
    fn used(&self, quota: &Quota, time: u64) -> u64 {
        let now = window(quota, time);
        let of = |window: u64| self.charged.get(&window).copied().unwrap_or(0);
        let previous = now.checked_sub(1).map_or(0, of);
        match quota.algorithm() {
            Algorithm::FixedWindow if self.carries => {
                let last = self.charged.last_key_value();
                last.map_or(0, |(then, units)| units.saturating_sub((now - then) * quota.count()))
            }
            Algorithm::FixedWindow => of(now),
            Algorithm::SlidingWindow => {
                of(now) + (previous * (period(quota) - time % period(quota))).div_ceil(period(quota))
            }
            Algorithm::Concurrent => of(now) + previous,
            Algorithm::SlidingLog => {
                self.charged.range((time + 1).saturating_sub(period(quota))..).map(|it| it.1).sum()
            }
            _ => self.full_at.saturating_sub(16 * u128::from(time)).div_ceil(interval(quota).into()) as u64,
        }
    }

    fn fits(&self, quota: &Quota, time: u64, cost: u64) -> bool {
        cost == 0 || self.used(quota, time).saturating_add(cost) <= quota.capacity()
    }

    /// The nanoseconds until `cost` fits.
    fn wait_for(&self, quota: &Quota, now: u64, cost: u64) -> Option<u64> {
        if cost > quota.capacity() {
            return None;
        }
        let fits = |wait| self.fits(quota, now + wait, cost);
        let (mut low, mut high) = (0, if fits(0) { 0 } else { 1 << 20 });
        while !fits(high) {
            (low, high) = (high, high * 4);
        }
        while low < high {
            let middle = low + (high - low) / 2;
            if fits(middle) { high = middle } else { low = middle + 1 }
        }
        Some(low)
    }

    /// Gives what identifies the charge: its window, or when the debt that it left has drained.
    fn charge(&mut self, quota: &Quota, now: u64, cost: u64) -> u128 {
        if is_bucket(quota) {
            self.full_at = self.full_at.max(16 * u128::from(now)) + u128::from(cost) * u128::from(interval(quota));
            return self.full_at;
        }
        let before = if self.carries { self.used(quota, now) } else { 0 };
        *self.charged.entry(window(quota, now)).or_insert(before) += cost;
        window(quota, now).into()
    }

    fn pay_back(&mut self, quota: &Quota, now: u64, cost: u64, mark: u128) {
        if is_bucket(quota) {
            let still_owed = self.full_at.min(mark).saturating_sub(16 * u128::from(now));
            self.full_at -= still_owed.min(u128::from(cost) * u128::from(interval(quota)));
        } else if quota.algorithm() != Algorithm::FixedWindow || mark == window(quota, now).into() {
            self.charged.entry(mark as u64).and_modify(|units| *units = units.saturating_sub(cost));
        }
    }

    /// Compares an answer's figures with this use at `now`.
    #[track_caller]
    fn assert_standing(&self, quota: &Quota, now: u64, answer: &Result<Allowed, Denied>) {
        let figures = match answer {
            Ok(it) => (it.capacity(), it.remaining(), it.overdrawn(), it.refill_after(), it.reset_after()),
            Err(it) => (it.capacity(), it.remaining(), it.overdrawn(), it.refill_after(), it.reset_after()),
        };
        let (capacity, used) = (quota.capacity(), self.used(quota, now));
        let remaining = capacity.saturating_sub(used);
        let wait = |cost| Duration::from_nanos(self.wait_for(quota, now, cost).unwrap());
        let exact =
            (capacity, remaining, used.saturating_sub(capacity), wait(capacity.min(remaining + 1)), wait(capacity));
        assert_eq!(figures, exact, "{quota:?} at {now}: {self:?}");
    }

    #[track_caller]
    fn assert_verdict(&self, quota: &Quota, now: u64, cost: u64, answer: &Result<Allowed, Denied>) {
        let exact = match self.wait_for(quota, now, cost) {
            Some(0) => None,
            Some(wait) => Some((Reason::TooFast, Some(Duration::from_nanos(wait)))),
            None => Some((Reason::NeverFits, None)),
        };
        let found = answer.err().map(|denied| (denied.reason(), denied.retry_after()));
        assert_eq!(found, exact, "{quota:?}, cost {cost} at {now}: {self:?}");
    }
}

/// Runs the operations that `data` spells, and panics if the limiter and the model ever differ.
pub fn run(kind: Kind, data: &[u8]) {
    let mut bytes = data.iter();
    let mut below = |bound: u64| bytes.next().map_or(0, |byte| u64::from(*byte) * bound / 256);
    let step = if kind == Kind::Month { 30 * DAY } else { [7, 1_000, 60_000, 3_600_000][below(4) as usize] * MS };
    let algorithm = Algorithm::ALL[below(5) as usize];
    let is_adjustable = matches!(kind, Kind::Adjustable | Kind::Lockout) || below(2) == 0;
    // Only a bucket's limits may differ in period, here by up to four times.
    let quota_of = |count: u64, variety: u64| match (kind, algorithm) {
        (Kind::Month, _) => Quota::per_month(count * if variety == 3 { 83_333_333_333 } else { 1 }),
        (Kind::Concurrent, _) => Quota::concurrent(count, Duration::from_nanos(step)),
        (Kind::Lockout, _) => Quota::new(1, Duration::from_nanos(step * (1 + variety))),
        (_, Algorithm::TokenBucket) if count > 0 => {
            Quota::new(count, Duration::from_nanos(step * (1 + variety))).burst(count + variety)
        }
        (_, Algorithm::LeakyBucket) if count > 0 => Quota::new(count, Duration::from_nanos(step)).queue(2 * variety),
        _ => Quota::new(count, Duration::from_nanos(step)).with_algorithm(algorithm),
    };
    let mut own = quota_of(1 + below(12), below(4));
    let began = [0, 19_700, 47_480][below(3) as usize] * DAY + below(256) * MS;
    let (clock, mut now) = (ManualClock::at(Duration::from_nanos(began)), began);
    let builder = match kind {
        Kind::Lockout => Limiter::lockout(own.period()),
        _ if is_adjustable => Limiter::builder(own).adjustable(),
        _ => Limiter::builder(own),
    };
    let limiter: Limiter<usize> = builder.max_keys(KEYS).clock(clock.clone()).build().unwrap();
    let mut keys = vec![Usage { carries: kind == Kind::Month && !is_adjustable, ..Usage::default() }; KEYS];
    let mut unsettled: Vec<(usize, Receipt, u128)> = Vec::new();

    for _ in 0..(data.len() / 5).min(400) {
        let (key, given) = (below(KEYS as u64) as usize, quota_of(below(13), below(4)));
        let view = limiter.with_quota(given);
        assert_eq!(view.is_ok(), is_adjustable, "{given:?}");
        let view = view.ok().filter(|_| given.count() % 3 != 1 || kind == Kind::Lockout);
        let quota = if view.is_some() { given } else { own };
        let cost = if kind == Kind::Lockout {
            1
        } else {
            [1, 1, 1, 2, 0, quota.capacity() / 2, quota.capacity(), u64::MAX][below(8) as usize]
        };
        let usage = &mut keys[key];
        match below(16) {
            0..=3 => {
                // Jumps of any length, and to both sides of the moment at which the key is full again.
                let until_full = usage.wait_for(&quota, now, quota.capacity()).unwrap_or(0).min(3 * step);
                now += [step / 64 * below(96), until_full, until_full.saturating_sub(1), 1][below(4) as usize];
                clock.set(Duration::from_nanos(now));
            }
            4 => {
                let condition = view.map_or_else(|| limiter.condition(&key, cost), |view| view.condition(&key, cost));
                let answer = check_all(&mut [condition]).map_err(Denied::from);
                usage.assert_verdict(&quota, now, cost, &answer);
                usage.assert_standing(&quota, now, &answer);
            }
            5..=7 if !unsettled.is_empty() => {
                let (key, receipt, mark) = unsettled.swap_remove(below(unsettled.len() as u64) as usize);
                let (usage, charged) = (&mut keys[key], receipt.cost());
                let is_deep = usage.used(&quota, now) > 4 * quota.capacity();
                let used = [0, 0, charged / 2, charged + if is_deep { 0 } else { 5 }][below(4) as usize];
                let receipt = Receipt::from_words(receipt.to_words());
                let answer =
                    view.map_or_else(|| limiter.settle(&key, receipt, used), |view| view.settle(&key, receipt, used));
                match used.checked_sub(charged) {
                    Some(0) => {}
                    Some(more) => drop(usage.charge(&quota, now, more)),
                    None => usage.pay_back(&quota, now, charged - used, mark),
                }
                usage.assert_standing(&quota, now, &Ok(answer.unwrap()));
            }
            8 if below(2) == 0 => {
                limiter.reset(&key);
                *usage = Usage { carries: usage.carries, ..Usage::default() };
            }
            8 if is_adjustable => {
                limiter.set_quota(given).unwrap();
                own = given;
            }
            9..=11 => {
                let answer = view.map_or_else(|| limiter.check_n(&key, cost), |view| view.check_n(&key, cost));
                usage.assert_verdict(&quota, now, cost, &answer);
                if answer.is_ok() {
                    usage.charge(&quota, now, cost);
                }
                usage.assert_standing(&quota, now, &answer);
            }
            _ => {
                let mut claim = [view.map_or_else(|| limiter.claim(&key, cost), |view| view.claim(&key, cost))];
                let answer = check_all(&mut claim).map_err(Denied::from);
                usage.assert_verdict(&quota, now, cost, &answer);
                if answer.is_ok() {
                    unsettled.push((key, claim[0].receipt(), usage.charge(&quota, now, cost)));
                }
                usage.assert_standing(&quota, now, &answer);
            }
        }
        if now - began > 3_000 * DAY {
            break;
        }
    }
}
