//! A lock-free map of fixed size from a hash to a 63-bit state. It knows no algorithm, and owns no memory.
//!
//! A key has 20 candidate slots: the four of its *home line*, which is one cache line, and two *groups*
//! of eight in a small overflow area. It overflows only when all four home slots are in debt.
//! [`Table::find`] looks only in the home line; [`Table::update`] is the whole protocol.
//!
//! A state at or below the caller's *floor* means the same as no entry, so its slot can be reused.
//!
//! Every access here is `SeqCst`, so the proofs in `docs/design.md` need only consider interleavings.
//! On x86-64 that costs nothing, since every write is a read-modify-write anyway.

mod layout;
mod probe;
#[cfg(feature = "file")]
mod recover;
mod slot;
#[cfg(all(test, not(weirgate_loom)))]
mod tests;
mod update;
mod victim;
mod watermark;

pub(crate) use layout::Layout;
#[cfg(feature = "file")]
pub(crate) use recover::Suspect;
pub(crate) use slot::SlotSnapshot;
pub(crate) use update::{Change, Decision, Full};
pub(crate) use watermark::Watermark;

use crate::{memory::prefetch, sync::AtomicU64};
use layout::LINE;
use probe::{Lookup, Probe};
use slot::{Fingerprint, Slot};

/// A view of a table's data. All zeroes is an empty table.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    pub(crate) layout: &'a Layout,
    /// At least [`Layout::words`] of them, starting on a multiple of 128 bytes.
    pub(crate) words: &'a [AtomicU64],
    pub(crate) watermark: &'a Watermark,
}

impl<'a> Table<'a> {
    /// The key's slot and state, if it is live in its home line. `None` does not mean that it is absent.
    #[inline(always)]
    pub(crate) fn find(self, hash: u64) -> Option<(SlotSnapshot<'a>, u64)> {
        let (line, fingerprint) = (self.layout.home_line(self.words, hash), Fingerprint::of(hash));
        // The first match, or else the last slot. A vacated slot keeps its key word, but a key that
        // returns takes the first vacant slot, so a stale match never hides a live one.
        let likely = fingerprint.matches(&line[..LINE - 1], 1).trailing_zeros() as usize;
        let slot = Slot(&line[likely % LINE]).load().filter(|slot| slot.belongs_to(fingerprint))?;
        Some((slot, slot.state()?))
    }

    /// The key's slot and state, if it is live anywhere and above `floor`. Changing such a slot in
    /// place is all that [`update`](Self::update) would do.
    #[inline(always)]
    pub(crate) fn find_in_debt(self, hash: u64, floor: u64) -> Option<(SlotSnapshot<'a>, u64)> {
        match Probe::new(self.layout, self.words, hash).lookup() {
            Lookup::Live { slot, state, .. } if state > floor => Some((slot, state)),
            _ => None,
        }
    }

    /// Applies `change` to the key's state as one atomic step.
    #[inline(always)]
    pub(crate) fn update(self, hash: u64, change: &mut impl Change) -> Result<(), Full> {
        update::run(&Probe::new(self.layout, self.words, hash), self.watermark, change)
    }

    /// Starts to load the key's home line.
    #[inline(always)]
    pub(crate) fn prefetch(self, hash: u64) {
        prefetch(self.layout.home_line(self.words, hash));
    }

    /// Starts to load whatever else a lookup of the key will read, once its home line has arrived.
    #[inline(always)]
    pub(crate) fn prefetch_overflow(self, hash: u64) {
        if Fingerprint::of(hash).matches(self.layout.home_line(self.words, hash), 0) == 0 {
            Probe::new(self.layout, self.words, hash).prefetch_matches();
        }
    }

    /// Every live state. Reads every slot.
    pub(crate) fn states(self) -> impl Iterator<Item = u64> {
        self.layout.slots(self.words).filter_map(|slot| slot.load()?.state())
    }
}
