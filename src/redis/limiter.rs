//! One quota, shared by every server that uses the same store and name.

use std::fmt;
use std::sync::Arc;

use super::cache::leases::CacheAnswer;
use super::decision::part::Part;
use super::script::key;
use super::script::key::SharedKey;
use super::script::state::{Kind, ScriptQuota};
use super::script::wire::{self, Op, Record};
use super::transport::call::Failure;
use super::{Answer, OnOutage, Source, Store};
use crate::{Error, Limiter, Quota};

/// A quota for each key, held across all the servers that use the same Redis, prefix and name.
///
/// Keys are bytes, since what `Hash` writes differs between builds. Clones are cheap.
#[derive(Clone)]
pub struct SharedLimiter(Arc<Inner>);

struct Inner {
    store: Store,
    name: String,
    quota: Quota,
    shape: ScriptQuota,
    lease: bool,
    /// Sets this limit's notes apart from those of the store's others.
    salt: u64,
    /// The limit for outages, if they are met with one.
    local: Option<Limiter<u64>>,
}

impl SharedLimiter {
    /// A limiter with the default settings. See [`SharedLimiterBuilder::build`].
    pub fn new(store: &Store, name: &str, quota: Quota) -> Result<Self, Error> {
        Self::builder(store, name, quota).build()
    }

    /// Starts on the settings of the limiter called `name`, of 1 to 64 bytes.
    pub fn builder(store: &Store, name: &str, quota: Quota) -> SharedLimiterBuilder {
        SharedLimiterBuilder { store: store.clone(), name: name.to_owned(), quota, lease: false, max_keys: None }
    }

    /// Charges `key` one unit, if it has one.
    #[inline]
    pub async fn check(&self, key: impl AsRef<[u8]>) -> Answer {
        self.check_n(key, 1).await
    }

    /// Charges `key` the whole of `cost`, or nothing.
    ///
    /// If the future is dropped once the call has been sent, the charge of `cost` stands.
    #[inline]
    pub async fn check_n(&self, key: impl AsRef<[u8]>, cost: u64) -> Answer {
        // A loop of checks that never reach Redis must not starve the tasks that talk to it.
        tokio::task::coop::consume_budget().await;
        let subject = self.0.subject(key.as_ref());
        match self.0.store.0.recall(subject.id, &subject.shape, cost) {
            CacheAnswer::Denied(denied) => Answer::new(Err(denied), Source::Cache),
            CacheAnswer::Spent(allowed, ..) => Answer::new(Ok(allowed), Source::Lease),
            // Boxed, so that the answers above do not pay for moving a large future.
            CacheAnswer::Nothing => Box::pin(self.0.decide(subject, cost)).await,
        }
    }

    /// Asks Redis whether `cost` fits, and charges nothing. Leased tokens count as used.
    pub async fn peek(&self, key: impl AsRef<[u8]>, cost: u64) -> Answer {
        let Inner { store: Store(store), shape, local, .. } = &*self.0;
        let subject = self.0.subject(key.as_ref());
        let result = match self.0.call(&subject, Op::Peek { cost }).await {
            Ok(Record::Fits { before, .. }) => Ok(before.peeked(shape, cost)),
            Ok(Record::Refused(reading)) => Err(reading.denied(shape, cost, cost, 0)),
            _ => return store.outage_answer(shape, cost, || Some(local.as_ref()?.peek(&subject.id, cost))),
        };
        Answer::new(result, Source::Redis)
    }

    /// Gives `key` back up to `cost` units, but no more than it has used.
    ///
    /// Other servers may go on denying the key for up to a second.
    ///
    /// # Errors
    ///
    /// If Redis did not answer in time. It may have made the refund all the same. This server's
    /// limit for outages gets it in any case.
    pub async fn refund(&self, key: impl AsRef<[u8]>, cost: u64) -> Result<(), Error> {
        let subject = self.0.subject(key.as_ref());
        let outcome = self.0.call(&subject, Op::Refund { units: cost }).await;
        self.0.store.0.forget(subject.id, false);
        if let Some(local) = &self.0.local {
            local.refund(&subject.id, cost);
        }
        outcome.map(drop)
    }

