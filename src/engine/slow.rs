//! The slow path: any verb on any key, through the table's whole protocol.

use super::{EVICTIONS, Engine};
use crate::{
    Denied, WhenFull,
    algorithm::{Meter, Receipt},
    operation::{Answer, Verb, When, step},
    table::{Change, Step},
};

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
        let meter: M = self.engine.settings.load(&self.engine.timeline);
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
