//! Which slot a new key takes over. A poor choice costs room but never exactness.
//!
//! A slot is *free* if it is vacant or its key has refilled, and otherwise *busy*. A key takes a free home
//! slot if there is one, and else a free slot in the less busy of its two groups. Among free slots it
//! takes the lowest value: a vacant slot, or else the key that refilled longest ago.

use std::{array, hint::select_unpredictable};

use super::{
    layout::{GROUP, LINE},
    probe::{Position, Probe, Victim},
    slot::{PENDING, Slot, SlotWords},
};

const CANDIDATES: usize = LINE + 2 * GROUP;

/// What the overflow area has for a key whose home slots are busy.
pub(crate) enum Room {
    Free(Victim),
    /// Every candidate slot was busy when it was read, and this one had the lowest value.
    Full(Victim),
}

impl Probe<'_, '_> {
    /// The home slot with the lowest value.
    #[inline(always)]
    pub(crate) fn lowest_at_home(&self) -> Victim {
        lowest::<LINE>(values(self.home), Position(0))
    }

    /// `home` is the [lowest home slot](Self::lowest_at_home), which is busy.
    #[inline(always)]
    pub(crate) fn room_in_overflow(&self, home: Victim, floor: u64) -> Room {
        let first = lowest::<GROUP>(values(self.group(0)), Position::overflow(0, 0));
        let second = lowest::<GROUP>(values(self.group(1)), Position::overflow(1, 0));
        if first.is_free(floor) && second.is_free(floor) {
            let second_is_less_busy = busy(self.group(1), floor) < busy(self.group(0), floor);
            return Room::Free(select_unpredictable(second_is_less_busy, second, first));
        }
        let best = lower(lower(home, first), second);
        if best.is_free(floor) { Room::Free(best) } else { Room::Full(best) }
    }

    /// Replaces the candidates' states by ones that mean the same. Returns whether any has changed.
    pub(crate) fn restate(&self, same: impl Fn(u64) -> u64) -> bool {
        (0..CANDIDATES).map(Position).any(|position| {
            let value = self.slot(position).load_racy();
            let next = if value < PENDING { same(value) } else { value };
            next != value && self.confirm(Victim { position, value }).is_some_and(|slot| slot.set(next))
        })
    }

    /// The candidate slot whose state has the lowest `rank`. Slots that are not live come last.
    #[inline(always)]
    pub(crate) fn lowest_ranked(&self, rank: impl Fn(u64) -> u64) -> Victim {
        let values: [u64; CANDIDATES] = array::from_fn(|at| self.slot(Position(at)).load_racy());
        let rank = |at: usize| if values[at] < PENDING { rank(values[at]) } else { values[at] };
        let position = lowest::<CANDIDATES>(rank, Position(0)).position;
        // The value is the one that was ranked. Should the slot have changed since, the insert fails.
        Victim { position, value: values[position.0] }
    }
}

#[inline]
fn busy(group: &[SlotWords; GROUP], floor: u64) -> usize {
    group.iter().filter(|slot| Slot(slot).load_racy() > floor).count()
}

#[inline(always)]
fn values(slots: &[SlotWords]) -> impl Fn(usize) -> u64 {
    |at| Slot(&slots[at]).load_racy()
}

/// The lowest of the `N` slots from `start` on, or the first of several.
#[inline(always)]
fn lowest<const N: usize>(values: impl Fn(usize) -> u64, start: Position) -> Victim {
    let victim = |at: usize| Victim { position: Position(start.0 + at), value: values(at) };
    let mut best = victim(0);
    for at in 1..N {
        best = lower(best, victim(at));
    }
    best
}

/// Which of the two is lower is a coin toss, so this selects without branching.
#[inline(always)]
fn lower(earlier: Victim, later: Victim) -> Victim {
    let is_lower = later.value < earlier.value;
    Victim {
        position: select_unpredictable(is_lower, later.position, earlier.position),
        value: select_unpredictable(is_lower, later.value, earlier.value),
    }
}
