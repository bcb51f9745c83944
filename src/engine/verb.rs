//! What can be asked about one key, and how that becomes a change of its word in the table.

use super::{EVICTIONS, Engine, WhenFull};
use crate::{
    Allowed, Denied,
    algorithm::{Meter, Receipt},
    table::{Change, Step},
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
    /// Charges a cost whether or not it fits.
    Charge(u64),
    Refund(u64),
    Reset,
    Undo(Receipt),
}

/// The time that a verb is applied at, on the limiter's timeline.
#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    /// A recent reading of the clock. It may admit, but the clock is read again before a denial:
    /// a thread that was paused would otherwise deny what has been earned since.
    Since(u64),
    /// Exactly this time.
    At(u64),
    /// The clock is read after the state.
    Now,
}

/// Applies `verb` to `state`. The receipt's `after` is the next state.
#[inline(always)]
pub(super) fn step<M: Meter>(meter: &M, verb: Verb, state: u64, now: u64) -> (Answer, Receipt) {
    let unchanged = Receipt { time: now, before: state, after: state, ..Receipt::default() };
    let allowed = |found, state, time| Ok(Allowed { standing: meter.standing(found, state, time) });
    let denied = |cost, time| Err(Denied::new(meter.standing(state, state, time), cost));
    let taken = |cost, time, after: Option<u64>| match after {
        Some(after) => {
            let (floor, reserved) = (meter.floor(time), time > now);
            (allowed(state, after, time), Receipt { cost, time, floor, reserved, before: state, after })
        }
        None => (denied(cost, time), unchanged),
    };
    let after = match verb {
        Verb::Peek(0) | Verb::Take(0) | Verb::Reserve { cost: 0, .. } | Verb::Charge(0) => state,
        Verb::Peek(cost) => {
            let fits = meter.take(state, now, cost).is_some();
            return (if fits { allowed(state, state, now) } else { denied(cost, now) }, unchanged);
        }
        Verb::Take(cost) => return taken(cost, now, meter.take(state, now, cost)),
        Verb::Reserve { cost, lead } => {
            let time = now.saturating_add(lead);
            let is_prompt = meter.standing(state, state, time).delay() == 0;
            return taken(cost, time, meter.take(state, time, cost).filter(|_| is_prompt));
        }
        Verb::Charge(cost) => meter.charge(state, now, cost),
        Verb::Refund(cost) => meter.refund(state, now, cost),
        Verb::Reset => 0,
        Verb::Undo(receipt) => meter.undo(state, now, &receipt),
    };
    (allowed(0, after, now), Receipt { after, ..unchanged })
}

/// A verb on its way through the table.
pub(super) struct Attempt<'a, M> {
    engine: &'a Engine,
    verb: Verb,
    when: When,
    /// The settings, the state and the time of the last decision.
    last: Option<(M, u64, u64)>,
}

impl<'a, M: Meter> Attempt<'a, M> {
    #[inline(always)]
    pub(super) fn new(engine: &'a Engine, verb: Verb, when: When) -> Self {
        Self { engine, verb, when, last: None }
    }

    #[inline(always)]
    fn decide_at(&mut self, state: u64, time: u64) -> (Step, bool) {
        let meter: M = self.engine.tuning.load(&self.engine.timeline);
        let time = time.max(meter.origin());
        let (answer, receipt) = step(&meter, self.verb, state, time);
        self.last = Some((meter, state, time));
        (Step { next: receipt.after, time, floor: meter.floor(time) }, answer.is_ok())
    }

    #[inline(always)]
    fn last(&self) -> &(M, u64, u64) {
        self.last.as_ref().expect("the table decides before it ranks or returns")
    }

    /// The outcome of the last decision.
    #[inline(always)]
    pub(super) fn outcome(&self) -> (Answer, Receipt) {
        let (meter, state, time) = self.last();
        step(meter, self.verb, *state, *time)
    }

    /// The denial of a new key in whose window `lowest` is the first state to free.
    #[inline(always)]
    pub(super) fn table_full(&self, lowest: u64) -> Denied {
        let (meter, _, time) = self.last();
        let standing = meter.standing(0, lowest, *time);
        Denied::table_full(standing.capacity(), standing.reset())
    }
}

impl<M: Meter> Change for Attempt<'_, M> {
    #[inline(always)]
    fn decide(&mut self, state: u64, not_before: u64) -> Step {
        if let When::Since(time) | When::At(time) = self.when {
            let (step, admitted) = self.decide_at(state, time.max(not_before));
            if admitted || matches!(self.when, When::At(_)) {
                return step;
            }
        }
        self.decide_at(state, self.engine.timeline.now().max(not_before)).0
    }

    #[inline(always)]
    fn catch_up(&mut self) {
        if let When::Since(time) = &mut self.when {
            *time = self.engine.timeline.now();
        }
    }

    #[inline(always)]
    fn rank(&self, state: u64) -> u64 {
        let (meter, _, time) = self.last();
        meter.rank(state, *time)
    }

    #[inline(always)]
    fn may_evict(&self) -> bool {
        self.engine.when_full == WhenFull::Evict
    }

    #[inline(always)]
    fn evicted(&self) {
        self.engine.counters.add(EVICTIONS);
    }
}
