//! Who sent a request, as reports count and name them.

use std::borrow::Cow;
use std::net::IpAddr;

use anyhow::Result;
use indexmap::{Equivalent, IndexSet};
use weirgate::policy;

use super::memory::{copy, insert};
use super::parse::{Request, address};
use crate::text::printable;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Client<Text> {
    Address(IpAddr),
    Named(Text),
    /// All requests of a trace that have no key, address or user. They share a bucket.
    Nobody,
    /// All requests of a log that have no address. They are no client, and no limit by address applies.
    Unknown,
}

impl Equivalent<Client<Box<[u8]>>> for Client<&[u8]> {
    fn equivalent(&self, kept: &Client<Box<[u8]>>) -> bool {
        match (self, kept) {
            (Self::Address(a), Client::Address(b)) => a == b,
            (Self::Named(a), Client::Named(b)) => **a == **b,
            (a, b) => matches!((a, b), (Self::Nobody, Client::Nobody) | (Self::Unknown, Client::Unknown)),
        }
    }
}

/// The distinct clients, numbered from zero as they appear.
pub struct Clients {
    seen: IndexSet<Client<Box<[u8]>>, ahash::RandomState>,
    grouping: policy::Client,
    unknown: Option<u32>,
}

impl Clients {
    pub fn new(grouping: policy::Client) -> Self {
        let seen = IndexSet::default();
        Self { seen, grouping, unknown: None }
    }

    /// A request belongs to its key, else its address, else its user.
    pub fn identify(&mut self, request: &Request) -> Result<u32> {
        let key = request.key.as_deref();
        let client = match (key.map_or(request.ip, address), key.or(request.user.as_deref())) {
            (Some(ip), _) => Client::Address(self.grouping.group(ip)),
            _ if request.lacks_address => Client::Unknown,
            (None, Some(name)) => Client::Named(name),
            (None, None) => Client::Nobody,
        };
        if let Some(index) = self.seen.get_index_of(&client) {
            return Ok(index as u32);
        }
        let kept = match client {
            Client::Address(ip) => Client::Address(ip),
            Client::Named(name) => Client::Named(copy(name)?),
            Client::Nobody => Client::Nobody,
            Client::Unknown => {
                self.unknown = Some(self.seen.len() as u32);
                Client::Unknown
            }
        };
        Ok(insert(&mut self.seen, kept)? as u32)
    }

    pub fn is_address(&self, client: u32) -> bool {
        matches!(self.seen[client as usize], Client::Address(_))
    }

    /// The number of the client that stands for all requests with no key, address or user.
    pub fn nobody(&self) -> Option<u32> {
        self.seen.get_index_of(&Client::<&[u8]>::Nobody).map(|index| index as u32)
    }

    /// The number that stands for all requests of a log that have no address.
    #[inline]
    pub fn unknown(&self) -> Option<u32> {
        self.unknown
    }

    /// The client's name for a terminal.
    pub fn label(&self, client: u32) -> String {
        let nameless = if self.unknown == Some(client) { "(no address)" } else { "(no key)" };
        self.name(client).map_or(nameless.into(), |name| printable(name.as_bytes(), 44))
    }

    /// How many clients there are.
    pub fn count(&self) -> u64 {
        self.seen.len() as u64 - u64::from(self.unknown.is_some())
    }

    /// How many numbers are in use.
    pub fn len(&self) -> usize {
        self.seen.len()
    }

    /// Sorts clients by address, then by name.
    pub fn order(&self, client: u32) -> impl Ord {
        &self.seen[client as usize]
    }

    /// `None` for requests that name no client.
    pub fn name(&self, client: u32) -> Option<Cow<'_, str>> {
        let (v4, v6) = (self.grouping.ipv4_prefix(), self.grouping.ipv6_prefix());
        Some(match &self.seen[client as usize] {
            Client::Address(IpAddr::V4(ip)) if v4 < 32 => format!("{ip}/{v4}").into(),
            Client::Address(IpAddr::V6(ip)) if v6 < 128 => format!("{ip}/{v6}").into(),
            Client::Address(ip) => ip.to_string().into(),
            Client::Named(name) => String::from_utf8_lossy(name),
            Client::Nobody | Client::Unknown => return None,
        })
    }
}
