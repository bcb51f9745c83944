//! What one key has used under one limit, from the definitions in `docs/algorithms.md`.
//!
//! A ledger says only how many units are in use at a time. Every wait is found by searching.

use std::collections::BTreeMap;

use super::script::{DAY, HOUR, Kind, Limit, START};

/// A bucket's debt counts in this fraction of a unit. Every period divides it.
const PARTS: u128 = HOUR as u128;

/// A wait that does not end, as under a limit of zero.
pub const FOREVER: u64 = 3_650 * DAY;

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

    /// The parts that a unit costs, and those that a nanosecond refills. An adjustable bucket owes time.
    fn price(self) -> (u128, u128) {
        let [count, period] = [self.limit.count, self.limit.period].map(u128::from);
        if self.adjustable { (period / count.max(1), 1) } else { (PARTS, PARTS * count / period) }
    }

    /// What a charge at `time` is filed under: its window, or in a log the time itself.
    pub fn window(self, time: u64) -> u64 {
        match self.limit.kind {
            Kind::SlidingLog => time,
            Kind::Month => month(time),
            _ => time / self.limit.period,
        }
    }
}

/// The months to `time` from four years before the start of scripts, in a century whose leap years are regular.
fn month(time: u64) -> u64 {
    let (mut days, mut month) = (time / DAY - (START / DAY - 30), 48);
    loop {
        let length = [31, 28 + u64::from(month % 48 == 1), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month % 12];
        let Some(rest) = days.checked_sub(length) else { return month as u64 };
        (days, month) = (rest, month + 1);
    }
}

/// Tells a charge from later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mark {
    pub time: u64,
    pub window: u64,
    /// What a bucket owed just after it, and had refilled until then.
    owed: u128,
    refilled: u128,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    pub meter: Meter,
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
}

impl Ledger {
    pub fn new(meter: Meter) -> Self {
        Self { meter, now: START, owed: 0, refilled: 0, charged: BTreeMap::new(), overdraft: 0 }
    }

    /// The same units under another limit, each in the window that `moved` gives for its own.
    pub fn under(&self, meter: Meter, moved: impl Fn(u64) -> u64) -> Self {
        let mut charged = BTreeMap::new();
        self.charged.iter().for_each(|(window, units)| *charged.entry(moved(*window)).or_default() += units);
        // An adjustable bucket keeps the time that it owes.
        let (from, to) = if meter.adjustable { (1, 1) } else { (self.meter.price().0, meter.price().0) };
        Self { meter, owed: self.owed * to / from, charged, ..*self }
    }

    /// Where the units of a window go when the present window becomes that of `meter`.
    pub fn shifted(&self, meter: Meter, window: u64) -> u64 {
        (window + meter.window(self.now)).saturating_sub(self.meter.window(self.now))
    }

    /// A plain bucket as it was when it earned its last whole unit.
    pub fn rewound(&self) -> Self {
        let (unit, rate) = self.meter.price();
        let owed = if self.meter.adjustable || rate == 0 { self.owed } else { self.owed.next_multiple_of(unit) };
        Self { owed, now: self.now - ((owed - self.owed) / rate.max(1)) as u64, ..self.clone() }
    }

    /// The mark that a charge would have left if the present limit had been in force since.
    pub fn remarked(&self, mark: Mark) -> Mark {
        let owed = mark.owed.saturating_sub(u128::from(self.now - mark.time) * self.meter.price().1);
        Mark { window: self.meter.window(mark.time), owed, refilled: self.refilled, ..mark }
    }

    /// Adds what `other` holds beyond `base`.
    pub fn add(&mut self, other: &Self, base: &Self) {
        self.owed += other.owed.saturating_sub(base.owed);
        self.overdraft += other.overdraft.saturating_sub(base.overdraft);
        for (window, units) in &other.charged {
            *self.charged.entry(*window).or_default() += units.saturating_sub(*base.charged.get(window).unwrap_or(&0));
        }
    }

    pub fn scale(&mut self, times: u64, over: u64) {
        self.owed = self.owed * u128::from(times) / u128::from(over);
    }

