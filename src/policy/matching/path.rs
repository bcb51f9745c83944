//! Cleaning request paths, so that respelling one buys nothing.

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// Holds a path that needed cleaning.
pub(crate) type Buffer = SmallVec<[u8; 256]>;

/// How the path that was sent differs from its clean form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sent {
    /// At most by escapes that a URL needs, such as `%20`.
    Clean,
    /// By those and one closing slash.
    ClosingSlash,
    Respelled,
}

/// How a family of servers reads an odd path. Each decodes escapes once.
#[derive(Clone, Copy)]
pub(super) struct Reading(u8);

impl Reading {
    /// A separator counts when it is escaped too, as `%2F`.
    const ESCAPED_SLASH: u8 = 1;
    /// `\` separates segments.
    const BACKSLASH: u8 = 1 << 1;
    /// `.` and `..` are resolved.
    const DOTS: u8 = 1 << 2;
    /// `;` ends a segment.
    const PARAMETERS: u8 = 1 << 3;
    /// Slashes are not merged, so a segment can be empty.
    const EMPTY_SEGMENTS: u8 = 1 << 4;
    /// `#` is ordinary text, and a final newline is dropped, as `$` in a regular expression allows.
    const ASGI: u8 = 1 << 5;

    /// Gives the clean path.
    const STANDARD: Self = Self(Self::ESCAPED_SLASH | Self::DOTS);

    /// A rule also applies if it matches any of these.
    pub(super) const OTHERS: [Self; 7] = [
        // Express and Rails.
        Self(0),
        // Express, if the target has a `#`.
        Self(Self::BACKSLASH),
        // Servlet containers, and servers on Windows.
        Self(Self::STANDARD.0 | Self::BACKSLASH | Self::PARAMETERS),
        // Spring.
        Self(Self::PARAMETERS),
        // axum.
        Self(Self::EMPTY_SEGMENTS),
        // Starlette, Flask and Django.
        Self(Self::ESCAPED_SLASH),
        Self(Self::ESCAPED_SLASH | Self::ASGI),
    ];

    fn has(self, habit: u8) -> bool {
        self.0 & habit != 0
    }

    /// Writes this reading of a request target to `out`.
    pub(super) fn spell(self, target: &[u8], out: &mut Buffer) {
        let mut path = without_origin(before(target, if self.has(Self::ASGI) { b"?" } else { b"?#" }));
        if self.has(Self::ASGI) {
            path = [&b"%0A"[..], b"%0a", b"\n"].iter().find_map(|newline| path.strip_suffix(*newline)).unwrap_or(path);
        }

        path = path.strip_suffix(b"/").unwrap_or(path);

        out.clear();
        let separates = |byte: &u8| *byte == b'/' || (*byte == b'\\' && self.has(Self::BACKSLASH));
        for segment in path.strip_prefix(b"/").unwrap_or(path).split(separates) {
            let mut slash = open_segment(out);
            for byte in percent_decode(segment) {
                match byte {
                    b'/' if !self.has(Self::ESCAPED_SLASH) => out.extend_from_slice(b"%2F"),
                    _ if separates(&byte) && self.has(Self::ESCAPED_SLASH) => {
                        self.close_segment(out, slash);
                        slash = open_segment(out);
                    }
                    _ => out.push(byte),
                }
            }
            self.close_segment(out, slash);
        }
        if out.is_empty() {
            out.push(b'/');
        }
    }

    /// Keeps, drops or resolves the segment that runs from `slash` to the end of `out`.
    fn close_segment(self, out: &mut Buffer, slash: usize) {
        if self.has(Self::PARAMETERS) {
            out.truncate(slash + before(&out[slash..], b";").len());
        }
        match &out[slash..] {
            b"/" if !self.has(Self::EMPTY_SEGMENTS) => out.truncate(slash),
            b"/." if self.has(Self::DOTS) => out.truncate(slash),
            b"/.." if self.has(Self::DOTS) => {
                let parent = out[..slash].iter().rposition(|&byte| byte == b'/');
                out.truncate(parent.unwrap_or(0));
            }
            _ => {}
        }
    }
}

