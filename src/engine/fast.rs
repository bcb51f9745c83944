//! The fast path: a key that is live in its home line, decided with one CAS or none.
//!
//! Whatever is unusual (a new key, a lost CAS, a quota that is changing, a denial that was close)
//! falls through to the slow path, which starts again from nothing.

use super::{Engine, with_meter};
use crate::{
    Algorithm, Allowed,
    algorithm::{Bucket, Fading, Fixed, KeyLimit, Meter, Receipt, Settings, Sliding},
    clock::{InlineClock, coarse},
    memory::cold_path,
    operation::{Answer, Verb, When, step},
    table::{Home, Lookup, SlotSnapshot, Table},
};

/// A take that one CAS completes, unless the key's state has changed since.
#[derive(Clone, Copy)]
pub(crate) struct Prepared<'a>(SlotSnapshot<'a>);

impl Prepared<'_> {
    /// Makes the charge that [`Engine::prepare`] wrote into `receipt`.
    #[inline(always)]
    pub(crate) fn commit(self, receipt: &Receipt) -> bool {
        self.0.set(receipt.after)
    }
}

impl Engine {
    /// Takes `cost` now. A token bucket's fast path is inlined into the caller, for the TSC and the coarse clock.
    #[inline(always)]
    pub(crate) fn check(&self, hash: u64, cost: u64, limit: KeyLimit) -> Answer {
        let answer = match &self.inline_clock {
            #[cfg(target_arch = "x86_64")]
            Some(InlineClock::Tsc(tsc)) => self.take_at_home::<Bucket<false>>(hash, cost, limit, || tsc.try_read()),
            Some(InlineClock::Coarse) => self.take_at_home::<Bucket<false>>(hash, cost, limit, || Some(coarse())),
            None => None,
        };
        if let Some(answer) = answer {
            return answer;
        }
        cold_path();
        (self.rest_of_check)(self, hash, cost, limit)
    }

