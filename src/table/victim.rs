//! Which slot a new key takes over. Nothing here writes, and a poor choice costs room but never exactness.
//!
//! A slot is *free* if it is vacant or its key has refilled, and otherwise *busy*. A key takes a free home
//! slot if there is one, and else a free slot in the less busy of its two groups. Among free slots it
//! takes the lowest value: a vacant slot, or else the key that refilled longest ago.

use std::hint::select_unpredictable;

use super::{
    probe::{Position, Probe, Victim},
    slot::{PENDING, Slot, SlotWords},
};

/// The home slot with the lowest value.
#[inline(always)]
pub(super) fn lowest_at_home(probe: &Probe<'_, '_>) -> Victim {
    lowest(probe.home, Position(0), |value| value)
}

/// The best free slot. If all are busy, the error is the one with the lowest value.
#[inline(always)]
pub(super) fn free_slot(probe: &Probe<'_, '_>, floor: u64) -> Result<Victim, Victim> {
    let home = lowest_at_home(probe);
    if home.value <= floor {
        return Ok(home);
    }
    let ((first, first_busy), (second, second_busy)) = (survey(probe, 0, floor), survey(probe, 1, floor));
    let best = select_unpredictable(second_busy < first_busy, second, first);
    if best.value <= floor { Ok(best) } else { Err(lower(lower(home, first), second)) }
}

/// A group's slot with the lowest value, and how many of its slots are busy.
#[inline(always)]
fn survey(probe: &Probe<'_, '_>, group: usize, floor: u64) -> (Victim, usize) {
    let mut busy = 0;
    let count = |value| {
        busy += usize::from(value > floor);
        value
    };
    (lowest(probe.group(group), Position::overflow(group, 0), count), busy)
}

/// The slot whose state has the lowest `rank`. Slots that are not live come last. `None` if that slot
/// has changed its rank meanwhile, since it may now hold a key that is deep in debt.
#[inline(always)]
pub(super) fn lowest_ranked(probe: &Probe<'_, '_>, rank: impl Fn(u64) -> u64) -> Option<Victim> {
    let order = |value: u64| if value < PENDING { rank(value) } else { value };
    let in_group = |group| lowest(probe.group(group), Position::overflow(group, 0), order);
    let Victim { position, value: least } =
        lower(lower(lowest(probe.home, Position(0), order), in_group(0)), in_group(1));
    let value = probe.slot(position).load_racy();
    (order(value) == least).then_some(Victim { position, value })
}

/// The first of `slots`, which begin at `start`, whose value has the lowest `order`, with that order as its value.
#[inline(always)]
fn lowest<const N: usize>(slots: &[SlotWords; N], start: Position, mut order: impl FnMut(u64) -> u64) -> Victim {
    let mut victim =
        |at: usize| Victim { position: Position(start.0 + at), value: order(Slot(&slots[at]).load_racy()) };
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
