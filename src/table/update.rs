//! The protocol that changes a key's state, and gives a new key exactly one slot without a lock.
//!
//! A newcomer first leaves a slot *pending* under its key, then fences and scans again. Of two
//! threads that do so for one key, the fences make at least one see both slots. It withdraws all
//! but the first, so only one can go live. Any thread with that key may commit the first, so a
//! paused thread holds nobody up.

use crossbeam_utils::Backoff;

use super::{
    Table, Window,
    placement::{Place, Survey},
    slot::{Content, Fingerprint, Seen},
    slot_of,
};
use crate::sync::{AtomicU64, Ordering, fence};

/// A change to one key's state. It may be asked to decide several times; the last decision stands.
pub(crate) trait Change {
    /// Decides on `state`, which is zero for a key with no slot, at `not_before` or later.
    fn decide(&mut self, state: u64, not_before: u64) -> Step;

    /// Makes the next decision at a time that is read after this call, unless the time is fixed.
    fn catch_up(&mut self);

    /// Orders the states that are in debt at the time of the last decision, lowest debt first.
    fn rank(&self, state: u64) -> u64;

    /// Whether a window that is all in debt gives up its lowest state.
    fn may_evict(&self) -> bool;

    /// Tells that a state in debt was given up.
    fn evicted(&self);
}

/// One decision of a [`Change`].
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// The new state. If it equals the old, nothing is written.
    pub(crate) next: u64,
    /// The time of the decision.
    pub(crate) time: u64,
    /// The highest state that is free of debt at that time.
    pub(crate) floor: u64,
}

/// A new key found no room.
pub(crate) struct Full {
    /// The state in its window that frees first, or zero if other newcomers hold every slot.
    pub(crate) lowest: u64,
}

/// A time by which every state that lost its slot had refilled.
///
/// A key with no slot is decided no earlier, so a clock that goes back, or a thread that read it
/// long ago, cannot hand a key again what it has spent. It moves only when a state above its floor
/// is dropped, which is about once in each turnover of the table.
#[derive(Debug, Default)]
pub(super) struct Watermark {
    time: AtomicU64,
    floor: AtomicU64,
}

impl Watermark {
    /// Called before the CAS that drops `state`, which publishes the time to whoever sees it gone.
    #[inline(always)]
    fn cover(&self, state: u64, step: &Step) {
        // Acquire pairs with the Release below: whoever raised the floor had raised the time.
        if state > self.floor.load(Ordering::Acquire) {
            self.time.fetch_max(step.time, Ordering::Relaxed);
            self.floor.fetch_max(step.floor, Ordering::Release);
        }
    }

    /// Relaxed is enough: the scan that found no slot has acquired it.
    #[inline(always)]
    fn time(&self) -> u64 {
        self.time.load(Ordering::Relaxed)
    }
}

enum Scan<'a> {
    Live(Seen<'a>, u64),
    /// No live slot. This is the first pending one, if any, and the others have been withdrawn.
    Absent(Option<Seen<'a>>),
    /// A slot of this key changed under the scan.
    Raced,
}

#[inline(always)]
fn scan<'a>(window: &Window<'a>, fingerprint: Fingerprint) -> Scan<'a> {
    let mut hints = 0;
    for line in window.iter().rev() {
        hints = fingerprint.hints(*line, hints);
    }
    let mut first = None;
    while hints != 0 {
        let slot = slot_of(window, hints.trailing_zeros() as usize);
        hints &= hints - 1;
        let Some(seen) = slot.read().filter(|seen| seen.belongs_to(fingerprint)) else { return Scan::Raced };
        match seen.content() {
            Content::Live(state) => return Scan::Live(seen, state),
            Content::Pending if first.is_none() => first = Some(seen),
            Content::Pending if !seen.set(0) => return Scan::Raced,
            Content::Pending | Content::Vacant | Content::Claimed => {}
        }
    }
    Scan::Absent(first)
}

impl Table {
    /// As [`find`](Self::find), but in the key's whole window.
    #[cold]
    pub(crate) fn search(&self, hash: u64) -> Option<(Seen<'_>, u64)> {
        let Scan::Live(seen, state) = scan(&self.window(hash), Fingerprint::of(hash)) else { return None };
        Some((seen, state))
    }

