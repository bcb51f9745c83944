//! The requests that a part of a policy applies to.

use super::networks::Networks;
use crate::policy::request::Request;

pub(crate) struct Exempt {
    pub(crate) networks: Networks,
    pub(crate) users: ahash::HashSet<Box<[u8]>>,
}

/// What a path pattern is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    Exempt {
        closing_slash: bool,
    },
    /// A rule, and which of its patterns.
    Rule(u32, u32),
}

impl Exempt {
    #[inline]
    pub(crate) fn covers(&self, request: &Request<'_>) -> bool {
        request.ip.is_some_and(|ip| self.networks.contains(ip))
            || (!self.users.is_empty() && self.users.contains(request.user))
    }
}
