//! Answers while Redis gives none, and the tables on this server that they come from.

use super::part::Part;
use crate::algorithm::KeyLimit;
use crate::policy::OnOutage;
use crate::policy::runtime::entry::Role;
use crate::redis::answer::{Answer, Source};
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::state::KeyState;
use crate::{Claim, Denied, Quota, Reason};

/// Nanoseconds after which a request that was denied for an outage should try again.
const OUTAGE_RETRY: u64 = 1_000_000_000;

pub(super) fn unavailable(limit: &ScriptQuota) -> Denied {
    Denied::because(Reason::Unavailable, limit.capacity, OUTAGE_RETRY)
}

impl<'a> Part<'a> {
    /// The claim on this server's table for outages, if they are met with one.
    pub(super) fn fallback(&self) -> Option<&Claim<'a>> {
        self.local.as_ref().filter(|_| self.on_outage == OnOutage::Local)
    }

    /// Answers a shared part by its outage setting. A local admission is still to be paid.
    pub(super) fn answer_in_outage(&mut self) {
        let Some(limit) = self.shared.map(|key| key.limit) else { return };
        let (cost, idle) = (self.cost, KeyState::default());
        let result = match self.on_outage {
            _ if cost > limit.capacity => Err(idle.denied(&limit, cost, cost, 0)),
            OnOutage::Local => match self.peek_locally() {
                // Too large for this server's share, but not for the limit.
                Some(Err(denied)) if denied.reason() == Reason::NeverFits => Err(unavailable(&limit)),
                result => result.unwrap_or(Err(unavailable(&limit))),
            },
            OnOutage::Deny if cost > 0 => Err(unavailable(&limit)),
            OnOutage::Allow | OnOutage::Deny => Ok(idle.peeked(&limit, 0)),
        };
        self.answer = Some(Answer::new(result, Source::Outage));
    }

    /// Lowers what the key has left here to this server's share of what Redis reports, so that an
    /// outage starts from what this server has seen.
    ///
    /// It never raises it. Replies can be handled out of order, and Redis does not know what an
    /// earlier outage admitted, so a client would be handed the same units twice.
    pub(super) fn follow(&self, state: KeyState) {
        let (Some(key), Some(local)) = (&self.shared, self.fallback()) else { return };
        match self.role {
            Role::Lockout => return follow_lockout(local, &key.limit, state),
            // An outage finds the heavy clients anew, within a half-life.
            Role::Share => return,
            Role::Count | Role::Failures => {}
        }
        let (remaining, overdrawn) = state.balance(&key.limit);
        // A charge is denied when another thread has lowered the key meanwhile.
        for _ in 0..3 {
            let Ok(here) = local.costing(0).peek() else { return };
            let share = |units: u64| {
                let share =
                    (u128::from(units) * u128::from(here.capacity())).div_ceil(key.limit.capacity.max(1).into());
                u64::try_from(share).unwrap_or(u64::MAX)
            };
            let excess = here.remaining().saturating_sub(share(remaining));
            if excess > 0 && local.costing(excess).check().is_err_and(|denied| denied.reason() == Reason::TooFast) {
                continue;
            }
            // A charge always succeeds, so what another thread has added meanwhile goes back.
            if let missing @ 1.. = share(overdrawn).saturating_sub(here.overdrawn())
                && let Ok(after) = local.costing(missing).charge()
            {
                let _ = local.costing(after.overdrawn().saturating_sub(share(overdrawn)).min(missing)).refund(None);
            }
            return;
        }
    }
}

/// Locks the key out here for as long as it still is in Redis. A lockout in force here stays as it is.
fn follow_lockout(local: &Claim<'_>, limit: &ScriptQuota, state: KeyState) {
    if state.used > 0
        && let Some(limit) = KeyLimit::of_usual_bucket(
            &Quota::new(1, state.peeked(limit, 0).reset_after()),
            crate::Algorithm::TokenBucket,
        )
    {
        let _ = local.costing(1).under(limit).check();
    }
}
