//! A layer's lone quota. Nobody can reload it or read its counts, so admitting a request takes
//! only the limiter: no snapshot, no rule matching and no verdict.

use std::net::IpAddr;
use std::sync::Arc;

use crate::engine::Answer;
use crate::policy::{Match, Policy, Rules, Verdict};
use crate::{Limiter, Quota};

#[derive(Clone, Debug)]
pub(super) struct Lone {
    /// Names the rule, groups addresses and owns the table. It is never asked to decide.
    pub(super) policy: Policy,
    rules: Arc<Rules>,
    limiter: Limiter<u64>,
    pub(super) quota: Quota,
}

impl Lone {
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
        Self { limiter: rules.rules[0].buckets[0].limiter.clone(), policy, rules, quota }
    }

    pub(super) fn name(&self) -> &str {
        self.rules.rules[0].name.as_str()
    }

    #[inline(always)]
    pub(super) fn check(&self, address: IpAddr, cost: u64) -> Answer {
        self.limiter.check_n(&self.key(address), cost)
    }

    /// [`check`](Self::check), as the verdict that the policy would have given.
    pub(super) fn decide(&self, address: IpAddr, cost: u64) -> Verdict {
        let rule = &self.rules.rules[0];
        let matched = Match { rule, bucket: &rule.buckets[0], key: self.key(address), cost };
        matched.decides(self.check(address, cost), false)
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
