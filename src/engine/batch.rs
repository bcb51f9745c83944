//! Many takes at one time, whose waits for memory overlap.
//!
//! Each run of keys is passed over three times: to start loading the home lines, to start loading the overflow
//! slots that those lines call for, and to decide. The decisions are those of the fast and the slow path, in
//! the keys' order. They only share one reading of the clock and of the settings.

use super::{Engine, with_meter};
use crate::{
    Algorithm,
    algorithm::{Bucket, Fixed, KeyLimit, Meter, Receipt, Sliding},
    operation::{Answer, Verb, When},
    table::Table,
};

/// How many keys are fetched from memory together.
const RUN: usize = 32;

/// A key's hash and its cost.
type Take = (u64, u64);

/// What the keys of a run are decided by.
#[derive(Clone, Copy)]
struct Basis<M> {
    meter: M,
    limit: KeyLimit,
    time: u64,
    /// The state of a key that has used its whole capacity at that time.
    drained: u64,
}

impl<M> Basis<M> {
    /// A key that shows more use than draining it could have left may have been charged for a later time, and all
    /// of that would count against it. So its denial does not stand.
    #[inline(always)]
    fn if_it_stands(&self, (answer, receipt): (Answer, Receipt)) -> Option<Answer> {
        (answer.is_ok() || receipt.before <= self.drained).then_some(answer)
    }
}

impl Engine {
    /// Takes each cost in turn, and hands `each` its index and answer.
    #[inline(always)]
    pub(crate) fn check_batch(
        &self,
        mut takes: impl Iterator<Item = Take>,
        limit: KeyLimit,
        mut each: impl FnMut(usize, Answer),
    ) {
        let (mut run, mut done, mut time) = ([(0, 0); RUN], 0, None);
        loop {
            let (table, mut len) = (*self.storage.table(), 0);
            for (place, take) in run.iter_mut().zip(&mut takes) {
                table.prefetch(take.0);
                (*place, len) = (take, len + 1);
            }
            let time = *time.get_or_insert_with(|| self.now_after_upkeep());
            let mut each = |at, answer| each(done + at, answer);
            with_meter!(self.algorithm,
            M => self.take_run::<M>(&run[..len], time, limit, each),
            log => for (at, &(hash, cost)) in run[..len].iter().enumerate() {
                each(at, self.take(hash, cost, When::At(time), limit).0);
            });
            if len < RUN {
                return;
            }
            done += RUN;
        }
    }

    #[inline(always)]
    fn take_run<M: Meter>(&self, run: &[Take], time: u64, limit: KeyLimit, mut each: impl FnMut(usize, Answer)) {
        let basis = self.basis::<M>(time, limit);
        let (table, floor, mut slots) = (*self.storage.table(), basis.meter.floor(basis.time), [None; RUN]);
        slots.iter_mut().zip(run).for_each(|(slot, &(hash, _))| *slot = table.find_ahead(hash, floor));
        let take_elsewhere =
            if table.older.is_some() { Self::take_elsewhere::<M, true> } else { Self::take_elsewhere::<M, false> };
        // A copy that no call can reach stays in registers.
        let own @ Basis { meter, time, .. } = basis;
        for (at, (&(hash, cost), slot)) in run.iter().zip(&slots).enumerate() {
            if let Some(found) = slot.and_then(|slot| slot.confirm(hash))
                && let Some(outcome) = self.apply_in_place(&meter, found, Verb::Take(cost), time, When::At(time))
                && let Some(answer) = own.if_it_stands(outcome)
            {
                each(at, answer);
            } else {
                each(at, take_elsewhere(self, &table, &basis, (hash, cost)));
            }
        }
    }

    #[inline(always)]
    fn basis<M: Meter>(&self, time: u64, limit: KeyLimit) -> Basis<M> {
        let meter = self.storage.settings().load::<M>(&self.timeline);
        let time = time.max(meter.origin());
        let words = meter.to_words();
        let meter = M::from_words_at(|at| words[at], time).unwrap_or(meter).under(limit).ready_for(time);
        Basis { meter, limit, time, drained: meter.charge(0, time, meter.standing(0, 0, time).capacity()) }
    }

    /// Takes from a key that is new, has overflowed or lies in an older part, or whose CAS was lost.
    #[inline(never)]
    fn take_elsewhere<M: Meter, const GROWN: bool>(&self, table: &Table<'_>, basis: &Basis<M>, take: Take) -> Answer {
        let settings_and_time = |not_before| (not_before <= basis.time).then_some((basis.meter, basis.time));
        let when = When::At(basis.time);
        if GROWN
            && let Some(outcome) = self.attempt_take_in_older(table, take, when, settings_and_time)
            && let Some(answer) = basis.if_it_stands(outcome)
        {
            return answer;
        }
        let attempt = self.attempt_take::<M, GROWN>(table, take, when, basis.limit, settings_and_time);
        attempt.and_then(|outcome| basis.if_it_stands(outcome)).unwrap_or_else(|| self.take_alone(basis, take))
    }

    #[cold]
    #[inline(never)]
    fn take_alone<M>(&self, basis: &Basis<M>, (hash, cost): Take) -> Answer {
        let take = |when| self.take(hash, cost, when, basis.limit);
        basis.if_it_stands(take(When::At(basis.time))).unwrap_or_else(|| take(When::Now).0)
    }
}