    /// The part of [`check`](Self::check) that is not inlined, to be called in one jump.
    pub(super) fn rest_of_check(algorithm: Algorithm, is_inlined: bool) -> fn(&Self, u64, u64, KeyLimit) -> Answer {
        if is_inlined {
            return Self::take_slowly::<Bucket<false>>;
        }
        with_meter!(algorithm,
            M => |engine, hash, cost, limit| {
                engine
                    .take_at_home::<M>(hash, cost, limit, #[inline(always)] || Some(engine.time::<M>(When::Recent)))
                    .unwrap_or_else(|| engine.take_slowly::<M>(hash, cost, limit))
            },
            log => |engine, hash, cost, limit| engine.apply_in_log(hash, Verb::Take(cost), When::Now, limit).0)
    }

    #[inline(always)]
    fn take_at_home<M: Meter>(
        &self,
        hash: u64,
        cost: u64,
        limit: KeyLimit,
        recent: impl FnOnce() -> Option<u64>,
    ) -> Option<Answer> {
        let found = self.storage.table().find(hash)?;
        let now = recent()?;
        let meter = self.storage.settings().try_load_at::<M>(now)?.under(limit);
        Some(self.apply_in_place(&meter, found, Verb::Take(cost), now, When::Recent)?.0)
    }

    /// Takes `cost` at `when`.
    #[inline(never)]
    pub(crate) fn take(&self, hash: u64, cost: u64, when: When, limit: KeyLimit) -> (Answer, Receipt) {
        self.apply_quickly(hash, Verb::Take(cost), when, limit)
    }

    /// Decides `cost` at `when`, and changes nothing.
    #[inline(never)]
    pub(crate) fn peek(&self, hash: u64, cost: u64, when: When, limit: KeyLimit) -> Answer {
        self.apply_quickly(hash, Verb::Peek(cost), when, limit).0
    }

    /// Works out a take that fits and needs nothing unusual, and writes nothing to the table.
    ///
    /// `done` stores the outcome in its place: returning and then moving it stalls on store forwarding.
    #[inline(always)]
    pub(crate) fn prepare<'a>(
        &'a self,
        hash: u64,
        cost: u64,
        now: u64,
        limit: KeyLimit,
        done: impl FnOnce(Prepared<'a>, Allowed, Receipt),
    ) -> bool {
        let found = self.storage.table().find(hash).or_else(|| self.find_in_overflow(hash, now));
        with_meter!(self.algorithm, under limit, M => self.prepare_slot::<M>(found, cost, now, limit, done), log => false)
    }

    /// As [`prepare`](Self::prepare), but only for a token bucket's key in its home line. That is small
    /// enough for its values to stay in registers.
    #[inline(always)]
    pub(crate) fn prepare_usual<'a>(
        &'a self,
        home: Home<'a>,
        hash: u64,
        cost: u64,
        now: u64,
        done: impl FnOnce(Prepared<'a>, Allowed, Receipt),
    ) -> Option<bool> {
        let found = home.find(hash)?;
        Some(self.prepare_slot::<Bucket<false>>(Some(found), cost, now, KeyLimit::NONE, done))
    }

    /// Likewise for a count that fades.
    #[inline(always)]
    pub(crate) fn prepare_fading<'a>(
        &'a self,
        hash: u64,
        cost: u64,
        now: u64,
        limit: KeyLimit,
        done: impl FnOnce(Prepared<'a>, Allowed, Receipt),
    ) -> bool {
        self.prepare_slot::<Fading>(self.storage.table().find(hash), cost, now, limit, done)
    }

    #[inline(always)]
    fn prepare_slot<'a, M: Meter>(
        &self,
        found: Option<(SlotSnapshot<'a>, u64)>,
        cost: u64,
        now: u64,
        limit: KeyLimit,
        done: impl FnOnce(Prepared<'a>, Allowed, Receipt),
    ) -> bool {
        if let Some((slot, state)) = found.filter(|_| cost > 0)
            && let Some(meter) = self.storage.settings().try_load_at::<M>(now)
            && let Some(meter) = meter.for_plain(state)
            && let (Ok(allowed), receipt) = step(&meter.under(limit), Verb::Take(cost), state, now)
        {
            done(Prepared(slot), allowed, receipt);
            return true;
        }
        false
    }

    #[cold]
    fn find_in_overflow(&self, hash: u64, now: u64) -> Option<(SlotSnapshot<'_>, u64)> {
        let floor =
            with_meter!(self.algorithm, M => self.storage.settings().try_load::<M>()?.floor(now), log => return None);
        let Lookup::Live(live) = self.storage.table().probe(hash).lookup() else { return None };
        live.may_stay(floor).then_some((live.slot, live.state))
    }

    /// Starts to load the memory that a check of the key reads.
    #[inline(always)]
    pub(crate) fn prefetch(&self, hash: u64) {
        self.storage.table().prefetch(hash);
    }

    /// Starts to load the key's home line. Returns it if it is a token bucket's, for
    /// [`prepare_usual`](Self::prepare_usual), and the rest of the key's prefetch.
    #[inline(always)]
    pub(crate) fn locate(&self, hash: u64) -> (Option<Home<'_>>, impl FnOnce()) {
        let table = self.storage.table();
        (Some(table.prefetch_home(hash)).filter(|_| self.algorithm == Algorithm::TokenBucket), move || {
            table.prefetch_older(hash)
        })
    }

    #[inline(always)]
    fn apply_quickly(&self, hash: u64, verb: Verb, given: When, limit: KeyLimit) -> (Answer, Receipt) {
        let attempt = |found| {
            // The caller's reading is older than this state, so it could not deny.
            let when = if let When::Since(_) = given { When::Recent } else { given };
            with_meter!(self.algorithm, under limit,
                M => {
                    let now = self.time::<M>(when);
                    self.apply_in_place(&self.storage.settings().try_load_at::<M>(now)?.under(limit), found, verb, now, when)
                },
                log => None)
        };
        self.storage.table().find(hash).and_then(attempt).unwrap_or_else(|| self.apply(hash, verb, given, limit))
    }

    /// Applies a peek or a take to a live slot, if that needs nothing unusual. `now` is the time of `when`.
    #[inline(always)]
    pub(super) fn apply_in_place<M: Meter>(
        &self,
        meter: &M,
        (slot, state): (SlotSnapshot<'_>, u64),
        verb: Verb,
        now: u64,
        when: When,
    ) -> Option<(Answer, Receipt)> {
        let meter = &meter.for_plain(state)?;
        let (answer, receipt) = step(meter, verb, state, now);
        let stands = match &answer {
            Ok(_) => receipt.cost == 0 || slot.set(receipt.after),
            Err(denied) => self.denial_stands(meter, state, now, denied, when),
        };
        stands.then_some((answer, receipt))
    }

    /// The slow path, compiled for a take alone, since a flood of new keys comes this way.
    #[cold]
    #[inline(never)]
    fn take_slowly<M: Meter>(&self, hash: u64, cost: u64, limit: KeyLimit) -> Answer {
        let table = self.storage.table();
        match table.older {
            None => self.take_slowly_in::<M, false>(table, hash, cost, limit),
            Some(_) => self.take_in_grown::<M>(hash, cost, limit),
        }
    }

    #[inline(never)]
    fn take_in_grown<M: Meter>(&self, hash: u64, cost: u64, limit: KeyLimit) -> Answer {
        let settings_and_time = |_| self.settings_and_time::<M>(Verb::Take(cost), When::Recent, 0, limit);
        match self.attempt_take_in_older(self.storage.table(), (hash, cost), When::Recent, settings_and_time) {
            Some((answer, _)) => answer,
            None => self.take_slowly_in_grown::<M>(hash, cost, limit),
        }
    }

    #[inline(never)]
    fn take_slowly_in_grown<M: Meter>(&self, hash: u64, cost: u64, limit: KeyLimit) -> Answer {
        self.take_slowly_in::<M, true>(self.storage.table(), hash, cost, limit)
    }

    #[inline(always)]
    fn take_slowly_in<M: Meter, const GROWN: bool>(
        &self,
        table: &Table<'_>,
        hash: u64,
        cost: u64,
        limit: KeyLimit,
    ) -> Answer {
        let attempt = self.attempt_take::<M, GROWN>(
            table,
            (hash, cost),
            When::Recent,
            limit,
            #[inline(always)]
            |not_before| self.settings_and_time::<M>(Verb::Take(cost), When::Recent, not_before, limit),
        );
        attempt.map_or_else(|| self.take_again(hash, cost, limit), |(answer, _)| answer)
    }

    #[cold]
    #[inline(never)]
    fn take_again(&self, hash: u64, cost: u64, limit: KeyLimit) -> Answer {
        self.apply(hash, Verb::Take(cost), When::Now, limit).0
    }
}
