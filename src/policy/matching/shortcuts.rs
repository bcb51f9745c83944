//! What the usual paths match, worked out when the policy is loaded.
//!
//! Most targets need no cleaning, and lead along one branch of the tree of patterns. All that end at the same
//! place match the same rules. So a check reads such a target once, and finds its answer waiting there.

use super::path::{CAPITAL, DOT, SLASH, STOP, is_in, plain};
use super::routes::{FEW, Routes, child};
use super::text::Text;

/// The bytes that end a segment which may be a fixed text. In another case or without a suffix, it could be one too.
const ODD: u8 = SLASH | STOP | DOT | CAPITAL;

/// A node of the tree, with the answers `A` for the targets that pass it.
pub(super) struct Shortcuts<A> {
    /// For a path that ends here.
    end: Option<A>,
    /// Sorted.
    texts: Vec<(Text, Self)>,
    /// The [`initial`] of each fixed text here, with or without a shortcut.
    initials: u64,
    /// For any other segment.
    other: Other<A>,
}

enum Other<A> {
    Parameter(Box<Shortcuts<A>>),
    /// No pattern looks at the rest of the path.
    Rest(Option<A>),
}

impl<A> Shortcuts<A> {
    /// Where a path can lead along several branches.
    pub(super) const NONE: Self = Self { end: None, texts: Vec::new(), initials: u64::MAX, other: Other::Rest(None) };

    /// `path` leads to `node`. `answer` gives the answer for a path, if that is to be kept.
    pub(super) fn new<T>(node: &Routes<T>, path: &[u8], answer: &impl Fn(&[u8]) -> Option<A>) -> Self {
        let below = |segment: &[u8]| [path, b"/", segment].concat();
        let end = answer(if path.is_empty() { b"/" } else { path });
        // It stands for every segment that no text matches.
        let mut other = b"~".to_vec();
        while child(&node.texts, &other).is_some() {
            other.push(b'~');
        }
        let other = match &node.parameters[..] {
            [] => Other::Rest(answer(&below(&other))),
            [(any, next)] if any.matches_all() => Other::Parameter(Box::new(Self::new(next, &below(&other), answer))),
            _ => return Self { end, ..Self::NONE },
        };
        let texts = node.texts.iter().filter(|(text, _)| !text.bytes.iter().any(|byte| is_in(ODD, *byte)));
        let texts = texts.map(|(text, next)| match other {
            Other::Rest(_) => (text.clone(), Self::new(next, &below(&text.bytes), answer)),
            Other::Parameter(_) => (text.clone(), Self::NONE),
        });
        let initials = node.texts.iter().fold(0, |initials, (text, _)| initials | initial(&text.bytes));
        Self { end, texts: texts.collect(), initials, other }
    }

    /// The path of `target` and the answer for it, if it has a shortcut.
    #[inline(always)]
    pub(super) fn find<'t>(&self, target: &'t [u8]) -> Option<(&'t [u8], &A)> {
        let (rest, answer) = self.follow(target);
        Some((target.get(..target.len() - rest)?, answer?))
    }

    /// Also returns the length of the query.
    #[inline(never)]
    fn follow(&self, target: &[u8]) -> (usize, Option<&A>) {
        let (mut node, mut rest) = (self, target);
        while let [b'/', after @ ..] = rest {
            let known = node.texts.iter().take(FEW).find_map(|(text, next)| {
                let (segment, below) = after.split_at_checked(text.bytes.len())?;
                (matches!(below, [] | [b'/' | b'?', ..]) && text.is_short(segment)).then_some((next, below))
            });
            (node, rest) = match (known, &node.other) {
                (Some(known), _) => known,
                (None, Other::Parameter(next)) if node.initials == 0 => match split_at(SLASH | STOP, after) {
                    ([] | [b'.', ..], _) => return node.follow_any(target, rest),
                    (_, below) => (&**next, below),
                },
                _ => return node.follow_any(target, rest),
            };
        }
        (rest.len(), node.end.as_ref().filter(|_| matches!(rest, [] | [b'?', ..]) && rest.len() < target.len()))
    }

    /// The same from this node on, where `rest` starts with a slash.
    #[inline(never)]
    fn follow_any(&self, target: &[u8], rest: &[u8]) -> (usize, Option<&A>) {
        let may_be_text = self.initials & initial(&rest[1..]) != 0;
        let (segment, below) = split_at(if may_be_text { ODD } else { SLASH | STOP }, &rest[1..]);
        if segment.starts_with(b".") || !matches!(below, [] | [b'/' | b'?', ..]) {
            return (0, None);
        }
        let next = match (child(&self.texts, segment), &self.other) {
            // Only the path `/` ends with a slash.
            _ if segment.is_empty() && rest.len() < target.len() => return (0, None),
            _ if segment.is_empty() => self,
            (Some(next), _) => next,
            (None, Other::Parameter(next)) => next,
            (None, Other::Rest(answer)) => {
                let whole = if below.is_empty() { Some(rest) } else { plain(rest) };
                return whole.map_or((0, None), |path| (rest.len() - path.len(), answer.as_ref()));
            }
        };
        match below {
            [] | [b'?', ..] => (below.len(), next.end.as_ref()),
            [b'/', byte, ..] if !is_in(SLASH | STOP, *byte) && !segment.is_empty() => next.follow(below),
            _ => (0, None),
        }
    }
}

#[inline(always)]
fn split_at(classes: u8, text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|byte| is_in(classes, *byte)).unwrap_or(text.len()))
}

/// A bit for the first byte of `text`, which is the same in either case.
#[inline(always)]
fn initial(text: &[u8]) -> u64 {
    text.first().map_or(0, |byte| 1 << (byte.to_ascii_lowercase() % 64))
}