    pub fn newest(&self) -> Option<u64> {
        self.charged.iter().rfind(|(_, units)| **units > 0).map(|(window, _)| *window)
    }

    pub fn is_empty(&self) -> bool {
        self.owed == 0 && self.newest().is_none()
    }

    /// The windows that still count at `time`, with their units.
    fn charged_at(&self, time: u64) -> impl Iterator<Item = (u64, u64)> {
        let (window, Limit { kind, count, period, .. }) = (self.meter.window(time), self.meter.limit);
        self.charged.iter().filter_map(move |(&then, &units)| match kind {
            Kind::SlidingLog => (then + period > time).then_some((then, units)),
            Kind::SlidingWindow | Kind::Concurrent => (then + 1 >= window).then_some((then, units)),
            _ if then == window => Some((then, units)),
            _ => Some((window, self.overdraft(units).saturating_sub((window - then - 1) * count))),
        })
    }

    /// What a higher count allows is no longer an overdraft.
    fn overdraft(&self, units: u64) -> u64 {
        self.overdraft.min(units.saturating_sub(self.meter.limit.count))
    }

    /// The ledger at `time`, with nothing charged meanwhile.
    pub fn at(&self, time: u64) -> Self {
        let refill = u128::from(time - self.now) * self.meter.price().1;
        let (window, charged) = (self.meter.window(time), BTreeMap::from_iter(self.charged_at(time)));
        let units = charged.get(&window).copied().unwrap_or(0);
        let is_same_window = self.meter.window(self.now) == window;
        let overdraft =
            if is_same_window { self.overdraft(units) } else { units.saturating_sub(self.meter.limit.count) };
        let (owed, refilled) = (self.owed.saturating_sub(refill), self.refilled + refill);
        Self { meter: self.meter, now: time, owed, refilled, charged, overdraft }
    }

    /// The units in use after `wait`, rounded up.
    pub fn used_after(&self, wait: u64) -> u64 {
        let (time, (unit, rate)) = (self.now + wait, self.meter.price());
        if self.meter.is_bucket() {
            return self.owed.saturating_sub(u128::from(wait) * rate).div_ceil(unit) as u64;
        }
        let Limit { kind, period, .. } = self.meter.limit;
        let weigh = |(then, units): (u64, u64)| match kind {
            Kind::SlidingWindow if then < time / period => (units * (period - time % period)).div_ceil(period),
            _ => units,
        };
        self.charged_at(time).map(weigh).sum()
    }

    /// The nanoseconds until at most `units` are in use.
    pub fn until(&self, units: u64) -> u64 {
        let fits = |wait| self.used_after(wait) <= units;
        let (mut low, mut high) = (0, if fits(0) { 0 } else { self.meter.limit.period });
        while !fits(high) && high < FOREVER {
            (low, high) = (high, FOREVER.min(high * 4));
        }
        while low < high {
            let middle = low + (high - low) / 2;
            if fits(middle) { high = middle } else { low = middle + 1 }
        }
        low
    }

    pub fn charge(&mut self, units: u64) -> Mark {
        let (window, Meter { limit, adjustable }) = (self.meter.window(self.now), self.meter);
        if self.meter.is_bucket() {
            self.owed += u128::from(units) * self.meter.price().0;
        } else {
            let used = self.charged.entry(window).or_default();
            *used += units;
            if !adjustable && matches!(limit.kind, Kind::FixedWindow | Kind::Month) {
                self.overdraft = used.saturating_sub(limit.count).min(self.overdraft + units);
            }
        }
        Mark { time: self.now, window, owed: self.owed, refilled: self.refilled }
    }

    /// Gives back `units` of the charge that left `mark`, as far as it still counts, or else the newest ones.
    pub fn refund(&mut self, mut units: u64, mark: Option<Mark>) {
        let most = mark.map_or(u128::MAX, |mark| (mark.owed + mark.refilled).saturating_sub(self.refilled));
        self.owed = self.owed.saturating_sub(most.min(u128::from(units) * self.meter.price().0));
        for (_, charged) in self.charged.iter_mut().rev().filter(|(at, _)| mark.is_none_or(|it| it.window == **at)) {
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
