//! One key's candidate slots, and the search for the key among them.
//!
//! Each overflow slot has a one-byte *tag* of its key's fingerprint. The tags take 0.3 bytes a key and stay in
//! cache, so a key that is absent is usually known to be so from its home line alone. A tag is written
//! only while its slot is initializing. So the tag of a pending or live slot is right, and a stale
//! tag only costs a look at the slot.

use super::{
    layout::{GROUP, LINE, Table},
    slot::{Content, Fingerprint, PENDING, Slot, SlotSnapshot, SlotWords},
};
use crate::{
    memory::prefetch,
    sync::{AtomicU64, Ordering::SeqCst},
};

pub(crate) struct Probe<'t, 'a> {
    pub(crate) table: &'t Table<'a>,
    /// The table's own field. A copy lets a path that has ruled it out be compiled without it.
    pub(crate) older: Option<&'a Table<'a>>,
    pub(crate) hash: u64,
    pub(super) fingerprint: Fingerprint,
    pub(super) home: &'a [SlotWords; LINE],
    groups: [usize; 2],
    tags: [&'a AtomicU64; 2],
}

/// One of a key's candidate slots: the home line's, then the first group's, then the second's. Every
/// thread looks at them in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Position(pub(super) usize);

impl Position {
    #[inline(always)]
    pub(super) fn overflow(group: usize, index: usize) -> Self {
        Self(LINE + group * GROUP + index)
    }

    /// Which of the two groups and which of its slots, or `None` for a home slot.
    #[inline(always)]
    fn in_overflow(self) -> Option<(usize, usize)> {
        self.0.checked_sub(LINE).map(|at| (at / GROUP, at % GROUP))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Lookup<'a> {
    Live(Live<'a>),
    /// No live slot. This is the key's first pending slot, if it has one.
    Absent(Option<Victim>),
}

#[derive(Clone, Copy)]
pub(crate) struct Live<'a> {
    pub(crate) slot: SlotSnapshot<'a>,
    pub(crate) state: u64,
    /// Whether it lies in the overflow area, or in an older part.
    pub(super) is_away: bool,
}

impl Live<'_> {
    /// Whether the key may be charged where it lies.
    ///
    /// If refilled keys went back into debt in the overflow area, they could fill it while their home
    /// lines had room, and in an older part they would stay slow to find. So such a key is removed, and inserted anew.
    #[inline(always)]
    pub(crate) fn may_stay(&self, floor: u64) -> bool {
        !self.is_away || self.state > floor
    }
}

/// A slot for a new key, and the value that it was chosen for.
#[derive(Clone, Copy)]
pub(crate) struct Victim {
    pub(super) position: Position,
    pub(super) value: u64,
}

impl Victim {
    #[inline(always)]
    pub(crate) fn is_free(&self, floor: u64) -> bool {
        self.value <= floor
    }

