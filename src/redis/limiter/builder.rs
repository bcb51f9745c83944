//! The settings of a shared limiter.

use std::sync::Arc;

use super::shared::{Inner, SharedLimiter};
use crate::algorithm::KeyLimit;
use crate::redis::script::key;
use crate::redis::script::quota::{Kind, ScriptQuota};
use crate::redis::{OnOutage, Store};
use crate::{Error, Limiter, Quota};

impl SharedLimiter {
    /// A limiter with the default settings. See [`SharedLimiterBuilder::build`].
    pub fn new(store: &Store, name: &str, quota: Quota) -> Result<Self, Error> {
        Self::builder(store, name, quota).build()
    }

    /// Starts on the settings of the limiter called `name`, of 1 to 64 bytes.
    pub fn builder(store: &Store, name: &str, quota: Quota) -> SharedLimiterBuilder {
        let (store, name, on_outage) = (store.clone(), name.to_owned(), store.decider.on_outage);
        SharedLimiterBuilder { store, name, quota, lease: false, adjustable: false, on_outage, max_keys: None }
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
    adjustable: bool,
    on_outage: OnOutage,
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

    /// Lets each key have a quota of its own, given with [`SharedLimiter::with_quota`].
    ///
    /// An adjustable bucket keeps the time that a key owes, in other Redis keys than a plain one.
    pub fn adjustable(mut self) -> Self {
        self.adjustable = true;
        self
    }

    /// What this limiter answers while Redis does not, in place of the store's setting.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = on_outage;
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
    /// if a leaky bucket, a limit on concurrency or an adjustable limiter is to have leases.
    pub fn build(self) -> Result<SharedLimiter, Error> {
        let Self { store, name, quota, lease, adjustable, on_outage, max_keys } = self;
        key::check_length("the name of a shared limiter", &name)?;
        let outage_quota = store.outage_quota(&quota)?;
        let limit = ScriptQuota::of(&quota, adjustable);
        let no_leases = match limit.kind {
            Kind::Leaky => Some("a leaky bucket gives each request its own turn"),
            Kind::Concurrent => Some("a limit on concurrency counts each place until it is given back"),
            _ => adjustable.then_some("an adjustable limiter may give each check another quota"),
        };
        if let Some(why) = no_leases.filter(|_| lease) {
            return Err(quota.refusal(&format!("{why}, so it takes no leases")));
        }

        let mut local = Limiter::builder(outage_quota).clock(store.runner().clock.clone());
        // Without outages to meet, the table only says which quotas `with_quota` may be given.
        if let Some(max_keys) = if on_outage == OnOutage::Local { max_keys } else { Some(1) } {
            local = local.max_keys(max_keys);
        }
        if adjustable {
            local = local.adjustable();
        }
        let local = (adjustable || on_outage == OnOutage::Local).then(|| local.build()).transpose()?;
        let salt = store.decider.cache.salt(&name, limit, lease);
        let inner = Arc::new(Inner { store, name, lease, on_outage, salt, local, waiters: Default::default() });
        Ok(SharedLimiter { inner, quota, limit, local_limit: KeyLimit::NONE })
    }
}
