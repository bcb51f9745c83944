//! A policy that is counted in this process or in Redis, behind one type.

use std::time::Duration;

use crate::Quota;
use crate::policy::{AcquireError, Ban, BanTarget, Decision, Error, Policy, Request, Settlement, Verdict};
#[cfg(feature = "redis")]
use crate::redis::SharedPolicy;

/// What a layer or a server enforces, wherever it is counted: a [`Quota`], a [`Policy`], or with the
/// feature `redis` a `SharedPolicy`. Each converts to it, and clones share their buckets.
///
/// It has the verbs of a [`Policy`]. All but `acquire` wait only for Redis.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(super) backend: Backend,
}

#[derive(Clone, Debug)]
pub(super) enum Backend {
    Local(Policy),
    #[cfg(feature = "redis")]
    Shared(SharedPolicy),
}

/// Calls the verb of either kind of policy, as it is written for a local one.
macro_rules! dispatch {
    ($limits:ident.$verb:ident($($argument:ident),*) $(.$wait:tt)?) => {
        match &$limits.backend {
            Backend::Local(policy) => policy.$verb($($argument),*)$(.$wait)?,
            // Boxed, so that a local policy does not move a large future for each request.
            #[cfg(feature = "redis")]
            Backend::Shared(policy) => Box::pin(policy.$verb($($argument),*)).await,
        }
    };
}

impl Limits {
    /// This process's side of the policy: its rules, client settings and counters. Reload it here.
    #[inline]
    pub fn policy(&self) -> &Policy {
        match &self.backend {
            Backend::Local(policy) => policy,
            #[cfg(feature = "redis")]
            Backend::Shared(policy) => policy.local(),
        }
    }

    /// See [`Policy::check`].
    pub async fn check(&self, request: &Request<'_>) -> Verdict {
        dispatch!(self.check(request))
    }

    /// See [`Policy::try_check`].
    pub async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        dispatch!(self.try_check(request))
    }

    /// See [`Policy::peek`].
    pub async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        dispatch!(self.peek(request))
    }

    /// See [`Policy::settle`].
    pub async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        dispatch!(self.settle(request, settlement))
    }

    /// See [`Policy::reset`].
    pub async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        dispatch!(self.reset(request))
    }

    /// See [`Policy::acquire`].
    pub async fn acquire(&self, request: &Request<'_>, max_wait: Duration) -> Result<Decision, AcquireError> {
        dispatch!(self.acquire(request, max_wait).await)
    }

    /// See [`Policy::pause`].
    pub async fn pause(&self, request: &Request<'_>, duration: Duration) -> Result<(), Error> {
        dispatch!(self.pause(request, duration).await)
    }

    /// See [`Policy::refund`].
    pub async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        dispatch!(self.refund(request))
    }

    /// See [`Policy::ban`].
    pub async fn ban(&self, target: &BanTarget, duration: Duration) -> Result<Ban, Error> {
        dispatch!(self.ban(target, duration))
    }

    /// See [`Policy::unban`].
    pub async fn unban(&self, target: &BanTarget) -> Result<bool, Error> {
        dispatch!(self.unban(target))
    }

    /// See [`Policy::bans`].
    pub async fn bans(&self) -> Result<Vec<Ban>, Error> {
        dispatch!(self.bans())
    }
}

impl From<Policy> for Limits {
    fn from(policy: Policy) -> Self {
        Self { backend: Backend::Local(policy) }
    }
}

#[cfg(feature = "redis")]
impl From<SharedPolicy> for Limits {
    fn from(policy: SharedPolicy) -> Self {
        Self { backend: Backend::Shared(policy) }
    }
}

/// One rule named `default`, by client address.
///
/// # Panics
///
/// If no limiter can hold the quota. [`Policy::from_quota`] returns that as an error.
impl From<Quota> for Limits {
    #[track_caller]
    fn from(quota: Quota) -> Self {
        match Policy::from_quota(quota) {
            Ok(policy) => policy.into(),
            Err(error) => panic!("{error}"),
        }
    }
}
