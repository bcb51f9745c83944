//! A layer's lone quota. Nobody can reload it or read its counts, so admitting a request takes
//! only the limiter: no snapshot, no rule matching and no verdict.

use std::net::IpAddr;
use std::sync::Arc;

use super::headers::{self, LimitHeaders, Report};
use crate::policy::{Match, Policy, Rules, Verdict};
use crate::{Algorithm, Limiter, Quota};

#[derive(Clone, Debug)]
pub(super) struct SingleQuota {
    /// Names the rule, groups addresses and owns the table. It is never asked to decide.
    pub(super) policy: Policy,
    rules: Arc<Rules>,
    limiter: Limiter<u64>,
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
        let rules = Arc::clone(policy.snapshot().rules());
        Self {
            limiter: rules.rules[0].buckets[0].limiter.clone(),
            may_delay: quota.algorithm() == Algorithm::LeakyBucket,
            described: headers::policy(rules.rules[0].name.as_str(), quota),
            policy,
            quota,
            rules,
        }
    }

    /// Admits a request of cost 1 that need not wait. `None` has charged nothing.
    #[inline(always)]
    pub(super) fn admit(&self, address: IpAddr, headers: LimitHeaders) -> Option<Report> {
        if self.may_delay {
            return None;
        }
        let allowed = self.limiter.check(&self.key(address)).ok()?;
        Some(headers.report(|| self.described.clone(), &self.quota, allowed))
    }

    /// Decides any request, with the verdict that the policy would have given.
    pub(super) fn decide(&self, address: IpAddr, cost: u64) -> Verdict {
        let rule = &self.rules.rules[0];
        let matched = Match { rule, bucket: &rule.buckets[0], key: self.key(address), cost };
        matched.decides(self.limiter.check_n(&matched.key, cost), false)
    }

    /// An IPv6 client's /64. IPv4 takes the place of `ffff:ffff::/32`, from which nothing is sent.
    #[inline(always)]
    fn key(&self, address: IpAddr) -> u64 {
        match self.rules.client.group(address) {
            IpAddr::V4(address) => u64::MAX << 32 | u64::from(address.to_bits()),
            IpAddr::V6(network) => (network.to_bits() >> 64) as u64,
        }
    }
}
