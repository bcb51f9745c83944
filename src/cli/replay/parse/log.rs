//! Common and combined log format: `host ident user [time] "request" ...`.
//!
//! What follows the request plays no part, so a line that is cut off there still counts.

use std::borrow::Cow;
use std::str;

use jiff::Timestamp;
use memchr::{memchr_iter, memchr3, memrchr};

use super::{Field, Request, SECOND, Unreadable, address, peer, timestamp_micros};

pub fn parse<'a>(line: &'a [u8], last: &mut LastStamp) -> Result<Request<'a>, Unreadable> {
    // Servers escape quotes in the user name, so a client cannot forge this landmark.
    let (head, request) = memchr_iter(b'"', line)
        .find_map(|quote| {
            let head = line[..quote].trim_ascii_end().strip_suffix(b"]")?;
            Some((head, &line[quote + 1..]))
        })
        .ok_or(Unreadable::Shape)?;
    let bracket = memrchr(b'[', head).ok_or(Unreadable::Shape)?;

    let mut parsed = client(&head[..bracket]).ok_or(Unreadable::Client)?;
    parsed.time = last.time(head[bracket + 1..].trim_ascii())?;
    parsed.cost = 1;
    (parsed.method, parsed.path) = method_and_path(request);
    Ok(parsed)
}

/// Reads `host ident user`, after any prefix that a virtual host, syslog or Docker has added.
fn client(head: &[u8]) -> Option<Request<'_>> {
    let (rest, user) = split_last_word(head);
    let (rest, ident) = split_last_word(rest);
    let host = rest.trim_ascii();
    let ip = host.split(u8::is_ascii_whitespace).find_map(address).or_else(|| peer(host));
    // A client can give a user name of spaces only, which leaves the line a word short.
    let ip = ip.or_else(|| address(ident).filter(|_| user == b"-"));
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_".contains(byte);
    let key = match ip {
        Some(_) => None,
        None if host == b"unix:" || !host.is_empty() && host.iter().all(is_name) => Some(host),
        None => return None,
    };
    Some(Request {
        ip,
        key: key.map(Cow::Borrowed),
        user: (user != b"-" && user != b"\"\"").then_some(Cow::Borrowed(user)),
        ..Request::default()
    })
}

fn split_last_word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_end();
    let space = text.iter().rposition(u8::is_ascii_whitespace);
    text.split_at(space.map_or(0, |space| space + 1))
}

/// Both are absent for what is not HTTP, such as `"-"` or a TLS handshake sent to port 80.
fn method_and_path(request: &[u8]) -> (Field<'_>, Field<'_>) {
    let request = request.trim_ascii_start();
    let letters = request.iter().take_while(|b| b.is_ascii_alphabetic());
    let (method @ [_, ..], [b' ', rest @ ..]) = request.split_at(letters.count()) else {
        return (None, None);
    };
    let path = unescape_path(rest.trim_ascii_start());
    (Some(Cow::Borrowed(method)), Some(path))
}

/// The path at the start of `text`, with the `\xHH` of nginx and the `\"` of Apache undone.
fn unescape_path(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut path = Vec::new();
    loop {
        let (plain, rest) = text.split_at(memchr3(b' ', b'"', b'\\', text).unwrap_or(text.len()));
        let hex = |digit: &u8| char::from(*digit).to_digit(16);
        let (byte, rest) = match rest {
            [b'\\', b'x', high, low, after @ ..] => match hex(high).zip(hex(low)) {
                Some((high, low)) => ((high * 16 + low) as u8, after),
                None => (b'\\', &rest[1..]),
            },
            [b'\\', byte @ (b'"' | b'\\'), after @ ..] => (*byte, after),
            [b'\\', after @ ..] => (b'\\', after),
            _ if path.is_empty() => return Cow::Borrowed(plain),
            _ => {
                path.extend_from_slice(plain);
                return Cow::Owned(path);
            }
        };
        path.extend_from_slice(plain);
        path.push(byte);
        text = rest;
    }
}

/// The latest timestamp and its value: in a busy log, most lines are from the same minute as the one before.
#[derive(Default)]
pub struct LastStamp {
    text: Vec<u8>,
    time: Option<u64>,
}

impl LastStamp {
    fn time(&mut self, text: &[u8]) -> Result<u64, Unreadable> {
        if let Some(time) = self.time.filter(|_| self.text == text) {
            return Ok(time);
        }
        if let (Some(time), Some((minute, second)), Some((last_minute, last_second))) =
            (self.time, split_second(text), split_second(&self.text))
            && minute == last_minute
        {
            return Ok(time - last_second * SECOND + second * SECOND);
        }
        let stamp = Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text)
            .ok()
            // nginx's $time_iso8601
            .or_else(|| str::from_utf8(text).ok()?.parse().ok())
            .ok_or(Unreadable::LogTime)?;
        let time = timestamp_micros(stamp)?;
        text.clone_into(&mut self.text);
        self.time = Some(time);
        Ok(time)
    }
}

/// Splits `10/Oct/2025:13:55:36 +0000` into the text around its seconds, and their number.
fn split_second(stamp: &[u8]) -> Option<([&[u8]; 2], u64)> {
    let (minute @ [.., b':', _, _, b':', _, _, b':'], rest) = stamp.split_at_checked(18)? else { return None };
    let [tens @ b'0'..=b'5', ones @ b'0'..=b'9', zone @ ..] = rest else { return None };
    matches!(zone, [b' ', _, _, _, _, _]).then(|| ([minute, zone], u64::from((tens - b'0') * 10 + (ones - b'0'))))
}
