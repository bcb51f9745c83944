//! Where a table's parts lie among its words, and which of them a hash chooses.
//!
//! ```text
//! | home lines: 4 slots each | overflow groups: 8 slots each | one word of tags for each group |
//! ```

use super::{
    parts::Common,
    slot::{Slot, SlotWords},
    watermark::Watermark,
};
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

/// How many of each part a table has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    max_keys: usize,
    lines: usize,
    groups: usize,
}

impl Layout {
    /// The layout for `max_keys` keys in debt.
    pub(crate) fn new(max_keys: usize) -> Self {
        let pairs = max_keys / KEYS_A_GROUP_PAIR + (1 + max_keys / 8).min(SPARE_PAIRS);
        Self { max_keys, lines: max_keys.div_ceil(KEYS_A_LINE).max(1), groups: 2 * pairs }
    }

    /// The words of the home lines, rounded up so that each group starts on a multiple of its size.
    fn home_words(&self) -> usize {
        self.lines.saturating_mul(LINE).div_ceil(GROUP).saturating_mul(2 * GROUP)
    }

    /// The size of the table in words of 64 bits. It saturates.
    pub(crate) fn words(&self) -> usize {
        self.home_words().saturating_add(self.groups * (2 * GROUP + 1))
    }
}

/// A view of one part of a table, and through it of the older parts. All zeroes is an empty part.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    pub(super) lines: &'a [[SlotWords; LINE]],
    /// Two halves. A key has one group in each.
    pub(super) groups: &'a [[SlotWords; GROUP]],
    /// A word for each group.
    pub(super) tags: &'a [AtomicU64],
    pub(crate) watermark: &'a Watermark,
    pub(super) next_size: &'a AtomicU64,
    pub(crate) older: Option<&'a Table<'a>>,
    /// How many keys in debt this part is for.
    pub(crate) max_keys: usize,
}

impl<'a> Table<'a> {
    /// `words` are at least [`Layout::words`], and start on a multiple of 128 bytes.
    pub(crate) fn new(layout: &Layout, words: &'a [AtomicU64], common: &'a Common, older: Option<&'a Self>) -> Self {
        let (lines, rest) = words.split_at(layout.home_words());
        let (groups, tags) = rest.split_at(layout.groups * 2 * GROUP);
        let lines = &lines.as_chunks().0.as_chunks().0[..layout.lines];
        let (groups, tags) = (groups.as_chunks().0.as_chunks().0, &tags[..layout.groups]);
        let next_size = &common.next_sizes[older.map_or(0, |older| older.parts().count())];
        Self { lines, groups, tags, watermark: &common.watermark, next_size, older, max_keys: layout.max_keys }
    }

    /// The line is chosen by the top bits of a product, so that it is independent of the fingerprint,
    /// and spreads even a hasher that passes integers through.
    #[inline(always)]
    pub(super) fn home_line(&self, hash: u64) -> &'a [SlotWords; LINE] {
        &self.lines[mul_high(hash.wrapping_mul(MIX), self.lines.len() as u64) as usize]
    }

    /// The numbers of the key's two groups.
    #[inline(always)]
    pub(super) fn groups_of(&self, hash: u64) -> [usize; 2] {
        let (mixed, half) = (hash.wrapping_mul(MIX).rotate_left(32).wrapping_mul(MIX), self.tags.len() as u64 / 2);
        [mul_high(mixed, half) as usize, (half + mul_high(mixed.wrapping_mul(half), half)) as usize]
    }

    /// Every slot of this part, at home and in the overflow area.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot<'a>> + use<'a> {
        self.lines.as_flattened().iter().chain(self.groups.as_flattened()).map(Slot)
    }
}
