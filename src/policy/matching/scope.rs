//! Sets of clients and of methods, as `[deny]`, `[exempt]` and rules list them.

use super::networks::Networks;
use super::path::Buffer;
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

/// A request's method.
#[derive(Clone, Copy)]
pub(crate) struct Method<'a> {
    /// In upper case.
    pub(super) text: &'a [u8],
    /// One of the usual methods has a bit of its own, and the rest share [`OTHER`].
    pub(crate) bit: u8,
}

const HEAD: u8 = 1 << 6;
const OTHER: u8 = 1 << 7;

impl<'a> Method<'a> {
    pub(crate) const NONE: Self = Self { text: &[], bit: OTHER };

    pub(crate) fn new(text: &[u8], buffer: &'a mut Buffer) -> Self {
        buffer.extend(text.iter().map(u8::to_ascii_uppercase));
        Self { text: buffer, bit: Self::bit(buffer) }
    }

    /// One of the usual methods as it is written, or none at all.
    #[inline(always)]
    pub(crate) fn usual(text: &'a [u8]) -> Option<Self> {
        Some(Self { text, bit: Self::bit(text) }).filter(|method| method.bit != OTHER || text.is_empty())
    }

    #[inline(always)]
    fn bit(text: &[u8]) -> u8 {
        let usual: [&[u8]; 7] = [b"GET", b"POST", b"PUT", b"DELETE", b"PATCH", b"OPTIONS", b"HEAD"];
        usual.iter().position(|usual| *usual == text).map_or(OTHER, |place| 1 << place)
    }
}

/// Methods, in upper case.
#[derive(Clone, Debug)]
pub(crate) struct Methods {
    listed: Vec<Box<[u8]>>,
    /// The bits of the usual ones.
    bits: u8,
    /// The bits of the methods to which a rule with this list applies, and which count as themselves there.
    pub(crate) plain: u8,
}

impl Methods {
    pub(super) const ALL: Self = Self { listed: Vec::new(), bits: 0, plain: u8::MAX };

    pub(crate) fn new(methods: Vec<String>) -> Self {
        let bits = methods.iter().fold(0, |bits, method| bits | Method::bit(method.as_bytes())) & !OTHER;
        let plain = if methods.is_empty() { u8::MAX } else { bits & !HEAD };
        Self { listed: methods.into_iter().map(|method| method.into_bytes().into()).collect(), bits, plain }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    #[inline(always)]
    pub(crate) fn contains(&self, method: &Method<'_>) -> bool {
        self.has_bit(method) || method.bit == OTHER && self.lists(method.text)
    }

    /// [`contains`](Self::contains), for a [usual](Method::usual) method.
    #[inline(always)]
    pub(crate) fn has_bit(&self, method: &Method<'_>) -> bool {
        self.bits & method.bit != 0
    }

    #[inline(never)]
    fn lists(&self, method: &[u8]) -> bool {
        self.listed.iter().any(|listed| **listed == *method)
    }

    /// Whether [`catch`](Self::catch) is true at a glance, and the method counts as itself.
    #[inline(always)]
    pub(crate) fn surely_catch(&self, method: &Method<'_>) -> bool {
        self.plain & method.bit != 0
    }

    /// Whether a rule with these methods applies to `request`, whose method is `method`.
    #[inline(always)]
    pub(crate) fn catch(&self, method: &Method<'_>, request: &Request<'_>) -> bool {
        self.surely_catch(method) || self.contains(method) || self.counted_as(method, request).is_some()
    }

    /// The listed method that the request counts as, in place of its own. `HEAD` runs the handler of `GET`, and a
    /// `POST` can name another method in a header, as Rails allows.
    #[inline(never)]
    pub(super) fn counted_as(&self, method: &Method<'_>, request: &Request<'_>) -> Option<&[u8]> {
        let listed = |name: &[u8]| self.listed.iter().map(|own| &**own).find(|own| own.eq_ignore_ascii_case(name));
        let handled =
            |name: &[u8]| listed(b"GET").filter(|_| name.eq_ignore_ascii_case(b"HEAD")).or_else(|| listed(name));
        match method.text {
            b"HEAD" => handled(method.text),
            b"POST" if !self.is_empty() && !self.contains(method) => handled(request.header(METHOD_OVERRIDE)),
            _ => None,
        }
    }
}
