//! A request's question to a policy that is counted in Redis.

use std::net::IpAddr;

use http::request::Parts;
use smallvec::SmallVec;

use super::caller::{Caller, Warnings};
use crate::policy::Verdict;
use crate::redis::SharedPolicy;

/// Owns what a [`Caller`] borrows, so that it can wait for the answer.
pub(super) struct Question {
    policy: SharedPolicy,
    peer: Option<IpAddr>,
    address: Option<IpAddr>,
    user: SmallVec<[u8; 40]>,
    plan: SmallVec<[u8; 16]>,
    cost: u64,
}

impl Question {
    pub(super) fn new(policy: &SharedPolicy, caller: &Caller<'_>, peer: Option<IpAddr>) -> Self {
        let &Caller { address, user, plan, cost } = caller;
        Self { policy: policy.clone(), peer, address, user: user.into(), plan: plan.into(), cost }
    }

    /// Charges the request. A denial is left for the gate to count.
    pub(super) async fn ask(&self, request: &Parts, warnings: &Warnings) -> Verdict {
        let caller = Caller { address: self.address, user: &self.user, plan: &self.plan, cost: self.cost };
        let snapshot = self.policy.local().snapshot();
        let verdict =
            self.policy.admit(&snapshot, &caller.request(request), &mut None).await.unwrap_or(Verdict::INVALID);
        if !verdict.is_allowed() {
            warnings.on_denial(request, self.peer, snapshot.client());
        }
        verdict
    }
}
