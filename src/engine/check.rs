//! The hot path: a key that is live in its own cache line, decided with one CAS or none.
//!
//! Whatever is unusual (a new key, a lost CAS, a quota that is changing, a denial that was close)
//! falls through to the whole protocol, which starts again from nothing.

use super::{Answer, Engine, Verb, When, verb, with_meter};
use crate::{
    Algorithm,
    algorithm::{Bucket, Fixed, Meter, Receipt, Sliding},
};

/// How many keys of a batch are fetched from memory together.
const BATCH: usize = 32;

impl Engine {
    /// Takes `cost` now. The token bucket's hot path is inlined into the caller.
    #[inline(always)]
    pub(crate) fn check(&self, hash: u64, cost: u64) -> Answer {
        if self.algorithm != Algorithm::TokenBucket {
            return self.check_other(hash, cost);
        }
        let found = self.table.find(hash);
        let now = self.timeline.clock.read();
        match self.quick::<Bucket<false>>(found, Verb::Take { cost, lead: 0 }, When::Since(now)) {
            Some((answer, _)) => answer,
            None => self.take_slowly::<Bucket<false>>(hash, cost, When::Since(now)),
        }
    }

    #[inline(never)]
    fn check_other(&self, hash: u64, cost: u64) -> Answer {
        with_meter!(self.algorithm,
            M => {
                let found = self.table.find(hash);
                let when = When::Since(self.timeline.at(self.timeline.clock.read()));
                match self.quick::<M>(found, Verb::Take { cost, lead: 0 }, when) {
                    Some((answer, _)) => answer,
                    None => self.take_slowly::<M>(hash, cost, when),
                }
            },
            log => self.apply_in_log(hash, Verb::Take { cost, lead: 0 }, When::Now).0)
    }

    /// Takes 1 for each hash in turn, all at one time.
    #[inline(always)]
    pub(crate) fn check_batch(&self, mut hashes: impl Iterator<Item = u64>, mut each: impl FnMut(usize, Answer)) {
        let (mut chunk, mut done, mut time) = ([0; BATCH], 0, None);
        loop {
            let mut len = 0;
            for (place, hash) in chunk.iter_mut().zip(&mut hashes) {
                self.table.prefetch(hash);
                (*place, len) = (hash, len + 1);
            }
            let when = When::At(*time.get_or_insert_with(|| self.timeline.at(self.timeline.clock.read())));
            let is_bucket = self.algorithm == Algorithm::TokenBucket;
            for (at, &hash) in chunk[..len].iter().enumerate() {
                let verb = Verb::Take { cost: 1, lead: 0 };
                let quick = is_bucket.then(|| self.quick::<Bucket<false>>(self.table.find(hash), verb, when)).flatten();
                each(done + at, quick.map_or_else(|| self.take(hash, 1, when).0, |(answer, _)| answer));
            }
            if len < BATCH {
                return;
            }
            done += BATCH;
        }
    }

    /// Takes `cost` at `when`.
    #[inline(never)]
    pub(crate) fn take(&self, hash: u64, cost: u64, when: When) -> (Answer, Receipt) {
        self.apply_quickly(hash, Verb::Take { cost, lead: 0 }, when)
    }

    /// Decides `cost` at `when`, and changes nothing.
    #[inline(never)]
    pub(crate) fn peek(&self, hash: u64, cost: u64, when: When) -> Answer {
        self.apply_quickly(hash, Verb::Peek(cost), when).0
    }

    /// Works out a take that fits and needs nothing unusual, and gives the slot to
    /// [`set`](crate::table::Seen::set) to the receipt's `after`.
    ///
    /// The outcome is written in place: returning and then moving it stalls on store forwarding.
    #[inline(always)]
    pub(crate) fn prepare(
        &self,
        hash: u64,
        cost: u64,
        now: u64,
        answer: &mut Option<Answer>,
        receipt: &mut Receipt,
    ) -> Option<crate::table::Seen<'_>> {
        let (seen, state) = self.table.find(hash).filter(|_| cost > 0)?;
        with_meter!(self.algorithm,
            M => {
                let meter: M = self.tuning.try_load()?;
                let (Ok(allowed), charge) = verb::step(&meter, Verb::Take { cost, lead: 0 }, state, now) else {
                    return None;
                };
                (*answer, *receipt) = (Some(Ok(allowed)), charge);
                Some(seen)
            },
            log => None)
    }

    /// Starts to load the key's line.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        self.table.prefetch(hash);
    }

    #[inline(always)]
    fn apply_quickly(&self, hash: u64, verb: Verb, when: When) -> (Answer, Receipt) {
        with_meter!(self.algorithm, M => self.quick::<M>(self.table.find(hash), verb, when), log => None)
            .unwrap_or_else(|| self.apply(hash, verb, when))
    }

    #[inline(never)]
    fn take_slowly<M: Meter>(&self, hash: u64, cost: u64, when: When) -> Answer {
        self.table.prefetch_window(hash);
        self.apply_in_table::<M>(hash, Verb::Take { cost, lead: 0 }, when).0
    }

    /// Applies a peek or a take to what the table `found`, if that needs nothing unusual.
    #[inline(always)]
    fn quick<M: Meter>(
        &self,
        found: Option<(crate::table::Seen<'_>, u64)>,
        verb: Verb,
        when: When,
    ) -> Option<(Answer, Receipt)> {
        let (Verb::Peek(cost) | Verb::Take { cost, .. }, When::Since(now) | When::At(now)) = (verb, when) else {
            return None;
        };
        let (seen, state) = found?;
        let meter: M = self.tuning.try_load()?;
        let (answer, receipt) = verb::step(&meter, verb, state, now);
        let stands = match answer {
            Ok(_) => receipt.cost == 0 || seen.set(receipt.after),
            Err(_) => matches!(when, When::At(_)) || !meter.is_close(state, now, cost),
        };
        stands.then_some((answer, receipt))
    }
}
