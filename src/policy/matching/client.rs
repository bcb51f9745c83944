//! How a policy tells clients apart.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::networks::{Networks, embedded_ipv4};

/// The `[client]` settings of a policy.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) trusted_proxies: Networks,
    /// The bits of an IPv4 address that make one client.
    pub(crate) ipv4_mask: u32,
    pub(crate) ipv6_prefix: u8,
    pub(crate) address_header: String,
    pub(crate) user_header: Option<String>,
    pub(crate) plan_header: Option<String>,
    pub(crate) path_header: String,
    pub(crate) method_header: String,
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

    /// How many leading bits of an IPv4 address make one client.
    pub fn ipv4_prefix(&self) -> u8 {
        self.ipv4_mask.leading_ones() as u8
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

    /// The header in which a proxy tells `weirgate serve` the request's path, in lower case.
    #[inline]
    pub fn path_header(&self) -> &str {
        &self.path_header
    }

    /// The header in which a proxy tells `weirgate serve` the request's method, in lower case.
    #[inline]
    pub fn method_header(&self) -> &str {
        &self.method_header
    }

    /// The address that stands for `ip` in a bucket's key.
    ///
    /// It is the address cut to its prefix. An IPv4 address that is mapped (`::ffff:192.0.2.1`) or
    /// translated (`64:ff9b::192.0.2.1`) into IPv6 counts as IPv4.
    ///
    /// ```
    /// # use weirgate::policy::Client;
    /// let group = |ip: &str| Client::default().group(ip.parse().unwrap()).to_string();
    /// assert_eq!(group("::ffff:192.0.2.1"), "192.0.2.1");
    /// assert_eq!(group("2001:db8:1:2::ffff"), "2001:db8:1:2::");
    /// ```
    #[inline]
    pub fn group(&self, ip: IpAddr) -> IpAddr {
        match self.address(&ip) {
            Address::V4(bits) => Ipv4Addr::from_bits(bits).into(),
            Address::V6(bits) => Ipv6Addr::from_bits(bits).into(),
        }
    }

    /// [`group`](Self::group), as a number.
    #[inline(always)]
    fn address(&self, ip: &IpAddr) -> Address {
        match ip {
            IpAddr::V4(ip) => Address::V4(ip.to_bits() & self.ipv4_mask),
            IpAddr::V6(ip) => self.ipv6_address(ip),
        }
    }

    /// The same, written where it is to lie, so that an IPv4 address takes one store.
    #[inline(always)]
    pub(crate) fn write_address(&self, ip: &IpAddr, place: &mut Option<Address>) {
        match ip {
            IpAddr::V4(_) => *place = Some(self.address(ip)),
            IpAddr::V6(ip) => *place = Some(self.ipv6_address(ip)),
        }
    }

    #[inline(never)]
    fn ipv6_address(&self, ip: &Ipv6Addr) -> Address {
        match embedded_ipv4(ip) {
            Some(ip) => Address::V4(ip.to_bits() & self.ipv4_mask),
            None => Address::V6(ip.to_bits() & (u128::MAX << (128 - self.ipv6_prefix))),
        }
    }
}

/// A client's address, cut to its prefix. An `IpAddr` is unaligned bytes, and handling one in the
/// loop over rules compiles to some 200 instructions more.
#[derive(Clone, Copy)]
pub(crate) enum Address {
    V4(u32),
    V6(u128),
}

/// The settings of a policy that has no `[client]` table.
impl Default for Client {
    fn default() -> Self {
        Self {
            trusted_proxies: Networks::default(),
            ipv4_mask: u32::MAX,
            ipv6_prefix: 64,
            address_header: "x-forwarded-for".into(),
            user_header: None,
            plan_header: None,
            path_header: "x-forwarded-uri".into(),
            method_header: "x-forwarded-method".into(),
        }
    }
}
