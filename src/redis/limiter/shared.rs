//! The shared limiter's verbs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::wait::{Waiters, wait};
use crate::algorithm::KeyLimit;
use crate::clock::nanos;
use crate::policy::runtime::entry::{Charged, Op};
use crate::redis::cache::keys::CacheAnswer;
use crate::redis::decision::part::Part;
use crate::redis::script::key::{Identity, SharedKey};
use crate::redis::script::quota::ScriptQuota;
use crate::redis::{Answer, OnOutage, Source, Store};
use crate::{Allowed, Error, ErrorKind, Limiter, Quota};

const ANSWERED: &str = "a lone shared part is always answered";

/// A quota for each key, held across all the servers that use the same Redis, prefix and name.
///
/// Keys are bytes, since what `Hash` writes differs between builds. Clones are cheap.
#[derive(Clone)]
pub struct SharedLimiter {
    pub(super) inner: Arc<Inner>,
    pub(super) quota: Quota,
    pub(super) limit: ScriptQuota,
    /// This server's share of `quota`, where that is not the quota of the table for outages.
    pub(super) local_limit: KeyLimit,
}

pub(super) struct Inner {
    pub store: Store,
    pub name: String,
    pub lease: bool,
    pub on_outage: OnOutage,
    /// Sets this limit's entries in the cache apart from those of the store's others.
    pub salt: u64,
    /// The limit for outages, if they are met with one.
    pub local: Option<Limiter<u64>>,
    pub waiters: Waiters,
}

/// What a check was charged, and where. Give it to [`SharedLimiter::settle`], once, with the same
/// limiter and key.
///
/// Dropping it keeps the charge. That of a denied check has a cost of zero.
#[derive(Clone, Copy, Debug)]
pub struct SharedReceipt {
    cost: u64,
    charged: Option<Charged>,
}

impl SharedReceipt {
    /// The units that were charged.
    pub fn cost(&self) -> u64 {
        self.cost
    }
}

impl SharedLimiter {
    /// Charges `key` one unit, if it has one.
    #[inline]
    pub async fn check(&self, key: impl AsRef<[u8]>) -> Answer {
        self.check_n(key, 1).await
    }

    /// Charges `key` the whole of `cost`, or nothing.
    ///
    /// If the future is dropped once the call has been sent, the charge of `cost` stands. Only a
    /// place in flight is then given back.
    #[inline]
    pub async fn check_n(&self, key: impl AsRef<[u8]>, cost: u64) -> Answer {
        // A loop of checks that never reach Redis must not starve the tasks that talk to it.
        tokio::task::coop::consume_budget().await;
        let key = self.key(key.as_ref());
        match self.inner.store.decider.cache.ask(&key, cost) {
            CacheAnswer::Denied(denied) => Answer::new(Err(denied), Source::Cache),
            CacheAnswer::Spent(allowed, ..) => Answer::new(Ok(allowed), Source::Lease),
            // Boxed, so that the answers above do not pay for moving a large future.
            CacheAnswer::Nothing => Box::pin(self.take(key, cost, u64::MAX)).await.0,
        }
    }

    /// As [`check_n`](Self::check_n), for a cost that is an estimate or a place in flight.
    pub async fn check_with_receipt(&self, key: impl AsRef<[u8]>, cost: u64) -> (Answer, SharedReceipt) {
        tokio::task::coop::consume_budget().await;
        let (answer, charged) = self.take(self.key(key.as_ref()), cost, u64::MAX).await;
        (answer, SharedReceipt { cost: if charged.is_some() { cost } else { 0 }, charged })
    }

    /// Replaces the cost on `receipt` with what was `used`, as [`Limiter::settle`] does. More is always
    /// charged; less is given back as far as the charge still counts. With 0 it frees a place in flight.
    ///
    /// # Errors
    ///
    /// As for [`charge`](Self::charge).
    pub async fn settle(&self, key: impl AsRef<[u8]>, receipt: SharedReceipt, used: u64) -> Result<(), Error> {
        let (op, cost) = match used.checked_sub(receipt.cost) {
            Some(0) => return Ok(()),
            Some(more) => (Op::Charge, more),
            None => (Op::Refund(receipt.charged), receipt.cost - used),
        };
        self.update(key.as_ref(), op, cost).await.map(drop)
    }

    /// Asks Redis whether `cost` fits, and charges nothing. Leased tokens count as used.
    pub async fn peek(&self, key: impl AsRef<[u8]>, cost: u64) -> Answer {
        self.look(key.as_ref(), cost, false).await
    }

    /// A peek, which the table for outages `follows` or not.
    pub(in crate::redis) async fn look(&self, key: &[u8], cost: u64, follows: bool) -> Answer {
        let mut part = self.part(self.key(key), Op::Probe, cost);
        part.follows_peek = follows;
        self.inner.store.decider.peek(std::slice::from_mut(&mut part)).await;
        part.answer.expect(ANSWERED)
    }

