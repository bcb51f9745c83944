//! Who has sent most lately, admitted or not.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use serde::Serialize;
use weirgate::policy::Client;

use super::clients::{Network, Periods, UserName};
use super::heaviest::{Counts, Heaviest};
use super::question::Question;

/// What counts as one network: the smallest that the Internet routes.
const IPV4_NETWORK: u8 = 24;
const IPV6_NETWORK: u8 = 48;

pub struct Senders {
    periods: Periods<40>,
    addresses: Heaviest<Network>,
    networks: Heaviest<Network>,
    users: Heaviest<UserName>,
}

/// The body of `/v1/top`.
#[derive(Serialize)]
pub struct Report {
    /// How far back the counts go.
    seconds: u64,
    addresses: Vec<Row<Network>>,
    networks: Vec<Row<Network>>,
    users: Vec<Row<UserName>>,
}

#[derive(Serialize)]
struct Row<K> {
    client: K,
    admitted: u64,
    denied: u64,
}

impl Senders {
    pub fn new() -> Self {
        Self { periods: Periods::new(), addresses: Heaviest::new(), networks: Heaviest::new(), users: Heaviest::new() }
    }

    /// Out of line, so that a profile shows what it costs.
    #[inline(never)]
    pub(super) fn record(&self, time: Instant, is_denied: bool, client: &Client, question: &Question<'_>) {
        let period = self.periods.at(time);
        if let Some(group) = question.ip.map(|ip| client.group(ip)) {
            let (bits, network_mask, prefix) = match group {
                IpAddr::V4(ip) => (ip.to_ipv6_mapped().to_bits(), !0 << (32 - IPV4_NETWORK), IPV4_NETWORK),
                IpAddr::V6(ip) => (ip.to_bits(), !0 << (128 - IPV6_NETWORK), IPV6_NETWORK),
            };
            let network: u128 = bits & network_mask;
            self.addresses.add(period, bits, is_denied, || Network::new(group, client, u8::MAX));
            self.networks.add(period, network, is_denied, || match group {
                IpAddr::V4(_) => Network::new(Ipv4Addr::from_bits(network as u32).into(), client, prefix),
                IpAddr::V6(_) => Network::new(Ipv6Addr::from_bits(network).into(), client, prefix),
            });
        }
        if !question.user.is_empty() {
            self.users.add(period, question.user, is_denied, || UserName::new(question.user));
        }
    }

    pub fn report(&self) -> Report {
        fn rows<K: Clone + Ord>(heaviest: &Heaviest<K>, period: u64) -> Vec<Row<K>> {
            let row = |(client, Counts { requests, denied })| Row { client, admitted: requests - denied, denied };
            heaviest.top(period).into_iter().map(row).collect()
        }
        let (period, seconds) = self.periods.now();
        let [addresses, networks] = [&self.addresses, &self.networks].map(|heaviest| rows(heaviest, period));
        Report { seconds, addresses, networks, users: rows(&self.users, period) }
    }
}
