//! Who the client is, as proxies report it.
//!
//! A client writes whatever it likes into these headers and each proxy appends to that, so every
//! scan here runs from the right and stops at the first untrusted hop. Nothing to the left of that
//! entry, not even an unbalanced quote, can change the result.

use std::fmt;
use std::net::IpAddr;

use http::header::{HeaderMap, HeaderName, HeaderValue};

use super::address::{parse_address, parse_address_with_port};
use crate::policy::{self, Client};

static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Why [`forwarded_address`] found no client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressError {
    /// The header is absent or empty.
    Missing,
    /// The entry that should name the client is not an IP address: `unknown`, say.
    Unreadable,
}

impl fmt::Display for AddressError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "the proxy sent no client address",
            Self::Unreadable => "the client address that the proxy sent is not an IP address",
        })
    }
}

impl std::error::Error for AddressError {}

/// Reads the client's address from the header `name` of a request whose peer you already trust.
///
/// The client is the rightmost address that is not `trusted`, or the leftmost if all are. Several
/// lines count as one list. `Forwarded` is read by RFC 7239, and any other header as addresses
/// between commas, each as [`parse_address`] reads it. In `CloudFront-Viewer-Address`, what follows
/// the last colon is always the port.
///
/// ```
/// use http::HeaderMap;
/// use weirgate::http::forwarded_address;
///
/// let name = "x-forwarded-for";
/// let mut headers = HeaderMap::new();
/// headers.insert(name, "192.0.2.1, 203.0.113.7:4711, 127.0.0.1".parse()?);
///
/// let client = forwarded_address(&headers, name, |hop| hop.is_loopback())?;
/// assert_eq!(client.to_string(), "203.0.113.7");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn forwarded_address(
    headers: &HeaderMap,
    name: &str,
    trusted: impl Fn(IpAddr) -> bool,
) -> Result<IpAddr, AddressError> {
    // A name that is already parsed is quicker to look up.
    let lines =
        if name == X_FORWARDED_FOR.as_str() { headers.get_all(&X_FORWARDED_FOR) } else { headers.get_all(name) };
    let hops = lines.iter().rev().flat_map(|line| from_the_right(line.as_bytes(), b','));
    let read: fn(&[u8]) -> Option<IpAddr> = if name.eq_ignore_ascii_case("forwarded") {
        |hop| parse_address(for_parameter(hop)?)
    } else if name.eq_ignore_ascii_case("cloudfront-viewer-address") {
        parse_address_with_port
    } else {
        |hop| parse_address(hop)
    };
    first_untrusted(hops.map(read), trusted)
}

/// As [`forwarded_address`], for one value of `X-Forwarded-For` that you have as text.
pub fn forwarded_client(list: impl AsRef<[u8]>, trusted: impl Fn(IpAddr) -> bool) -> Result<IpAddr, AddressError> {
    first_untrusted(from_the_right(list.as_ref(), b',').map(parse_address), trusted)
}

fn first_untrusted(
    hops: impl Iterator<Item = Option<IpAddr>>,
    trusted: impl Fn(IpAddr) -> bool,
) -> Result<IpAddr, AddressError> {
    let mut client = Err(AddressError::Missing);
    for hop in hops {
        let address = hop.ok_or(AddressError::Unreadable)?;
        client = Ok(address);
        if !trusted(address) {
            break;
        }
    }
    client
}

/// A request to check, with the user and plan that a peer whom you already trust put in the
/// headers that `client` names, and with `headers` for the rules that count by one.
pub fn forwarded_identity<'a>(headers: &'a HeaderMap, client: &Client) -> policy::Request<'a> {
    policy::Request::new()
        .user(proxy_line(headers, client.user_header()))
        .plan(proxy_line(headers, client.plan_header()))
        .headers(headers)
}

/// The last line of a header, or nothing: a proxy that adds its own does so after the client's.
pub(super) fn proxy_line<'a>(headers: &'a HeaderMap, name: Option<&str>) -> &'a [u8] {
    let line = name.and_then(|name| headers.get_all(name).iter().next_back());
    line.map_or(&[], HeaderValue::as_bytes)
}

/// Of several lines the first counts, as it does for an application that calls `get`.
impl policy::Headers for HeaderMap {
    fn header(&self, name: &str) -> Option<&[u8]> {
        self.get(name).map(HeaderValue::as_bytes)
    }
}

/// The trimmed, non-empty items of a list, last first. A separator within quotes is text.
fn from_the_right(mut list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while !list.is_empty() {
            let (rest, item) = match last_separator(list, separator) {
                Some(at) => (&list[..at], &list[at + 1..]),
                None => (&[][..], list),
            };
            list = rest;
            let item = item.trim_ascii();
            if !item.is_empty() {
                return Some(item);
            }
        }
        None
    })
}

fn last_separator(list: &[u8], separator: u8) -> Option<usize> {
    let mut quoted = false;
    for (at, &byte) in list.iter().enumerate().rev() {
        if byte == b'"' {
            // Seen from the right, a quote inside a string is either its opening one or escaped.
            quoted = !quoted || list[..at].ends_with(b"\\");
        } else if byte == separator && !quoted {
            return Some(at);
        }
    }
    None
}

/// The value of `for=` in one hop of `Forwarded`. Two of them are as good as none.
fn for_parameter(hop: &[u8]) -> Option<&[u8]> {
    let mut values = from_the_right(hop, b';').filter_map(|pair| {
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        let is_for = pair[..equals].trim_ascii().eq_ignore_ascii_case(b"for");
        is_for.then(|| pair[equals + 1..].trim_ascii())
    });
    values.next().filter(|_| values.next().is_none())
}
