//! Addresses, alone or in a forwarded list.

use std::net::IpAddr;
use std::str;

use weirgate::http::{forwarded_client, parse_address};
use weirgate::policy::Client;

/// An address and nothing else.
#[inline]
pub fn address(text: &[u8]) -> Option<IpAddr> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// IIS writes the space after a comma as `+`, and CloudFront as `%20`.
fn entries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let entries = list.split(|&byte| byte == b',');
    entries.map(|entry| entry.strip_prefix(b"+").or_else(|| entry.strip_prefix(b"%20")).unwrap_or(entry))
}

/// The client in a forwarded list, or `None` if `list` is no such list.
///
/// With trusted proxies it is the address that the server would take, and there is none where the
/// server could read none. Without any, it is the first.
pub fn forwarded(list: &[u8], settings: &Client) -> Option<Option<IpAddr>> {
    let first = list.contains(&b',').then(|| entries(list).find_map(parse_address))??;
    Some(match settings.has_trusted_proxies() {
        true => forwarded_client(Vec::from_iter(entries(list)).join(&b','), |hop| settings.trusts(hop)).ok(),
        false => Some(first),
    })
}
