//! The protocol that changes a key's state, and gives a new key exactly one slot without a lock.
//!
//! An insert first leaves a slot *pending* under its key, and then looks the key up again. Of two threads
//! that do so for one key, the later lookup sees both slots. It withdraws all but the first, so only one
//! can go live. Any thread with that key may commit the first, so a paused thread holds nobody up.
//!
//! The numbered steps are those of `docs/design.md`.

use crossbeam_utils::Backoff;

use super::{
    probe::{Lookup, Probe},
    slot::SlotSnapshot,
    victim::{Victim, free_slot},
    watermark::Watermark,
};
use crate::sync::seq_cst_for_loom;

/// A change to one key's state. It may be asked to decide several times; the last decision stands.
pub(crate) trait Change {
    /// Decides on `state`, which is zero for a key with no slot, at `not_before` or later.
    fn decide(&mut self, state: u64, not_before: u64) -> Decision;

    /// Makes the next decision at a time that is read after this call, unless the time is fixed.
    fn refresh_time(&mut self);

    /// Orders the states that are in debt at the time of the last decision, lowest debt first.
    fn rank(&self, state: u64) -> u64;

    /// Whether a key whose candidate slots are all in debt evicts the least indebted.
    fn may_evict(&self) -> bool;

    /// Tells that a key in debt was evicted.
    fn evicted(&self);
}

/// One decision of a [`Change`].
#[derive(Clone, Copy)]
pub(crate) struct Decision {
    /// The new state. If it equals the old, nothing is written.
    pub(crate) next: u64,
    /// The time that it was decided for.
    pub(crate) time: u64,
    /// The highest state that is free of debt at that time.
    pub(crate) floor: u64,
}

/// A new key found no room.
pub(crate) struct Full {
    /// The first of its candidate slots' states to refill, or zero if other inserts hold every slot.
    pub(crate) lowest: u64,
}

#[inline(always)]
pub(super) fn run(probe: &Probe<'_>, watermark: &Watermark, change: &mut impl Change) -> Result<(), Full> {
    // The slot that this thread has left pending.
    let mut own = None::<SlotSnapshot<'_>>;
    let backoff = Backoff::new();
    let result = loop {
        // 1. Look the key up. A live key needs one CAS.
        let pending = match probe.lookup() {
            Lookup::Live { slot, state, has_overflowed } => {
                let Decision { next, time, floor } = change.decide(state, 0);
                if next == state {
                    break Ok(());
                }
                // If refilled keys went back into debt in the overflow area, they could fill it while
                // their home lines had room. So such a key is removed, and inserted anew.
                let stored = if has_overflowed && state <= floor { 0 } else { next };
                if stored == 0 {
                    watermark.cover(state, time, floor);
                }
                if !slot.set(stored) {
                    // Threads that keep colliding on one key do better in turns.
                    backoff.spin();
                } else if stored == next {
                    break Ok(());
                }
                continue;
            }
            Lookup::Absent(pending) => pending,
            Lookup::Raced => continue,
        };

        // 2. Decide as for a key with no debt. A denial or a peek needs no slot.
        let mut decision = change.decide(0, watermark.time());
        if decision.next == 0 {
            break Ok(());
        }

        // 3. Leave a slot pending, unless another thread has.
        let pending = match pending {
            Some(pending) => pending,
            None => match leave_pending(probe, watermark, &mut decision, change) {
                Ok(Some(slot)) => *own.insert(slot),
                Ok(None) => continue,
                // Another thread may have given this key the last slot since step 1.
                Err(full) if matches!(probe.lookup(), Lookup::Absent(None)) => break Err(full),
                Err(_) => continue,
            },
        };
        seq_cst_for_loom();

        // 4. Look again. The slot must still be the key's first, and the decision recent enough: since
        //    step 1 the key may have been inserted, have refilled and have lost its slot.
        let is_first = matches!(probe.lookup(), Lookup::Absent(Some(first)) if first.is(&pending));
        let is_recent = watermark.time() <= decision.time;

        // 5. Commit. This fails if another thread has committed or withdrawn the slot.
        if is_first && is_recent && decision.next != 0 && pending.set(decision.next) {
            own.take_if(|own| own.is(&pending));
            break Ok(());
        }
    };
    if let Some(own) = own {
        // This fails, harmlessly, if another thread has committed or withdrawn it.
        own.set(0);
    }
    result
}

/// Chooses a slot and takes it over. `None` if the choice is out of date.
#[inline(always)]
fn leave_pending<'a>(
    probe: &Probe<'a>,
    watermark: &Watermark,
    decision: &mut Decision,
    change: &mut impl Change,
) -> Result<Option<SlotSnapshot<'a>>, Full> {
    let Victim { position, value } = match free_slot(probe, decision.floor) {
        Ok(victim) => {
            watermark.cover(victim.value, decision.time, decision.floor);
            victim
        }
        Err(all_busy) => {
            // This thread may have been paused since it read the time, while a slot refilled.
            change.refresh_time();
            *decision = change.decide(0, decision.time);
            if all_busy.lowest.is_some_and(|lowest| lowest <= decision.floor) {
                return Ok(None);
            }
            let victim = change.may_evict().then(|| all_busy.least_indebted(|state| change.rank(state)));
            victim.flatten().ok_or(Full { lowest: all_busy.lowest.unwrap_or(0) })?
        }
    };
    let is_eviction = value > decision.floor;
    // The least indebted key may be this very key, if another thread has inserted it since step 1.
    let is_usable =
        |slot: &SlotSnapshot<'_>| slot.value() == value && !(is_eviction && slot.belongs_to(probe.fingerprint));
    let taken = probe.slot(position).load().filter(is_usable).and_then(|slot| probe.take_over(position, slot));
    if taken.is_some() && is_eviction {
        change.evicted();
    }
    Ok(taken)
}
