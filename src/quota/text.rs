//! Limits and algorithm names as text.

use std::{fmt, str::FromStr, time::Duration};

use super::{Algorithm, Quota};
use crate::{Error, ErrorKind};

const SECOND: u128 = 1_000_000_000;

/// Each unit's length in nanoseconds and its spellings, longest unit first. The first spelling is printed.
const UNITS: [(u128, &[&str]); 9] = [
    (365 * 86_400 * SECOND, &["year", "years", "yr", "yrs", "y"]),
    (7 * 86_400 * SECOND, &["week", "weeks", "wk", "w"]),
    (86_400 * SECOND, &["day", "days", "d"]),
    (3_600 * SECOND, &["hour", "hours", "hr", "hrs", "h"]),
    (60 * SECOND, &["min", "mins", "minute", "minutes", "m"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "millisecond", "milliseconds"]),
    (1_000, &["us", "microsecond", "microseconds"]),
    (1, &["ns", "nanosecond", "nanoseconds"]),
];

const MONTH: [&str; 3] = ["month", "months", "mo"];

/// Far above any real limit. It keeps an error from quoting a whole file.
const MAX_TEXT: usize = 256;

/// Reads `COUNT/PERIOD`, then optionally `burst N` or `queue N`.
///
/// `100/s burst 200`, `3/10s`, `1/2s queue 4`, `100 per minute`, `10r/s` and `1_000/Hour` all work.
/// Units are ms, s, min (or m), hour, day, week and year (365 days). `N/month` is a calendar month.
impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT {
            return Err(invalid(format!("a limit is at most {MAX_TEXT} bytes long")));
        }
        let quota = Words(&text.to_lowercase())
            .quota()
            .map_err(|fault| invalid(format!("limit {:?}: {fault}", text.trim())))?;
        quota.validate().map(|()| quota)
    }
}

/// Reads a length of time, such as `1h` or `10 minutes`, in the units of a limit's period.
#[cfg(feature = "policy")]
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    if text.len() > MAX_TEXT {
        return Err(invalid(format!("a duration is at most {MAX_TEXT} bytes long")));
    }
    let lower = text.to_lowercase();
    let mut words = Words(&lower);
    let fault = match words.period() {
        Ok(None) => "a month has no fixed length; write \"30days\"".to_owned(),
        Ok(Some(duration)) if words.0.trim().is_empty() => return Ok(duration),
        Ok(_) => "expected one number and one unit, such as \"90min\"".to_owned(),
        Err(fault) => fault,
    };
    Err(invalid(format!("duration {:?}: {fault}", text.trim())))
}

fn invalid(message: String) -> Error {
    Error::of(ErrorKind::InvalidLimit, message)
}

