//! The table of a policy that is one limit by address, for callers that need no verdict.

#![allow(dead_code, reason = "only the layer calls this, and a build may have none")]

use std::net::IpAddr;

use super::rules::Rules;
use crate::Limiter;
use crate::operation::Answer;
use crate::policy::matching::{By, Client, Key, KeyParts, KeySource};
use crate::policy::request::Request;
use crate::stable_hash::StableHasher;

/// Checks the buckets of the policy's first rule, which is by address. It counts nothing, and does
/// not follow a reload.
#[derive(Clone, Debug)]
pub(crate) struct AddressLimiter {
    limiter: Limiter<u64, StableHasher>,
    client: Box<Client>,
    seed: StableHasher,
}

impl AddressLimiter {
    pub(crate) fn new(rules: &Rules) -> Self {
        debug_assert_eq!(rules.rules[0].by, [By::Ip]);
        let limiter = rules.rules[0].plans[0].table.limiter.clone();
        Self { limiter, client: Box::new(rules.scope.client.clone()), seed: rules.seed.clone() }
    }

    #[inline(always)]
    pub(crate) fn check(&self, address: IpAddr) -> Answer {
        self.limiter.check(&if address.is_ipv4() { self.key(address) } else { self.ipv6_key(address) })
    }

    /// Out of line, so that an IPv4 address, which needs no hash, does not pay for building a `Key`.
    #[inline(never)]
    fn ipv6_key(&self, address: IpAddr) -> u64 {
        self.key(address)
    }

    #[inline(always)]
    fn key(&self, address: IpAddr) -> u64 {
        let source = KeySource { request: &Request::new(), address: Some(self.client.address(&address)), method: &[] };
        let key = Key { parts: KeyParts::ADDRESS, source: &source, endpoint: &[] };
        key.hash(&self.seed).expect("the key has its address")
    }
}
