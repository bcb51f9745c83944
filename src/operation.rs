//! What can be asked about one key, and what that does to its state.

use crate::{
    Allowed, Denied,
    algorithm::{Carry, Meter, Receipt},
};

/// The answer to a request.
pub(crate) type Answer = Result<Allowed, Denied>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    /// Decides a cost without charging it.
    Peek(u64),
    /// Charges a cost if it fits.
    Take(u64),
    /// Charges a cost if it can go ahead, with no delay, `lead` nanoseconds from now.
    Reserve {
        cost: u64,
        lead: u64,
    },
    /// Charges a cost above a bucket's capacity, if the bucket earns it within `patience` nanoseconds.
    Overdraw {
        cost: u64,
        patience: u64,
    },
    /// Charges a cost whether or not it fits.
    Charge(u64),
    Refund(u64),
    /// Pays a cost back as far as the charge that left the state `mark` still counts.
    Settle {
        cost: u64,
        mark: u64,
    },
    Reset,
    Undo(Receipt),
    #[cfg_attr(not(feature = "policy"), allow(dead_code))]
    Carry(Carry),
}

/// The time that a verb is applied at, on the limiter's timeline.
#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    /// An earlier reading of the clock. It may admit, but the clock is read again before a denial:
    /// a thread that was paused would otherwise deny what has been earned since.
    Since(u64),
    /// Exactly this time.
    At(u64),
    /// The clock is read after the state, in the cheapest way. That reading can be slightly early,
    /// so a denial that was close is decided again.
    Recent,
    /// The clock is read after the state, exactly.
    Now,
}

/// Applies `verb` to `state`. The receipt's `after` is the next state.
#[inline(always)]
pub(crate) fn step<M: Meter>(meter: &M, verb: Verb, state: u64, now: u64) -> (Answer, Receipt) {
    let unchanged = Receipt { time: now, before: state, after: state, ..Receipt::default() };
    let (cost, time) = match verb {
        Verb::Peek(cost @ 1..) | Verb::Take(cost @ 1..) => (cost, now),
        Verb::Reserve { cost: cost @ 1.., lead } => (cost, now.saturating_add(lead)),
        Verb::Overdraw { cost, patience } => return overdraw(*meter, cost, patience, unchanged),
        Verb::Carry(carry) => {
            let (after, standing) = carry.step(*meter, state, now);
            return (Ok(Allowed { standing }), Receipt { after, ..unchanged });
        }
        _ => {
            let after = match verb {
                Verb::Charge(cost @ 1..) => meter.charge(state, now, cost),
                Verb::Refund(cost) => meter.refund(state, now, cost),
                Verb::Settle { cost, mark } => meter.settle(state, now, cost, mark),
                Verb::Reset => 0,
                Verb::Undo(receipt) => meter.undo(state, now, &receipt),
                _ => state,
            };
            return (Ok(Allowed { standing: meter.standing(0, after, now) }), Receipt { after, ..unchanged });
        }
    };
    let meter = meter.ready_for(time);
    let standing = meter.standing(state, state, time);
    let is_late = matches!(verb, Verb::Reserve { .. }) && standing.delay() > 0;
    match meter.take(state, time, cost) {
        Some(_) if matches!(verb, Verb::Peek(_)) => (Ok(Allowed { standing }), unchanged),
        Some(after) if !is_late => {
            let receipt = Receipt { cost, time, floor: meter.floor(time), reserved: time > now, before: state, after };
            (Ok(Allowed { standing: meter.standing(state, after, time) }), receipt)
        }
        _ => (Err(Denied::new(standing, cost)), unchanged),
    }
}

#[cold]
fn overdraw<M: Meter>(meter: M, cost: u64, patience: u64, unchanged: Receipt) -> (Answer, Receipt) {
    let Receipt { time: now, before: state, .. } = unchanged;
    let standing = meter.standing(state, state, now);
    match standing.time_to_earn(cost) {
        Some(wait) if wait <= patience.min(meter.end().saturating_sub(now)) => {
            let after = meter.charge(state, now, cost);
            let receipt = Receipt { cost, time: now + wait, reserved: true, after, ..unchanged };
            (Ok(Allowed::from_figures(meter.standing(state, after, now).figures(wait))), receipt)
        }
        _ => (Err(Denied::new(standing, cost).as_overdraft(cost)), unchanged),
    }
}