    /// The state that it was chosen for, unless another insert holds the slot.
    #[inline(always)]
    pub(crate) fn state(&self) -> Option<u64> {
        (self.value < PENDING).then_some(self.value)
    }
}

impl<'a> Table<'a> {
    /// The key's candidate slots, to search them or to insert it.
    #[inline(always)]
    pub(crate) fn probe(&self, hash: u64) -> Probe<'_, 'a> {
        let (home, groups) = (self.home_line(hash), self.groups_of(hash));
        let tags = [&self.tags[groups[0]], &self.tags[groups[1]]];
        Probe { table: self, older: self.older, hash, fingerprint: Fingerprint::of(hash), home, groups, tags }
    }
}

impl<'a> Probe<'_, 'a> {
    #[inline(always)]
    pub(super) fn group(&self, which: usize) -> &'a [SlotWords; GROUP] {
        &self.table.groups[either(self.groups, which)]
    }

    #[inline(always)]
    pub(super) fn slot(&self, position: Position) -> Slot<'a> {
        Slot(match position.in_overflow() {
            None => &self.home[position.0],
            Some((group, index)) => &self.group(group)[index],
        })
    }

    /// The victim's slot, if it has the value that it was chosen for.
    #[inline(always)]
    pub(crate) fn confirm(&self, victim: Victim) -> Option<SlotSnapshot<'a>> {
        self.slot(victim.position).load().filter(|slot| slot.value() == victim.value)
    }

    /// A bit mask of the overflow slots whose tag matches, the first slot lowest.
    #[inline(always)]
    pub(super) fn tag_matches(&self) -> u32 {
        equal_bytes([self.tags[0].load(SeqCst), self.tags[1].load(SeqCst)], self.fingerprint.tag())
    }

    /// Starts to load the overflow slots that a lookup will read, and tells whether there are any.
    #[inline(always)]
    pub(super) fn prefetch_matches(&self) -> bool {
        let matches = self.tag_matches();
        positions(matches).for_each(|position| prefetch(self.slot(position).0));
        matches != 0
    }

    /// Starts to load both groups.
    #[inline(always)]
    pub(super) fn prefetch_groups(&self) {
        [0, 1].into_iter().flat_map(|which| self.group(which).iter().step_by(LINE)).for_each(prefetch);
    }

    /// Finds the key's live slot in any part, and withdraws all its pending slots but the first in this one.
    #[inline(always)]
    pub(crate) fn lookup(&self) -> Lookup<'a> {
        let mut first = None;
        if let Some(live) = self.search(&mut first) {
            return Lookup::Live(live);
        }
        match self.older.and_then(|older| older.lookup_in_closed_parts(self.hash)) {
            Some(live) => Lookup::Live(live),
            None => Lookup::Absent(first.map(|position| Victim { position, value: PENDING })),
        }
    }

    /// Finds the key's live slot in a closed part, and withdraws all its pending slots there.
    #[inline(always)]
    pub(super) fn find_live_or_withdraw(&self) -> Option<Live<'a>> {
        // With a first pending slot already noted, the search withdraws each one that it meets.
        self.search(&mut Some(Position(0))).map(|live| Live { is_away: true, ..live })
    }

    #[inline(always)]
    fn search(&self, first: &mut Option<Position>) -> Option<Live<'a>> {
        for (at, slot) in self.home.iter().enumerate() {
            if self.fingerprint.matches(slot)
                && let Some((slot, state)) = self.examine(Position(at), first)
            {
                return Some(Live { slot, state, is_away: false });
            }
        }
        for position in positions(self.tag_matches()) {
            if let Some((slot, state)) = self.examine(position, first) {
                return Some(Live { slot, state, is_away: true });
            }
        }
        None
    }

    /// The slot and its state, if the key is live in it. A pending slot is noted as `first`, or withdrawn.
    #[inline(always)]
    fn examine(&self, position: Position, first: &mut Option<Position>) -> Option<(SlotSnapshot<'a>, u64)> {
        loop {
            let slot = self.slot(position).load().filter(|slot| slot.belongs_to(self.fingerprint))?;
            match slot.content() {
                Content::Live(state) => return Some((slot, state)),
                Content::Pending if first.is_none() => *first = Some(position),
                // A slot that cannot be withdrawn may be live now, so it is read again.
                Content::Pending if !slot.set(0) => continue,
                Content::Pending | Content::Vacant | Content::Initializing => {}
            }
            return None;
        }
    }

    /// Whether a lookup finds no live slot, and no pending slot before the one at `position`.
    #[inline(always)]
    pub(super) fn is_first(&self, position: Position) -> bool {
        // Usually that slot is the only match. If the only match is another, the commit will fail.
        let at_home: u32 = self.home.iter().map(|slot| u32::from(self.fingerprint.matches(slot))).sum();
        let tags = self.tag_matches();
        let is_alone = match position.0.checked_sub(LINE) {
            None => at_home == 1 && tags == 0,
            Some(at) => at_home == 0 && tags == 1 << at,
        };
        is_alone || is_first_among_several(self.table, self.hash, position)
    }

    /// Leaves `slot`, which lies at `position`, pending for this key, unless it has changed.
    #[inline(always)]
    pub(super) fn take_over(&self, position: Position, slot: SlotSnapshot<'a>) -> Option<SlotSnapshot<'a>> {
        slot.take_over(
            self.fingerprint,
            #[inline(always)]
            |pending| {
                if let Some((group, index)) = position.in_overflow() {
                    let with_tag =
                        |tags: u64| tags & !(0xFF << (8 * index)) | u64::from(self.fingerprint.tag()) << (8 * index);
                    // The slot stays this thread's, unless it is recovered from a process that was taken for dead.
                    let update = |tags| pending.is_current().then(|| with_tag(tags));
                    let _ = either(self.tags, group).fetch_update(SeqCst, SeqCst, update);
                }
            },
        )
    }
}

/// Indexing would put the whole probe in memory.
#[inline(always)]
fn either<T>([first, second]: [T; 2], which: usize) -> T {
    if which == 0 { first } else { second }
}

#[cold]
fn is_first_among_several(table: &Table<'_>, hash: u64, position: Position) -> bool {
    matches!(table.probe(hash).lookup(), Lookup::Absent(Some(first)) if first.position == position)
}

/// The overflow slots in a bit mask, lowest first.
#[inline(always)]
fn positions(mut mask: u32) -> impl Iterator<Item = Position> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| Position(LINE + mask.trailing_zeros() as usize));
        mask &= mask.wrapping_sub(1);
        lowest
    })
}

/// A bit mask of the tags in two groups' words that equal `tag`.
#[inline(always)]
pub(super) fn equal_bytes(words: [u64; 2], tag: u8) -> u32 {
    #[cfg(all(target_arch = "x86_64", not(weirgate_loom)))]
    // SAFETY: these touch no memory, and are part of SSE2, which every x86-64 processor has.
    return unsafe {
        use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_movemask_epi8, _mm_set_epi64x, _mm_set1_epi8};
        let tags = _mm_set_epi64x(words[1].cast_signed(), words[0].cast_signed());
        _mm_movemask_epi8(_mm_cmpeq_epi8(tags, _mm_set1_epi8(tag.cast_signed()))).cast_unsigned()
    };
    #[cfg(not(all(target_arch = "x86_64", not(weirgate_loom))))]
    equal_bytes_portably(words, tag)
}

#[cfg(any(test, weirgate_loom, not(target_arch = "x86_64")))]
pub(super) fn equal_bytes_portably(words: [u64; 2], tag: u8) -> u32 {
    (0..2 * GROUP).map(|at| u32::from(words[at / GROUP].to_le_bytes()[at % GROUP] == tag) << at).sum()
}
