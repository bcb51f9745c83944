//! Which slot a new key gets. Nothing here writes, and a poor choice costs room but never exactness.
//!
//! A slot is *used* if it is not vacant, and *busy* if it is in debt or set aside. Two rules keep
//! any window from filling while the table holds no more keys in debt than it was built for:
//!
//! - A key stays at home while that group is roomy, and otherwise goes to the less busy of its two.
//! - A newcomer vacates the refilled slots that keep its group above roomy. Refilled keys go back
//!   into debt where they lie, without any placement, so too many must never lie together.

use std::hint::select_unpredictable;

use super::{
    LINE, Window,
    slot::{PENDING, Seen, Slot},
    slot_of,
};

const GROUP: usize = 2 * LINE;
const WINDOW: usize = 2 * GROUP;

/// A group with fewer slots taken than this is roomy. At 6 of 8, more keys would be in their own
/// line, but a window would fill about 100,000 times as often.
const ROOMY: usize = LINE + LINE / 4;

/// A glance at each slot of a window. The second group is read only if the choice needs it.
///
/// Which slot is lowest is a coin toss, so the searches here select without branching.
pub(super) struct Survey<'w, 'a> {
    window: &'w Window<'a>,
    /// Borrowed, so that the rest can stay in registers.
    values: &'w mut [u64; WINDOW],
    floor: u64,
}

/// A slot and the state that a survey found in it.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    slot: &'a Slot,
    pub(super) state: u64,
}

pub(super) enum Place<'a> {
    /// A slot that is not busy.
    Free(Candidate<'a>, Surplus),
    /// Every slot of the window is busy. This is the lowest live state, if there is one.
    Crowded(Option<u64>),
}

/// How many more refilled slots are to be vacated in the group that begins at `start`.
pub(super) struct Surplus {
    start: usize,
    count: usize,
}

/// How many slots of the group that begins at `start` are used and busy, and its lowest value.
#[derive(Clone, Copy)]
struct Load {
    start: usize,
    used: usize,
    busy: usize,
    least: u64,
}

impl<'w, 'a> Survey<'w, 'a> {
    #[inline(always)]
    pub(super) fn new(window: &'w Window<'a>, values: &'w mut [u64; WINDOW], floor: u64) -> Self {
        Self { window, values, floor }
    }

    #[inline(always)]
    pub(super) fn choose(&mut self) -> Place<'a> {
        let home = self.read_group(0);
        if home.used < ROOMY {
            return self.take_best(home);
        }
        let second = self.read_group(GROUP);
        let least = home.least.min(second.least);
        if least > self.floor {
            return Place::Crowded((least < PENDING).then_some(least));
        }
        let moves = (second.used < ROOMY) | ((home.busy >= ROOMY) & (second.busy < home.busy));
        self.take_best(select_unpredictable(moves, second, home))
    }

    #[inline(always)]
    fn read_group(&mut self, start: usize) -> Load {
        let mut least = u64::MAX;
        for at in start..start + GROUP {
            self.values[at] = slot_of(self.window, at).glance();
            least = least.min(self.values[at]);
        }
        // Every group of an overfull table is like this, so a flood is spared the counting.
        if least > self.floor {
            return Load { start, used: GROUP, busy: GROUP, least };
        }
        let above = |bound| self.values[start..start + GROUP].iter().filter(|value| **value > bound).count();
        Load { start, used: above(0), busy: above(self.floor), least }
    }

    /// The lowest state of the group's first line if that is not busy, else the lowest of its second.
    #[inline(always)]
    fn take_best(&mut self, Load { start, used, busy, .. }: Load) -> Place<'a> {
        let (mut at, value) = self.lowest::<LINE>(start, |value| value);
        if value > self.floor {
            at = self.lowest::<LINE>(start + LINE, |value| value).0;
        }
        let best = self.take(at);
        let used = used + usize::from(best.state == 0);
        Place::Free(best, Surplus { start, count: used.saturating_sub(ROOMY.max(busy + 1)) })
    }

    /// The slot that has been refilled for longest, while the group has a surplus.
    #[inline(always)]
    pub(super) fn take_surplus(&mut self, surplus: &mut Surplus) -> Option<Candidate<'a>> {
        surplus.count = surplus.count.checked_sub(1)?;
        // Wrapping makes a vacant slot the highest.
        Some(self.take(self.lowest::<GROUP>(surplus.start, |value| value.wrapping_sub(1)).0))
    }

    /// The live slot of a crowded window whose state has the lowest `rank`.
    #[inline(always)]
    pub(super) fn lowest_live(&self, rank: impl Fn(u64) -> u64) -> Option<Candidate<'a>> {
        let (at, lowest) = self.lowest::<WINDOW>(0, |value| rank(value & !PENDING) | (value & PENDING));
        (lowest < PENDING).then(|| self.candidate(at))
    }

    /// The first of `N` slots from `start` whose value has the lowest `order`, and that order.
    #[inline(always)]
    fn lowest<const N: usize>(&self, start: usize, order: impl Fn(u64) -> u64) -> (usize, u64) {
        let (mut best, mut least) = (0, order(self.values[start % WINDOW]));
        for offset in 1..N {
            let next = order(self.values[(start + offset) % WINDOW]);
            best = select_unpredictable(next < least, offset, best);
            least = select_unpredictable(next < least, next, least);
        }
        (start + best, least)
    }

    /// Hands a slot out, and keeps it from being chosen again.
    #[inline(always)]
    fn take(&mut self, at: usize) -> Candidate<'a> {
        let candidate = self.candidate(at);
        self.values[at % WINDOW] = PENDING;
        candidate
    }

    #[inline(always)]
    fn candidate(&self, at: usize) -> Candidate<'a> {
        Candidate { slot: slot_of(self.window, at), state: self.values[at % WINDOW] }
    }
}

impl<'a> Candidate<'a> {
    /// The slot, ready to be changed, if it still has the state that it was chosen for.
    #[inline(always)]
    pub(super) fn confirm(&self) -> Option<Seen<'a>> {
        self.slot.read().filter(|seen| seen.value() == self.state)
    }
}
