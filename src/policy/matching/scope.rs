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

/// The header in which a `POST` names the method that it stands for.
const METHOD_OVERRIDE: &str = "x-http-method-override";

/// Methods, in upper case.
#[derive(Clone, Debug)]
pub(crate) struct Methods(Vec<Text>);

impl Methods {
    pub(super) const ALL: Self = Self(Vec::new());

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

    /// Whether a rule with these methods applies to `request`, whose method is `method` in upper case.
    #[inline(always)]
    pub(crate) fn catch(&self, method: &[u8], request: &Request<'_>) -> bool {
        self.is_empty() || self.contains(method) || self.counted_as(method, request).is_some()
    }

    /// The listed method that the request counts as, in place of its own.
    /// `HEAD` runs the handler of `GET`, and a `POST` can name
    /// another method in a header, as Rails allows.
    #[inline(never)]
    pub(super) fn counted_as(&self, method: &[u8], request: &Request<'_>) -> Option<&[u8]> {
        let listed = |name: &[u8]| self.0.iter().map(|text| &*text.bytes).find(|own| own.eq_ignore_ascii_case(name));
        let handled =
            |name: &[u8]| listed(b"GET").filter(|_| name.eq_ignore_ascii_case(b"HEAD")).or_else(|| listed(name));
        match method {
            b"HEAD" => handled(method),
            b"POST" if !self.is_empty() && !self.contains(method) => handled(request.header(METHOD_OVERRIDE)),
            _ => None,
        }
    }
}
