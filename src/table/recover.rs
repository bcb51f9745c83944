//! Wins back the slots of a table that outlives the processes that write to it.
//!
//! A slot is *stuck* if no key can use it: a killed insert has left it initializing or pending, or a power cut
//! has left a key in the overflow area without its tag. An insert that is still running looks the same, so
//! a slot is vacated only if two looks find it unchanged. Should its writer have been merely paused, that
//! writer's next CAS fails and it starts again.

use std::ops::Range;

use super::{
    Table,
    layout::GROUP,
    slot::{Content, Fingerprint, Slot, SlotSnapshot},
};
use crate::sync::Ordering::SeqCst;

/// A slot that was stuck at the first look.
#[derive(Clone, Copy)]
pub(crate) struct Suspect {
    pub(crate) index: usize,
    /// Stands for the slot's two words.
    pub(crate) digest: u64,
}

fn digest(slot: &SlotSnapshot<'_>) -> u64 {
    slot.key_word() ^ slot.value()
}

impl<'a> Table<'a> {
    /// The number of slots. They are numbered from the oldest part on, and in each part the home lines come first.
    pub(crate) fn slot_count(&self) -> usize {
        self.parts().map(|part| part.lines.as_flattened().len() + part.groups.as_flattened().len()).sum()
    }

    /// Vacates every slot that is stuck both before and after `wait`, which is called only if there is one.
    pub(crate) fn recover(&self, wait: impl FnOnce()) {
        let suspects: Vec<_> = self.suspects(0..self.slot_count()).collect();
        if !suspects.is_empty() {
            wait();
            suspects.into_iter().for_each(|suspect| self.win_back(suspect));
        }
    }

    /// The first look at the slots in `range`.
    pub(crate) fn suspects(&self, range: Range<usize>) -> impl Iterator<Item = Suspect> {
        range.filter_map(|index| Some(Suspect { index, digest: digest(&self.stuck(index)?) }))
    }

    /// The second look, which vacates the slot if nothing has changed.
    pub(crate) fn win_back(&self, suspect: Suspect) {
        let Some(slot) = self.stuck(suspect.index).filter(|slot| digest(slot) == suspect.digest) else { return };
        // An initializing slot needs a new key word, or its writer could still complete the old one. If
        // that writer gets in between, the slot stays initializing, and a later look finds it again.
        let is_initializing = slot.content() == Content::Initializing;
        if let Some(slot) = if is_initializing { slot.take_over(Fingerprint::of(0), |_| ()) } else { Some(slot) } {
            slot.set(0);
        }
    }

    /// The time before which no new key is decided.
    pub(crate) fn earliest_time(&self) -> u64 {
        self.watermark.time()
    }

    #[inline]
    fn stuck(&self, index: usize) -> Option<SlotSnapshot<'a>> {
        let index = match self.older.map(|older| (older, older.slot_count())) {
            Some((older, slots)) if index < slots => return older.stuck(index),
            older => index - older.map_or(0, |(_, slots)| slots),
        };
        let (home, overflow) = (self.lines.as_flattened(), self.groups.as_flattened());
        let in_overflow = index.checked_sub(home.len());
        let slot = Slot(in_overflow.map_or_else(|| &home[index], |at| &overflow[at])).load()?;
        let lacks_tag = |at: usize| {
            let tag = self.tags[at / GROUP].load(SeqCst).to_le_bytes()[at % GROUP];
            tag != Fingerprint::of(slot.key_word() >> 16).tag()
        };
        match slot.content() {
            Content::Vacant => None,
            Content::Live(_) => in_overflow.is_some_and(lacks_tag).then_some(slot),
            Content::Initializing | Content::Pending => Some(slot),
        }
    }
}
