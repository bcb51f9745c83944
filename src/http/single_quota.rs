//! A layer that has only a quota. Nobody can reload it or read its counts, so admitting a request
//! takes only the limiter: no snapshot, no rule matching and no verdict.

use std::net::IpAddr;

use super::response::headers::{self, LimitHeaders, PendingHeaders};
use crate::policy::{AddressLimiter, Policy};
use crate::{Algorithm, Quota};

#[derive(Clone, Debug)]
pub(super) struct SingleQuota {
    limiter: AddressLimiter,
    quota: Quota,
    /// The text of `RateLimit-Policy`.
    described: Box<[u8]>,
}

impl SingleQuota {
    /// `policy` is [`Policy::from_quota`] of `quota`. A leaky bucket may delay and a place has to be
    /// given back, so those have no fast path.
    pub(super) fn new(policy: &Policy, quota: Quota) -> Option<Self> {
        (!matches!(quota.algorithm(), Algorithm::LeakyBucket | Algorithm::Concurrent)).then(|| Self {
            limiter: policy.by_address(),
            quota,
            described: headers::policy("default", quota),
        })
    }

    /// Admits a request of cost 1. `None` has charged nothing.
    #[inline(always)]
    pub(super) fn admit(&self, address: IpAddr, headers: LimitHeaders) -> Option<PendingHeaders> {
        let answer = self.limiter.check(address);
        Some(headers.pending(|| self.described.clone(), &self.quota, answer.as_ref().ok()?))
    }
}
