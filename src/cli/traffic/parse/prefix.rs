//! What syslog, a virtual host, grep, Docker Compose or Kubernetes puts in front of a line.
//!
//! A prefix is not parsed. A format is tried at the start of each word, from the left. All that a
//! client sends comes after its address, so the true start of the line is always found first.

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
    if at == 0 {
        if word.starts_with(b"<") && word.ends_with(b">1") {
            return after_syslog_header(line);
        }
        if let Some(start) = after_file_name(word) {
            return Some(start);
        }
    }
    // What follows a quote may be the client's. Only a first word in quotes, a virtual host, is passed.
    if quoted && (at > 0 || !matches!(word, [b'"', .., b'"'])) {
        return None;
    }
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
    starts.take(MAX_WORDS + 1)
}

/// The header of RFC 5424 ends in dashes, which would be taken for a missing client and ident.
fn after_syslog_header(line: &[u8]) -> Option<usize> {
    let data = line.splitn(7, |&byte| byte == b' ').nth(6)?;
    let length = if data.starts_with(b"[") { memmem::find(data, b"] ")? + 1 } else { memchr(b' ', data)? };
    Some(line.len() - data[length..].trim_ascii_start().len())
}

/// grep writes `FILE:`, or `FILE:LINE:` with `-n`.
fn after_file_name(word: &[u8]) -> Option<usize> {
    let name = memchr(b':', word).filter(|&colon| colon > 0 && !word[..colon].contains(&b'"'))? + 1;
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

/// Whether `name`, which is no address, is a client after `prefix`, and not a word of the prefix.
pub fn can_precede_name(prefix: &[u8], name: &[u8]) -> bool {
    let is_host = name.contains(&b'.') && name.iter().any(u8::is_ascii_alphabetic);
    let is_client = is_host || matches!(name, b"-" | b"localhost" | b"unix" | b"unix:");
    prefix.is_empty() || (is_client && last_word(prefix) != b"-" && !ends_in_address(prefix))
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
