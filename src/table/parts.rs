//! How a table grows without moving a key: it gains a larger *part*, and only the newest part takes new keys.
//!
//! An older part is what the overflow area already is: a key stays there while it is in debt. One CAS *closes*
//! a part, by recording the size of the next. Two rules then keep a key from having a slot in two parts:
//!
//! 1. An insert commits only if its part is still open after its slot has become pending.
//! 2. A lookup withdraws the key's pending slots in every older part.
//!
//! So a slot can go live in a closed part only if it was pending before the part closed. Every lookup that
//! starts from a newer part comes later than that, and finds the slot live or withdraws it.

use super::{Live, Table, Watermark};
use crate::{
    memory::prefetch,
    sync::{AtomicU64, Ordering::SeqCst},
};

/// With the watermark, their sizes fill 128 bytes. Under loom each word slows every model.
pub(crate) const MOST_PARTS: usize = if cfg!(weirgate_loom) { 3 } else { 14 };

/// What all the parts of a table share. All zeroes is a table of one part that has dropped no key.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub(crate) struct Common {
    pub(super) watermark: Watermark,
    /// For each part, the `max_keys` of the next one, or zero while there is none.
    pub(super) next_sizes: [AtomicU64; MOST_PARTS],
}

impl Common {
    /// The `max_keys` of each added part, or `None` if no table can have recorded these words.
    #[cfg(feature = "file")]
    pub(crate) fn added_sizes(&self) -> Option<Vec<u64>> {
        // From the last to the first, so that a part that is added meanwhile leaves no gap.
        let newest_first = self.next_sizes.iter().rev().map(|size| size.load(SeqCst));
        let mut sizes: Vec<u64> = newest_first.skip_while(|size| *size == 0).collect();
        sizes.reverse();
        (sizes.len() < MOST_PARTS && sizes.first() != Some(&0) && sizes.is_sorted_by(|a, b| a < b)).then_some(sizes)
    }
}

impl<'a> Table<'a> {
    /// The `max_keys` of the part that follows, once this one is closed.
    #[inline(always)]
    pub(crate) fn next_size(&self) -> Option<u64> {
        Some(self.next_size.load(SeqCst)).filter(|size| *size != 0)
    }

    /// Whether this is the newest part.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.next_size().is_none()
    }

    /// Closes this part in favour of one for `max_keys`, unless another thread has closed it.
    pub(crate) fn close(&self, max_keys: u64) {
        let _ = self.next_size.compare_exchange(0, max_keys, SeqCst, SeqCst);
    }

    /// This part and all older ones, the newest first.
    #[inline(always)]
    pub(crate) fn parts(&self) -> impl Iterator<Item = &Table<'a>> {
        std::iter::successors(Some(self), |part| part.older)
    }

    /// Starts to load the key's home line in this closed part and in each older one.
    #[inline(never)]
    pub(super) fn prefetch_closed(&self, hash: u64) {
        self.parts().for_each(|part| prefetch(part.home_line(hash)));
    }

    /// The key's live slot, if it is in a home line of this closed part or of an older one.
    #[inline(always)]
    pub(crate) fn find_in_closed_parts(&self, hash: u64) -> Option<Live<'a>> {
        let mut part = self;
        loop {
            if let Some((slot, state)) = part.find(hash) {
                return Some(Live { slot, state, is_away: true });
            }
            part = part.older?;
        }
    }

    /// Finds the key's live slot in this closed part or an older one, and withdraws its pending slots there.
    #[inline(never)]
    pub(super) fn lookup_in_closed_parts(&self, hash: u64) -> Option<Live<'a>> {
        self.parts().find_map(|part| part.probe(hash).find_live_or_withdraw())
    }
}
