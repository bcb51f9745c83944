//! What one line says, or why it says nothing.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

/// A field that may be absent. Logs hold whatever clients sent, which need not be UTF-8.
pub type Field<'a> = Option<Cow<'a, [u8]>>;

#[derive(Debug, Default, PartialEq)]
pub struct Request<'a> {
    pub time: u64,
    pub cost: u64,
    /// A trace's `key`, or the host name that a log has in place of an address.
    pub key: Field<'a>,
    pub ip: Option<IpAddr>,
    /// Whether a log has a field for the client, and this line has no client in it.
    pub lacks_address: bool,
    pub user: Field<'a>,
    pub plan: Field<'a>,
    pub method: Field<'a>,
    pub path: Field<'a>,
    pub status: Option<u16>,
    /// Fields of a trace that mean nothing here. One may be a misspelt `key` or `cost`.
    pub unknown: Vec<Cow<'a, str>>,
}

impl Request<'_> {
    pub fn into_owned(self) -> Request<'static> {
        let own = |field: Field| field.map(|text| Cow::Owned(text.into_owned()));
        Request {
            key: own(self.key),
            user: own(self.user),
            plan: own(self.plan),
            method: own(self.method),
            path: own(self.path),
            unknown: self.unknown.into_iter().map(|name| Cow::Owned(name.into_owned())).collect(),
            ..self
        }
    }
}

pub fn parse_cost(text: &str) -> Result<u64, Unreadable> {
    // Data tools write 2 as 2.0. From 2^53 up, a float no longer says which integer it was.
    const EXACT: f64 = (1u64 << 53) as f64;
    text.parse().or_else(|_| match text.parse::<f64>() {
        Ok(cost) if cost.fract() == 0.0 && (0.0..EXACT).contains(&cost) => Ok(cost as u64),
        _ => Err(Unreadable::Cost),
    })
}

/// `None` for what servers log when they sent no response, such as `-`, `0` or `-1`.
pub fn parse_status(text: &[u8]) -> Option<u16> {
    match text.trim_ascii() {
        digits @ [b'1'..=b'9', b'0'..=b'9', b'0'..=b'9'] => {
            Some(digits.iter().fold(0, |status, digit| status * 10 + u16::from(digit - b'0')))
        }
        _ => None,
    }
}

/// Why a line is not a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unreadable {
    Shape,
    /// The line leaves the user's format at this variable, or at the start if there is none.
    Mismatch(&'static str),
    Client,
    LogTime,
    NotUtf8,
    NotJson,
    /// What a server logged about something else, such as an error.
    Message,
    /// The line lacks the field of this name.
    Missing(&'static str),
    /// The line has a time in the field of this name, and no client.
    NoClient(&'static str),
    /// A line of text has no time, or none with a year.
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
            Self::Shape => "neither an access log line in a known format nor a JSON object",
            Self::Mismatch("") => "it does not start as --log-format does",
            Self::Mismatch(name) => return write!(f, "it does not fit --log-format at ${name} or the text after it"),
            Self::Client => "no client address where the format has one",
            Self::LogTime => "the time is not like 10/Oct/2025:13:55:36 +0000 or 2025-10-10T13:55:36Z",
            Self::NotUtf8 => "a trace line must be UTF-8",
            Self::NotJson => "not one complete JSON object",
            Self::Message => "a message of the server's, not a request",
            Self::Missing(name) => return write!(f, "no `{name}` field"),
            Self::NoClient(time) => {
                return write!(f, "a time in `{time}`, but no client field; name it with --field client=NAME");
            }
            Self::NoTime => "no time with a full date where the format has one",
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
