//! A file's time: the machine's time plus an offset that the file holds, so that all processes agree.
//!
//! It starts as Unix time. For buckets it then runs steadily, whatever happens to the wall clock. For windows
//! it follows the wall clock as a limiter on the heap does: forwards at once, and backwards by running slower.
//! The functions here are told the time, in nanoseconds.

use super::format::TimeBase;
use crate::{Quota, clock::END_OF_TIME, sync::Ordering::SeqCst};

pub(super) const SECOND: u64 = 1_000_000_000;
const HOUR: u64 = 3_600 * SECOND;
const WEEK: u64 = 168 * HOUR;

/// States have room for ten years. So of a leap beyond this, as when a machine starts in 1970 and then
/// learns the date, whole weeks are left out. Common windows divide a week, but months need the true date.
const LONGEST_LEAP: u64 = 52 * WEEK;

/// Windows that are this near to the wall clock are left alone.
const CLOSE_ENOUGH: u64 = SECOND / 10_000;

/// Windows that are ahead of the wall clock lose one part in this many of the time that passes.
const SLEW: u64 = 1_000;

/// The most time that one comparison slows. The file's time stands still until it has lost its share.
const LONGEST_SLEW: u64 = 2 * SECOND;

/// How much later than `seen` a state on the disk can be. Linux writes a changed page within 35 seconds.
const WRITEBACK: u64 = 60 * SECOND;

/// What a process records as the boot if it cannot read the kernel's id.
const UNKNOWN_BOOT: u64 = 0;

/// The two clocks of the machine at one moment.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub(super) machine: u64,
    pub(super) wall: u64,
}

impl TimeBase {
    /// The file's time when the machine's is `machine`.
    #[inline(always)]
    pub(super) fn at(&self, machine: u64) -> u64 {
        machine.wrapping_add(self.offset.load(SeqCst)).max(self.seen.load(SeqCst)).min(END_OF_TIME)
    }

    pub(super) fn start(&self, boot: Option<u64>, Moment { machine, wall }: Moment) {
        self.offset.store(wall.wrapping_sub(machine), SeqCst);
        self.seen.store(wall, SeqCst);
        self.boot.store(boot.unwrap_or(UNKNOWN_BOOT), SeqCst);
    }

    /// Whether the machine has started again since the file was last used.
    ///
    /// Unless both boots are known, the clocks tell: either the machine's time has gone back, or it is shorter than
    /// the time since that use by the wall clock.
    pub(super) fn has_rebooted(&self, boot: Option<u64>, Moment { machine, wall }: Moment) -> bool {
        let since_seen = |time: u64| time.wrapping_sub(self.seen.load(SeqCst)).cast_signed();
        match (self.boot.load(SeqCst), boot) {
            (UNKNOWN_BOOT, _) | (_, None) => {
                // Slowing a window sets the time back a little.
                since_seen(machine.wrapping_add(self.offset.load(SeqCst))) < -SECOND.cast_signed()
                    || since_seen(wall.wrapping_add(self.skew.load(SeqCst))) > machine.cast_signed()
            }
            (recorded, Some(boot)) => recorded != boot,
        }
    }

    /// Whether the words can have been written by these functions.
    pub(super) fn is_sound(&self, has_rebooted: bool, machine: impl FnOnce() -> u64) -> bool {
        let seen = self.seen.load(SeqCst);
        let runs =
            || (seen.saturating_sub(WEEK)..END_OF_TIME).contains(&machine().wrapping_add(self.offset.load(SeqCst)));
        seen < END_OF_TIME - WRITEBACK && (has_rebooted || runs())
    }

    /// Notes how the file's time stands to the wall clock, and moves it towards that if `quota` has windows.
    ///
    /// `wall` was read before `machine`, so a pause between the two can only slow the time a little.
    pub(super) fn compare(&self, Moment { machine, wall }: Moment, quota: &Quota) {
        let (offset, seen) = (self.offset.load(SeqCst), self.seen.load(SeqCst));
        let mut now = machine.wrapping_add(offset).min(END_OF_TIME);
        // Only one process accounts for the time since `seen`.
        if now <= seen || self.seen.compare_exchange(seen, now, SeqCst, SeqCst).is_err() {
            return;
        }
        let target = match wall.saturating_sub(now) {
            // What is left of the leap may be a little negative, since the weeks were left out before.
            leap @ LONGEST_LEAP.. if !quota.is_monthly() => (now + (leap + HOUR) % WEEK).saturating_sub(HOUR),
            _ => wall,
        };
        if quota.algorithm().is_aligned() && target.abs_diff(now) > CLOSE_ENOUGH {
            now = target.max(now - (now - seen).min(LONGEST_SLEW) / SLEW);
            let _ = self.offset.compare_exchange(offset, now.wrapping_sub(machine), SeqCst, SeqCst);
        }
        self.skew.store(now.wrapping_sub(wall), SeqCst);
    }

