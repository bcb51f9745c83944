//! A lock-free map of fixed size from a hash to a 63-bit state. It knows no algorithm.
//!
//! A key lives in its *window*: a home group and a second group of eight slots. Half of the home
//! group, one cache line, is its *line*, where about 19 keys in 20 are found when the table holds
//! all that it was built for. [`Table::find`] looks only there; [`Table::update`] is the whole
//! protocol. A state at or below the caller's floor is as good as none, so its slot can be reused.

mod memory;
mod placement;
mod slot;
mod update;

use crossbeam_utils::CachePadded;

pub(crate) use memory::ensure_available;
use slot::{Fingerprint, Slot};
pub(crate) use slot::{MIX, Seen};
use update::Watermark;
pub(crate) use update::{Change, Step};

use crate::{Error, algorithm::mul_high};

/// Slots in a cache line of 64 bytes. Under loom the table is as small as its rules allow.
const LINE: usize = if cfg!(weirgate_loom) { 1 } else { 4 };

type Line = [Slot; LINE];
type Group = [Line; 2];

#[derive(Debug)]
pub(crate) struct Table {
    groups: Box<[CachePadded<Group>]>,
    watermark: CachePadded<Watermark>,
}

/// A key's slots in the order in which every thread scans them: its line, the other line of its
/// home group, and the second group.
type Window<'a> = [&'a Line; 4];

impl Table {
    /// Three groups for ten keys: 2.4 slots, or 38.4 bytes, a key.
    fn groups_for(max_keys: usize) -> usize {
        (max_keys / 10 * 3 + max_keys % 10 * 3 / 10).max(2)
    }

    /// The bytes that a table for `max_keys` takes.
    pub(crate) fn bytes_for(max_keys: usize) -> usize {
        Self::groups_for(max_keys).saturating_mul(size_of::<CachePadded<Group>>())
    }

    pub(crate) fn new(max_keys: usize) -> Result<Self, Error> {
        Ok(Self { groups: memory::resident(Self::groups_for(max_keys))?, watermark: CachePadded::default() })
    }

    /// The number of the key's line: twice its home group, plus its half.
    ///
    /// It comes from the top bits of a product, so that it is independent of the fingerprint and
    /// spreads even a hasher that passes integers through.
    #[inline(always)]
    fn line_number(&self, hash: u64) -> usize {
        mul_high(hash.wrapping_mul(MIX), 2 * self.groups.len() as u64) as usize
    }

    #[inline(always)]
    fn line(&self, number: usize) -> &Line {
        &self.groups.get(number / 2).expect("a line number is below twice the groups")[number % 2]
    }

    #[inline(always)]
    fn window(&self, hash: u64) -> Window<'_> {
        let (line, groups) = (self.line_number(hash), self.groups.len());
        let spread = hash.wrapping_mul(MIX).rotate_left(32).wrapping_mul(MIX);
        let other = mul_high(spread, groups as u64 - 1) as usize;
        let second = other + usize::from(other >= line / 2);
        [line, line ^ 1, 2 * second, 2 * second + 1].map(|number| self.line(number))
    }

    /// The key's slot and state, if it is live in its line. `None` does not mean that it is absent.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64) -> Option<(Seen<'_>, u64)> {
        let fingerprint = Fingerprint::of(hash);
        let [earlier @ .., last] = self.line(self.line_number(hash));
        // Which slot matches is a coin toss, so select without branching. The first match wins:
        // a vacated slot keeps its key word, and a key that returns takes the first vacant one.
        let slot = earlier
            .iter()
            .rev()
            .fold(last, |found, slot| std::hint::select_unpredictable(slot.hints_at(fingerprint), slot, found));
        let seen = slot.read().filter(|seen| seen.belongs_to(fingerprint))?;
        Some((seen, seen.state()?))
    }

    /// Starts to load the key's line.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        memory::prefetch(self.line(self.line_number(hash)));
    }

    /// Starts to load the key's whole window.
    #[inline(always)]
    pub(crate) fn prefetch_window(&self, hash: u64) {
        self.window(hash).into_iter().for_each(memory::prefetch);
    }

    /// Every live state. Reads every slot.
    pub(crate) fn states(&self) -> impl Iterator<Item = u64> {
        self.groups.iter().flat_map(|group| group.as_flattened()).filter_map(|slot| slot.read()?.state())
    }
}
