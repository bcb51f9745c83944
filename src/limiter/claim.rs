//! A cost for one key of one limiter, and what can be done with it alone. `joint` charges several together.

use std::{fmt, sync::Arc, time::Duration};

use super::hold::Hold;
use crate::{
    Allowed, Denied, Reservation,
    algorithm::{KeyLimit, Receipt},
    clock::nanos,
    engine::{Engine, Prepared},
    operation::{Answer, Verb, When},
    table::Home,
};

/// A cost for one key of one limiter, made by [`Limiter::claim`](crate::Limiter::claim).
pub struct Claim<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) hash: u64,
    pub(super) asked: u64,
    pub(super) limit: KeyLimit,
    /// Whether the cost only has to fit, and is not charged.
    pub(super) is_condition: bool,
    /// Whether it is on a client's [share](super::share). Once that is seen to fit, it is charged whatever other
    /// threads have added, so that no client is denied for it after the shared bucket has been written to.
    pub(crate) is_share: bool,
    /// What it is charged in the present call, where the first claim of a key stands for its repeats.
    pub(super) cost: u64,
    /// The time of the present attempt, on the limiter's timeline.
    pub(super) now: u64,
    pub(super) receipt: Receipt,
    pub(crate) answer: Option<Answer>,
    /// The slot in which one CAS charges `receipt`, between the two passes of a check.
    pub(super) slot: Option<Prepared<'a>>,
    /// The key's line, once it is located, if this is a cost under a token bucket's own limit.
    pub(super) home: Option<Home<'a>>,
    /// This claim's share of the hash table in which a joint request finds repeats.
    pub(super) links: Links,
}

/// Positions in a list of claims, counted from 1. Zero is none.
#[derive(Clone, Copy, Default)]
pub(super) struct Links {
    /// The first claim of the chain that has this claim's position as its number.
    pub(super) head: u32,
    /// The claim after this one in its own chain.
    pub(super) next: u32,
}

impl<'a> Claim<'a> {
    #[inline]
    pub(crate) fn new(engine: &'a Arc<Engine>, hash: u64, cost: u64) -> Self {
        Self {
            engine,
            hash,
            asked: cost,
            limit: KeyLimit::NONE,
            is_condition: false,
            is_share: false,
            cost,
            now: 0,
            receipt: Receipt::default(),
            answer: None,
            slot: None,
            home: None,
            links: Links::default(),
        }
    }

    /// The same claim under `limit`, which its limiter has made.
    #[inline(always)]
    pub(crate) fn under(mut self, limit: KeyLimit) -> Self {
        self.limit = limit;
        self
    }

    #[inline(always)]
    pub(crate) fn set_limit(&mut self, limit: KeyLimit) {
        (self.limit, self.home) = (limit, self.home.filter(|_| !limit.is_given()));
    }

    #[inline(always)]
    pub(crate) fn uncharged_if(mut self, is_condition: bool) -> Self {
        self.is_condition = is_condition;
        self
    }

    #[cfg(feature = "policy")]
    #[inline(always)]
    pub(crate) fn asked(&self) -> u64 {
        self.asked
    }

    /// The receipt for what this claim was charged, once [`check_all`](crate::check_all) has admitted it.
    #[inline]
    pub fn receipt(&self) -> super::Receipt {
        let Receipt { cost, floor, after, .. } = self.receipt;
        super::Receipt::from_words([cost, if self.limit.fades() { floor.max(1) } else { after }])
    }

    /// This limiter's own answer in the last call that the claim was part of. After a refusal, a
    /// claim that would have fitted shows `Ok` and is not charged, though its figures may count its cost.
    #[inline]
    pub fn answer(&self) -> Option<Result<Allowed, Denied>> {
        self.answer
    }

    /// Decides the claim alone, and charges nothing.
    pub(crate) fn peek(&self) -> Answer {
        self.engine.peek(self.hash, self.asked, When::Now, self.limit)
    }

    /// The part of the key's capacity that remains without this claim. One that is prepared has seen that already.
    #[inline(always)]
    pub(super) fn fullness(&self) -> f64 {
        match (&self.slot, self.allowed()) {
            (Some(_), Some(allowed)) => allowed.standing.fullness(self.cost),
            _ => self.engine.peek(self.hash, 0, When::Recent, self.limit).map_or(0.0, |now| now.standing.fullness(0)),
        }
    }

    /// Charges the claim alone, if it fits.
    pub(super) fn check_with_receipt(mut self) -> Result<(Allowed, super::Receipt), Denied> {
        self.now = self.engine.timeline.at(self.engine.keep_up_and_read());
        Ok((self.take()?, self.receipt()))
    }

    /// Charges the cost whether or not it fits.
    pub(crate) fn charge(&self) -> Answer {
        self.apply(Verb::Charge(self.asked)).0
    }

    /// Pays the cost back. With a receipt's `mark`, only as far as that charge still counts.
    pub(crate) fn refund(&self, mark: Option<u64>) -> Answer {
        match mark {
            Some(mark @ 1..) => self.apply(Verb::Settle { cost: self.asked, mark }).0,
            _ => self.apply(Verb::Refund(self.asked)).0,
        }
    }

    /// Forgets the key's debt.
    pub(crate) fn reset(&self) {
        let _ = self.apply(Verb::Reset);
    }

