//! What every protocol shares, and the one place where a request is decided.

mod denials;
mod histogram;
mod holds;
mod most_denied;
mod question;
mod refusal;
mod telemetry;
mod trust;

use std::path::Path;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tracing::{error, info};
use weirgate::http::Limits;
use weirgate::metrics::{self, Source};
use weirgate::policy::{Config, Error, Policy, Snapshot, Verdict};
use weirgate::redis::{SharedPolicy, Store};
use weirgate::{Quota, Reason};

use self::denials::Denials;
use self::holds::Holds;
pub use self::question::Question;
pub use self::refusal::{Cause, Refusal};
use self::telemetry::Telemetry;
pub use self::trust::{require_trust, trusts};

/// A request's line and headers together: twice what nginx accepts from a client.
pub const HEAD_LIMIT: usize = 64 * 1024;
/// A request's body.
pub const BODY_LIMIT: usize = 64 * 1024;

pub struct Settings {
    pub max_connections: usize,
    pub log_denials: Option<Quota>,
    pub dropped_log_lines: Counter,
}

pub struct Server {
    limits: Limits,
    ready: watch::Sender<bool>,
    pub telemetry: Telemetry,
    pub denials: Denials,
    pub holds: Holds,
}

impl Server {
    pub fn new(config: Config, store: Option<&Store>, settings: &Settings) -> anyhow::Result<Self> {
        let Settings { max_connections, log_denials, ref dropped_log_lines } = *settings;
        let mut registry = Registry::default();
        let limits = match store {
            Some(store) => measured(SharedPolicy::new(store, config)?, &mut registry),
            None => measured(Policy::new(config)?, &mut registry),
        };
        Ok(Self {
            limits,
            ready: watch::Sender::new(false),
            telemetry: Telemetry::new(registry, max_connections, dropped_log_lines),
            denials: Denials::new(log_denials)?,
            holds: Holds::new(max_connections),
        })
    }

    /// The policy in force. Drop it before a long wait, since it keeps old tables alive.
    pub fn snapshot(&self) -> Snapshot {
        self.limits.policy().snapshot()
    }

    /// Decides a request and charges for it. Every check, in any protocol, comes through here.
    pub async fn decide(&self, snapshot: &Snapshot, question: &Question<'_>) -> Verdict {
        let start = Instant::now();
        let verdict = self.limits.check(&question.to_request()).await;
        self.telemetry.decision_time.observe(start.elapsed());

        if !verdict.is_allowed()
            && !is_unavailable(&verdict)
            && let Some(rule) = verdict.rule()
        {
            self.denials.record(rule, snapshot.client(), question);
        }
        verdict
    }

    /// False only while the server is starting or stopping. Redis plays no part: its outage would
    /// take every replica away at once.
    pub fn readiness(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.send_replace(ready);
    }

    /// Puts what was read from `path` in force, or keeps the old policy if it has a mistake.
    pub fn reload(&self, path: &Path, config: Result<Config, Error>) {
        let result = config.and_then(|config| self.limits.policy().reload(config));
        match &result {
            Ok(reload) => {
                for (rule, change) in &reload.rules {
                    info!("rule {rule}: {change}");
                }
                info!(policy = &*path.to_string_lossy(), "reloaded");
            }
            Err(error) => error!("reload failed, and the old policy stays in force: {error}"),
        }
        self.telemetry.count_reload(result.is_ok());
    }
}

/// Adds the policy's metrics to `registry`.
fn measured(policy: impl Source + Into<Limits>, registry: &mut Registry) -> Limits {
    metrics::register(&policy, registry);
    policy.into()
}

/// Whether a request was denied because Redis did not answer, and not for anything its client did.
pub fn is_unavailable(verdict: &Verdict) -> bool {
    verdict.denied().is_some_and(|denied| denied.reason() == Reason::Unavailable)
}
