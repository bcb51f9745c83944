//! What the application says about a request.

use std::borrow::Cow;
use std::net::IpAddr;

/// What the application's own authentication knows about a request.
///
/// Put one in the request's extensions ahead of the layer, or return one from the closure of
/// [`RateLimitLayer::identify`](crate::http::RateLimitLayer::identify). What it states comes before
/// what any proxy says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Identity<'a> {
    pub(super) user: Option<Cow<'a, str>>,
    pub(super) plan: Option<Cow<'a, str>>,
    pub(super) cost: Option<u64>,
    pub(super) ip: Option<IpAddr>,
}

impl<'a> Identity<'a> {
    /// Nobody in particular, at a cost of 1.
    pub const fn new() -> Self {
        Self { user: None, plan: None, cost: None, ip: None }
    }

    /// The user, for rules by `user` and for exempt users. Empty text is no user.
    pub fn user(mut self, user: impl Into<Cow<'a, str>>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// The plan, which chooses among a rule's limits.
    pub fn plan(mut self, plan: impl Into<Cow<'a, str>>) -> Self {
        self.plan = Some(plan.into());
        self
    }

    /// How many units the request takes from each rule.
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = Some(cost);
        self
    }

    /// The client's address, where the application knows better than the connection: from the
    /// PROXY protocol, say, or behind a Unix socket.
    pub fn ip(mut self, address: IpAddr) -> Self {
        self.ip = Some(address);
        self
    }
}
