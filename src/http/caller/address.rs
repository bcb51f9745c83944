//! An IP address as servers, proxies and logs write one.

use std::net::{IpAddr, Ipv6Addr};

/// Reads an address that may have spaces or quotes around it, a port, brackets or an IPv6 zone.
///
/// An IPv4-mapped address comes back as IPv4. An IPv6 address with a port and no brackets is
/// ambiguous, and is read whole if it can be.
///
/// ```
/// use weirgate::http::parse_address;
///
/// assert_eq!(parse_address("[2001:db8::17]:4711"), "2001:db8::17".parse().ok());
/// assert_eq!(parse_address("::ffff:203.0.113.7"), "203.0.113.7".parse().ok());
/// assert_eq!(parse_address("unknown"), None);
/// ```
pub fn parse_address(text: impl AsRef<[u8]>) -> Option<IpAddr> {
    let text = unquoted(text.as_ref())?;
    host(text).or_else(|| host_before_port(text))
}

/// As [`parse_address`], where the writer always adds a port, so that there is no ambiguity.
pub(super) fn parse_address_with_port(text: &[u8]) -> Option<IpAddr> {
    let text = unquoted(text)?;
    host_before_port(text).or_else(|| host(text))
}

fn unquoted(text: &[u8]) -> Option<&str> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    Some(text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text))
}

fn host_before_port(text: &str) -> Option<IpAddr> {
    let (name, port) = text.rsplit_once(':')?;
    // RFC 7239 lets a proxy hide the port behind a name that starts with an underscore.
    (port.parse::<u16>().is_ok() || port.starts_with('_')).then(|| host(name))?
}

fn host(name: &str) -> Option<IpAddr> {
    let address = name.parse().ok().or_else(|| {
        let unbracketed = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let name = unbracketed.unwrap_or(name);
        let unzoned = name.split_once('%').map_or(name, |(address, _zone)| address);
        unzoned.parse::<Ipv6Addr>().ok().map(IpAddr::V6)
    });
    address.map(|address| address.to_canonical())
}
