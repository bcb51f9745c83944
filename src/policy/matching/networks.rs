//! Sets of networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net};

use crate::policy::error::quoted;

/// Disjoint, sorted ranges, so that a long list costs a binary search.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks {
    v4: Vec<RangeInclusive<u32>>,
    v6: Vec<RangeInclusive<u128>>,
}

impl Networks {
    pub(crate) fn new(networks: &Vec<IpNet>) -> Self {
        let mut set = Self::default();
        for network in IpNet::aggregate(networks) {
            match network {
                IpNet::V4(net) => set.v4.push(net.network().into()..=net.broadcast().into()),
                IpNet::V6(net) => set.v6.push(net.network().into()..=net.broadcast().into()),
            }
        }
        set
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }

    #[inline]
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        fn search<T: Ord>(ranges: &[RangeInclusive<T>], address: T) -> bool {
            let first = ranges.partition_point(|range| *range.end() < address);
            ranges.get(first).is_some_and(|r| *r.start() <= address)
        }
        match ip.to_canonical() {
            IpAddr::V4(ip) => search(&self.v4, ip.into()),
            IpAddr::V6(ip) => search(&self.v6, ip.into()),
        }
    }

    /// As [`contains`](Self::contains), but an IPv4 client is also found behind a NAT64 translator.
    /// For the sets that restrict a client, which another spelling must not escape.
    #[inline(never)]
    pub(crate) fn catches(&self, ip: &Option<IpAddr>) -> bool {
        let embedded = if let Some(IpAddr::V6(ip)) = ip { embedded_ipv4(ip) } else { None };
        ip.iter().copied().chain(embedded.map(IpAddr::V4)).any(|ip| self.contains(ip))
    }
}

/// The IPv4 address that `ip` is mapped or translated from.
#[inline]
pub(crate) fn embedded_ipv4(ip: &Ipv6Addr) -> Option<Ipv4Addr> {
    /// The first 96 bits of a mapped address, and of one behind a NAT64 translator (RFC 6052).
    const MAPPED: u128 = 0xffff;
    const TRANSLATED: u128 = 0x0064_ff9b << 64;
    matches!(ip.to_bits() >> 32, MAPPED | TRANSLATED).then(|| Ipv4Addr::from_bits(ip.to_bits() as u32))
}

/// Reads one address or one network. A network of IPv4-mapped addresses becomes an IPv4 one.
pub(crate) fn parse(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let mistake = || {
        format!(
            "{} is no address or network; write one such as \
             \"192.0.2.7\", \"10.0.0.0/8\" or \"2001:db8::/32\"",
            quoted(text)
        )
    };
    // The standard parser refuses `010.0.0.1`, which other programs read as octal.
    let (address, prefix) = text.split_once('/').unzip();
    let address: IpAddr = address.unwrap_or(text).parse().map_err(|_| mistake())?;
    let network = match prefix {
        None => IpNet::from(address),
        Some(prefix) => IpNet::new(address, prefix.parse().map_err(|_| mistake())?).map_err(|_| mistake())?,
    };
    Ok(match (address.to_canonical(), network) {
        (IpAddr::V4(v4), IpNet::V6(v6)) if v6.prefix_len() >= 96 => {
            Ipv4Net::new_assert(v4, v6.prefix_len() - 96).into()
        }
        _ => network,
    })
}
