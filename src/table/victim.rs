//! Which slot a new key takes over. Nothing here writes, and a poor choice costs room but never exactness.
//!
//! A slot is *free* if it is vacant or its key has refilled, and otherwise *busy*. A key takes a free home
//! slot if there is one, and else a free slot in the less busy of its two groups. Among free slots it
//! takes the lowest value: a vacant slot, or else the key that refilled longest ago.

use std::{array, hint::select_unpredictable};

use super::{
    layout::{GROUP, LINE},
    probe::{Position, Probe},
    slot::{PENDING, Slot, SlotWords},
};

/// A slot, and the value that it was chosen for.
#[derive(Clone, Copy)]
pub(super) struct Victim {
    pub(super) position: Position,
    pub(super) value: u64,
}

/// The values of a key's candidate slots, when all are busy.
pub(super) struct AllBusy {
    home: [u64; LINE],
    groups: [[u64; GROUP]; 2],
    /// The lowest live state, if any slot is live.
    pub(super) lowest: Option<u64>,
}

/// The best of the key's slots whose value is at most `floor`.
#[inline(always)]
pub(super) fn free_slot(probe: &Probe<'_>, floor: u64) -> Result<Victim, AllBusy> {
    let home = values(probe.home);
    let (index, value) = lowest(&home, |value| value);
    if value <= floor {
        return Ok(Victim { position: Position::home(index), value });
    }

    let groups = [values(probe.group(0)), values(probe.group(1))];
    let least = groups.as_flattened().iter().copied().fold(value, u64::min);
    if least > floor {
        return Err(AllBusy { home, groups, lowest: (least < PENDING).then_some(least) });
    }
    let busy = |group: usize| groups[group].iter().filter(|value| **value > floor).count();
    let group = usize::from(busy(1) < busy(0));
    let (index, value) = lowest(&groups[group], |value| value);
    Ok(Victim { position: Position::overflow(group, index), value })
}

impl AllBusy {
    /// The live slot whose state has the lowest `rank`. On a tie a home slot goes first.
    #[inline(always)]
    pub(super) fn least_indebted(&self, rank: impl Fn(u64) -> u64) -> Option<Victim> {
        let order = |value: u64| rank(value & !PENDING) | (value & PENDING);
        let groups: &[u64; 2 * GROUP] = self.groups.as_flattened().try_into().ok()?;
        let ((at_home, home_order), (at, overflow_order)) = (lowest(&self.home, order), lowest(groups, order));
        let victim = if home_order <= overflow_order {
            Victim { position: Position::home(at_home), value: self.home[at_home] }
        } else {
            Victim { position: Position::overflow(at / GROUP, at % GROUP), value: groups[at] }
        };
        (victim.value < PENDING).then_some(victim)
    }
}

#[inline(always)]
fn values<const N: usize>(slots: &[SlotWords; N]) -> [u64; N] {
    array::from_fn(|index| Slot(&slots[index]).load_unchecked())
}

/// The index of the first value with the lowest `order`, and that order. Which one it is is a coin
/// toss, so this selects without branching.
#[inline(always)]
fn lowest<const N: usize>(values: &[u64; N], order: impl Fn(u64) -> u64) -> (usize, u64) {
    let (mut best, mut least) = (0, order(values[0]));
    for (index, value) in values.iter().enumerate().skip(1) {
        let next = order(*value);
        best = select_unpredictable(next < least, index, best);
        least = select_unpredictable(next < least, next, least);
    }
    (best, least)
}
