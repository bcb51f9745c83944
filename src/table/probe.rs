//! One key's candidate slots, and the search for the key among them.
//!
//! Each overflow slot has a one-byte *tag* of its key's fingerprint. The tags take 0.3 bytes a key and stay in
//! cache, so a key that is absent is usually known to be so from its home line alone. A tag is written
//! only while its slot is initializing. So the tag of a pending or live slot is right, and a stale
//! tag only costs a look at the slot.

use super::{
    layout::{GROUP, LINE, Layout},
    slot::{Content, Fingerprint, Slot, SlotSnapshot, SlotWords},
};
use crate::{
    memory::prefetch,
    sync::{AtomicU64, Ordering::SeqCst},
};

/// The lowest bit of each byte that holds a tag.
const EACH_TAG: u64 = (u64::MAX / 0xFF) >> (64 - 8 * GROUP);

pub(super) struct Probe<'a> {
    layout: &'a Layout,
    words: &'a [AtomicU64],
    pub(super) home: &'a [SlotWords; LINE],
    groups: [usize; 2],
    pub(super) fingerprint: Fingerprint,
}

/// One of a key's candidate slots, as the number of its bit in a mask. Every thread looks at the slots in
/// this order.
///
/// The home slots are bits 0 to 3. Byte `n` has slot `n` of the two groups in its bits 6 and 7.
#[derive(Clone, Copy)]
pub(super) struct Position(u32);

impl Position {
    #[inline(always)]
    pub(super) fn home(index: usize) -> Self {
        Self(index as u32)
    }

    #[inline(always)]
    pub(super) fn overflow(group: usize, index: usize) -> Self {
        Self((8 * index + 6 + group) as u32)
    }

    /// Which of the two groups and which of its slots, or `None` for a home slot.
    #[inline(always)]
    fn in_overflow(self) -> Option<(usize, usize)> {
        let bit = self.0 as usize;
        (bit >= LINE).then_some((bit % 2, bit / 8 % GROUP))
    }
}

pub(super) enum Lookup<'a> {
    Live {
        slot: SlotSnapshot<'a>,
        state: u64,
        has_overflowed: bool,
    },
    /// No live slot. This is the first pending one, if any, and the others have been withdrawn.
    Absent(Option<SlotSnapshot<'a>>),
    /// A pending slot changed before it could be withdrawn, so it may be live now.
    Raced,
}

impl<'a> Probe<'a> {
    #[inline(always)]
    pub(super) fn new(layout: &'a Layout, words: &'a [AtomicU64], hash: u64) -> Self {
        Self {
            layout,
            words,
            home: layout.home_line(words, hash),
            groups: layout.groups_of(hash),
            fingerprint: Fingerprint::of(hash),
        }
    }

    #[inline(always)]
    pub(super) fn group(&self, which: usize) -> &'a [SlotWords; GROUP] {
        self.layout.group(self.words, self.groups[which])
    }

    #[inline(always)]
    pub(super) fn slot(&self, position: Position) -> Slot<'a> {
        Slot(match position.in_overflow() {
            None => &self.home[position.0 as usize],
            Some((group, index)) => &self.group(group)[index],
        })
    }

    /// A mask of the [positions](Position) that may hold the key. It has all that do.
    #[inline(always)]
    fn matches(&self) -> u64 {
        let tags = |group: usize| {
            let differences =
                self.layout.tags(self.words, group).load(SeqCst) ^ (EACH_TAG * u64::from(self.fingerprint.tag()));
            // The top bit of each byte that is zero, and now and then of the byte above it.
            differences.wrapping_sub(EACH_TAG) & !differences & (EACH_TAG << 7)
        };
        u64::from(self.fingerprint.matches(self.home, 0)) | (tags(self.groups[0]) >> 1) | tags(self.groups[1])
    }

    /// Finds the key's live slot, and withdraws all its pending slots but the first.
    #[inline(always)]
    pub(super) fn lookup(&self) -> Lookup<'a> {
        let mut first = None;
        for position in positions(self.matches()) {
            let Some(slot) = self.slot(position).load().filter(|slot| slot.belongs_to(self.fingerprint)) else {
                continue;
            };
            match slot.content() {
                Content::Live(state) => {
                    return Lookup::Live { slot, state, has_overflowed: position.in_overflow().is_some() };
                }
                Content::Pending if first.is_none() => first = Some(slot),
                Content::Pending if !slot.set(0) => return Lookup::Raced,
                Content::Pending | Content::Vacant | Content::Initializing => {}
            }
        }
        Lookup::Absent(first)
    }

    /// Leaves `slot`, which lies at `position`, pending for this key, unless it has changed.
    #[inline(always)]
    pub(super) fn take_over(&self, position: Position, slot: SlotSnapshot<'a>) -> Option<SlotSnapshot<'a>> {
        slot.take_over(self.fingerprint, |pending| {
            if let Some((group, index)) = position.in_overflow() {
                let with_tag =
                    |tags: u64| tags & !(0xFF << (8 * index)) | u64::from(self.fingerprint.tag()) << (8 * index);
                // The slot stays this thread's, unless it is recovered from a process that was taken for dead.
                let update = |tags| pending.is_current().then(|| with_tag(tags));
                let _ = self.layout.tags(self.words, self.groups[group]).fetch_update(SeqCst, SeqCst, update);
            }
        })
    }

    /// Starts to load the slots that a lookup will read.
    #[inline(never)]
    pub(super) fn prefetch_matches(&self) {
        positions(self.matches()).for_each(|position| prefetch(self.slot(position).0));
    }
}

/// The positions in `mask`, lowest first.
#[inline(always)]
fn positions(mut mask: u64) -> impl Iterator<Item = Position> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| Position(mask.trailing_zeros()));
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
