//! Clients and spans of time, as `/v1/top` and `/v1/denied` report them.

use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;
use serde::{Serialize, Serializer};
use weirgate::policy::Client;

/// The bytes of a user's name that are kept.
const NAME_LIMIT: usize = 128;

/// A client's addresses, or a wider network. It is written as a ban takes it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Network(IpNet);

impl Network {
    /// `group` is what [`Client::group`] gives, or a wider network's address. The prefix is at most `longest`.
    pub fn new(group: IpAddr, client: &Client, longest: u8) -> Self {
        let prefix = if group.is_ipv4() { client.ipv4_prefix() } else { client.ipv6_prefix() };
        Self(IpNet::new_assert(group, prefix.min(longest)))
    }
}

impl Serialize for Network {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            IpNet::V4(network) if network.prefix_len() == 32 => serializer.collect_str(&network.addr()),
            network => serializer.collect_str(&network),
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UserName(Box<[u8]>);

impl UserName {
    pub fn new(user: &[u8]) -> Self {
        Self(user[..user.len().min(NAME_LIMIT)].into())
    }
}

impl Serialize for UserName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&String::from_utf8_lossy(&self.0))
    }
}

/// Cuts the server's seconds into periods of this length.
pub struct Periods<const SECONDS: u64>(Instant);

impl<const SECONDS: u64> Periods<SECONDS> {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn at(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.0).as_secs() / SECONDS
    }

    /// The present period, and the seconds since the one before it began.
    pub fn now(&self) -> (u64, u64) {
        let seconds = self.0.elapsed().as_secs();
        (seconds / SECONDS, seconds - (seconds / SECONDS).saturating_sub(1) * SECONDS)
    }
}
