//! The key of a request's bucket under one rule.

use super::by::By;
use super::client::Address;
use super::scope::{Method, Methods};
use crate::policy::request::Request;
use crate::stable_hash::StableHasher;

/// The parts that a rule's keys have: its `by`, in a form that is quick to test.
#[derive(Clone, Debug)]
pub(crate) struct KeyParts {
    /// A bit for each kind of part.
    kinds: u8,
    /// Sorted.
    headers: Vec<String>,
    /// The rule's, which say what method a request counts as.
    methods: Methods,
}

const IP: u8 = 1;
const USER: u8 = 2;
const ENDPOINT: u8 = 4;
const HEADERS: u8 = 8;

impl KeyParts {
    /// `by` is sorted.
    pub(crate) fn new(by: &[By]) -> Self {
        let mut parts = Self { kinds: 0, headers: Vec::new(), methods: Methods::ALL };
        for part in by {
            parts.kinds |= match part {
                By::Ip => IP,
                By::User => USER,
                By::Endpoint => ENDPOINT,
                By::Header(name) => {
                    parts.headers.push(name.clone());
                    HEADERS
                }
            };
        }
        parts
    }

    /// For a rule on these methods.
    pub(crate) fn on(self, methods: &Methods) -> Self {
        Self { methods: methods.clone(), ..self }
    }
}

/// What a request's keys are made from, under any rule.
pub(crate) struct KeySource<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) address: Option<Address>,
    pub(crate) method: Method<'a>,
}

/// A request's key under one rule.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub(crate) parts: &'a KeyParts,
    pub(crate) source: &'a KeySource<'a>,
    /// The matching pattern, or the clean path.
    pub(crate) endpoint: &'a [u8],
}

enum Part<'a> {
    Address(Address),
    Text(&'a [u8]),
}

impl<'a> Part<'a> {
    #[inline(always)]
    fn filled(text: &'a [u8]) -> Option<Self> {
        (!text.is_empty()).then_some(Self::Text(text))
    }
}

impl Key<'_> {
    /// Visits the parts in order, or stops with `None` at one that the request lacks.
    #[inline(always)]
    fn visit(&self, kinds: u8, mut visit: impl FnMut(Part<'_>)) -> Option<()> {
        if kinds & IP != 0 {
            visit(Part::Address(self.source.address?));
        }
        if kinds & USER != 0 {
            visit(Part::filled(self.source.request.user)?);
        }
        if kinds & ENDPOINT != 0 {
            let (KeySource { method, request, .. }, listed) = (self.source, &self.parts.methods);
            let other = if listed.surely_catch(method) { None } else { listed.counted_as(method, request) };
            visit(Part::Text(other.unwrap_or(method.text)));
            visit(Part::filled(self.endpoint)?);
        }
        if kinds & HEADERS != 0 {
            for name in &self.parts.headers {
                visit(Part::filled(self.source.request.header(name))?);
            }
        }
        Some(())
    }

    /// The key in the rule's local table, or `None` if the rule skips the request. Files hold these
    /// keys, so they must never change.
    #[inline(always)]
    pub(crate) fn hash(&self, seed: &StableHasher) -> Option<u64> {
        // The limiter hashes its keys, so one that fits needs no hash of its own.
        match (self.parts.kinds, &self.source.address) {
            (IP, Some(Address::V4(bits))) => Some((*bits).into()),
            (USER, _) => self.hash_parts(USER, seed),
            _ => Key::hash_any(self.parts, self.source, self.endpoint, seed),
        }
    }

    /// Inlined into the loop over rules, the parts of this would be worked out ahead for every request.
    /// It takes the fields one by one, so that they stay in registers.
    #[inline(never)]
    fn hash_any(parts: &KeyParts, source: &KeySource<'_>, endpoint: &[u8], seed: &StableHasher) -> Option<u64> {
        Key { parts, source, endpoint }.hash_parts(parts.kinds, seed)
    }

    #[inline(always)]
    fn hash_parts(&self, kinds: u8, seed: &StableHasher) -> Option<u64> {
        let mut hash = seed.start();
        self.visit(
            kinds,
            #[inline(always)]
            |part| {
                hash = match part {
                    Part::Address(Address::V4(bits)) => seed.chain(hash, &bits.to_le_bytes()),
                    Part::Address(Address::V6(bits)) => seed.chain(hash, &bits.to_le_bytes()),
                    Part::Text(text) => seed.chain(hash, text),
                }
            },
        )?;
        Some(hash)
    }

    /// Gives `out` the key in a form that no other key of the rule has and no build changes.
    ///
    /// Parts come in the order address, user, method, endpoint, then headers by name. Each is
    /// its length in eight big-endian bytes, then its bytes: 4 or 16 for an address.
    pub(crate) fn write(&self, mut out: impl FnMut(&[u8])) {
        let mut write = |bytes: &[u8]| {
            out(&(bytes.len() as u64).to_be_bytes());
            out(bytes);
        };
        self.visit(self.parts.kinds, |part| match part {
            Part::Address(Address::V4(bits)) => write(&bits.to_be_bytes()),
            Part::Address(Address::V6(bits)) => write(&bits.to_be_bytes()),
            Part::Text(text) => write(text),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let request = Request::new().user("al").headers(&[("K", "v")]);
        let key = Key {
            parts: &KeyParts::new(&[By::Ip, By::User, By::Endpoint, By::Header("k".into())]),
            source: &KeySource {
                request: &request,
                address: Some(Address::V4(0xc000_0201)),
                method: Method::usual(b"GET").unwrap(),
            },
            endpoint: b"/{}",
        };
        let mut bytes = Vec::new();
        key.write(|part| bytes.extend_from_slice(part));
        let expected = b"\0\0\0\0\0\0\0\x04\xc0\0\x02\x01\0\0\0\0\0\0\0\x02al\
            \0\0\0\0\0\0\0\x03GET\0\0\0\0\0\0\0\x03/{}\0\0\0\0\0\0\0\x01v";
        assert_eq!(bytes, expected);
    }
}
