//! A limiter's time: its clock's readings, moved onto Unix time if it counts in windows.

use std::time::SystemTime;

use super::{Clock, nanos};
use crate::sync::{AtomicU64, Ordering};

/// How often the offset to Unix time is measured, in nanoseconds.
const SYNC_INTERVAL: u64 = 1_000_000_000;

/// The offset falls by at most one part in this many of the time passed. That is ten times the drift
/// of a poorly calibrated counter, and keeps a system clock that is set back from stalling the windows.
const SLEW: u64 = 1_000;

const WEEK: u64 = 604_800_000_000_000;

/// In [`UnixOffset::skipped`], it means that no time is skipped.
const NEVER_SKIP: u64 = u64::MAX;

#[derive(Debug)]
pub(crate) struct Timeline {
    pub(crate) clock: Clock,
    unix: Option<UnixOffset>,
}

impl Timeline {
    pub(crate) fn new(clock: Clock, aligned: bool) -> Self {
        let unix = (aligned && !clock.is_manual()).then(|| UnixOffset::new(unix_now(), clock.read_in_order()));
        Self { clock, unix }
    }

    /// The time at which the clock showed `reading`.
    #[inline(always)]
    pub(crate) fn at(&self, reading: u64) -> u64 {
        let Some(unix) = &self.unix else { return reading };
        if unix.is_due(reading) {
            self.sync(unix);
        }
        unix.apply(reading)
    }

    /// The time, read after earlier loads.
    pub(crate) fn now(&self) -> u64 {
        self.at(self.clock.read_in_order())
    }

    /// Follows every later leap of the system clock, as calendar months need the true date.
    pub(crate) fn keep_the_date(&self) {
        if let Some(unix) = &self.unix {
            unix.skipped.store(NEVER_SKIP, Ordering::Relaxed);
        }
    }

    #[cold]
    fn sync(&self, unix: &UnixOffset) {
        // In this order a pause between the two reads makes the offset too low, which the slew limits.
        unix.sync(unix_now(), self.clock.read_in_order());
    }
}

pub(crate) fn unix_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos)
}

/// Follows the system clock without going back. The first check after each second measures it again.
///
/// Racing measurements differ by microseconds and any of them will do, so the last store wins.
#[derive(Debug)]
struct UnixOffset {
    /// Unix time less the clock's reading, wrapping.
    offset: AtomicU64,
    /// The latest time that an earlier offset could have given.
    hold: AtomicU64,
    /// The reading at which the offset is measured again.
    due: AtomicU64,
    /// Whole weeks of Unix time that were leapt over. It only rises and publishes nothing, so Relaxed.
    skipped: AtomicU64,
}

