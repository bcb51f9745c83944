//! Which peers may describe a client.

use std::net::IpAddr;

use weirgate::policy::Client;

use super::refusal::{Cause, ServerRefusal};

/// Whether this is one of the policy's trusted proxies, or loopback if it names none.
pub fn trusts(client: &Client, ip: IpAddr) -> bool {
    if client.has_trusted_proxies() { client.trusts(ip) } else { ip.to_canonical().is_loopback() }
}

/// Refuses a peer that is not trusted.
pub fn require_trust(client: &Client, peer: IpAddr) -> Result<(), ServerRefusal> {
    if trusts(client, peer) {
        return Ok(());
    }
    let detail = format!(
        "{peer} is not a trusted proxy; if it should be, add it to trusted_proxies under [client] in the policy"
    );
    Err(ServerRefusal::new(Cause::UntrustedPeer, detail))
}