/// The text that is still to be read, in lower case.
struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    fn quota(&mut self) -> Result<Quota, String> {
        let count = self.number()?.ok_or("expected COUNT/PERIOD, such as \"100/s\" or \"10/min burst 5\"")?;
        self.accept(&["r", "req", "reqs", "request", "requests"]);
        if !self.symbol('/') && !self.accept(&["per", "every", "a", "an"]) {
            return Err(format!("expected \"/\" and a period after the count, such as \"{count}/min\""));
        }
        let mut quota = self.period()?.map_or(Quota::per_month(count), |period| Quota::new(count, period));
        while !self.0.trim().is_empty() {
            let _ = self.symbol(',') || self.symbol(';');
            let rest = self.0.trim();
            let name = self.word();
            let (is_repeated, set): (_, fn(Quota, u64) -> Quota) = match name {
                "burst" => (quota.has_burst, Quota::burst),
                "queue" => (quota.has_queue, Quota::queue),
                _ => return Err(format!("expected \"burst N\" or \"queue N\" after the period, found {rest:?}")),
            };
            let _ = self.symbol('=') || self.symbol(':');
            let size = self.number()?.ok_or(format!("expected a whole number after \"{name}\""))?;
            if is_repeated {
                return Err(format!("\"{name}\" is given twice"));
            }
            quota = set(quota, size);
        }
        Ok(quota)
    }

    /// `None` is a calendar month.
    fn period(&mut self) -> Result<Option<Duration>, String> {
        let times = self.number()?.unwrap_or(1);
        let name = self.word();
        if MONTH.contains(&name) {
            let fault =
                "a period can be one calendar month, and no other number of them; write days, such as \"90days\"";
            return if times == 1 { Ok(None) } else { Err(fault.to_owned()) };
        }
        let (unit, _) = UNITS.iter().find(|(_, names)| names.contains(&name)).ok_or_else(|| {
            let found =
                if name.is_empty() { "the period has no unit".to_owned() } else { format!("unknown unit {name:?}") };
            format!("{found}; use ms, s, min, hour, day, week, month or year")
        })?;
        Ok(Some(u64::try_from(u128::from(times) * unit).map_or(Duration::MAX, Duration::from_nanos)))
    }

    fn number(&mut self) -> Result<Option<u64>, String> {
        if !self.0.trim_start().starts_with(|c: char| c.is_ascii_digit()) {
            return Ok(None);
        }
        let digits = self.take_while(|c| c.is_ascii_digit() || c == '_');
        let mut after = self.0.chars();
        if let (Some(mark @ (',' | '.')), Some('0'..='9')) = (after.next(), after.next()) {
            return Err(format!(
                "\"{mark}\" is ambiguous: it could mark decimals or thousands; use whole numbers, \
                 such as \"3/2s\" for one and a half a second, or \"1_500/s\""
            ));
        }
        digits.replace('_', "").parse().map(Some).map_err(|_| format!("{digits} is too large"))
    }

    fn word(&mut self) -> &'a str {
        self.take_while(char::is_alphabetic)
    }

    /// Takes the next word if it is one of `words`.
    fn accept(&mut self, words: &[&str]) -> bool {
        let before = self.0;
        let found = words.contains(&self.word());
        if !found {
            self.0 = before;
        }
        found
    }

    /// Takes `symbol` if it is next.
    fn symbol(&mut self, symbol: char) -> bool {
        self.0.trim_start().strip_prefix(symbol).map(|rest| self.0 = rest).is_some()
    }

    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }
}

/// A length of time in its largest whole unit, such as `1hour` or `90s`.
pub(crate) struct Period(pub(crate) Duration);

impl Period {
    fn in_units(&self) -> (u128, &'static str) {
        let nanos = self.0.as_nanos();
        let whole = UNITS.iter().find(|(unit, _)| nanos > 0 && nanos.is_multiple_of(*unit));
        whole.map_or((0, "s"), |(unit, names)| (nanos / unit, names[0]))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (times, name) = self.in_units();
        write!(f, "{times}{name}")
    }
}

/// Writes a rate as it is parsed, without its algorithm. Places are written as `5 concurrent`.
impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = match Period(self.period).in_units() {
            _ if self.monthly => format!("{}/{}", self.count, MONTH[0]),
            _ if self.algorithm() == Algorithm::Concurrent => format!("{} concurrent", self.count),
            (1, name) => format!("{}/{name}", self.count),
            (times, name) => format!("{}/{times}{name}", self.count),
        };
        for (option, size) in [("burst", self.given_burst()), ("queue", self.given_queue())] {
            text.extend(size.map(|size| format!(" {option} {size}")));
        }
        f.pad(&text)
    }
}

impl Algorithm {
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindow => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::Concurrent => "concurrent",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads a name such as `sliding-log`, in any letter case, with `-`, `_`, a space or nothing between its words.
impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let letters = |name: &str| name.trim().replace(['-', '_', ' '], "").to_ascii_lowercase();
        Self::ALL.iter().copied().find(|known| letters(known.name()) == letters(text)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            invalid(format!("unknown algorithm {text:?}; use one of {}", names.join(", ")))
        })
    }
}
