//! How long a request took, in microseconds.

use std::str;

use jiff::SignedDuration;

/// The microseconds in one of a unit.
#[derive(Clone, Copy, Debug)]
pub struct Unit(f64);

impl Unit {
    const SECOND: Self = Self(1e6);
    pub const MILLI: Self = Self(1e3);
    pub const NANO: Self = Self(1e-3);

    pub fn named(name: &str) -> Option<Self> {
        match name {
            "s" => Some(Self::SECOND),
            "ms" => Some(Self::MILLI),
            "us" => Some(Self(1.0)),
            "ns" => Some(Self::NANO),
            _ => None,
        }
    }
}

/// A year. Anything longer is a timestamp, or in another unit.
const LONGEST: u64 = 365 * 86_400 * 1_000_000;

/// `None` if `text` is no duration, or its unit is unknown.
///
/// A bare number is in the `chosen` unit. Without one it is in seconds if it has a fraction, as all servers
/// that write fractions agree. They differ on whole numbers, so those need the format's unit, `of_whole`.
pub fn micros(text: &[u8], chosen: Option<Unit>, of_whole: impl FnOnce() -> Option<Unit>) -> Option<u64> {
    let micros = match text {
        b"" | b"-" => 0,
        _ if text.contains(&b'=') => sum_of_pairs(text),
        [.., b's'] => {
            let duration: SignedDuration = str::from_utf8(text).ok()?.parse().ok()?;
            duration.as_micros().try_into().ok()?
        }
        _ => match str::from_utf8(text).ok()?.parse::<f64>().ok()? {
            // Some servers write -1 where they measured nothing.
            ..=0.0 => 0,
            number => {
                let usual = || if text.iter().all(u8::is_ascii_digit) { of_whole() } else { Some(Unit::SECOND) };
                (number * chosen.or_else(usual)?.0 + 0.5) as u64
            }
        },
    };
    (micros <= LONGEST).then_some(micros)
}

/// All the milliseconds in text such as `dyno=web.1 connect=2ms service=18ms`.
fn sum_of_pairs(text: &[u8]) -> u64 {
    let millis = |equals: usize| {
        let value = &text[equals + 1..];
        let (digits, unit) = value.split_at(value.iter().take(10).take_while(|byte| byte.is_ascii_digit()).count());
        unit.starts_with(b"ms").then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')))
    };
    memchr::memchr_iter(b'=', text).filter_map(millis).fold(0, u64::saturating_add).saturating_mul(1000)
}
