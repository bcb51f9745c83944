//! Who sent a request, as reports count and name them.

use std::borrow::Cow;
use std::net::IpAddr;

use indexmap::{Equivalent, IndexSet};
use weirgate::policy;

use super::parse::{Request, address};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Client<Text> {
    Address(IpAddr),
    Named(Text),
    Nobody,
}

impl Equivalent<Client<Box<[u8]>>> for Client<&[u8]> {
    fn equivalent(&self, kept: &Client<Box<[u8]>>) -> bool {
        match (self, kept) {
            (Self::Address(a), Client::Address(b)) => a == b,
            (Self::Named(a), Client::Named(b)) => **a == **b,
            (a, b) => matches!((a, b), (Self::Nobody, Client::Nobody)),
        }
    }
}

/// The distinct clients, numbered from zero as they appear.
pub struct Clients {
    seen: IndexSet<Client<Box<[u8]>>, ahash::RandomState>,
    grouping: policy::Client,
}

impl Clients {
    pub fn new(grouping: policy::Client) -> Self {
        let seen = IndexSet::default();
        Self { seen, grouping }
    }

    /// A request belongs to its key, else its address, else its user.
    pub fn identify(&mut self, request: &Request) -> u32 {
        let key = request.key.as_deref();
        let client = match (key.map_or(request.ip, address), key.or(request.user.as_deref())) {
            (Some(ip), _) => Client::Address(self.grouping.group(ip)),
            (None, Some(name)) => Client::Named(name),
            (None, None) => Client::Nobody,
        };
        let index = self.seen.get_index_of(&client).unwrap_or_else(|| {
            let kept = match client {
                Client::Address(ip) => Client::Address(ip),
                Client::Named(name) => Client::Named(name.into()),
                Client::Nobody => Client::Nobody,
            };
            self.seen.insert_full(kept).0
        });
        index as u32
    }

    pub fn len(&self) -> usize {
        self.seen.len()
    }

    /// Sorts clients by address, then by name.
    pub fn order(&self, client: u32) -> impl Ord {
        &self.seen[client as usize]
    }

    /// `None` for the one client that stands for all requests with no key, address or user.
    pub fn name(&self, client: u32) -> Option<Cow<'_, str>> {
        let prefix = self.grouping.ipv6_prefix();
        Some(match &self.seen[client as usize] {
            Client::Address(IpAddr::V6(ip)) if prefix < 128 => format!("{ip}/{prefix}").into(),
            Client::Address(ip) => ip.to_string().into(),
            Client::Named(name) => String::from_utf8_lossy(name),
            Client::Nobody => return None,
        })
    }
}
