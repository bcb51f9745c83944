//! The table of a policy that is one limit by address, for callers that need no verdict.

#![allow(dead_code, reason = "only the layer calls this, and a build may have none")]

use std::net::IpAddr;

use super::rules::Rules;
use crate::Limiter;
use crate::operation::Answer;
use crate::policy::matching::{By, Client, Key, KeyParts};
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
        let address = Some(self.client.address(&address));
        let key =
            Key { parts: KeyParts::ADDRESS, request: &Request::new(), address: &address, method: &[], endpoint: &[] };
        self.limiter.check(&key.hash(&self.seed).expect("the key has its address"))
    }
}
