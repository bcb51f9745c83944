//! How a policy tells clients apart.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::networks::Networks;

/// The `[client]` settings of a policy.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) trusted_proxies: Networks,
    pub(crate) ipv6_prefix: u8,
    pub(crate) address_header: String,
    pub(crate) user_header: Option<String>,
    pub(crate) plan_header: Option<String>,
}

impl Client {
    /// Whether `peer` is one of the `trusted_proxies`.
    #[inline]
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.contains(peer)
    }

    /// Whether the policy names any trusted proxy.
    #[inline]
    pub fn has_trusted_proxies(&self) -> bool {
        !self.trusted_proxies.is_empty()
    }

    /// How many leading bits of an IPv6 address make one client.
    pub fn ipv6_prefix(&self) -> u8 {
        self.ipv6_prefix
    }

    /// The header in which trusted proxies give the client's address, in lower case.
    #[inline]
    pub fn address_header(&self) -> &str {
        &self.address_header
    }

    /// The header in which trusted proxies give the user, in lower case.
    #[inline]
    pub fn user_header(&self) -> Option<&str> {
        self.user_header.as_deref()
    }

    /// The header in which trusted proxies give the plan, in lower case.
    #[inline]
    pub fn plan_header(&self) -> Option<&str> {
        self.plan_header.as_deref()
    }

    /// The address that stands for `ip` in a bucket's key.
    ///
    /// An IPv4 address stands for itself, also when mapped (`::ffff:192.0.2.1`) or translated
    /// (`64:ff9b::192.0.2.1`) into IPv6. Other IPv6 addresses are cut to the prefix.
    ///
    /// ```
    /// # use weirgate::policy::Client;
    /// let group = |ip: &str| Client::default().group(ip.parse().unwrap()).to_string();
    /// assert_eq!(group("::ffff:192.0.2.1"), "192.0.2.1");
    /// assert_eq!(group("2001:db8:1:2::ffff"), "2001:db8:1:2::");
    /// ```
    #[inline]
    pub fn group(&self, ip: IpAddr) -> IpAddr {
        /// The first 96 bits of an address behind a NAT64 translator (RFC 6052).
        const TRANSLATED: u128 = 0x0064_ff9b << 64;
        match ip.to_canonical() {
            IpAddr::V6(ip) if ip.to_bits() >> 32 == TRANSLATED => Ipv4Addr::from_bits(ip.to_bits() as u32).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & (u128::MAX << (128 - self.ipv6_prefix))).into(),
            v4 => v4,
        }
    }
}

/// The settings of a policy that has no `[client]` table.
impl Default for Client {
    fn default() -> Self {
        Self {
            trusted_proxies: Networks::default(),
            ipv6_prefix: 64,
            address_header: "x-forwarded-for".into(),
            user_header: None,
            plan_header: None,
        }
    }
}
