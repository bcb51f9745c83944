//! What all connections share, and the one place where a request is decided.

use std::net::IpAddr;
use std::path::Path;

use tracing::{error, info};
use weirgate::Reason;
use weirgate::policy::{Client, Config, Error, Policy, Request, Snapshot, Verdict};
use weirgate::redis::{SharedPolicy, Store};

use super::most_denied::MostDenied;
use super::refusal::Refusal;
use super::telemetry::Telemetry;

pub struct Server {
    /// With Redis, this server's side of `shared`.
    pub policy: Policy,
    shared: Option<SharedPolicy>,
    pub telemetry: Telemetry,
    pub most_denied: MostDenied,
}

/// A request to decide, and who is behind it.
pub struct Question<'a> {
    /// Its address and user are taken from the fields below.
    pub request: Request<'a>,
    pub ip: Option<IpAddr>,
    pub user: Option<&'a [u8]>,
}

impl Server {
    pub fn new(config: Config, store: Option<&Store>) -> Result<Self, Error> {
        let (telemetry, policy, shared) = match store {
            Some(store) => {
                let shared = SharedPolicy::new(store, config)?;
                (Telemetry::new(&shared), shared.local().clone(), Some(shared))
            }
            None => {
                let policy = Policy::new(config)?;
                (Telemetry::new(&policy), policy, None)
            }
        };
        Ok(Self { policy, shared, telemetry, most_denied: MostDenied::new() })
    }

    /// Decides a request and charges for it. Every check route comes through here.
    pub async fn decide(&self, snapshot: &Snapshot, question: Question<'_>) -> Verdict {
        let Question { mut request, ip, user } = question;
        if let Some(ip) = ip {
            request = request.ip(ip);
        }
        if let Some(user) = user {
            request = request.user(user);
        }

        let verdict = match &self.shared {
            // Boxed, so that a server without Redis does not move a large future for each request.
            Some(shared) => Box::pin(shared.check(&request)).await,
            None => snapshot.check(&request),
        };

        if !verdict.is_allowed()
            && !is_unavailable(&verdict)
            && let Some(rule) = verdict.rule()
        {
            self.most_denied.record(rule, snapshot.client(), ip, user);
        }
        verdict
    }

    /// Puts the file's policy in force, or keeps the old one if the file has a mistake.
    pub fn reload(&self, path: &Path) {
        let result = Config::load(path).and_then(|config| self.policy.reload(config));
        match &result {
            Ok(reload) => {
                for (rule, change) in &reload.rules {
                    info!("rule {rule}: {change}");
                }
                info!(policy = ?path, "reloaded");
            }
            Err(error) => error!("reload failed, and the old policy stays in force: {error}"),
        }
        self.telemetry.count_reload(result.is_ok());
    }
}

/// Whether a request was denied because Redis did not answer, and not for anything its client did.
pub fn is_unavailable(verdict: &Verdict) -> bool {
    verdict.denied().is_some_and(|denied| denied.reason() == Reason::Unavailable)
}

/// Whether this is one of the policy's trusted proxies, or loopback if it names none.
pub fn trusts(client: &Client, ip: IpAddr) -> bool {
    if client.has_trusted_proxies() { client.trusts(ip) } else { ip.to_canonical().is_loopback() }
}

/// Refuses a peer that is not trusted.
pub fn require_trust(client: &Client, peer: IpAddr) -> Result<(), Refusal> {
    if trusts(client, peer) { Ok(()) } else { Err(Refusal::untrusted(peer)) }
}