    /// Reserves a cost that is above a bucket's capacity, for the time at which all of it is earned.
    pub(super) fn overdraw(&self, max_wait: Duration) -> Result<Reservation, Denied> {
        let verb = Verb::Overdraw { cost: self.asked, patience: nanos(max_wait) };
        let (answer, receipt) = self.engine.apply(self.hash, verb, When::Now, self.limit);
        Ok(Reservation::new(vec![self.hold(receipt)], answer?.standing.delay()))
    }

    pub(super) fn hold(&self, receipt: Receipt) -> Hold {
        Hold { engine: Arc::clone(self.engine), hash: self.hash, limit: self.limit, receipt }
    }

    pub(crate) fn apply(&self, verb: Verb) -> (Answer, Receipt) {
        self.engine.apply(self.hash, verb, When::Now, self.limit)
    }

    /// The same claim once more.
    #[cfg(feature = "redis")]
    pub(crate) fn again(&self) -> Self {
        Self { home: None, ..*self }
    }

    /// A claim on the same key for another cost.
    #[cfg(feature = "policy")]
    pub(crate) fn costing(&self, cost: u64) -> Self {
        Self { asked: cost, cost, is_condition: false, home: None, ..*self }
    }

    /// The same for all claims on one key of one limiter.
    #[cfg(feature = "redis")]
    pub(crate) fn bucket(&self) -> (usize, u64) {
        (Arc::as_ptr(self.engine).addr(), self.hash)
    }

    /// Charges the claim alone by the limiter's fast path, which keeps no receipt.
    #[cfg(feature = "policy")]
    #[inline(always)]
    pub(crate) fn check(&self) -> Answer {
        self.engine.check(self.hash, self.asked, self.limit)
    }

    /// Starts to load the key's line. The rest of its prefetch is returned, to be called once the claim lies in its place.
    #[inline(always)]
    pub(crate) fn locate(&mut self) -> impl FnOnce() + use<'a> {
        let (home, prefetch) = Engine::locate(self.engine, self.hash);
        self.home = home.filter(|_| !self.is_condition && !self.limit.is_given());
        prefetch
    }

    /// The answer where it lies, if the claim fitted.
    #[inline(always)]
    pub(crate) fn allowed(&self) -> Option<&Allowed> {
        self.answer.as_ref()?.as_ref().ok()
    }

    /// Whether the claim fits and one CAS can charge it, or it is a condition that is met.
    ///
    /// `reading` is of the limiter's clock, which for a token bucket is also its time.
    #[inline(always)]
    pub(super) fn prepare(&mut self, reading: u64) -> bool {
        let Self { engine, hash, cost, .. } = *self;
        self.now = reading;
        if let Some(home) = self.home
            && engine
                .prepare_usual(home, hash, cost, reading, |slot, allowed, receipt| self.keep(slot, allowed, receipt))
                == Some(true)
        {
            return true;
        }
        self.prepare_any()
    }

    /// The same for a share, which is mostly a count that fades.
    #[inline(never)]
    pub(super) fn prepare_share(&mut self, reading: u64) -> bool {
        let Self { engine, hash, cost, limit, .. } = *self;
        if self.is_condition || !limit.fades() {
            return self.prepare(reading);
        }
        (self.now, self.slot) = (reading, None);
        engine.prepare_fading(hash, cost, reading, limit, |slot, allowed, receipt| self.keep(slot, allowed, receipt))
    }

    /// Charges a claim that [`prepare`](Self::prepare) has found ready, unless its key has changed since.
    #[inline(always)]
    pub(super) fn commit(&self) -> bool {
        self.slot.map_or(self.is_condition, |slot| slot.commit(&self.receipt))
    }

    #[inline(never)]
    fn prepare_any(&mut self) -> bool {
        self.now = self.engine.timeline.at(self.now);
        let Self { engine, hash, cost, now, limit, .. } = *self;
        self.slot = None;
        if self.is_condition {
            return self.take().is_ok();
        }
        engine.prepare(hash, cost, now, limit, |slot, allowed, receipt| self.keep(slot, allowed, receipt))
    }

    #[inline(always)]
    fn keep(&mut self, slot: Prepared<'a>, allowed: Allowed, receipt: Receipt) {
        (self.slot, self.answer, self.receipt) = (Some(slot), Some(Ok(allowed)), receipt);
    }

    #[inline(never)]
    pub(super) fn take(&mut self) -> Answer {
        let when = When::Since(self.now);
        let (answer, receipt) = match self.is_condition {
            true => (self.engine.peek(self.hash, self.cost, when, self.limit), Receipt::default()),
            false => self.engine.take(self.hash, self.cost, when, self.limit),
        };
        self.receipt = receipt;
        *self.answer.insert(answer)
    }

    /// The time until this claim can go ahead, and if that is not now, the denial that says so.
    pub(super) fn turn(&mut self, when: When) -> (u64, Option<Denied>) {
        let answer = self.engine.peek(self.hash, self.cost, when, self.limit);
        self.answer = Some(answer);
        match answer {
            Ok(allowed) if allowed.standing.delay() == 0 => (0, None),
            Ok(allowed) => (allowed.standing.delay(), Some(self.too_late(&allowed))),
            Err(denied) => (denied.retry_nanos().unwrap_or(u64::MAX).max(denied.standing.queued()), Some(denied)),
        }
    }

    /// The denial of a request that a leaky bucket would admit, but with too long a delay.
    fn too_late(&self, allowed: &Allowed) -> Denied {
        Denied::from_figures(allowed.standing.figures(allowed.standing.delay()), self.cost)
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("cost", &self.asked).field("answer", &self.answer).finish_non_exhaustive()
    }
}
