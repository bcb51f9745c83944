//! Which slot a new key gets. Nothing here writes, and a poor choice costs room but never exactness.
//!
//! A slot is *used* if it is not vacant, and *busy* if it is in debt or set aside. Two rules keep
//! any window from filling while the table holds no more keys in debt than it was built for:
//!
//! - A key stays at home while that group is roomy, and otherwise goes to the less busy of its two.
//! - A newcomer vacates the refilled slots that keep its group above roomy. Refilled keys go back
//!   into debt where they lie, without any placement, so too many must never lie together.

use super::{
    LINE, Line, Window,
    slot::{Content, Seen, Slot},
};

const GROUP: usize = 2 * LINE;

/// A group with fewer slots taken than this is roomy. At 6 of 8, more keys would be in their own
/// line, but a window would fill about 100,000 times as often.
const ROOMY: usize = LINE + LINE / 4;

/// Stands for the state of a slot that is set aside or changing hands, and so cannot be taken.
const HELD: u64 = u64::MAX;

/// One group's states, read one after the other.
pub(super) struct Survey<'a> {
    lines: [&'a Line; 2],
    states: [u64; GROUP],
    floor: u64,
    used: usize,
    busy: usize,
}

/// A slot and the state that a survey found in it.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    slot: &'a Slot,
    pub(super) state: u64,
}

pub(super) enum Place<'a> {
    /// The group to use, which has a slot that is not busy.
    Free(Survey<'a>),
    /// Every slot of the window is busy.
    Crowded([Survey<'a>; 2]),
}

#[inline(always)]
pub(super) fn choose<'a>(window: &Window<'a>, floor: u64) -> Place<'a> {
    let home = Survey::of([window[0], window[1]], floor);
    if home.used < ROOMY {
        return Place::Free(home);
    }
    let second = Survey::of([window[2], window[3]], floor);
    if second.used < ROOMY || (home.busy >= ROOMY && second.busy < home.busy) {
        Place::Free(second)
    } else if home.busy < GROUP {
        Place::Free(home)
    } else {
        Place::Crowded([home, second])
    }
}

#[inline(always)]
fn state_of(seen: Option<Seen<'_>>) -> u64 {
    match seen.map(|seen| seen.content()) {
        Some(Content::Vacant) => 0,
        Some(Content::Live(state)) => state,
        Some(Content::Pending | Content::Claimed) | None => HELD,
    }
}

impl<'a> Survey<'a> {
    #[inline(always)]
    fn of(lines: [&'a Line; 2], floor: u64) -> Self {
        let states: [u64; GROUP] = std::array::from_fn(|at| state_of(lines[at / LINE][at % LINE].read()));
        let above = |level: u64| states.iter().filter(|state| **state > level).count();
        Self { lines, states, floor, used: above(0), busy: above(floor) }
    }

    /// The lowest state of the first line if that is not busy, else the lowest of the second.
    #[inline(always)]
    pub(super) fn take_best(&mut self) -> Candidate<'a> {
        let lowest = |line: usize| (line..line + LINE).min_by_key(|at| self.states[*at]).unwrap_or(line);
        let first = lowest(0);
        let at = if self.states[first] <= self.floor { first } else { lowest(LINE) };
        self.used += usize::from(self.states[at] == 0);
        self.take(at)
    }

    /// The slot that has been refilled for longest, while more than a roomy group's share are used.
    #[inline(always)]
    pub(super) fn take_surplus(&mut self) -> Option<Candidate<'a>> {
        if self.used <= ROOMY {
            return None;
        }
        // Wrapping makes a vacant slot the highest.
        let at = (0..GROUP).min_by_key(|at| self.states[*at].wrapping_sub(1))?;
        (1..=self.floor).contains(&self.states[at]).then(|| {
            self.used -= 1;
            self.take(at)
        })
    }

    pub(super) fn live(&self) -> impl Iterator<Item = Candidate<'a>> {
        (0..GROUP).map(|at| self.candidate(at)).filter(|candidate| candidate.state != HELD)
    }

    #[inline(always)]
    fn take(&mut self, at: usize) -> Candidate<'a> {
        let candidate = self.candidate(at);
        self.states[at] = HELD;
        candidate
    }

    #[inline(always)]
    fn candidate(&self, at: usize) -> Candidate<'a> {
        Candidate { slot: &self.lines[at / LINE][at % LINE], state: self.states[at] }
    }
}

impl<'a> Candidate<'a> {
    /// The slot, ready to be changed, if it still has the state that it was chosen for.
    #[inline(always)]
    pub(super) fn confirm(&self) -> Option<Seen<'a>> {
        self.slot.read().filter(|seen| state_of(Some(*seen)) == self.state)
    }
}
