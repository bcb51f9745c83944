//! Bans, from `docs/recipes/attack.md`.

use std::net::IpAddr;

use weirgate::policy::ErrorKind;

use super::model::{Mistakes, Model};
use super::script::*;

/// Whom a ban blocks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    /// The leading bits of its addresses, after a 4 or a 6.
    Network(String),
    User(String),
}

fn bits(address: &str) -> Option<String> {
    Some(match address.parse::<IpAddr>().ok()?.to_canonical() {
        IpAddr::V4(address) => format!("4{:032b}", address.to_bits()),
        IpAddr::V6(address) => format!("6{:0128b}", address.to_bits()),
    })
}

impl Model {
    /// Reads a user's name, a network, or an address, which stands for its client.
    pub fn client(&self, target: &str) -> Result<Client, Mistakes> {
        let (address, length) = target.split_once('/').unwrap_or((target, ""));
        let Some(bits) = bits(address) else { return Ok(Client::User(target.into())) };
        let [shortest, narrow, wide] = if bits.starts_with('4') { [8, 32, 24] } else { [16, 64, 48] };
        let length = length.parse().unwrap_or(if self.policy.wide_prefixes { wide } else { narrow });
        if length < shortest { Err(vec![ErrorKind::BadRequest]) } else { Ok(Client::Network(bits[..=length].into())) }
    }

    pub fn ban(&mut self, target: &str, nanos: u64) -> Result<(), Mistakes> {
        if !(1..=366 * DAY).contains(&nanos) {
            return Err(vec![ErrorKind::BadRequest]);
        }
        self.bans.insert(self.client(target)?, self.now + nanos);
        Ok(())
    }

    pub fn unban(&mut self, target: &str) -> Result<bool, Mistakes> {
        Ok(self.bans.remove(&self.client(target)?).is_some())
    }

    pub fn is_banned(&self, request: &Request) -> bool {
        self.bans.keys().any(|client| match client {
            Client::Network(start) => bits(request.ip).is_some_and(|bits| bits.starts_with(start)),
            Client::User(name) => name == request.user,
        })
    }
}
