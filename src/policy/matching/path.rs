//! Cleaning request paths, so that respelling one buys nothing.

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// Holds a path that needed cleaning.
pub(crate) type Buffer = SmallVec<[u8; 256]>;

/// How the path that was sent differs from its clean form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    /// At most by escapes that a URL needs, such as `%20`.
    Clean,
    /// By those and one closing slash.
    ClosingSlash,
    Respelled,
}

/// Servers disagree on what an odd path means. A rule applies if it matches any reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    /// Escapes are decoded, slashes merged, then `.` and `..` resolved: the clean path.
    Standard,
    /// As a router that does not normalise: `.`, `..` and `%2F` are ordinary text.
    Literal,
    /// As the standard one, but `\` separates segments and `;` ends one.
    Lenient,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Path<'a> {
    /// The path as sent, without origin, query or fragment.
    pub(crate) raw: &'a [u8],
    /// Decoded. It starts with a slash and has no empty, `.` or `..` segment.
    pub(crate) clean: &'a [u8],
    pub(crate) sent: Sent,
}

impl<'a> Path<'a> {
    /// The path of a request target that plainly needs no cleaning.
    #[inline(always)]
    pub(crate) fn plain(target: &'a [u8]) -> Option<Self> {
        plain(target).map(|raw| Self { raw, clean: raw, sent: Sent::Clean })
    }

    /// The path of any request target. With `ignore_case`, the clean path is in lower case.
    #[inline(never)]
    pub(crate) fn cleaned(target: &'a [u8], ignore_case: bool, buffer: &'a mut Buffer) -> Self {
        let end = target.iter().position(|&b| b == b'?' || b == b'#');
        let target = &target[..end.unwrap_or(target.len())];
        let raw = without_origin(target);
        spell(raw, Reading::Standard, buffer);
        let sent = compare(target, buffer);
        if ignore_case {
            fold_case(buffer);
        }
        Self { raw, clean: buffer, sent }
    }
}

/// Puts decoded text in lower case. A letter outside ASCII never becomes an ASCII one, as the Kelvin
/// sign would, since no router reads it so.
pub(crate) fn fold_case(text: &mut Buffer) {
    text.make_ascii_lowercase();
    if text.is_ascii() {
        return;
    }
    for chunk in std::mem::take(text).utf8_chunks() {
        for letter in chunk.valid().chars() {
            // By way of upper case, so that both small sigmas become one.
            let upper = letter.to_uppercase().next().filter(|upper| !upper.is_ascii()).unwrap_or(letter);
            let lower = upper.to_lowercase().next().filter(|lower| !lower.is_ascii()).unwrap_or(letter);
            text.extend_from_slice(lower.encode_utf8(&mut [0; 4]).as_bytes());
        }
        text.extend_from_slice(chunk.invalid());
    }
}

/// The part of `target` before its query, if that plainly needs no cleaning.
#[inline]
fn plain(target: &[u8]) -> Option<&[u8]> {
    const DOT_OR_SLASH: u8 = 1;
    const STOP: u8 = 2;
    const CLASS: [u8; 256] = {
        let mut classes = [STOP; 256];
        let mut byte = b'!';
        while byte <= b'~' {
            classes[byte as usize] = match byte {
                b'/' | b'.' => DOT_OR_SLASH,
                b'?' | b'#' | b'%' | b';' | b'\\' => STOP,
                _ => 0,
            };
            byte += 1;
        }
        classes
    };

    /// The classes that cannot follow each byte.
    const FORBIDS: [u8; 256] = {
        let mut forbids = [STOP; 256];
        forbids[b'/' as usize] = STOP | DOT_OR_SLASH;
        forbids
    };

    let mut forbidden = STOP;
    let end = target.iter().position(|&byte| {
        let stop = CLASS[usize::from(byte)] & forbidden != 0;
        forbidden = FORBIDS[usize::from(byte)];
        stop
    });
    let (path, rest) = target.split_at(end.unwrap_or(target.len()));
    match (path, rest) {
        ([b'/', .., b'/'], _) => None,
        ([b'/', ..], [] | [b'?', ..]) => Some(path),
        _ => None,
    }
}

/// Cuts `http://host` off a target in absolute form.
fn without_origin(target: &[u8]) -> &[u8] {
    let mut parts = target.splitn(4, |&byte| byte == b'/');
    match (parts.next(), parts.next(), parts.next()) {
        (Some(scheme @ [.., b':']), Some([]), Some(host)) => &target[scheme.len() + "//".len() + host.len()..],
        _ => target,
    }
}

/// Writes one reading of `path` to `out`.
pub(crate) fn spell(path: &[u8], reading: Reading, out: &mut Buffer) {
    out.clear();
    for segment in path.split(|&byte| byte == b'/') {
        let mut slash = open_segment(out);
        for byte in percent_decode(segment) {
            match (byte, reading) {
                (b'/', Reading::Literal) => out.extend_from_slice(b"%2F"),
                (b'/', _) | (b'\\', Reading::Lenient) => {
                    close_segment(out, slash, reading);
                    slash = open_segment(out);
                }
                _ => out.push(byte),
            }
        }
        close_segment(out, slash, reading);
    }
    if out.is_empty() {
        out.push(b'/');
    }
}

fn open_segment(out: &mut Buffer) -> usize {
    out.push(b'/');
    out.len() - 1
}

/// Keeps, drops or resolves the segment that runs from `slash` to the end of `out`.
fn close_segment(out: &mut Buffer, slash: usize, reading: Reading) {
    if reading == Reading::Lenient
        && let Some(parameters) = out[slash..].iter().position(|&byte| byte == b';')
    {
        out.truncate(slash + parameters);
    }
    match (&out[slash..], reading) {
        (b"/", _) => out.truncate(slash),
        (_, Reading::Literal) => {}
        (b"/.", _) => out.truncate(slash),
        (b"/..", _) => {
            let parent = out[..slash].iter().rposition(|&byte| byte == b'/');
            out.truncate(parent.unwrap_or(0));
        }
        _ => {}
    }
}

fn compare(sent: &[u8], clean: &[u8]) -> Sent {
    // What some server or a second decoding could take for syntax.
    let doubtful = |byte: &u8| byte.is_ascii_control() || b"%;\\?#".contains(byte);
    let needless_escape = |three: &[u8]| {
        three[0] == b'%' && percent_decode(three).any(|b| b.is_ascii_alphanumeric() || b"-._~/".contains(&b))
    };
    if clean.iter().any(doubtful) || str::from_utf8(clean).is_err() || sent.windows(3).any(needless_escape) {
        return Sent::Respelled;
    }
    let decodes_to_clean = |path| percent_decode(path).eq(clean.iter().copied());
    match sent.strip_suffix(b"/") {
        _ if decodes_to_clean(sent) => Sent::Clean,
        Some(open) if clean != b"/" && decodes_to_clean(open) => Sent::ClosingSlash,
        _ => Sent::Respelled,
    }
}
