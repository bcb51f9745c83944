//! A lock-free map of fixed size from a hash to a 63-bit state. It knows no algorithm.
//!
//! A key lives in its *window*: a home group and a second group of eight slots. Half of the home
//! group, one cache line, is its *line*, where about 19 keys in 20 are found when the table holds
//! all that it was built for. [`Table::find`] looks only there; [`Table::update`] is the whole
//! protocol. A state at or below the caller's floor is as good as none, so its slot can be reused.

mod placement;
mod slot;
#[cfg(test)]
mod tests;
mod update;

use crossbeam_utils::CachePadded;

use slot::{Fingerprint, Slot};
pub(crate) use slot::{Guess, MIX, Seen};
use update::Watermark;
pub(crate) use update::{Change, Step};

use crate::{Error, algorithm::mul_high, memory};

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

/// The slot at `index` in that order.
#[inline(always)]
fn slot_of<'a>(window: &Window<'a>, index: usize) -> &'a Slot {
    &window[index / LINE % 4][index % LINE]
}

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

    /// The number of the key's home group, and which half of it is its line.
    ///
    /// Both come from the top bits of a product, so that they are independent of the fingerprint and
    /// spread even a hasher that passes integers through.
    #[inline(always)]
    fn home(&self, hash: u64) -> (usize, usize) {
        let product = u128::from(hash.wrapping_mul(MIX)) * self.groups.len() as u128;
        ((product >> 64) as usize, (product as u64 >> 63) as usize)
    }

    #[inline(always)]
    fn line(&self, hash: u64) -> &Line {
        let (group, half) = self.home(hash);
        &self.groups[group][half]
    }

    #[inline(always)]
    fn window(&self, hash: u64) -> Window<'_> {
        let (home, half) = self.home(hash);
        let spread = hash.wrapping_mul(MIX).rotate_left(32).wrapping_mul(MIX);
        let other = mul_high(spread, self.groups.len() as u64 - 1) as usize;
        let (home, second) = (&self.groups[home], &self.groups[other + usize::from(other >= home)]);
        [&home[half], &home[half ^ 1], &second[half], &second[half ^ 1]]
    }

    /// The slot of the key's line that is most likely to be its own.
    #[inline(always)]
    pub(crate) fn guess(&self, hash: u64) -> Guess<'_> {
        Guess::among(self.line(hash), Fingerprint::of(hash))
    }

    /// The key's slot and state, if it is live in its line. `None` does not mean that it is absent.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64) -> Option<(Seen<'_>, u64)> {
        self.guess(hash).confirm(hash)
    }

    /// Starts to load the key's line.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        memory::prefetch(self.line(hash));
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
