//! One capacity that clients share fairly.

use std::{fmt, hash::Hash, sync::Arc};

use super::{
    Claim, Limiter, Receipt,
    joint::check_rationed,
    share::{Curve, MAX_WEIGHT, handicap},
};
use crate::{Allowed, Denied, HashKey, KeyHasher, Quota, engine::Engine, math::MIX};

/// One capacity for all keys of type `K`. A lone key may use all of it. Under load the heaviest are cut to an equal
/// share, and those below that are not touched. Clones share their state.
///
/// ```
/// use weirgate::{FairLimiter, Quota, Reason};
///
/// let backend = FairLimiter::new(Quota::per_minute(1_000));
/// let denied = std::iter::repeat_with(|| backend.check("flooder")).find_map(Result::err).unwrap();
/// assert_eq!(denied.reason(), Reason::OverShare);
/// assert!(backend.check("alice").is_ok());
/// ```
///
/// The quota is a token bucket or [`Quota::concurrent`], and is never exceeded. An answer's figures are those of the
/// whole capacity. Checks take no lock, and allocate only when the table of keys grows.
pub struct FairLimiter<K: ?Sized, S = KeyHasher> {
    shared: Arc<Engine>,
    counts: Limiter<K, S>,
    curve: Curve,
    max_weight: u32,
}

/// What a [`FairLimiter`] charged a request. Give it to [`FairLimiter::settle`], once, with the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FairReceipt([Receipt; 2]);

impl<K: Hash + ?Sized> FairLimiter<K> {
    /// A limiter whose table starts with room for 100,000 keys. [`Builder::build_fair`](crate::Builder::build_fair)
    /// has the settings.
    ///
    /// # Panics
    /// Where that returns an error.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        match Limiter::builder(quota).build_fair() {
            Ok(limiter) => limiter,
            Err(error) => panic!("{error}"),
        }
    }
}

impl<K: Hash + ?Sized, S: HashKey<K>> FairLimiter<K, S> {
    pub(super) fn from_parts(shared: Engine, counts: Limiter<K, S>) -> Self {
        Self { curve: Curve::new(&shared.quota(), 1), shared: Arc::new(shared), counts, max_weight: 1 }
    }

    /// Lets checks give weights from 1 to `max_weight`, which is at most 10,000. Other weights count as the nearest.
    #[must_use]
    pub fn max_weight(self, max_weight: u32) -> Self {
        let max_weight = max_weight.clamp(1, MAX_WEIGHT);
        Self { curve: Curve::new(&self.shared.quota(), max_weight), max_weight, ..self }
    }

    /// Admits and charges one unit, or denies it and charges nothing.
    #[inline]
    pub fn check(&self, key: &K) -> Result<Allowed, Denied> {
        self.check_weighted(key, 1, 1)
    }

    /// As [`check`](Self::check), for `cost` units. Shares are counted in units.
    #[inline]
    pub fn check_n(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.check_weighted(key, cost, 1)
    }

    /// As [`check_n`](Self::check_n), for a key that gets `weight` shares. See [`max_weight`](Self::max_weight).
    #[inline]
    pub fn check_weighted(&self, key: &K, cost: u64, weight: u32) -> Result<Allowed, Denied> {
        self.charge(&mut self.claims(key, cost), weight)
    }

    /// As [`check_weighted`](Self::check_weighted), with a receipt for [`settle`](Self::settle).
    pub fn check_with_receipt(&self, key: &K, cost: u64, weight: u32) -> Result<(Allowed, FairReceipt), Denied> {
        let mut claims = self.claims(key, cost);
        Ok((self.charge(&mut claims, weight)?, FairReceipt(claims.each_ref().map(Claim::receipt))))
    }

    /// Corrects an earlier charge to the `used` units, as [`Limiter::settle`] does. Settling at zero gives back a place.
    pub fn settle(&self, key: &K, FairReceipt(receipts): FairReceipt, used: u64) {
        let paid = receipts[0].cost();
        let [shared, count] = self.claims(key, used.abs_diff(paid));
        for (claim, receipt) in [shared, count.under(self.curve.unlimited())].iter().zip(receipts) {
            let _ = if used < paid { claim.refund(Some(receipt.mark())) } else { claim.charge() };
        }
    }

    #[inline(always)]
    fn claims(&self, key: &K, cost: u64) -> [Claim<'_>; 2] {
        [Claim::new(&self.shared, MIX, cost), self.counts.claim(key, cost)]
    }

    #[inline(always)]
    fn charge(&self, claims: &mut [Claim<'_>; 2], weight: u32) -> Result<Allowed, Denied> {
        claims.iter_mut().for_each(|claim| claim.locate()());
        claims[1].is_share = true;
        let handicap = handicap(weight, self.max_weight);
        let fit = check_rationed(
            claims,
            #[inline(always)]
            |shared, count| count.set_limit(self.curve.ration(shared, handicap)),
        );
        match (fit, &claims[0].answer, &claims[1].answer) {
            (false, shared, Some(Err(count))) => {
                Err(self.curve.denial(shared.and_then(Result::err).as_ref(), count, claims[0].asked))
            }
            (_, answer, _) => answer.expect("the bucket has been charged, or has denied"),
        }
    }
}

impl<K: ?Sized, S: Clone> Clone for FairLimiter<K, S> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), counts: self.counts.clone(), ..*self }
    }
}

impl<K: ?Sized, S> fmt::Debug for FairLimiter<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FairLimiter").field("quota", &self.shared.quota()).finish_non_exhaustive()
    }
}
