//! A limiter's operations under a quota that is given with the call.

use std::{fmt, hash::Hash};

use super::{Claim, Limiter, Receipt};
use crate::{Allowed, Denied, Error, HashKey, KeyHasher, Quota, algorithm::KeyLimit};

/// An [adjustable](crate::Builder::adjustable) limiter, seen under another quota. Made by
/// [`Limiter::with_quota`].
///
/// Its methods do what the limiter's do, to the same keys. To wait for a turn, give a
/// [`claim`](Self::claim) to [`reserve_all`](crate::reserve_all).
pub struct WithQuota<'a, K: ?Sized, S = KeyHasher> {
    limiter: &'a Limiter<K, S>,
    limit: KeyLimit,
}

impl<K: Hash + ?Sized, S: HashKey<K>> Limiter<K, S> {
    /// This limiter under `quota` in place of its own, for a key that has a limit of its own.
    ///
    /// It takes no lock and allocates nothing, so it can be called for each request. In a window,
    /// what a key has used counts under every quota. In a bucket, the key keeps the time that it owes.
    ///
    /// ```
    /// use weirgate::{Limiter, Quota};
    ///
    /// let limiter = Limiter::builder(Quota::per_month(3)).adjustable().build()?;
    /// assert_eq!(limiter.check_n("acme", 3)?.remaining(), 0);
    /// assert_eq!(limiter.with_quota(Quota::per_month(5))?.check("acme")?.remaining(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the limiter is not [adjustable](crate::Builder::adjustable), or `quota` is out of its range
    /// or has another algorithm. Only a bucket's quota may have another period.
    #[inline(always)]
    pub fn with_quota(&self, quota: Quota) -> Result<WithQuota<'_, K, S>, Error> {
        Ok(self.under(self.key_limit(&quota)?))
    }

    /// `quota` in the form that this limiter computes with.
    #[inline(always)]
    pub(crate) fn key_limit(&self, quota: &Quota) -> Result<KeyLimit, Error> {
        self.engine.key_limit(quota)
    }

    #[inline(always)]
    pub(crate) fn under(&self, limit: KeyLimit) -> WithQuota<'_, K, S> {
        WithQuota { limiter: self, limit }
    }
}

impl<'a, K: Hash + ?Sized, S: HashKey<K>> WithQuota<'a, K, S> {
    /// As [`Limiter::check`].
    #[inline(always)]
    pub fn check(&self, key: &K) -> Result<Allowed, Denied> {
        self.check_n(key, 1)
    }

    /// As [`Limiter::check_n`].
    #[inline(always)]
    pub fn check_n(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.limiter.engine.check(self.limiter.hash(key), cost, self.limit)
    }

    /// As [`Limiter::check_batch_n`].
    #[inline(always)]
    pub fn check_batch_n<'k>(
        &self,
        requests: impl IntoIterator<Item = (&'k K, u64)>,
        each: impl FnMut(usize, Result<Allowed, Denied>),
    ) where
        K: 'k,
    {
        let takes = requests.into_iter().map(|(key, cost)| (self.limiter.hash(key), cost));
        self.limiter.engine.check_batch(takes, self.limit, each);
    }

    /// As [`Limiter::check_with_receipt`].
    pub fn check_with_receipt(&self, key: &K, cost: u64) -> Result<(Allowed, Receipt), Denied> {
        self.claim(key, cost).check_with_receipt()
    }

    /// As [`Limiter::settle`].
    pub fn settle(&self, key: &K, receipt: Receipt, used: u64) -> Result<Allowed, Denied> {
        match used.checked_sub(receipt.cost()) {
            Some(more) => self.charge(key, more),
            None => self.claim(key, receipt.cost() - used).refund(Some(receipt.mark())),
        }
    }

    /// As [`Limiter::peek`].
    pub fn peek(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.claim(key, cost).peek()
    }

    /// As [`Limiter::charge`].
    pub fn charge(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.claim(key, cost).charge()
    }

    /// As [`Limiter::refund`].
    pub fn refund(&self, key: &K, cost: u64) {
        let _ = self.claim(key, cost).refund(None);
    }

    /// As [`Limiter::claim`].
    #[inline]
    pub fn claim(&self, key: &K, cost: u64) -> Claim<'a> {
        self.limiter.claim(key, cost).under(self.limit)
    }

    /// As [`Limiter::condition`].
    #[inline]
    pub fn condition(&self, key: &K, cost: u64) -> Claim<'a> {
        self.limiter.condition(key, cost).under(self.limit)
    }
}

impl<K: ?Sized, S> Clone for WithQuota<'_, K, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: ?Sized, S> Copy for WithQuota<'_, K, S> {}

impl<K: ?Sized, S> fmt::Debug for WithQuota<'_, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WithQuota").field("limiter", self.limiter).finish_non_exhaustive()
    }
}
