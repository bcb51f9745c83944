//! What the application says about a request.

use std::borrow::Cow;
use std::net::IpAddr;

use super::extras::{Extras, put};
use crate::Quota;

/// What the application's own authentication knows about a request.
///
/// Put one in the request's extensions ahead of the layer, or return one from the closure of
/// [`RateLimitLayer::identify`](crate::http::RateLimitLayer::identify). What it states comes before
/// what any proxy says. A unit, rule or limit that the policy cannot take is answered with a 500.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Identity<'a> {
    pub(super) user: Option<Cow<'a, str>>,
    pub(super) plan: Option<Cow<'a, str>>,
    pub(super) cost: Option<u64>,
    pub(super) ip: Option<IpAddr>,
    pub(super) extras: Option<Box<Extras<'a>>>,
}

impl<'a> Identity<'a> {
    /// Nobody in particular, at a cost of 1.
    pub const fn new() -> Self {
        Self { user: None, plan: None, cost: None, ip: None, extras: None }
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

    /// How many units the request takes from each rule that has no `unit`.
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = Some(cost);
        self
    }

    /// What the request takes from the rules that count `unit`. It may be an estimate, which the
    /// handler corrects through [`Usage`](crate::http::Usage).
    pub fn unit_cost(mut self, unit: impl Into<Cow<'a, str>>, cost: u64) -> Self {
        put(&mut self.extras.get_or_insert_default().costs, unit.into(), cost);
        self
    }

    /// This caller's own limit under an `adjustable` rule, from your database, say.
    pub fn limit(mut self, rule: impl Into<Cow<'a, str>>, limit: Quota) -> Self {
        put(&mut self.extras.get_or_insert_default().limits, rule.into(), limit);
        self
    }

    /// Applies only these rules, and `[deny]`. Use it where a proxy has already checked the others.
    pub fn rules(mut self, rules: impl IntoIterator<Item = impl Into<Cow<'a, str>>>) -> Self {
        self.extras.get_or_insert_default().rules = Some(rules.into_iter().map(Into::into).collect());
        self
    }

    /// Leaves out these rules, which another check of the same request applies.
    pub fn except_rules(mut self, rules: impl IntoIterator<Item = impl Into<Cow<'a, str>>>) -> Self {
        self.extras.get_or_insert_default().except = rules.into_iter().map(Into::into).collect();
        self
    }

    /// The prefix that the server has taken off the request's path. See [`Request::mount`](crate::policy::Request::mount).
    pub fn mount(mut self, prefix: impl Into<Cow<'a, str>>, trusted: bool) -> Self {
        self.extras.get_or_insert_default().mount = (prefix.into(), trusted);
        self
    }

    /// The client's address, where the application knows better than the connection: from the
    /// PROXY protocol, say, or behind a Unix socket.
    pub fn ip(mut self, address: IpAddr) -> Self {
        self.ip = Some(address);
        self
    }
}
