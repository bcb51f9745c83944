//! What one key has used under one limit, from the definitions in `docs/algorithms.md`.
//!
//! A ledger says only how many units are in use at a time. Every wait is found by searching.

use std::collections::BTreeMap;

use super::script::{DAY, HOUR, Kind, Limit, START};

/// A bucket's debt counts in this fraction of a unit. Every period divides it.
const PARTS: u128 = HOUR as u128;

/// A limit, as a rule applies it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meter {
    pub limit: Limit,
    pub adjustable: bool,
}

impl Meter {
    pub fn is_bucket(self) -> bool {
        matches!(self.limit.kind, Kind::TokenBucket | Kind::LeakyBucket)
    }

    /// Whether a charge under `other` means the same under this.
    pub fn reads_like(self, other: Self) -> bool {
        match self.is_bucket() {
            true => self.price().0 == other.price().0,
            false => (self.limit.kind, self.limit.period) == (other.limit.kind, other.limit.period),
        }
    }

    /// Whether a bucket refills as fast as under `other`.
    pub fn refills_like(self, other: Self) -> bool {
        self.price().1 == other.price().1
    }

    /// The parts that a unit costs, and those that a nanosecond refills. An adjustable bucket owes time.
    fn price(self) -> (u128, u128) {
        let [count, period] = [self.limit.count, self.limit.period].map(u128::from);
        if self.adjustable { (period / count.max(1), 1) } else { (PARTS, PARTS * count / period) }
    }

    /// What a charge at `time` is filed under: its window, or in a log the time itself.
    fn window(self, time: u64) -> u64 {
        match self.limit.kind {
            Kind::SlidingLog => time,
            Kind::Month => month(time),
            _ => time / self.limit.period,
        }
    }
}

/// The months from the start of scripts to `time`, in a century whose leap years are regular.
fn month(time: u64) -> u64 {
    let (mut days, mut month) = (time / DAY - (START / DAY - 30), 0);
    loop {
        let length = [31, 28 + u64::from(month % 48 == 1), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month % 12];
        let Some(rest) = days.checked_sub(length) else { return month as u64 };
        (days, month) = (rest, month + 1);
    }
}

/// Tells a charge from later ones: its window, or how much must refill before it has stopped counting.
#[derive(Clone, Copy, Debug)]
pub struct Mark(u128);

impl Mark {
    pub fn converted(self, from: Meter, to: Meter) -> Self {
        if from.is_bucket() { Self(self.0 * to.price().0 / from.price().0) } else { self }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    /// The time that the rest is up to date for.
    now: u64,
    /// A bucket's debt, in parts.
    owed: u128,
    /// The parts that time has ever refilled or would have.
    refilled: u128,
    /// For the others, the units that still count, by window.
    charged: BTreeMap<u64, u64>,
    /// A fixed window's units that were beyond its count when they were charged. The following windows pay for them.
    overdraft: u64,
    pub was_overdrawn: bool,
}

impl Ledger {
    pub fn new(meter: Meter, now: u64) -> Self {
        Self { now: START, ..Self::default() }.at(meter, now)
    }

    /// The same units, in the parts of another meter.
    pub fn converted(&self, from: Meter, to: Meter) -> Self {
        let [owed, refilled] = [self.owed, self.refilled].map(|parts| Mark(parts).converted(from, to).0);
        Self { owed, refilled, ..self.clone() }
    }

    pub fn plus(mut self, other: &Self) -> Self {
        self.owed += other.owed;
        other.charged.iter().for_each(|(at, units)| *self.charged.entry(*at).or_default() += units);
        self
    }

    /// What this holds beyond `other`.
    pub fn beyond(&self, other: &Self) -> Self {
        let less = |(at, units): (&u64, &u64)| (*at, units.saturating_sub(*other.charged.get(at).unwrap_or(&0)));
        Self { owed: self.owed.saturating_sub(other.owed), charged: self.charged.iter().map(less).collect(), ..*self }
    }

