//! Where a table's parts lie among its words, and which of them a hash chooses.
//!
//! ```text
//! | home lines: 4 slots each | overflow groups: 8 slots each | one word of tags for each group |
//! ```

use super::slot::{Slot, SlotWords};
use crate::{
    math::{MIX, mul_high},
    sync::AtomicU64,
};

/// The slots in a home line, which fill one cache line of 64 bytes. Under loom a key has four slots in all.
pub(super) const LINE: usize = if cfg!(weirgate_loom) { 2 } else { 4 };

/// The slots in an overflow group. Their one-byte tags fill one word.
pub(super) const GROUP: usize = if cfg!(weirgate_loom) { 1 } else { 8 };

/// With two keys in debt for each home line, a key finds its four home slots in debt with odds of at
/// most P(Poisson(2) ≥ 4) = 14%, in any order of arrival.
const KEYS_A_LINE: usize = 2;

/// Two groups for 57 keys are 0.28 slots a key, so that the overflow area is at most half full.
const KEYS_A_GROUP_PAIR: usize = 57;

/// In a small table, chance moves the share that overflows by more. It gets up to this many more pairs.
const SPARE_PAIRS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    lines: usize,
    /// The groups in each half of the overflow area. A key has one group in each half.
    half: usize,
    /// The index of the first group, if all the words were groups.
    pub(super) first_group: usize,
    pub(super) first_tag_word: usize,
}

impl Layout {
    /// The layout for `max_keys` keys in debt. If no machine could hold it, its size saturates.
    pub(crate) fn new(max_keys: usize) -> Self {
        let lines = max_keys.div_ceil(KEYS_A_LINE).max(1);
        let half = max_keys / KEYS_A_GROUP_PAIR + (1 + max_keys / 8).min(SPARE_PAIRS);
        let first_group = lines.saturating_mul(LINE).div_ceil(GROUP);
        Self { lines, half, first_group, first_tag_word: (first_group + 2 * half).saturating_mul(2 * GROUP) }
    }

    /// The size of the table in words of 64 bits.
    pub(crate) fn words(&self) -> usize {
        self.first_tag_word.saturating_add(2 * self.half)
    }

    /// The line is chosen by the top bits of a product, so that it is independent of the fingerprint,
    /// and spreads even a hasher that passes integers through.
    #[inline(always)]
    pub(super) fn home_line<'a>(&self, words: &'a [AtomicU64], hash: u64) -> &'a [SlotWords; LINE] {
        &words.as_chunks().0.as_chunks().0[mul_high(hash.wrapping_mul(MIX), self.lines as u64) as usize]
    }

    /// The numbers of the key's two groups.
    #[inline(always)]
    pub(super) fn groups_of(&self, hash: u64) -> [usize; 2] {
        let (mixed, half) = (hash.wrapping_mul(MIX).rotate_left(32).wrapping_mul(MIX), self.half as u64);
        [mul_high(mixed, half) as usize, (half + mul_high(mixed.wrapping_mul(half), half)) as usize]
    }

    #[inline(always)]
    pub(super) fn group<'a>(&self, words: &'a [AtomicU64], number: usize) -> &'a [SlotWords; GROUP] {
        &words.as_chunks().0.as_chunks().0[self.first_group + number]
    }

    #[inline(always)]
    pub(super) fn tags<'a>(&self, words: &'a [AtomicU64], group: usize) -> &'a AtomicU64 {
        &words[self.first_tag_word + group]
    }

    /// Every slot, at home and in the overflow area.
    pub(super) fn slots<'a>(&self, words: &'a [AtomicU64]) -> impl Iterator<Item = Slot<'a>> + use<'a> {
        words[..self.first_tag_word].as_chunks().0.iter().map(Slot)
    }
}