impl UnixOffset {
    fn new(unix: u64, reading: u64) -> Self {
        Self {
            offset: AtomicU64::new(unix.wrapping_sub(reading)),
            hold: AtomicU64::new(0),
            due: AtomicU64::new(reading + SYNC_INTERVAL),
            skipped: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    fn is_due(&self, reading: u64) -> bool {
        // Acquire pairs with the store in `sync`: a new due time comes with its offset.
        reading >= self.due.load(Ordering::Acquire)
    }

    #[inline(always)]
    fn apply(&self, reading: u64) -> u64 {
        // Acquire pairs with the store in `sync`: a lower offset comes with its hold.
        let offset = self.offset.load(Ordering::Acquire);
        reading.wrapping_add(offset).max(self.hold.load(Ordering::Relaxed))
    }

    /// `unix`, less the whole weeks of any leap of over a year, as when a machine starts in 1970 and
    /// then learns the date. States have room for ten years, and common windows divide a week.
    fn without_leaps(&self, unix: u64, shown: u64) -> u64 {
        let ahead = unix.saturating_sub(shown);
        if ahead.saturating_sub(self.skipped.load(Ordering::Relaxed)) > 52 * WEEK {
            self.skipped.fetch_max(ahead - ahead % WEEK, Ordering::Relaxed);
        }
        match self.skipped.load(Ordering::Relaxed) {
            NEVER_SKIP => unix,
            skipped => unix.saturating_sub(skipped),
        }
    }

    fn sync(&self, unix: u64, reading: u64) {
        // The offset is read first. If another thread has just stored both, `due` is then either
        // new, and there is nothing to do, or old, and the hold below is no later than its own.
        let offset = self.offset.load(Ordering::Acquire);
        let due = self.due.load(Ordering::Acquire);
        let Some(late) = reading.checked_sub(due) else { return };
        let shown = reading.wrapping_add(offset);
        let lowest = shown.saturating_sub((late + SYNC_INTERVAL) / SLEW);
        let unix = self.without_leaps(unix, shown);
        self.hold.fetch_max(due.wrapping_add(offset), Ordering::Relaxed);
        self.offset.store(unix.max(lowest).wrapping_sub(reading), Ordering::Release);
        self.due.store(reading + SYNC_INTERVAL, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const START: u64 = 1_800_000_000 * SECOND;

    /// Runs a day in steps of 0.1 s, and gives the worst distance from the system clock.
    fn worst_error(reading_at: impl Fn(u64) -> u64) -> u64 {
        let offset = UnixOffset::new(START, reading_at(0));
        let (mut latest, mut worst) = (0, 0);
        for elapsed in (0..86_400 * SECOND).step_by(100_000_000) {
            let reading = reading_at(elapsed);
            if offset.is_due(reading) {
                offset.sync(START + elapsed, reading);
            }
            let now = offset.apply(reading);
            assert!(now >= latest);
            (latest, worst) = (now, worst.max(now.abs_diff(START + elapsed)));
        }
        worst
    }

    #[test]
    fn a_counter_that_drifts_by_seconds_a_day_stays_within_a_fraction_of_a_millisecond() {
        assert!(worst_error(|elapsed| 77 + elapsed + elapsed / 10_000) <= 110_000);
        assert!(worst_error(|elapsed| 77 + elapsed - elapsed / 10_000) <= 110_000);
    }

    #[test]
    fn a_leap_from_1970_keeps_the_time_of_week_and_skips_the_decades() {
        let offset = UnixOffset::new(5 * SECOND, 0);
        offset.sync(START, SECOND);
        assert_eq!(offset.apply(SECOND), START % WEEK);
        offset.sync(START + SECOND - 100, 2 * SECOND);
        assert_eq!(offset.apply(3 * SECOND), START % WEEK + 2 * SECOND - 100);
        offset.sync(START - 3_600 * SECOND, 3 * SECOND);
        assert_eq!(offset.apply(4 * SECOND) / 1_000_000, (START % WEEK + 3 * SECOND) / 1_000_000 - 2);
    }

    #[test]
    fn a_leap_from_1970_is_followed_for_calendar_months() {
        let timeline = Timeline { clock: Clock::monotonic(), unix: Some(UnixOffset::new(5 * SECOND, 0)) };
        timeline.keep_the_date();
        let offset = timeline.unix.unwrap();
        offset.sync(START, SECOND);
        assert_eq!(offset.apply(SECOND), START);
    }

    #[test]
    fn a_system_clock_set_back_is_slewed_and_one_set_forward_is_followed() {
        let offset = UnixOffset::new(START, 0);
        assert!(!offset.is_due(SECOND - 1) && offset.is_due(SECOND));
        offset.sync(START - 3_600 * SECOND, SECOND);
        assert_eq!(offset.apply(SECOND), START + SECOND, "held, not taken back");
        assert_eq!(offset.apply(SECOND + 5_000_000), START + SECOND + 4_000_000);
        offset.sync(START - 3_600 * SECOND, 10 * SECOND);
        assert_eq!(offset.apply(10 * SECOND), START + 10 * SECOND - 10_000_000);
        offset.sync(START + 60 * SECOND, 11 * SECOND);
        assert_eq!(offset.apply(11 * SECOND), START + 60 * SECOND);
        assert!(!offset.is_due(12 * SECOND - 1) && offset.is_due(12 * SECOND));
    }
}
