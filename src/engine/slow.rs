//! The slow path: any verb on any key, through the table's whole protocol.

use super::Engine;
use crate::{
    Denied, WhenFull,
    algorithm::{KeyLimit, Meter, Receipt},
    operation::{Answer, Verb, When, step},
    store::Event,
    table::{Change, Decision, Full},
};

impl Engine {
    #[inline(always)]
    pub(super) fn apply_in_table<M: Meter>(
        &self,
        hash: u64,
        verb: Verb,
        when: When,
        limit: KeyLimit,
    ) -> (Answer, Receipt) {
        let mut attempt = Attempt::<M> { engine: self, verb, when, limit, last: None };
        match self.storage.table().update(hash, &mut attempt) {
            Ok(()) => attempt.outcome(),
            Err(Full { lowest }) => {
                self.storage.count(Event::TableFull);
                (Err(attempt.table_full(lowest)), Receipt::default())
            }
        }
    }
}

/// A verb on its way through the table.
struct Attempt<'a, M> {
    engine: &'a Engine,
    verb: Verb,
    when: When,
    limit: KeyLimit,
    /// The settings, the state and the time of the last decision.
    last: Option<(M, u64, u64)>,
}

impl<M: Meter> Attempt<'_, M> {
    #[inline(always)]
    fn decide_at(&mut self, state: u64, time: u64) -> (Decision, bool) {
        let meter = self.engine.storage.settings().load::<M>(&self.engine.timeline).under(self.limit);
        let time = time.max(meter.origin());
        let (answer, receipt) = step(&meter, self.verb, state, time);
        self.last = Some((meter, state, time));
        (Decision { next: receipt.after, time, floor: meter.floor(time) }, answer.is_ok())
    }

    #[inline(always)]
    fn last(&self) -> &(M, u64, u64) {
        self.last.as_ref().expect("the table decides before it ranks or returns")
    }

    /// The outcome of the last decision.
    #[inline(always)]
    fn outcome(&self) -> (Answer, Receipt) {
        let (meter, state, time) = self.last();
        step(meter, self.verb, *state, *time)
    }

    /// The denial of a new key among whose candidate slots `lowest` is the first state to refill.
    #[inline(always)]
    fn table_full(&self, lowest: u64) -> Denied {
        let (meter, _, time) = self.last();
        let standing = meter.standing(0, lowest, *time);
        Denied::table_full(standing.capacity(), standing.reset())
    }
}

impl<M: Meter> Change for Attempt<'_, M> {
    #[inline(always)]
    fn decide(&mut self, state: u64, not_before: u64) -> Decision {
        if let When::Since(time) | When::At(time) = self.when {
            let (decision, admitted) = self.decide_at(state, time.max(not_before));
            if admitted || matches!(self.when, When::At(_)) {
                return decision;
            }
        }
        self.decide_at(state, self.engine.timeline.now().max(not_before)).0
    }

    #[inline(always)]
    fn refresh_time(&mut self) {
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
        self.engine.storage.count(Event::Evicted);
    }
}
