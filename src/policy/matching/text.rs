//! Short fixed texts, such as path segments, compared without a call to `memcmp`.

use std::cmp::Ordering;

/// The most bytes that a [`Digest`] tells apart.
const WHOLE: usize = 8;

/// Ordered by its digest first, so that a search seldom compares bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Text {
    digest: Digest,
    pub(crate) bytes: Box<[u8]>,
}

/// `length: u64, ends: u64`, where `ends` is up to four bytes from each end of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Digest(u128);

impl Digest {
    #[inline(always)]
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let ends = match (bytes.first_chunk(), bytes.last_chunk(), bytes) {
            (Some(first), Some(last), _) => {
                u64::from(u32::from_le_bytes(*first)) << 32 | u64::from(u32::from_le_bytes(*last))
            }
            (.., []) => 0,
            _ => u32::from_le_bytes([bytes[0], bytes[bytes.len() / 2], bytes[bytes.len() - 1], 0]).into(),
        };
        Self((bytes.len() as u128) << 64 | u128::from(ends))
    }
}

impl Text {
    pub(crate) fn new(bytes: Box<[u8]>) -> Self {
        Self { digest: Digest::of(&bytes), bytes }
    }

    /// Whether this is `bytes`, whose digest is `digest`.
    #[inline(always)]
    pub(crate) fn is(&self, digest: Digest, bytes: &[u8]) -> bool {
        self.digest == digest && (bytes.len() <= WHOLE || *self.bytes == *bytes)
    }

    /// Whether this is `bytes`, which are as long, and at most two words. It makes no call.
    #[inline(always)]
    pub(super) fn is_short(&self, bytes: &[u8]) -> bool {
        let own = &self.bytes[..bytes.len()];
        match (own.first_chunk::<WHOLE>().zip(own.last_chunk::<WHOLE>()), bytes.first_chunk().zip(bytes.last_chunk())) {
            (Some(ends), Some(theirs)) => ends == theirs && own.len() <= 2 * WHOLE,
            _ => self.digest.0 as u64 == Digest::of(bytes).0 as u64,
        }
    }

    /// The order of this and `bytes`, whose digest is `digest`.
    #[inline(always)]
    pub(crate) fn order(&self, digest: Digest, bytes: &[u8]) -> Ordering {
        match self.digest.cmp(&digest) {
            Ordering::Equal if bytes.len() > WHOLE => (*self.bytes).cmp(bytes),
            order => order,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_every_length_counts() {
        for length in 0..=2 * WHOLE {
            let same = vec![0; length];
            let text = Text::new(same.clone().into());
            assert!(text.is(Digest::of(&same), &same) && text.order(Digest::of(&same), &same).is_eq());
            let changed = (0..length).map(|at| [&same[..at], &[1], &same[at + 1..]].concat());
            for other in changed.chain([vec![0; length + 1]]) {
                assert!(!text.is(Digest::of(&other), &other));
                assert_eq!(text.order(Digest::of(&other), &other), text.cmp(&Text::new(other.into())));
            }
        }
    }
}
