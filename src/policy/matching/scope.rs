//! Sets of clients and of methods, as `[deny]`, `[exempt]` and rules list them.

use super::networks::Networks;
use super::text::{Digest, Text};
use crate::policy::request::Request;

/// Clients by address or by name.
pub(crate) struct Clients {
    pub(crate) networks: Networks,
    pub(crate) users: ahash::HashSet<Box<[u8]>>,
}

impl Clients {
    pub(crate) fn is_empty(&self) -> bool {
        self.networks.is_empty() && self.users.is_empty()
    }

    /// Whether the request is from one of them, for a set that favours its clients.
    pub(crate) fn contains(&self, request: &Request<'_>) -> bool {
        request.ip.is_some_and(|ip| self.networks.contains(ip)) || self.has_user(request)
    }

    /// The same for a set that restricts its clients. See [`Networks::catches`].
    pub(crate) fn catches(&self, request: &Request<'_>) -> bool {
        self.networks.catches(&request.ip) || self.has_user(request)
    }

    #[inline]
    fn has_user(&self, request: &Request<'_>) -> bool {
        !self.users.is_empty() && self.users.contains(request.user)
    }
}

/// Methods, in upper case.
#[derive(Clone)]
pub(crate) struct Methods(Vec<Text>);

impl Methods {
    pub(crate) fn new(methods: Vec<String>) -> Self {
        Self(methods.into_iter().map(|method| Text::new(method.into_bytes().into())).collect())
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub(crate) fn contains(&self, method: &[u8]) -> bool {
        self.0.iter().any(|listed| listed.is(Digest::of(method), method))
    }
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
