//! Words and literal text in a line, read eight bytes at a time.

#[inline(always)]
pub fn is_space(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

#[inline(always)]
fn load(line: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*line.get(at..)?.first_chunk()?))
}

/// The place of the first byte from `at` on that `stops`, or the end of the line. No byte above `"` may stop.
#[inline(always)]
pub fn find(line: &[u8], mut at: usize, stops: impl Fn(u8) -> bool) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(bytes) = load(line, at) {
        // The lowest bit that is set marks the first byte below `#`.
        let low = bytes.wrapping_sub(ONES * u64::from(b'#')) & !bytes & (ONES << 7);
        if low == 0 {
            at += 8;
            continue;
        }
        at += low.trailing_zeros() as usize / 8;
        if stops(line[at]) {
            return at;
        }
        at += 1;
    }
    line[at..].iter().position(|&byte| stops(byte)).map_or(line.len(), |length| at + length)
}

/// Text that a line must have. A space in it matches any run of spaces and tabs.
pub struct Literal {
    /// Without the spaces and tabs that follow a space, which that space matches.
    pub text: Box<[u8]>,
    /// Text of under eight bytes as a number, and the mask of its bytes. Other text has a number that no mask gives.
    number: u64,
    mask: u64,
}

impl Literal {
    pub fn new(text: &str) -> Self {
        let mut text = text.as_bytes().to_vec();
        text.dedup_by(|next, kept| *kept == b' ' && is_space(*next));
        let (number, mask) = match text.len() {
            ..8 => {
                (text.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)), (1 << (8 * text.len())) - 1)
            }
            _ => (1, 0),
        };
        Self { text: text.into(), number, mask }
    }

    /// Where the text ends, if `line` has it at `at`.
    #[inline(always)]
    pub fn skip(&self, line: &[u8], at: usize) -> Option<usize> {
        let end = at + self.text.len();
        match load(line, at) {
            // The very same bytes, and no further space that they would take too.
            Some(bytes) if bytes & self.mask == self.number && line[end] > b' ' => Some(end),
            _ => self.skip_loosely(line, at),
        }
    }

    /// A space within the text may be missing, but not one at either end.
    fn skip_loosely(&self, line: &[u8], mut at: usize) -> Option<usize> {
        for (place, &expected) in self.text.iter().enumerate() {
            if expected == b' ' {
                let before = at;
                at = skip_spaces(line, at);
                if at == before && (place == 0 || place + 1 == self.text.len()) {
                    return None;
                }
            } else if line.get(at) == Some(&expected) {
                at += 1;
            } else {
                return None;
            }
        }
        Some(at)
    }
}

#[inline(always)]
pub fn skip_spaces(line: &[u8], mut at: usize) -> usize {
    while line.get(at).is_some_and(|&byte| is_space(byte)) {
        at += 1;
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_bytes_at_a_time_give_what_single_bytes_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text =
            |longest| Vec::from_iter((0..random.usize(..longest)).map(|_| b"  \t\0!\"#a-\xA0\xFF"[random.usize(..11)]));
        for _ in 0..20_000 {
            let literal = Literal::new(&String::from_utf8_lossy(&text(5)));
            let line = [&text(3), &*literal.text, &text(20)].concat();
            for at in 0..=line.len() {
                assert_eq!(literal.skip(&line, at), literal.skip_loosely(&line, at));
                assert_eq!(
                    find(&line, at, is_space),
                    (at..line.len()).find(|&at| is_space(line[at])).unwrap_or(line.len())
                );
            }
        }
    }
}
