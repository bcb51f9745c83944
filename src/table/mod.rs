//! A lock-free map of fixed size from a hash to a 63-bit state. It knows no algorithm, and owns no memory.
//!
//! A key has 20 candidate slots: the four of its *home line*, which is one cache line, and two *groups*
//! of eight in a small overflow area. It overflows only when all four home slots are in debt.
//! [`Table::find`] looks only in the home line; [`Table::lookup`] looks everywhere.
//!
//! A state at or below the caller's *floor* means the same as no entry, so its slot can be reused.
//!
//! Every access here is `SeqCst`, so the proofs in `docs/design.md` need only consider interleavings.
//! On x86-64 that costs nothing, since every write is a read-modify-write anyway.

mod insert;
mod layout;
mod probe;
#[cfg(feature = "file")]
mod recover;
mod slot;
#[cfg(all(test, not(weirgate_loom)))]
mod tests;
mod victim;
mod watermark;

pub(crate) use insert::{Decision, Insertion};
pub(crate) use layout::{Layout, Table};
pub(crate) use probe::{Live, Lookup, Victim};
#[cfg(feature = "file")]
pub(crate) use recover::Suspect;
pub(crate) use slot::SlotSnapshot;
pub(crate) use watermark::Watermark;

use crate::memory::prefetch;
use probe::Probe;
use slot::{Fingerprint, Slot};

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

    #[inline(always)]
    fn likely_slot(&self, hash: u64) -> LikelySlot<'a> {
        LikelySlot(Fingerprint::of(hash).likely_slot(self.home_line(hash)))
    }

    /// Whether a [`lookup`](Self::lookup) would find nothing, as far as that is quickly seen.
    #[inline(always)]
    pub(crate) fn is_plainly_absent(&self, hash: u64) -> bool {
        !Probe::new(self, hash).has_matches()
    }

    /// Searches all of the key's candidate slots.
    #[inline(always)]
    pub(crate) fn lookup(&self, hash: u64) -> Lookup<'a> {
        Probe::new(self, hash).lookup()
    }

    /// Gives a live key its next state. `false` means that the caller must start again.
    #[inline(always)]
    pub(crate) fn update(&self, live: Live<'a>, Decision { next, time, floor }: Decision) -> bool {
        if next != 0 && live.may_stay(floor) {
            return live.slot.set(next);
        }
        // The key is removed. If it is to have a state, the caller's next attempt inserts it.
        self.watermark.cover(live.state, time, floor);
        live.slot.set(0) && next == 0
    }

    /// Tries to give an absent key a free slot of its home line. `None` if there is none.
    #[inline(always)]
    pub(crate) fn insert_at_home(&self, hash: u64, decision: Decision) -> Option<Insertion> {
        let probe = Probe::new(self, hash);
        let victim = victim::lowest_at_home(&probe);
        (victim.value <= decision.floor).then(|| insert::insert(&probe, victim, decision))
    }

    /// The best free slot for a key, at home or in the overflow area. If all are busy, the error is the one
    /// with the lowest state.
    #[inline(always)]
    pub(crate) fn free_slot(&self, hash: u64, floor: u64) -> Result<Victim, Victim> {
        victim::free_slot(&Probe::new(self, hash), floor)
    }

    /// The key's candidate slot whose state has the lowest `rank`, unless that changed during the search.
    #[inline(always)]
    pub(crate) fn lowest_ranked(&self, hash: u64, rank: impl Fn(u64) -> u64) -> Option<Victim> {
        victim::lowest_ranked(&Probe::new(self, hash), rank)
    }

    /// Tries to give an absent key the slot `victim`.
    #[inline(always)]
    pub(crate) fn insert(&self, hash: u64, victim: Victim, decision: Decision) -> Insertion {
        insert::insert(&Probe::new(self, hash), victim, decision)
    }

    /// Starts to load the key's home line.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        prefetch(self.home_line(hash));
    }

    /// The first half of [`find`](Self::find). If the key is not at home, this starts to load its overflow slot.
    #[inline(always)]
    pub(crate) fn find_ahead(&self, hash: u64) -> LikelySlot<'a> {
        let likely = self.likely_slot(hash);
        if !Fingerprint::of(hash).matches(likely.0.0) {
            probe::prefetch_matches(self, hash);
        }
        likely
    }

    /// Every live state. Reads every slot.
    pub(crate) fn states(&self) -> impl Iterator<Item = u64> + use<'a> {
        self.slots().filter_map(|slot| slot.load()?.state())
    }
}