    /// Charges `cost` whether or not it fits, for a cost that is known only once the work is done.
    /// The key is then denied until its debt has drained. Returns where it stands.
    ///
    /// # Errors
    ///
    /// If Redis did not answer in time. It may have made the change all the same, so a second try
    /// can make it twice. This server's limit for outages gets it in any case.
    pub async fn charge(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<Allowed, Error> {
        self.update(key.as_ref(), Op::Charge, cost).await
    }

    /// Gives `key` back up to `cost` units, but no more than it has used.
    ///
    /// Other servers may go on denying the key for up to a second.
    ///
    /// # Errors
    ///
    /// As for [`charge`](Self::charge).
    pub async fn refund(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<(), Error> {
        self.update(key.as_ref(), Op::Refund(None), cost).await.map(drop)
    }

    /// Forgets all that `key` has used. Other servers may go on denying it for up to a second, and
    /// the tokens that they have on lease come on top of the new limit.
    ///
    /// # Errors
    ///
    /// If Redis did not answer in time. It may have reset the key all the same.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        self.update(key.as_ref(), Op::Reset, 0).await.map(drop)
    }

    /// Waits until `cost` is admitted, for `max_wait` at most. A leaky bucket's delay is waited out too.
    ///
    /// One server's waiters for a key go in order, and only the first of them asks Redis. Nothing is
    /// reserved: a dropped waiter wastes no turn, a [`charge`](Self::charge) holds up those that already
    /// wait, and a plain check or another server can go first.
    ///
    /// The answer is a denial once the cost cannot be admitted in time. A cost above the capacity is
    /// taken in pieces, and those already taken then stay charged.
    pub async fn wait(&self, key: impl AsRef<[u8]>, cost: u64, max_wait: Duration) -> Answer {
        let (key, Inner { store, waiters, .. }) = (self.key(key.as_ref()), &*self.inner);
        let take = |cost, max_delay| async move { Box::pin(self.take(key, cost, max_delay)).await.0 };
        wait(waiters, &store.runner().clock, key.id, &self.quota, cost, nanos(max_wait), take).await
    }

    /// This limiter under `quota` in place of its own, for a key that has a limit of its own.
    ///
    /// In a window, what a key has used counts under every quota. In a bucket, the key keeps the time
    /// that it owes.
    ///
    /// # Errors
    ///
    /// If the limiter is not [adjustable](super::SharedLimiterBuilder::adjustable), as for
    /// [`Limiter::with_quota`], or if Redis cannot hold `quota`.
    pub fn with_quota(&self, quota: Quota) -> Result<Self, Error> {
        let Some(local) = self.inner.local.as_ref().filter(|_| self.limit.adjustable) else {
            return Err(
                quota.error(ErrorKind::Mismatch, "the limiter takes no other quota; build it with adjustable()")
            );
        };
        let local_limit = local.key_limit(&self.inner.store.outage_quota(&quota)?)?;
        Ok(Self { inner: self.inner.clone(), quota, limit: ScriptQuota::of(&quota, true), local_limit })
    }

    /// The quota of each key.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    #[inline]
    fn key<'a>(&'a self, identity: &'a [u8]) -> SharedKey<'a> {
        let Inner { store, name, lease, salt, .. } = &*self.inner;
        let id = store.decider.cache.seed.hash_one((*salt, identity));
        SharedKey { name, limit: self.limit, lease: *lease, identity: Identity::Bytes(identity), id }
    }

    fn part<'a>(&'a self, key: SharedKey<'a>, op: Op, cost: u64) -> Part<'a> {
        let local = self.inner.local.as_ref().map(|limiter| limiter.claim(&key.id, cost).under(self.local_limit));
        Part::new(Some(key), local, self.quota, (op, cost), self.inner.on_outage)
    }

    async fn take(&self, key: SharedKey<'_>, cost: u64, max_delay: u64) -> (Answer, Option<Charged>) {
        let mut part = self.part(key, Op::Take, cost);
        part.max_delay = max_delay;
        self.inner.store.decider.begin(std::slice::from_mut(&mut part));
        self.inner.store.decider.check(std::slice::from_mut(&mut part)).await;
        (part.answer.expect(ANSWERED), part.charged())
    }

    async fn update(&self, key: &[u8], op: Op, cost: u64) -> Result<Allowed, Error> {
        let (decider, mut part) = (&self.inner.store.decider, self.part(self.key(key), op, cost));
        decider.update(std::slice::from_mut(&mut part)).await;
        if let Some(Ok(confirmed)) = part.answer.map(|answer| answer.result()) {
            return Ok(confirmed);
        }
        let here = part.local.as_ref().and_then(|claim| op.apply(claim).ok());
        here.filter(|_| !part.is_in_redis()).ok_or_else(|| decider.runner.unavailable())
    }
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("name", &self.inner.name)
            .field("quota", &self.quota)
            .field("lease", &self.inner.lease)
            .finish_non_exhaustive()
    }
}
