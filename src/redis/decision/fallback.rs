//! Keeping this server's tables for outages in step with Redis.

use crate::Claim;
use crate::limiter::claim::check_distinct;

/// Lowers what a key has left here to this server's share of the `remaining` that Redis reports, so
/// that an outage starts from what this server has seen.
///
/// It never raises it. Replies can be handled out of order, and Redis does not know what an earlier
/// outage admitted, so a client would be handed the same units twice.
pub(super) fn follow(local: &Claim<'_>, remaining: u64, capacity: u64) {
    // A charge fails when another thread has lowered the key meanwhile.
    for _ in 0..3 {
        let Ok(here) = local.costing(0).peek() else { return };
        let share = (u128::from(remaining) * u128::from(here.capacity())).div_ceil(capacity.max(1).into()) as u64;
        let excess = here.remaining().saturating_sub(share);
        if excess == 0 {
            return;
        }
        match check_distinct(&mut [local.costing(excess)]) {
            Err(refusal) if refusal.denied().reason() == crate::Reason::TooFast => {}
            _ => return,
        }
    }
}