    /// Forgets all that `key` has used. Other servers may go on denying it for up to a second, and
    /// the tokens that they have on lease come on top of the new limit.
    ///
    /// # Errors
    ///
    /// If Redis did not answer in time. It may have reset the key all the same.
    pub async fn reset(&self, key: impl AsRef<[u8]>) -> Result<(), Error> {
        let subject = self.0.subject(key.as_ref());
        let outcome = self.0.call(&subject, Op::Reset).await;
        self.0.store.0.forget(subject.id, true);
        if let Some(local) = &self.0.local {
            local.reset(&subject.id);
        }
        outcome.map(drop)
    }

    /// The quota of each key.
    pub fn quota(&self) -> Quota {
        self.0.quota
    }
}

impl Inner {
    #[inline]
    fn subject<'a>(&'a self, identity: &'a [u8]) -> SharedKey<'a> {
        let id = self.store.0.seed.hash_one((self.salt, identity));
        SharedKey { name: &self.name, shape: self.shape, lease: self.lease, identity, id }
    }

    async fn decide(&self, subject: SharedKey<'_>, cost: u64) -> Answer {
        let local = self.local.as_ref().map(|limiter| limiter.claim(&subject.id, cost));
        let mut parts = [Part::new(Some(subject), local, &self.quota, cost)];
        self.store.0.decide(&mut parts).await;
        parts[0].answer.expect("a lone part is always answered")
    }

    async fn call(&self, subject: &SharedKey<'_>, op: Op) -> Result<Record, Error> {
        let store = &self.store.0;
        let records =
            store.router.call(wire::group([store.step_for(subject, op)])).await.map(|reply| wire::records(&reply));
        match records.as_deref() {
            Ok([Record::Foreign]) => store.report_foreign(subject),
            Ok(&[record]) => return Ok(record),
            Err(Failure::Overloaded) => return Err(Error::new("too many checks are waiting for Redis")),
            _ => {}
        }
        Err(store.unavailable())
    }
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("name", &self.0.name)
            .field("quota", &self.0.quota)
            .field("lease", &self.0.lease)
            .finish_non_exhaustive()
    }
}

/// The settings of a [`SharedLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SharedLimiterBuilder {
    store: Store,
    name: String,
    quota: Quota,
    lease: bool,
    max_keys: Option<usize>,
}

impl SharedLimiterBuilder {
    /// Whether this server takes a busy key's tokens in batches and spends them without Redis.
    /// Off by default.
    ///
    /// Each server then holds up to a tenth of the capacity for up to half a second, which it may
    /// spend that much later than it was charged, and which other servers are denied meanwhile.
    pub fn lease(mut self, lease: bool) -> Self {
        self.lease = lease;
        self
    }

    /// The size of the table that [`OnOutage::Local`] uses, as for a local [`Limiter`].
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = Some(max_keys);
        self
    }

    /// Builds the limiter. It does not talk to Redis.
    ///
    /// # Errors
    ///
    /// If the name's length is wrong, if Redis or the table for outages cannot hold the quota, or
    /// if a leaky bucket is to have leases.
    pub fn build(self) -> Result<SharedLimiter, Error> {
        let Self { store, name, quota, lease, max_keys } = self;
        key::check_length("the name of a shared limiter", &name)?;
        let outage_quota = store.0.outage_quota(&quota)?;
        let shape = ScriptQuota::of(&quota);
        if lease && shape.kind == Kind::Leaky {
            return Err(quota.refusal("a leaky bucket gives each request its own turn, so it takes no leases"));
        }
        let mut local = Limiter::builder(outage_quota).clock(store.0.clock.clone());
        if let Some(max_keys) = max_keys {
            local = local.max_keys(max_keys);
        }
        let local = (store.0.on_outage == OnOutage::Local).then(|| local.build()).transpose()?;
        let salt = store.0.seed.hash_one((&name, shape, lease));
        Ok(SharedLimiter(Arc::new(Inner { store, name, quota, shape, lease, salt, local })))
    }
}
