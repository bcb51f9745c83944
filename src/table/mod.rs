//! A lock-free map from a hash to a 63-bit state. It knows no algorithm, and owns no memory.
//!
//! A key has 20 candidate slots: the four of its *home line*, which is one cache line, and two *groups*
//! of eight in a small overflow area. It overflows only when all four home slots are in debt.
//! [`Table::find`] looks only in the home line; [`Probe::lookup`] looks everywhere.
//!
//! A table that has grown has several [parts](parts), each laid out like that.
//!
//! A state at or below the caller's *floor* means the same as no entry, so its slot can be reused.
//!
//! Every access here is `SeqCst`, so the proofs in `docs/design.md` need only consider interleavings.
//! On x86-64 that costs nothing, since every write is a read-modify-write anyway.

mod insert;
mod layout;
mod parts;
mod probe;
#[cfg(feature = "file")]
mod recover;
mod slot;
#[cfg(all(test, not(weirgate_loom)))]
mod tests;
mod victim;
mod watermark;

pub(crate) use insert::Change;
pub(crate) use layout::{Layout, Table};
pub(crate) use parts::{Common, MOST_PARTS};
pub(crate) use probe::{Live, Lookup, Probe, Victim};
#[cfg(feature = "file")]
pub(crate) use recover::Suspect;
pub(crate) use slot::SlotSnapshot;
pub(crate) use victim::Room;

use crate::memory::prefetch;
use slot::{Fingerprint, Slot};
use watermark::Watermark;

/// A key's home line, in the part that was the newest.
#[derive(Clone, Copy)]
pub(crate) struct Home<'a>(&'a [slot::SlotWords; layout::LINE]);

impl<'a> Home<'a> {
    /// The key's slot and state, if it is live here. `None` does not mean that it is absent.
    #[inline(always)]
    pub(crate) fn find(self, hash: u64) -> Option<(SlotSnapshot<'a>, u64)> {
        LikelySlot(Fingerprint::of(hash).likely_slot(self.0)).confirm(hash)
    }
}

/// The home slot that a key is most likely to have.
#[derive(Clone, Copy)]
pub(crate) struct LikelySlot<'a>(Slot<'a>);

impl<'a> LikelySlot<'a> {
    /// The slot and its state, if the key is live in it.
    #[inline(always)]
    pub(crate) fn confirm(self, hash: u64) -> Option<(SlotSnapshot<'a>, u64)> {
        let slot = self.0.load().filter(|slot| slot.belongs_to(Fingerprint::of(hash)))?;
        Some((slot, slot.state()?))
    }
}

impl<'a> Table<'a> {
    /// The key's slot and state, if it is live in its home line. `None` does not mean that it is absent.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64) -> Option<(SlotSnapshot<'a>, u64)> {
        self.likely_slot(hash).confirm(hash)
    }

    /// Starts to load the key's home line in this part, and returns it.
    #[inline(always)]
    pub(crate) fn prefetch_home(&self, hash: u64) -> Home<'a> {
        let line = self.home_line(hash);
        prefetch(line);
        Home(line)
    }

    #[inline(always)]
    fn likely_slot(&self, hash: u64) -> LikelySlot<'a> {
        LikelySlot(Fingerprint::of(hash).likely_slot(self.home_line(hash)))
    }

    /// Gives a live key its next state. `false` means that the caller must start again.
    #[inline(always)]
    pub(crate) fn update(&self, live: Live<'a>, Change { next, time, floor }: Change) -> bool {
        if next != 0 && live.may_stay(floor) {
            return live.slot.set(next);
        }
        // The key is removed. If it is to have a state, the caller's next attempt inserts it.
        self.watermark.cover(live.state, time, floor);
        live.slot.set(0) && next == 0
    }

    /// Starts to load the key's home line, in each part.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        prefetch(self.home_line(hash));
        self.prefetch_older(hash);
    }

    #[inline(always)]
    pub(crate) fn prefetch_older(&self, hash: u64) {
        if let Some(older) = self.older {
            older.prefetch_closed(hash);
        }
    }

    /// The first half of [`find`](Self::find). If the key is not at home, this starts to load the overflow slots
    /// that it may have or get, when states up to `floor` have refilled.
    #[inline(always)]
    pub(crate) fn find_ahead(&self, hash: u64, floor: u64) -> Option<LikelySlot<'a>> {
        let likely = self.likely_slot(hash);
        if Fingerprint::of(hash).matches(likely.0.0) {
            return Some(likely);
        }
        self.prefetch_overflow(hash, floor);
        None
    }

    #[inline(never)]
    fn prefetch_overflow(&self, hash: u64, floor: u64) {
        let probe = self.probe(hash);
        if !probe.prefetch_matches() && !probe.lowest_at_home().is_free(floor) {
            probe.prefetch_groups();
        }
    }

    /// Replaces every live state by one that means the same. Returns whether any has changed.
    pub(crate) fn restate(&self, same: impl Fn(u64) -> u64) -> bool {
        let restate = |slot: Slot<'_>| loop {
            // A slot that is changing owners has lost the state that it had.
            let slot = slot.load()?;
            let next = slot.state().map(&same).filter(|next| *next != slot.value())?;
            if slot.set(next) {
                return Some(());
            }
        };
        self.parts().flat_map(Table::slots).filter_map(restate).count() > 0
    }

    /// Every live state. Reads every slot.
    pub(crate) fn states(&self) -> impl Iterator<Item = u64> {
        self.parts().flat_map(Table::slots).filter_map(|slot| slot.load()?.state())
    }
}