    /// Applies `change` to the key's state as one atomic step.
    #[inline(always)]
    pub(crate) fn update(&self, hash: u64, change: &mut impl Change) -> Result<(), Full> {
        let (window, fingerprint) = (self.window(hash), Fingerprint::of(hash));
        // The pending slot that this thread made, and the one that it had seen before its last fence.
        let (mut claimed, mut fenced) = (None::<Seen<'_>>, None::<Seen<'_>>);
        let backoff = Backoff::new();
        let result = loop {
            let pending = match scan(&window, fingerprint) {
                Scan::Raced => continue,
                Scan::Live(seen, state) => {
                    let step = change.decide(state, 0);
                    if step.next == 0 {
                        self.watermark.cover(state, &step);
                    }
                    if step.next == state || seen.set(step.next) {
                        break Ok(());
                    }
                    // Threads that keep colliding on one key do better in turns.
                    backoff.spin();
                    continue;
                }
                Scan::Absent(pending) => pending,
            };
            let step = change.decide(0, self.watermark.time());
            if step.next == 0 {
                break Ok(());
            }
            if let Some(pending) = pending {
                if fenced.is_some_and(|fenced| fenced.is(&pending)) {
                    if pending.set(step.next) {
                        claimed.take_if(|claimed| claimed.is(&pending));
                        break Ok(());
                    }
                    continue;
                }
                fenced = Some(pending);
            } else {
                match self.claim(&window, fingerprint, &step, change) {
                    Ok(Some(seen)) => (claimed, fenced) = (Some(seen), Some(seen)),
                    Ok(None) => continue,
                    // Another thread may have given this key the last slot since the scan.
                    Err(full) if matches!(scan(&window, fingerprint), Scan::Absent(None)) => break Err(full),
                    Err(_) => continue,
                }
            }
            // Pairs with this same fence in every other thread that is adding this key.
            fence(Ordering::SeqCst);
        };
        if let Some(claimed) = claimed {
            // This fails, harmlessly, if another thread has committed or withdrawn it.
            claimed.set(0);
        }
        result
    }

    /// Leaves a slot of `window` pending. `None` if the choice of slot is out of date.
    #[inline(always)]
    fn claim<'a>(
        &self,
        window: &Window<'a>,
        fingerprint: Fingerprint,
        step: &Step,
        change: &mut impl Change,
    ) -> Result<Option<Seen<'a>>, Full> {
        let mut values = Default::default();
        let mut survey = Survey::new(window, &mut values, step.floor);
        let victim = match survey.choose() {
            Place::Free(victim, mut surplus) => {
                while let Some(refilled) = survey.take_surplus(&mut surplus) {
                    self.watermark.cover(refilled.state, step);
                    refilled.confirm().map(|seen| seen.set(0));
                }
                self.watermark.cover(victim.state, step);
                victim
            }
            Place::Crowded(lowest) => {
                // This thread may have been paused since it read the time, while a slot refilled.
                change.catch_up();
                if lowest.is_some_and(|lowest| lowest <= change.decide(0, step.time).floor) {
                    return Ok(None);
                }
                let victim = change.may_evict().then(|| survey.lowest_live(|state| change.rank(state))).flatten();
                victim.ok_or(Full { lowest: lowest.unwrap_or(0) })?
            }
        };
        // The victim may be this very key, if another thread has added it since the scan.
        let victim_slot = victim.confirm().filter(|seen| victim.state == 0 || !seen.belongs_to(fingerprint));
        let claimed = victim_slot.and_then(|seen| seen.claim(fingerprint));
        if claimed.is_some() && victim.state > step.floor {
            change.evicted();
        }
        Ok(claimed)
    }
}

#[cfg(all(test, not(weirgate_loom)))]
mod tests {
    use super::*;
    use crate::{limiter::pause_tests::before_each_access, sync::pausable::BEFORE_ACCESS};

    #[test]
    fn a_key_is_not_absent_if_its_later_slot_goes_live_during_the_scan() {
        let fingerprint = Fingerprint::of(1);
        let mut commits = 0;
        for step in 0..40 {
            let window = Box::leak(Box::new(Table::new(1).unwrap())).window(1);
            let [_, later] = [0, 9].map(|at| slot_of(&window, at).read().unwrap().claim(fingerprint).unwrap());
            before_each_access(move |access| {
                if access == step {
                    std::thread::spawn(move || later.set(5)).join().unwrap();
                }
            });
            let is_absent = matches!(scan(&window, fingerprint), Scan::Absent(_));
            BEFORE_ACCESS.set(None);
            let is_live = slot_of(&window, 9).read().unwrap().state().is_some();
            assert_ne!(is_absent, is_live, "committed at step {step}");
            commits += usize::from(is_live);
        }
        assert!((1..40).contains(&commits), "the steps must reach past the scan's end");
    }
}
