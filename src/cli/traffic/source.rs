//! The lines of a file: unpacked, decoded and split, within limits.

use std::cell::Cell;
use std::io::{self, Read};

use anyhow::{Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::memchr2_iter;

use super::objects::{MAX_LINE, Objects};
use super::unpack::unpacked;

/// Small enough to stay in the second-level cache between reading and parsing.
const CHUNK: usize = 128 << 10;

/// Calls `each` with the number and text of every line, and keeps in `taken` the bytes read so far.
///
/// With `by_object`, a JSON object counts as a line however it is laid out.
pub fn read_lines(
    input: impl Read,
    taken: &Cell<u64>,
    by_object: bool,
    each: impl FnMut(u32, &[u8]) -> Result<()>,
) -> Result<()> {
    let bytes = unpacked(Counted { input, taken }, taken)?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut objects = Objects::new(by_object, each);
    split(text, |number, text, ends_line| objects.take(number, text, ends_line))?;
    objects.finish()
}

/// Ends lines at LF, CRLF or CR. A line over [`MAX_LINE`] may come in pieces, so `each` is told which ends it.
fn split(mut text: impl Read, mut each: impl FnMut(u32, &[u8], bool) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; MAX_LINE + CHUNK];
    // The length of the unfinished line at the front of the buffer.
    let mut kept = 0;
    let mut number = 1u32;
    let mut after_cr = false;
    loop {
        let end = match text.read(&mut buffer[kept..kept + CHUNK]) {
            Ok(0) => return each(number, &buffer[..kept], true),
            Ok(read) => kept + read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error.into()),
        };
        let mut start = 0;
        for at in memchr2_iter(b'\n', b'\r', &buffer[kept..end]).map(|at| kept + at) {
            if !(after_cr && at == start && buffer[at] == b'\n') {
                each(number, &buffer[start..at], true)?;
                let Some(next) = number.checked_add(1) else {
                    bail!("more than {} lines", u32::MAX);
                };
                number = next;
            }
            after_cr = buffer[at] == b'\r';
            start = at + 1;
        }
        if end - start > MAX_LINE {
            each(number, &buffer[start..end], false)?;
            (start, after_cr) = (end, false);
        }
        buffer.copy_within(start..end, 0);
        kept = end - start;
    }
}

struct Counted<'a, R> {
    input: R,
    taken: &'a Cell<u64>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.taken.set(self.taken.get() + read as u64);
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_end_split_over_two_reads_counts_once() {
        let text = b"a\r\nb\rc\n\r\nd";
        for cut in 0..=text.len() {
            let mut lines = Vec::new();
            split(text[..cut].chain(&text[cut..]), |number, line, _| {
                lines.push(format!("{number}{}", line.escape_ascii()));
                Ok(())
            })
            .unwrap();
            assert_eq!(lines, ["1a", "2b", "3c", "4", "5d"], "cut at {cut}");
        }
    }
}
