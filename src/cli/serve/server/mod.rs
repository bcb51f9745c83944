//! What every protocol shares, and the one place where the policy's verbs are called.

mod clients;
mod denials;
mod heaviest;
mod histogram;
mod holds;
mod question;
mod refusal;
mod senders;
mod telemetry;
mod trust;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tracing::{error, info, warn};
use weirgate::http::Limits;
use weirgate::metrics::{self, Source};
use weirgate::policy::{Change, Config, Decision, Policy, RuleAnswer, Settlement, Snapshot, Verdict};
use weirgate::redis::{SharedPolicy, Store};
use weirgate::{Quota, Reason};

use self::denials::Denials;
use self::holds::Holds;
pub use self::question::Question;
pub use self::refusal::{Cause, ServerRefusal};
use self::senders::Senders;
use self::telemetry::Telemetry;
pub use self::trust::{require_trust, trusts};

/// A request's line and headers together: twice what nginx accepts from a client.
pub const HEAD_LIMIT: usize = 64 * 1024;
/// A request's body.
pub const BODY_LIMIT: usize = 64 * 1024;

pub struct Settings {
    pub max_connections: usize,
    /// The directory that holds the counts, if they are not in memory or in Redis.
    pub state: Option<PathBuf>,
    pub log_denials: Option<Quota>,
    pub dropped_log_lines: Counter,
}

pub struct Server {
    pub limits: Limits,
    /// The same policy, if it is counted in Redis.
    pub shared: Option<SharedPolicy>,
    ready: watch::Sender<bool>,
    /// Since the last reload. It orders nothing, so Relaxed is enough.
    warned_of_skip: AtomicBool,
    pub telemetry: Telemetry,
    pub denials: Denials,
    pub senders: Senders,
    pub holds: Holds,
}

impl Server {
    pub fn new(config: Config, store: Option<&Store>, settings: &Settings) -> anyhow::Result<Self> {
        let Settings { max_connections, ref state, log_denials, ref dropped_log_lines } = *settings;
        log_warnings(&config);
        let mut registry = Registry::default();
        let shared = store.map(|store| SharedPolicy::new(store, config.clone())).transpose()?;
        let limits = match (&shared, state) {
            (Some(policy), _) => measured(policy.clone(), &mut registry),
            (None, Some(directory)) => measured(Policy::open(config, directory)?, &mut registry),
            (None, None) => measured(Policy::new(config)?, &mut registry),
        };
        Ok(Self {
            limits,
            shared,
            ready: watch::Sender::new(false),
            warned_of_skip: AtomicBool::new(false),
            telemetry: Telemetry::new(registry, max_connections, dropped_log_lines),
            denials: Denials::new(log_denials)?,
            senders: Senders::new(),
            holds: Holds::new(max_connections),
        })
    }

    /// The policy in force. Drop it before a long wait, since it keeps old tables alive.
    pub fn snapshot(&self) -> Snapshot {
        self.limits.policy().snapshot()
    }

    /// What is amiss with the files of a state directory.
    pub fn state_warnings(&self) -> Vec<String> {
        self.limits.policy().state_warnings()
    }

    /// Decides a request and charges for it.
    pub async fn check(&self, snapshot: &Snapshot, question: &Question<'_>) -> Result<Decision, ServerRefusal> {
        let start = Instant::now();
        let decision = self.limits.try_check(&question.to_request()).await?;
        self.record(start, &decision.verdict(), decision.rules(), snapshot, question);
        Ok(decision)
    }

    /// A check for `peer`, which cannot settle. Whatever makes it skip a rule is counted and logged.
    pub async fn check_for_proxy(
        &self,
        snapshot: &Snapshot,
        peer: IpAddr,
        question: &Question<'_>,
    ) -> Result<Verdict, ServerRefusal> {
        if question.path.is_empty() && snapshot.needs_path() {
            self.telemetry.report_missing(peer, "path", snapshot.client().path_header());
        }
        if question.method.is_empty() && snapshot.needs_method() {
            self.telemetry.report_missing(peer, "method", snapshot.client().method_header());
        }
        let question = Question { request: question.request.without_settling(), ..*question };
        let verdict = if snapshot.has_shadow_rules() {
            // Only each rule's own answer names them. It is large, so this future is boxed.
            Box::pin(async { self.check(snapshot, &question).await.map(|decision| decision.verdict()) }).await?
        } else {
            let start = Instant::now();
            let verdict = self.limits.check(&question.to_request()).await;
            self.record(start, &verdict, &[], snapshot, &question);
            verdict
        };
        // The policy counts these. One line is enough, since the application may be checking them.
        if verdict.skipped_rules() && !self.warned_of_skip.load(Relaxed) && !self.warned_of_skip.swap(true, Relaxed) {
            let rules = Vec::from_iter(snapshot.rules_to_settle()).join(", ");
            warn!(
                %peer,
                rules,
                "a proxy cannot settle, so its checks skip these rules; check them from the application, with /v1/check. \
                 Envoy does apply those that need only a `unit`"
            );
        }
        Ok(verdict)
    }

    /// Notes a check that began at `start`, for the metrics and the operator's lists.
    fn record(
        &self,
        start: Instant,
        verdict: &Verdict,
        rules: &[RuleAnswer],
        snapshot: &Snapshot,
        question: &Question<'_>,
    ) {
        self.telemetry.decision_time.observe(start.elapsed());
        self.senders.record(start, !verdict.is_allowed(), snapshot.client(), question);
        self.denials.record(start, verdict, rules, snapshot.client(), question);
    }

    /// Changes and counts nothing.
    pub async fn peek(&self, question: &Question<'_>) -> Result<Decision, ServerRefusal> {
        Ok(self.limits.peek(&question.to_request()).await?)
    }

    pub async fn settle(&self, question: &Question<'_>, settlement: &Settlement<'_>) -> Result<(), ServerRefusal> {
        Ok(self.limits.settle(&question.to_request(), settlement).await?)
    }

    #[cfg(feature = "grpc")]
    pub async fn refund(&self, question: &Question<'_>) -> Result<(), ServerRefusal> {
        Ok(self.limits.refund(&question.to_request()).await?)
    }

    /// Clears the key's usage under `rules`, which are those that the question names, and logs it.
    pub async fn reset(&self, question: &Question<'_>, rules: &[&str]) -> Result<(), ServerRefusal> {
        self.limits.reset(&question.to_request()).await?;
        let ([user, ..], ip) = (question.for_log(), question.ip.map(tracing::field::display));
        info!(rules = rules.join(", "), ip, user = &*user, "reset");
        Ok(())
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
    pub fn reload(&self, path: &Path, config: anyhow::Result<Config>) {
        let result = config.inspect(log_warnings).and_then(|config| Ok(self.limits.policy().reload(config)?));
        match &result {
            Ok(reload) => {
                self.warned_of_skip.store(false, Relaxed);
                // The policy has logged the others, as warnings.
                let is_news = |(_, change): &&(_, _)| !matches!(change, Change::Removed | Change::Fresh(_));
                for (rule, change) in reload.rules.iter().filter(is_news) {
                    info!("rule {rule}: {change}");
                }
                info!(policy = &*path.to_string_lossy(), "reloaded");
            }
            Err(error) => error!("reload failed, and the old policy stays in force: {error}"),
        }
        self.telemetry.count_reload(result.is_ok());
    }
}

/// Those of `weirgate validate`, which nobody runs on a file that `--watch` picks up.
fn log_warnings(config: &Config) {
    for warning in config.warnings() {
        warn!("{warning}");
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
