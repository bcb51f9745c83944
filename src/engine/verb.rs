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
    let (cost, time) = match verb {
        Verb::Peek(cost @ 1..) | Verb::Take(cost @ 1..) => (cost, now),
        Verb::Reserve { cost: cost @ 1.., lead } => (cost, now.saturating_add(lead)),
        _ => {
            let after = match verb {
                Verb::Charge(cost @ 1..) => meter.charge(state, now, cost),
                Verb::Refund(cost) => meter.refund(state, now, cost),
                Verb::Reset => 0,
                Verb::Undo(receipt) => meter.undo(state, now, &receipt),
                _ => state,
            };
            return (Ok(Allowed { standing: meter.standing(0, after, now) }), Receipt { after, ..unchanged });
        }
    };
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