    /// The windows or timestamps that hold units.
    pub fn entries(&self) -> usize {
        self.charged.values().filter(|units| **units > 0).count()
    }

    pub fn is_empty(&self) -> bool {
        self.owed == 0 && self.entries() == 0
    }

    /// The ledger at `time`, with nothing charged meanwhile.
    pub fn at(&self, meter: Meter, time: u64) -> Self {
        let refill = u128::from(time - self.now) * meter.price().1;
        let (window, Limit { kind, count, period, .. }) = (meter.window(time), meter.limit);
        let still = |(&then, &units): (&u64, &u64)| match kind {
            Kind::SlidingLog => (then + period > time).then_some((then, units)),
            Kind::SlidingWindow | Kind::Concurrent => (then + 1 >= window).then_some((then, units)),
            _ if then == window => Some((then, units)),
            _ => Some((window, self.overdraft.saturating_sub((window - then - 1) * count))),
        };
        let charged: BTreeMap<_, _> = self.charged.iter().filter_map(still).collect();
        let beyond = charged.get(&window).map_or(0, |units| units.saturating_sub(count));
        Self {
            now: time,
            owed: self.owed.saturating_sub(refill),
            refilled: self.refilled + refill,
            overdraft: if meter.window(self.now) == window { beyond.min(self.overdraft) } else { beyond },
            charged,
            ..*self
        }
    }

    /// The units in use, rounded up.
    pub fn used(&self, meter: Meter) -> u64 {
        let Limit { kind, period, .. } = meter.limit;
        let weigh = |(&then, &units): (&u64, &u64)| match kind {
            Kind::SlidingWindow if then < meter.window(self.now) => {
                (units * (period - self.now % period)).div_ceil(period)
            }
            _ => units,
        };
        self.owed.div_ceil(meter.price().0) as u64 + self.charged.iter().map(weigh).sum::<u64>()
    }

    /// The nanoseconds until `cost` fits, if it ever does.
    pub fn wait_for(&self, meter: Meter, cost: u64) -> Option<u64> {
        let room = meter.limit.capacity.checked_sub(cost)?;
        let fits = |wait| cost == 0 || self.at(meter, self.now + wait).used(meter) <= room;
        let (mut low, mut high) = (0, if fits(0) { 0 } else { meter.limit.period });
        while !fits(high) {
            (low, high) = (high, high * 4);
        }
        while low < high {
            let middle = low + (high - low) / 2;
            if fits(middle) { high = middle } else { low = middle + 1 }
        }
        Some(low)
    }

    pub fn charge(&mut self, meter: Meter, units: u64) -> Mark {
        if meter.is_bucket() {
            self.owed += u128::from(units) * meter.price().0;
            return Mark(self.refilled + self.owed);
        }
        let used = self.charged.entry(meter.window(self.now)).or_default();
        *used += units;
        if !meter.adjustable && matches!(meter.limit.kind, Kind::FixedWindow | Kind::Month) {
            self.overdraft = used.saturating_sub(meter.limit.count).min(self.overdraft + units);
            self.was_overdrawn |= self.overdraft > 0;
        }
        Mark(meter.window(self.now).into())
    }

    /// Gives back `units` of the charge that left `mark`, as far as it still counts, or else the newest ones.
    pub fn refund(&mut self, meter: Meter, mut units: u64, mark: Option<Mark>) {
        let most = mark.map_or(u128::MAX, |mark| mark.0.saturating_sub(self.refilled));
        self.owed = self.owed.saturating_sub(most.min(u128::from(units) * meter.price().0));
        for (_, charged) in self.charged.iter_mut().rev().filter(|(at, _)| mark.is_none_or(|m| m.0 == (**at).into())) {
            let taken = units.min(*charged);
            self.overdraft = self.overdraft.saturating_sub(taken);
            (*charged, units) = (*charged - taken, units - taken);
        }
    }

    pub fn clear(&mut self) {
        (self.owed, self.overdraft) = (0, 0);
        self.charged.clear();
    }
}
