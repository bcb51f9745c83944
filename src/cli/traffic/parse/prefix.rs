//! What syslog, a virtual host, grep, Docker Compose or Kubernetes puts in front of a line.
//!
//! A prefix is not parsed. A format is tried at the start of each word, from the left. All that a
//! client sends comes after its address, so the true start of the line is always found first.

use std::net::SocketAddr;

use memchr::{memchr, memmem};
use weirgate::http::parse_address;

use super::address::address;
use super::scan::{find, is_space, skip_spaces};

/// The most words that a prefix can have.
const MAX_WORDS: usize = 16;

/// The next place after `at` where a line's own text could start.
fn next_start(line: &[u8], at: usize) -> Option<usize> {
    let stop = find(line, at, |byte| is_space(byte) || byte == b'"');
    let quoted = line.get(stop) == Some(&b'"');
    let end = if quoted { find(line, stop, is_space) } else { stop };
    let word = &line[at..end];
    // The error lines of Apache and Gunicorn go on to repeat what the client sent, with its quotes.
    if word == b"[client" || (word == b"from" && line[end..].starts_with(b" ip=")) {
        return None;
    }
    // Over TCP, a syslog header comes after the length of its message.
    if word.starts_with(b"<") && word.ends_with(b">1") && line[..at].trim_ascii_end().iter().all(u8::is_ascii_digit) {
        return after_syslog_header(&line[at..]).map(|length| at + length);
    }
    if at == 0
        && let Some(start) = after_file_name(word)
    {
        return Some(start);
    }
    // What follows a quote may be the client's. Only a first string, a virtual host or a forwarded list, is passed.
    let end = match line {
        [b'"', rest @ ..] if at == 0 => memchr(b'"', rest)? + 2,
        _ if quoted => return None,
        _ => end,
    };
    Some(skip_spaces(line, end)).filter(|&start| start < line.len())
}

/// Each place where a line's own text could start, from the left.
#[inline]
pub fn starts(line: &[u8]) -> impl Iterator<Item = usize> {
    let mut last = None;
    let starts = std::iter::from_fn(move || {
        last = last.map_or(Some(0), |at| next_start(line, at));
        last
    });
    // A list is one word.
    starts.filter(|&start| !line[..start].trim_ascii_end().ends_with(b",")).take(MAX_WORDS + 1)
}

/// The header of RFC 5424 ends in dashes, which would be taken for a missing client and ident.
fn after_syslog_header(line: &[u8]) -> Option<usize> {
    let data = line.splitn(7, |&byte| byte == b' ').nth(6)?;
    let length = match data {
        [b'[', ..] => memmem::find(data, b"] ")? + 1,
        [b'-', b' ', ..] => 1,
        // Heroku leaves out the structured data.
        _ => 0,
    };
    Some(line.len() - data[length..].trim_ascii_start().len())
}

/// grep writes `FILE:`, or `FILE:LINE:` with `-n`. Python's logging writes `LEVEL:LOGGER:`.
fn after_file_name(word: &[u8]) -> Option<usize> {
    let name = memchr(b':', word).filter(|&colon| colon > 0 && !word[..colon].contains(&b'"'))? + 1;
    let logger = word[name..].iter().take_while(|byte| byte.is_ascii_lowercase() || b"._".contains(byte)).count();
    if let (logger, [b':', _, ..]) = word[name..].split_at(logger)
        && !logger.iter().all(u8::is_ascii_hexdigit)
    {
        return Some(name + logger.len() + 1);
    }
    let digits = word[name..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    // The first group of a public IPv6 address also looks like a line's number.
    let is_ipv6 = digits == 4 && word[name] == b'2' && address(&word[name..]).is_some();
    let start = if word.get(name + digits) == Some(&b':') && digits > 0 && !is_ipv6 { name + digits + 1 } else { name };
    (start < word.len()).then_some(start)
}

fn last_word(text: &[u8]) -> &[u8] {
    text.trim_ascii_end().rsplit(|&byte| is_space(byte)).next().unwrap_or_default()
}

pub fn ends_in_address(prefix: &[u8]) -> bool {
    // A tag such as `nginx:` is the usual end, and needs no closer look.
    matches!(prefix.trim_ascii_end(), [.., before, last] if last.is_ascii_hexdigit() && !is_space(*before))
        && parse_address(last_word(prefix)).is_some()
}

/// Whether `prefix` ends in an address with a server's port. Systems give clients those from 32768 up.
fn ends_in_virtual_host(prefix: &[u8]) -> bool {
    let socket = std::str::from_utf8(last_word(prefix)).ok().and_then(|word| word.parse::<SocketAddr>().ok());
    socket.is_some_and(|socket| socket.port() < 32768)
}

/// Whether `name`, which is no address, is a client after `prefix`, and not a word of the prefix.
pub fn can_precede_name(prefix: &[u8], name: &[u8]) -> bool {
    let is_host = name.contains(&b'.') && name.iter().any(u8::is_ascii_alphabetic);
    let is_client = is_host || matches!(name, b"-" | b"localhost" | b"unix" | b"unix:");
    prefix.is_empty()
        || (is_client && last_word(prefix) != b"-" && !ends_in_address(prefix))
        || ends_in_virtual_host(prefix)
}

/// Whether `line` has the host and the tag of a syslog header at `start`, such as `192.0.2.9 nginx:`.
pub fn is_syslog_host(line: &[u8], start: usize) -> bool {
    start > 0 && line[start..].split(|&byte| is_space(byte)).nth(1).is_some_and(|tag| tag.ends_with(b":"))
}

/// The JSON object that `line` holds after any prefix.
pub fn json_object(line: &[u8]) -> Option<&[u8]> {
    if line.starts_with(b"{") {
        return Some(line);
    }
    let brace = line[..memchr(b'"', line)?].trim_ascii_end().strip_suffix(b"{")?.len();
    starts(line).any(|start| start == brace).then(|| &line[brace..])
}
