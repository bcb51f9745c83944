//! JSON that is not one object a line: arrays, and objects that are pretty-printed or run together.
//!
//! Each object is handed on as if it were a line, so only one is held at a time. This finds where
//! objects end and leaves checking them to the parser.

use anyhow::{Result, bail};
use memchr::{memchr, memchr2, memmem};

use super::parse::trim;

/// nginx and Apache accept 8 KiB for a request line or a header, and escaping at most quadruples it.
pub const MAX_LINE: usize = 1 << 20;

/// How the exports of Cloudflare, Google Cloud, Azure and AWS start, up to their array of requests.
const ENVELOPES: [&[u8]; 4] = [br#"{"events":"#, br#"{"entries":"#, br#"{"records":"#, br#"{"Records":"#];

/// Takes the lines of a file, and calls `each` with the number and text of every line or object.
pub struct Objects<F> {
    each: F,
    /// False if every line is handed on as it is.
    is_on: bool,
    /// The unfinished object, if there is one.
    open: Option<Object>,
    /// Whether the last piece did not end its line.
    mid_line: bool,
    in_envelope: bool,
    /// Whether a line has been one whole object. Lines that look like it are then not scanned.
    has_object_lines: bool,
    seam: memmem::Finder<'static>,
}

#[derive(Default)]
struct Object {
    line: u32,
    /// What earlier pieces held of it.
    text: Vec<u8>,
    depth: usize,
    /// A bit for each open bracket, the innermost lowest. It is set for an array.
    arrays: u64,
    /// The last byte outside strings, other than a space.
    last: u8,
    in_string: bool,
    after_backslash: bool,
    /// Whether it is what an envelope has after its array.
    is_trailer: bool,
}

impl<F: FnMut(u32, &[u8]) -> Result<()>> Objects<F> {
    pub fn new(is_on: bool, each: F) -> Self {
        let seam = memmem::Finder::new("}{");
        Self { each, is_on, open: None, mid_line: false, in_envelope: false, has_object_lines: false, seam }
    }

    /// Takes a line, or a piece of one that is longer than [`MAX_LINE`].
    #[inline(always)]
    pub fn take(&mut self, number: u32, text: &[u8], ends_line: bool) -> Result<()> {
        if (self.open.is_some() || self.mid_line || self.needs_scan(text)) && self.scan(number, text, ends_line)? {
            return Ok(());
        }
        if text.len() > MAX_LINE {
            return too_long(number, text);
        }
        (self.each)(number, text)
    }

    /// Hands on an object that was cut off.
    pub fn finish(&mut self) -> Result<()> {
        match self.open.take() {
            Some(object) if !object.is_trailer => (self.each)(object.line, &object.text),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn needs_scan(&self, line: &[u8]) -> bool {
        !matches!(line, [b'0'..=b'9' | b'a'..=b'z', ..]) && self.is_on && self.is_other_json(line)
    }

    /// Whether `line` starts with JSON, and may be more or less than one object.
    fn is_other_json(&self, line: &[u8]) -> bool {
        let is_object = |rest: &[u8]| matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..]);
        match trim(line) {
            [b'{', rest @ .., b'}'] if self.has_object_lines && !self.in_envelope && line.len() <= MAX_LINE => {
                self.seam.find(rest).is_some()
            }
            [b'{', rest @ ..] => is_object(rest),
            [b']', ..] if self.in_envelope => true,
            text @ [b'[' | b']' | b',', ..] => match text.iter().position(|&byte| !is_between(byte)) {
                Some(at) => text[at] == b'{' && is_object(&text[at + 1..]),
                None => true,
            },
            _ => false,
        }
    }

    /// False if `text` turns out to be a line of its own.
    #[inline(never)]
    fn scan(&mut self, number: u32, mut text: &[u8], ends_line: bool) -> Result<bool> {
        if !self.mid_line {
            if self.open.as_ref().is_some_and(|object| !object.can_go_on(trim(text))) {
                self.finish()?;
                if !self.needs_scan(text) {
                    return Ok(false);
                }
            }
            text = if ends_line { trim(text) } else { text };
        }
        self.mid_line = !ends_line;
        let mut rest = text;
        while let Some(&byte) = rest.first() {
            if let Some(object) = self.open.take() {
                rest = &rest[self.read_on(object, rest, text.len())?..];
            } else if byte == b'{' {
                self.open = Some(Object { line: number, ..Object::default() });
            } else if byte == b']' && self.in_envelope {
                self.in_envelope = false;
                self.open = Some(Object { line: number, depth: 2, is_trailer: true, ..Object::default() });
            } else if is_between(byte) {
                rest = &rest[1..];
            } else {
                let other;
                (other, rest) = rest.split_at(memchr(b'{', rest).unwrap_or(rest.len()));
                (self.each)(number, other)?;
            }
        }
        match &mut self.open {
            Some(object) if ends_line && object.in_string => self.finish()?,
            Some(object) if ends_line && !text.is_empty() => object.text.push(b' '),
            _ => {}
        }
        Ok(true)
    }

    /// Reads more of `object` from `text`, which ends a piece of `piece` bytes, and says how much that was.
    fn read_on(&mut self, mut object: Object, text: &[u8], piece: usize) -> Result<usize> {
        let mut at = 0;
        while let Some(bracket) = object.next_bracket(text, at) {
            at = bracket + 1;
            if text[bracket] == b'[' && object.depth == 2 && is_envelope(&object.text, &text[..bracket]) {
                self.in_envelope = true;
                return Ok(at);
            }
            if object.depth == 0 {
                break;
            }
        }
        let part = if object.depth == 0 { &text[..at] } else { text };
        if object.text.len() + part.len() > MAX_LINE {
            bail!(
                "the JSON object at line {} is longer than the limit of 1 MiB; expected one for each request",
                object.line
            );
        }
        if object.depth == 0 && object.text.is_empty() && !object.is_trailer {
            self.has_object_lines |= part.len() == piece;
            (self.each)(object.line, part)?;
            return Ok(part.len());
        }
        object.text.extend_from_slice(part);
        let is_whole = object.depth == 0;
        self.open = Some(object);
        if is_whole {
            self.finish()?;
        }
        Ok(part.len())
    }
}

impl Object {
    /// Reads from `at` through the next bracket that is not in a string, and gives its place.
    fn next_bracket(&mut self, text: &[u8], mut at: usize) -> Option<usize> {
        while let Some(&byte) = text.get(at) {
            if self.after_backslash {
                self.after_backslash = false;
            } else if self.in_string {
                at += memchr2(b'"', b'\\', &text[at..])?;
                self.in_string = text[at] == b'\\';
                self.after_backslash = self.in_string;
            } else if byte > b' ' {
                self.last = byte;
                match byte {
                    b'"' => self.in_string = true,
                    b'{' | b'[' => {
                        (self.depth, self.arrays) = (self.depth + 1, self.arrays << 1 | u64::from(byte == b'['));
                        return Some(at);
                    }
                    b'}' | b']' => {
                        (self.depth, self.arrays) = (self.depth - 1, self.arrays >> 1);
                        return Some(at);
                    }
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }

    /// Whether `line` can be more of this object. If not, the object was cut off, and must not swallow what follows.
    fn can_go_on(&self, line: &[u8]) -> bool {
        let wants_value = matches!(self.last, b':' | b'[') || (self.last == b',' && self.arrays & 1 == 1);
        wants_value || matches!(line, [] | [b'"' | b'}' | b']' | b',' | b':', ..])
    }
}

/// What may stand between two objects.
fn is_between(byte: u8) -> bool {
    matches!(byte, b'[' | b']' | b',' | b' ' | b'\t')
}

fn is_envelope(earlier: &[u8], text: &[u8]) -> bool {
    let start = || earlier.iter().chain(text).filter(|byte| !byte.is_ascii_whitespace());
    earlier.len() + text.len() < 64 && ENVELOPES.iter().any(|envelope| start().eq(*envelope))
}

#[cold]
fn too_long(number: u32, line: &[u8]) -> Result<()> {
    if line[MAX_LINE] == 0 {
        bail!(
            "line {number} is longer than the limit of 1 MiB, and holds zero bytes; if this is a \
             log that was truncated while open, pipe it through `tr -d '\\000'`"
        );
    }
    bail!("line {number} is longer than the limit of 1 MiB; expected one request a line")
}
