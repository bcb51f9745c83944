//! A layer's lone quota. Nobody can reload it or read its counts, so admitting a request takes
//! only the limiter: no snapshot, no rule matching and no verdict.

use std::net::IpAddr;

use super::headers::{self, LimitHeaders, Report};
use crate::policy::{AddressLimiter, Policy};
use crate::{Algorithm, Quota};

#[derive(Clone, Debug)]
pub(super) struct SingleQuota {
    /// Names the rule, groups addresses and owns the table. It decides what `admit` leaves.
    pub(super) policy: Policy,
    limiter: AddressLimiter,
    may_delay: bool,
    quota: Quota,
    /// The text of `RateLimit-Policy`.
    described: Box<[u8]>,
}

impl SingleQuota {
    /// # Panics
    ///
    /// If no limiter can hold the quota.
    #[track_caller]
    pub(super) fn new(quota: Quota) -> Self {
        let policy = match Policy::from_quota(quota) {
            Ok(policy) => policy,
            Err(error) => panic!("{error}"),
        };
        Self {
            limiter: policy.by_address(),
            may_delay: quota.algorithm() == Algorithm::LeakyBucket,
            described: headers::policy("default", quota),
            policy,
            quota,
        }
    }

    /// Admits a request of cost 1 that need not wait. `None` has charged nothing.
    #[inline(always)]
    pub(super) fn admit(&self, address: IpAddr, headers: LimitHeaders) -> Option<Report> {
        if self.may_delay {
            return None;
        }
        let allowed = self.limiter.check(address).ok()?;
        Some(headers.report(|| self.described.clone(), &self.quota, allowed))
    }
}
