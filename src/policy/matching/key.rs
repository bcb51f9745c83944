//! The key of a request's bucket under one rule.

use std::hash::{BuildHasher, Hasher};
use std::net::IpAddr;

use super::by::By;
use crate::policy::request::Request;

/// Borrows the facts that `by` picks from.
pub(crate) struct Key<'a> {
    pub(crate) by: &'a [By],
    pub(crate) request: &'a Request<'a>,
    /// Grouped.
    pub(crate) address: Option<IpAddr>,
    /// In upper case.
    pub(crate) method: &'a [u8],
    /// The matching pattern, or the clean path.
    pub(crate) endpoint: &'a [u8],
}

enum Part<'a> {
    Address(IpAddr),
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
    fn parts(&self, mut visit: impl FnMut(Part<'_>)) -> Option<()> {
        // `by` is sorted. A test for each kind in turn is predicted better than one jump on the kind.
        let mut by = self.by;
        if let [By::Ip, rest @ ..] = by {
            visit(Part::Address(self.address?));
            by = rest;
        }
        if let [By::User, rest @ ..] = by {
            visit(Part::filled(self.request.user)?);
            by = rest;
        }
        if let [By::Endpoint, rest @ ..] = by {
            visit(Part::Text(self.method));
            visit(Part::filled(self.endpoint)?);
            by = rest;
        }
        for by in by {
            if let By::Header(name) = by {
                visit(Part::filled(self.request.header(name))?);
            }
        }
        Some(())
    }

    /// The key in the rule's local table, or `None` if the rule skips the request.
    #[inline(always)]
    pub(crate) fn hash(&self, seed: &ahash::RandomState) -> Option<u64> {
        // The limiter hashes its keys, so one that fits needs no hash of its own.
        if let ([By::Ip], Some(IpAddr::V4(ip))) = (self.by, self.address) {
            return Some(ip.to_bits().into());
        }
        let mut hasher = seed.build_hasher();
        self.parts(
            #[inline(always)]
            |part| match part {
                Part::Address(IpAddr::V4(ip)) => hasher.write_u32(ip.to_bits()),
                Part::Address(IpAddr::V6(ip)) => {
                    hasher.write_u64(u64::MAX);
                    hasher.write_u128(ip.to_bits());
                }
                // ahash mixes in the length of each write, so parts cannot run into each other.
                Part::Text(text) => hasher.write(text),
            },
        )?;
        Some(hasher.finish())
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
        self.parts(|part| match part {
            Part::Address(IpAddr::V4(ip)) => write(&ip.octets()),
            Part::Address(IpAddr::V6(ip)) => write(&ip.octets()),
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
            by: &[By::Ip, By::User, By::Endpoint, By::Header("k".into())],
            request: &request,
            address: Some([192, 0, 2, 1].into()),
            method: b"GET",
            endpoint: b"/{}",
        };
        let mut bytes = Vec::new();
        key.write(|part| bytes.extend_from_slice(part));
        let expected = b"\0\0\0\0\0\0\0\x04\xc0\0\x02\x01\0\0\0\0\0\0\0\x02al\
            \0\0\0\0\0\0\0\x03GET\0\0\0\0\0\0\0\x03/{}\0\0\0\0\0\0\0\x01v";
        assert_eq!(bytes, expected);
    }
}
