//! A policy that is counted in this process or in Redis, behind one type.

use super::single_quota::SingleQuota;
use crate::Quota;
use crate::policy::{Policy, Request, Verdict};
#[cfg(feature = "redis")]
use crate::redis::SharedPolicy;

/// What a layer or a server enforces, wherever it is counted: a [`Quota`], a [`Policy`], or with the
/// feature `redis` a `SharedPolicy`. Each converts to it, and clones share their buckets.
#[derive(Clone, Debug)]
pub struct Limits(pub(super) Source);

#[derive(Clone, Debug)]
pub(super) enum Source {
    Local(Policy),
    Quota(SingleQuota),
    #[cfg(feature = "redis")]
    Shared(SharedPolicy),
}

impl Limits {
    /// This process's side of the policy: its rules, client settings and counters. Reload it here.
    #[inline]
    pub fn policy(&self) -> &Policy {
        match &self.0 {
            Source::Local(policy) | Source::Quota(SingleQuota { policy, .. }) => policy,
            #[cfg(feature = "redis")]
            Source::Shared(policy) => policy.local(),
        }
    }

    /// Charges every rule that applies to `request`, or none of them. It waits only for Redis.
    pub async fn check(&self, request: &Request<'_>) -> Verdict {
        match &self.0 {
            // Boxed, so that a local policy does not move a large future for each request.
            #[cfg(feature = "redis")]
            Source::Shared(policy) => Box::pin(policy.check(request)).await,
            _ => self.policy().check(request),
        }
    }
}

impl From<Policy> for Limits {
    fn from(policy: Policy) -> Self {
        Self(Source::Local(policy))
    }
}

#[cfg(feature = "redis")]
impl From<SharedPolicy> for Limits {
    fn from(policy: SharedPolicy) -> Self {
        Self(Source::Shared(policy))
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
        Self(Source::Quota(SingleQuota::new(quota)))
    }
}
