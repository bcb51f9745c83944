//! Timestamps, as Unix microseconds.

use std::str;
use std::time::Duration;

use jiff::fmt::strtime;
use jiff::tz::Offset;
use jiff::{Timestamp, civil};
use memchr::{memchr_iter, memchr2_iter, memrchr};

use super::request::Unreadable;

pub const SECOND: u64 = 1_000_000;

/// The year 2200. Up to here an `f64` of seconds tells microseconds apart.
pub const END_OF_TIME: u64 = 7_258_118_400 * SECOND;

/// Spellings besides RFC 3339. Each may be followed by an offset, `UTC` or `GMT`.
const SPELLINGS: [&str; 7] = [
    "%d/%b/%Y:%H:%M:%S",
    "%d/%b/%Y %H:%M:%S",
    "%Y-%m-%d %H:%M:%S",
    "%Y/%m/%d %H:%M:%S",
    "%Y/%m/%d - %H:%M:%S",
    "%a %b %d %H:%M:%S %Y",
    "%a, %d %b %Y %H:%M:%S",
];

#[derive(Clone, Copy)]
pub struct Time {
    pub micros: u64,
    /// False if the text names no zone, so that UTC was assumed.
    pub zoned: bool,
}

/// Reads the times of a log. It remembers the last minute, which most lines share with the line before.
#[derive(Default)]
pub struct TimeReader {
    /// The text before the seconds. Empty until a time has been read.
    head: Vec<u8>,
    /// The text after the seconds and their fraction.
    tail: Vec<u8>,
    /// The start of that minute, which is negative just before 1970.
    minute: i64,
    zoned: bool,
    /// In a log whose lines have no date, the time of the last line or of the header.
    latest: Option<u64>,
}

impl TimeReader {
    /// Takes the time at which a log without dates starts.
    pub fn start_at(&mut self, text: &[u8]) {
        self.latest = self.read(text).ok().map(|time| time.micros);
    }

    /// Reads a time of day. It is on the next day if it is more than an hour before the last one.
    pub fn read_clock(&mut self, clock: &[u8]) -> Result<Time, Unreadable> {
        const HOUR: u64 = 3600 * SECOND;
        const DAY: u64 = 24 * HOUR;
        let earliest = self.latest.ok_or(Unreadable::NoTime)?.saturating_sub(HOUR);
        let time = self.read(&[b"1970-01-01 ", clock].concat())?;
        let micros = earliest + (time.micros + DAY - earliest % DAY) % DAY;
        self.latest = Some(micros).filter(|&micros| micros < END_OF_TIME);
        Ok(Time { micros: self.latest.ok_or(Unreadable::TooLate)?, ..time })
    }

    /// Reads a date such as `3/20/2025` or `03/20/25`, and a time of day such as `7:55:20`.
    pub fn read_month_first(&mut self, date: &[u8], clock: &[u8]) -> Result<Time, Unreadable> {
        let slash = memrchr(b'/', date).ok_or(Unreadable::LogTime)?;
        let (month_and_day, year) = (&date[..slash], &date[slash + 1..]);
        let century: &[u8] = match year {
            [b'7'..=b'9', _] => b"19",
            [_, _] => b"20",
            _ => b"",
        };
        let padding: &[u8] = if matches!(clock, [_, b':', ..]) { b" 0" } else { b" " };
        self.read(&[century, year, b"/", month_and_day, padding, clock].concat())
    }

    #[inline]
    pub fn read(&mut self, text: &[u8]) -> Result<Time, Unreadable> {
        match text.strip_prefix(&self.head[..]).and_then(split_seconds) {
            Some((seconds, tail)) if !self.head.is_empty() && tail == self.tail => self.at(seconds),
            _ => self.read_new(text),
        }
    }

    fn at(&self, seconds: u64) -> Result<Time, Unreadable> {
        match seconds.checked_add_signed(self.minute) {
            None => Err(Unreadable::TooEarly),
            Some(END_OF_TIME..) => Err(Unreadable::TooLate),
            Some(micros) => Ok(Time { micros, zoned: self.zoned }),
        }
    }

    fn read_new(&mut self, text: &[u8]) -> Result<Time, Unreadable> {
        let Some(at) =
            memchr_iter(b':', text).filter_map(|colon| colon.checked_sub(2)).find(|&at| starts_with_clock(&text[at..]))
        else {
            return Ok(Time { micros: unix_number(text).ok_or(Unreadable::LogTime)??, zoned: true });
        };
        let (head, rest) = text.split_at(at + "HH:MM:".len());
        let (seconds, tail) = split_seconds(rest).ok_or(Unreadable::LogTime)?;
        let minute = String::from_utf8_lossy(&[head, b"00", tail].concat()).replace('\t', " ");
        let (minute, zoned) = calendar_time(&minute).ok_or(Unreadable::LogTime)?;
        *self = Self { head: head.into(), tail: tail.into(), minute: minute.as_microsecond(), zoned, ..*self };
        self.at(seconds)
    }
}

