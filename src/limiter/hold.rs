//! One limiter's part of a reservation.

use std::{sync::Arc, time::Duration};

use crate::{
    algorithm::{KeyLimit, Receipt},
    engine::Engine,
    operation::{Verb, When},
};

/// How often a waiter looks at a manual clock, which can move at any moment.
const MANUAL_POLL: Duration = Duration::from_millis(1);

/// Units that one limiter has charged to one key, for the time in the receipt.
pub(super) struct Hold {
    pub(super) engine: Arc<Engine>,
    pub(super) hash: u64,
    pub(super) limit: KeyLimit,
    pub(super) receipt: Receipt,
}

/// How long to sleep before looking again, or `None` once the time of every hold has come.
pub(super) fn next_sleep(holds: &[Hold]) -> Option<Duration> {
    let sleep = |Hold { engine, receipt, .. }: &Hold| {
        let clock = &engine.timeline.clock;
        let until_turn = if receipt.reserved { receipt.time.saturating_sub(engine.timeline.now()) } else { 0 };
        let left = Duration::from_nanos(until_turn.saturating_add(clock.paused_for()));
        if clock.is_manual() { left.min(MANUAL_POLL) } else { left }
    };
    holds.iter().map(sleep).max().filter(|sleep| !sleep.is_zero())
}

/// Gives the units back to their limiters, as far as that is safe. A hold keeps its cost only if
/// nothing came back, as when a later turn has been promised.
pub(super) fn give_back(holds: &mut [Hold]) {
    for hold in holds.iter_mut().filter(|hold| hold.receipt.cost > 0) {
        let (_, undone) = hold.engine.apply(hold.hash, Verb::Undo(hold.receipt), When::Now, hold.limit);
        // A key with no state has nothing left to give back, and a sliding log always can.
        if undone.after != undone.before || undone.before == 0 {
            hold.receipt.cost = 0;
        }
    }
}