/// Writes the clean path of a request target to `out`. It is decoded, starts with a slash, and has no
/// empty, `.` or `..` segment.
pub(super) fn clean(target: &[u8], out: &mut Buffer) -> Sent {
    Reading::STANDARD.spell(target, out);
    compare(before(target, b"?#"), out)
}

/// The part of `text` in front of any of `ends`.
fn before<'a>(text: &'a [u8], ends: &[u8]) -> &'a [u8] {
    &text[..text.iter().position(|byte| ends.contains(byte)).unwrap_or(text.len())]
}

/// Puts decoded text in lower case. A letter outside ASCII never becomes an ASCII one, as the Kelvin
/// sign would, since no router reads it so.
pub(super) fn fold_case(text: &mut Buffer) {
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
pub(super) fn plain(target: &[u8]) -> Option<&[u8]> {
    /// The classes that cannot follow each byte.
    const FORBIDS: [u8; 256] = {
        let mut forbids = [STOP; 256];
        forbids[b'/' as usize] = STOP | SLASH | DOT;
        forbids
    };

    // From the last usual byte on, since that says what may follow it.
    let (start, mut forbidden) = (usual_length(target).saturating_sub(1), STOP);
    let end = target[start..].iter().position(|&byte| {
        let stop = is_in(forbidden, byte);
        forbidden = FORBIDS[usize::from(byte)];
        stop
    });
    let (path, rest) = target.split_at(end.map_or(target.len(), |end| start + end));
    match (path, rest) {
        ([b'/', .., b'/'], _) => None,
        ([b'/', ..], [] | [b'?', ..]) => Some(path),
        _ => None,
    }
}

/// Classes of bytes.
pub(super) const SLASH: u8 = 1;
pub(super) const DOT: u8 = 2;
pub(super) const CAPITAL: u8 = 4;
/// No plain path holds one of these.
pub(super) const STOP: u8 = 8;

static CLASSES: [u8; 256] = {
    let mut classes = [STOP; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        classes[byte as usize] = match byte {
            b'/' => SLASH,
            b'.' => DOT,
            b'A'..=b'Z' => CAPITAL,
            b'?' | b'#' | b'%' | b';' | b'\\' => STOP,
            _ => 0,
        };
        byte += 1;
    }
    classes
};

#[inline(always)]
pub(super) fn is_in(classes: u8, byte: u8) -> bool {
    CLASSES[usize::from(byte)] & classes != 0
}

/// How many bytes at the start of `target` are seen at a glance to be lower-case letters, digits, `-`, `_` and
/// single slashes. It may say too few.
#[inline(always)]
fn usual_length(target: &[u8]) -> usize {
    /// Whether the `N` bytes after `at` are usual. The compiler tests them side by side.
    #[inline(always)]
    fn are_usual<const N: usize>(target: &[u8], at: usize) -> bool {
        let (Some(before), Some(bytes)) = (target[at..].first_chunk::<N>(), target[at + 1..].first_chunk::<N>()) else {
            return false;
        };
        let is_odd = |before: u8, byte: u8| {
            let is_usual = byte.is_ascii_lowercase() | (b'/'..=b'9').contains(&byte) | (byte == b'-') | (byte == b'_');
            !is_usual | (before == b'/') & (byte == b'/')
        };
        !(0..N).fold(false, |odd, at| odd | is_odd(before[at], bytes[at]))
    }

    /// The last step overlaps the one before it.
    #[inline(always)]
    fn in_steps<const N: usize>(target: &[u8]) -> usize {
        let (mut at, last) = (0, target.len() - 1 - N);
        while are_usual::<N>(target, at.min(last)) {
            if at >= last {
                return target.len();
            }
            at += N;
        }
        at
    }

    match target.len() {
        17.. => in_steps::<16>(target),
        9.. => in_steps::<8>(target),
        _ => 0,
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

fn open_segment(out: &mut Buffer) -> usize {
    out.push(b'/');
    out.len() - 1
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