    /// Goes on in a new `boot`. The wall clock tells how long the machine was down. Doing it again is harmless.
    pub(super) fn resume(&self, boot: Option<u64>, Moment { machine, wall }: Moment, quota: &Quota) {
        let seen = self.seen.load(SeqCst);
        let down = wall.wrapping_add(self.skew.load(SeqCst)).wrapping_sub(seen).cast_signed();
        let down = match u64::try_from(down) {
            Ok(down @ LONGEST_LEAP..) if !quota.is_monthly() => LONGEST_LEAP + down % WEEK,
            Ok(down) => down,
            Err(_) if down.unsigned_abs() < SECOND => 0,
            // The wall clock is wrong. A time before that of any state would show a debt that nobody made.
            Err(_) => WRITEBACK,
        };
        self.offset.store((seen + down).min(END_OF_TIME - WRITEBACK).wrapping_sub(machine), SeqCst);
        self.boot.store(boot.unwrap_or(UNKNOWN_BOOT), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Algorithm, sync::AtomicU64};

    const START: u64 = 1_800_000_000 * SECOND;
    const BUCKET: Quota = Quota::per_hour(1);
    const WINDOW: Quota = BUCKET.with_algorithm(Algorithm::FixedWindow);

    fn started(wall: u64) -> TimeBase {
        let zero = AtomicU64::default;
        let time = TimeBase { boot: zero(), offset: zero(), seen: zero(), skew: zero() };
        time.start(Some(1), Moment { machine: 0, wall });
        time
    }

    /// The file's time after a comparison at the machine's second `second`.
    fn compared(time: &TimeBase, second: u64, wall: u64, quota: &Quota) -> u64 {
        time.compare(Moment { machine: second * SECOND, wall }, quota);
        time.at(second * SECOND)
    }

    /// The file's time when the machine has started again and its wall clock shows `wall`.
    fn resumed(time: &TimeBase, wall: u64, quota: &Quota) -> u64 {
        let boot = time.boot.load(SeqCst) + 1;
        time.resume(Some(boot), Moment { machine: 5 * SECOND, wall }, quota);
        assert!(time.is_sound(false, || 5 * SECOND));
        time.at(5 * SECOND)
    }

    #[test]
    fn a_stepped_wall_clock_neither_refills_a_bucket_nor_counts_as_time_spent_down() {
        for wall in [START + 9 * HOUR, START - 9 * HOUR] {
            let time = started(START);
            assert_eq!(compared(&time, 10, wall, &BUCKET), START + 10 * SECOND);
            assert_eq!(resumed(&time, wall + HOUR, &BUCKET), START + 10 * SECOND + HOUR);
        }
    }

    #[test]
    fn the_clocks_tell_a_reboot_unless_both_boots_are_known() {
        for (start, recorded, boot) in
            [(START, None, None), (START, Some(1), None), (START, None, Some(1)), (0, None, None)]
        {
            // The file was last used ten hours after the machine started, at `start`.
            let time = started(0);
            time.start(recorded, Moment { machine: 10 * HOUR, wall: start });
            let has_rebooted = |hours_up: u64, hours_later: i64| {
                let wall = start.saturating_add_signed(hours_later * HOUR.cast_signed());
                time.has_rebooted(boot, Moment { machine: hours_up * HOUR, wall })
            };
            // The same boot: at once, much later, and with a wall clock that has stepped either way.
            for (up, later) in [(10, 0), (1_010, 1_000), (11, 10), (11, -500)] {
                assert!(!has_rebooted(up, later), "{up} {later}");
            }
            // Another, that has lasted less, as long or longer, and one with a wall clock that is behind.
            for (up, later) in [(1, 2), (10, 11), (500, 501), (1, -500)] {
                assert!(has_rebooted(up, later), "{up} {later}");
            }
        }
        assert!(!started(START).has_rebooted(Some(1), Moment { machine: HOUR, wall: START + WEEK }));
    }

    #[test]
    fn windows_follow_a_step_forwards_and_slow_down_after_one_backwards() {
        let time = started(START);
        assert_eq!(compared(&time, 1, START + HOUR, &WINDOW), START + HOUR);
        let mut last = compared(&time, 2, START, &WINDOW);
        // However many processes compare, the time loses about one part in a thousand.
        for second in (3..1_003).flat_map(|second| [second; 4]) {
            let now = compared(&time, second, START, &WINDOW);
            assert!(now >= last);
            last = now;
        }
        let lost = START + HOUR + 1_001 * SECOND - last;
        assert!((SECOND * 9 / 10..5 * SECOND).contains(&lost), "{lost}");
    }

    #[test]
    fn time_does_not_stand_still_after_a_step_backwards_and_an_idle_day() {
        let (time, day) = (started(START), 86_400);
        let now = compared(&time, day, START + 23 * HOUR, &WINDOW);
        assert_eq!(now, START + 24 * HOUR);
        assert_eq!(time.at((day + 1) * SECOND), now + SECOND - 2_000_000);
    }

    #[test]
    fn a_leap_from_1970_keeps_the_time_of_week_but_months_get_the_date() {
        let (weeks, months) = (started(0), started(0));
        for second in 1..5 {
            let wall = START + second * SECOND;
            assert_eq!(compared(&weeks, second, wall, &WINDOW), wall % WEEK);
            assert_eq!(compared(&months, second, wall, &Quota::per_month(1)), wall);
        }
        assert_eq!(resumed(&started(0), START, &BUCKET), LONGEST_LEAP + START % WEEK);
        assert_eq!(resumed(&started(0), START, &Quota::per_month(1)), START);
    }

    #[test]
    fn a_machine_that_starts_with_its_clock_behind_goes_on_after_every_state_on_the_disk() {
        let time = started(START);
        assert_eq!(resumed(&time, 0, &BUCKET), START + WRITEBACK);
        assert_eq!(resumed(&time, 0, &BUCKET), START + WRITEBACK);
        assert_eq!(resumed(&time, START - 1, &BUCKET), START);
    }
}
