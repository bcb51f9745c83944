//! One line of an access log or a trace, as a request.
//!
//! This folder imports nothing from the rest of the binary, so the fuzz crate can include it.

mod log;
mod trace;

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str;
use std::time::Duration;

/// Times are Unix microseconds.
pub const SECOND: u64 = 1_000_000;

/// The year 2200. Up to here an `f64` of seconds tells microseconds apart.
pub const END_OF_TIME: u64 = 7_258_118_400 * SECOND;

/// A field that may be absent. Logs hold whatever clients sent, which need not be UTF-8.
pub type Field<'a> = Option<Cow<'a, [u8]>>;

#[derive(Debug, Default, PartialEq)]
pub struct Request<'a> {
    pub time: u64,
    pub cost: u64,
    /// A trace's `key`, or the host name that a log has in place of an address.
    pub key: Field<'a>,
    pub ip: Option<IpAddr>,
    pub user: Field<'a>,
    pub plan: Field<'a>,
    pub method: Field<'a>,
    pub path: Field<'a>,
    /// Fields of a trace that mean nothing here. One may be a misspelt `key` or `cost`.
    pub unknown: Vec<Cow<'a, str>>,
}

/// Why a line is not a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unreadable {
    Shape,
    Array,
    /// The start of a file in a format other than gzip, and the command that unpacks it.
    Packed(&'static str),
    Client,
    LogTime,
    NotUtf8,
    NotJson,
    NoTime,
    TraceTime,
    TooEarly,
    TooLate,
    Cost,
    Ip,
    NotText(&'static str),
    Repeated(&'static str),
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shape => "neither an access log line nor a JSON object",
            Self::Array => "a JSON array; `jq -c '.[]'` turns it into one object a line",
            Self::Packed(tool) => return write!(f, "packed, but not by gzip; use `{tool} FILE | weirgate replay -`"),
            Self::Client => "no client address before the time",
            Self::LogTime => "the time is not like [10/Oct/2025:13:55:36 +0000]",
            Self::NotUtf8 => "a trace line must be UTF-8",
            Self::NotJson => "not one complete JSON object",
            Self::NoTime => "no `time` field",
            Self::TraceTime => "`time` is neither Unix seconds nor like 2025-10-10T13:55:36Z",
            Self::TooEarly => "the time is before 1970",
            Self::TooLate => "the time is after 2199 (give seconds, not milliseconds)",
            Self::Cost => "`cost` is not a whole number from 0 to 2^64 - 1",
            Self::Ip => "`ip` is not an IP address",
            Self::NotText(name) => return write!(f, "`{name}` is neither a string nor a number"),
            Self::Repeated(name) => return write!(f, "`{name}` is given twice"),
        })
    }
}

/// Reads lines of either kind, in any mix.
#[derive(Default)]
pub struct Parser {
    last_stamp: log::LastStamp,
}

impl Parser {
    /// `None` for a blank line.
    pub fn parse<'a>(&mut self, line: &'a [u8]) -> Result<Option<Request<'a>>, Unreadable> {
        let line = trim(line);
        match line.first() {
            None => Ok(None),
            Some(b'{') => trace::parse(line).map(Some),
            Some(b'[') if matches!(line[1..].trim_ascii_start(), [] | [b'{', ..]) => Err(Unreadable::Array),
            Some(_) => log::parse(line, &mut self.last_stamp).map(Some).map_err(|cause| packed(line).unwrap_or(cause)),
        }
    }
}

/// Knows the formats that logs are rotated or sent in by their first bytes.
fn packed(line: &[u8]) -> Option<Unreadable> {
    const FORMATS: [(&[u8], &str); 4] =
        [(b"BZh", "bzcat"), (b"\xFD7zXZ", "xzcat"), (b"\x28\xB5\x2F\xFD", "zstdcat"), (b"PK\x03\x04", "unzip -p")];
    FORMATS.iter().find(|(magic, _)| line.starts_with(magic)).map(|(_, tool)| Unreadable::Packed(tool))
}

/// Besides spaces, drops the byte-order mark that `cat` leaves between two files, and the zeros
/// that a log starts with when it was truncated under a running server.
pub fn trim(mut line: &[u8]) -> &[u8] {
    while let [0 | b' ' | b'\t', rest @ ..] | [0xEF, 0xBB, 0xBF, rest @ ..] = line {
        line = rest;
    }
    line.trim_ascii_end()
}

/// An address and nothing else.
pub fn address(text: &[u8]) -> Option<IpAddr> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// An address as servers print a peer: perhaps with a port, brackets or a zone.
fn peer(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?.trim();
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some(socket.ip());
    }
    text.trim_matches(['[', ']']).split('%').next()?.parse().ok()
}

fn timestamp_micros(time: jiff::Timestamp) -> Result<u64, Unreadable> {
    micros(Duration::try_from(time.as_duration()).map_err(|_| Unreadable::TooEarly)?)
}

/// Rounds to the nearest microsecond, so that 0.7999999999999999 is 0.8.
fn micros(unix: Duration) -> Result<u64, Unreadable> {
    u64::try_from((unix.as_nanos() + 500) / 1000).ok().filter(|&time| time < END_OF_TIME).ok_or(Unreadable::TooLate)
}
