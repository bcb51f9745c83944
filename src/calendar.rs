//! Calendar months in UTC, numbered from January 1970. Times are Unix time in nanoseconds.

const DAY: u64 = 86_400 * 1_000_000_000;

/// The mean month of the Gregorian calendar, which repeats after 146,097 days and 4,800 months.
const MEAN_MONTH: u64 = 146_097 * (DAY / 4_800);

/// The days before each month in a year that is not a leap year.
const DAYS_BEFORE: [u64; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];

/// The first nanosecond of `month`. It saturates in the year 2554.
#[inline]
pub(crate) fn month_start(month: u64) -> u64 {
    let (years, of_year) = ((month / 12).min(1_000), (month % 12) as usize);
    let leap_days_through = |year: u64| year / 4 - year / 100 + year / 400;
    // From March on, this year's leap day is behind.
    let leap_days = leap_days_through(1969 + years + u64::from(of_year >= 2)) - leap_days_through(1969);
    (365 * years + leap_days + DAYS_BEFORE[of_year]).saturating_mul(DAY)
}

/// The month that holds `time`.
#[inline]
pub(crate) fn month_of(time: u64) -> u64 {
    // Each month begins within five days of where mean months would put it.
    let nearest_start = time.saturating_add(MEAN_MONTH / 2) / MEAN_MONTH;
    nearest_start - u64::from(time < month_start(nearest_start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_month_until_the_end_of_time_has_its_days() {
        let mut start = 0;
        for month in 0..3_600 {
            let year = 1970 + month / 12;
            let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
            let days = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month as usize % 12];
            assert_eq!(month_start(month), start);
            assert_eq!([start, start + days * DAY - 1].map(month_of), [month; 2]);
            start += days * DAY;
        }
        assert_eq!(month_start(u64::MAX), u64::MAX);
    }
}