/// Whether the time in `text` is given more finely than in whole seconds.
pub fn has_fraction(text: &[u8]) -> bool {
    memchr2_iter(b'.', b',', text).any(|mark| text.get(mark + 1).is_some_and(u8::is_ascii_digit))
        || (text.len() > 11 && text.iter().all(u8::is_ascii_digit))
}

/// `HH:MM:SS`, but not the `25:13:55` of `10/Oct/2025:13:55:36`.
fn starts_with_clock(text: &[u8]) -> bool {
    matches!(text, [b'0'..=b'9', _, b':', _, _, b':', _, _, rest @ ..] if rest.first() != Some(&b':'))
}

/// The seconds at the start of `text` with their fraction, in microseconds, and what follows them.
#[inline]
fn split_seconds(text: &[u8]) -> Option<(u64, &[u8])> {
    let (whole, rest) = match text {
        [tens @ b'0'..=b'5', ones @ b'0'..=b'9', rest @ ..] => ((tens - b'0') * 10 + (ones - b'0'), rest),
        // A leap second.
        [b'6', b'0', rest @ ..] => (59, rest),
        _ => return None,
    };
    let (fraction, rest) = split_fraction(rest);
    Some((u64::from(whole) * SECOND + fraction, rest))
}

/// A decimal fraction at the start of `text`, rounded to millionths, and what follows it.
#[inline]
fn split_fraction(text: &[u8]) -> (u64, &[u8]) {
    let [b'.' | b',', rest @ ..] = text else { return (0, text) };
    const PLACES: [u64; 7] = [1_000_000, 100_000, 10_000, 1_000, 100, 10, 1];
    let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let ten_millionths: u64 = digits.iter().zip(PLACES).map(|(digit, place)| u64::from(digit - b'0') * place).sum();
    ((ten_millionths + 5) / 10, rest)
}

fn calendar_time(text: &str) -> Option<(Timestamp, bool)> {
    let spelled = SPELLINGS.iter().find_map(|spelling| {
        let (time, length) = strtime::BrokenDownTime::parse_prefix(spelling, text).ok()?;
        let (offset, zoned) = match text.get(length..)?.trim() {
            "" => (Offset::UTC, false),
            "UTC" | "GMT" | "Z" => (Offset::UTC, true),
            zone => (["%z", "%:z"].iter().find_map(|form| strtime::parse(form, zone).ok())?.offset()?, true),
        };
        Some((offset.to_timestamp(time.to_datetime().ok()?).ok()?, zoned))
    });
    spelled
        .or_else(|| Some((text.parse().ok()?, true)))
        .or_else(|| Some((Offset::UTC.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok()?, false)))
}

/// Unix time in seconds, milliseconds, microseconds or nanoseconds, which its size tells apart.
///
/// Numbers below 10^8 (the year 1973) are refused: they are more likely a status or a process id.
fn unix_number(text: &[u8]) -> Option<Result<u64, Unreadable>> {
    let (whole, rest) = text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let (fraction, []) = split_fraction(rest) else {
        let number: f64 = str::from_utf8(text).ok()?.parse().ok().filter(|number| *number >= 1e8)?;
        let per_second = [1.0, 1e3, 1e6].into_iter().find(|per_second| number < 1e11 * per_second).unwrap_or(1e9);
        return Some(float_seconds(number / per_second));
    };
    let per_second = match whole.len() {
        9..=11 => 1,
        12..=14 => 1_000,
        15..=17 => 1_000_000,
        18..=19 => 1_000_000_000,
        _ => return None,
    };
    let whole = whole.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
    let part = ((whole % per_second) * SECOND + fraction + per_second / 2) / per_second;
    Some(Some(whole / per_second * SECOND + part).filter(|&time| time < END_OF_TIME).ok_or(Unreadable::TooLate))
}

/// A trace's time: Unix seconds of any size, or RFC 3339.
pub fn trace_time(text: &str) -> Result<u64, Unreadable> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds < 0.0 => Err(Unreadable::TooEarly),
        Ok(seconds) if seconds.is_finite() => float_seconds(seconds),
        _ => {
            let time: Timestamp = text.parse().map_err(|_| Unreadable::TraceTime)?;
            micros(Duration::try_from(time.as_duration()).map_err(|_| Unreadable::TooEarly)?)
        }
    }
}

fn float_seconds(seconds: f64) -> Result<u64, Unreadable> {
    micros(Duration::try_from_secs_f64(seconds).map_err(|_| Unreadable::TooLate)?)
}

/// Rounds to the nearest microsecond, so that 0.7999999999999999 is 0.8.
fn micros(unix: Duration) -> Result<u64, Unreadable> {
    u64::try_from((unix.as_nanos() + 500) / 1000).ok().filter(|&time| time < END_OF_TIME).ok_or(Unreadable::TooLate)
}
