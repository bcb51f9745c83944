//! Gives a new key exactly one slot, without a lock.
//!
//! An insert first leaves a slot *pending* under its key, and then looks the key up again. Of two threads
//! that do so for one key, the later lookup sees both slots. It withdraws all but the first, so only one
//! can go live. Any thread with that key may commit the first, so a paused thread holds nobody up.
//!
//! The numbered steps are those of `docs/design.md`. The engine has done steps 1 and 2.

use super::{
    probe::{Probe, Victim},
    slot::{PENDING, SlotSnapshot},
};
use crate::sync::seq_cst_for_loom;

/// A key's next state, and when that was decided.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) next: u64,
    pub(crate) time: u64,
    /// The highest state that is free of debt at that time.
    pub(crate) floor: u64,
}

/// What one attempt to insert did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Insertion {
    /// The key is live with its next state. Otherwise another thread got in the way.
    pub(crate) committed: bool,
    /// A key in debt lost its slot.
    pub(crate) evicted: bool,
}

impl<'a> Probe<'_, 'a> {
    /// Tries to give the key, which was absent, the slot `victim`.
    #[inline(always)]
    pub(crate) fn insert(&self, victim: Victim, change: Change) -> Insertion {
        // 3. Leave a slot pending, unless another thread has.
        let Some(pending) = self.leave_pending(victim, change) else {
            return Insertion { committed: false, evicted: false };
        };
        seq_cst_for_loom();

        // 4. Look again. The slot must be the key's first, its part still open, and the decision recent enough:
        //    since step 1 the key may have been inserted, have refilled and have lost its slot.
        let may_commit =
            self.is_first(victim.position) && self.table.is_open() && self.table.watermark.time() <= change.time;

        // 5. Commit. This fails if another thread has committed or withdrawn the slot.
        let committed = may_commit && pending.set(change.next);
        if !may_commit && victim.value != PENDING {
            pending.set(0);
        }
        Insertion { committed, evicted: victim.value > change.floor && victim.value < PENDING }
    }

    /// `None` if the slot has changed since it was chosen.
    #[inline(always)]
    fn leave_pending(&self, victim: Victim, change: Change) -> Option<SlotSnapshot<'a>> {
        let (slot, value) = (self.confirm(victim)?, victim.value);
        if value <= change.floor {
            self.table.watermark.cover(value, change.time, change.floor);
        } else if value == PENDING {
            return slot.belongs_to(self.fingerprint).then_some(slot);
        } else if value > PENDING || slot.belongs_to(self.fingerprint) {
            // Another insert has the slot, or has given it to this very key since step 1.
            return None;
        }
        self.take_over(victim.position, slot)
    }
}
