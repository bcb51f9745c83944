//! The server's metrics, and a log of refusals that a flood cannot swamp.

use std::net::IpAddr;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use tracing::warn;
use weirgate::metrics::Source;
use weirgate::{Limiter, Quota};

use super::refusal::{Cause, Refusal};

/// Log lines of one kind.
const LOG_QUOTA: Quota = Quota::per_minute(6).burst(5);
/// The characters of a refusal's detail that are logged.
const LOGGED_DETAIL: usize = 300;

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Telemetry {
    /// A scrape reads every table. The lock keeps any number of scrapers to one core.
    registry: Mutex<Registry>,
    refused: Counters,
    reloads: Counters,
    last_reload_successful: Gauge,
    log_lines: Limiter<str>,
}

impl Telemetry {
    pub fn new(policy: &impl Source) -> Self {
        let mut registry = Registry::default();
        weirgate::metrics::register(policy, &mut registry);

        let mut counters = |name, help, label, values: &[&'static str]| {
            let family = Counters::default();
            // Each series exists from the start, so that its first rise is seen.
            values.iter().for_each(|&value| drop(family.get_or_create(&[(label, value)])));
            registry.register(name, help, family.clone());
            family
        };
        let causes = Cause::ALL.map(Cause::label);
        let refused = counters("weirgate_refused", "Requests that got no decision", "cause", &causes);
        let reloads = counters("weirgate_reloads", "Policy reloads", "result", &["ok", "failed"]);

        let last_reload_successful = Gauge::default();
        last_reload_successful.set(1);
        registry.register(
            "weirgate_last_reload_successful",
            "0 while the last reload has failed",
            last_reload_successful.clone(),
        );

        let log_lines = Limiter::builder(LOG_QUOTA).max_keys(64).build();
        Self {
            registry: Mutex::new(registry),
            refused,
            reloads,
            last_reload_successful,
            log_lines: log_lines.expect("a small table and a plain quota"),
        }
    }

    /// The body of `/metrics`.
    pub async fn scrape(&self) -> String {
        let registry = self.registry.lock().await;
        let mut body = String::new();
        tokio::task::block_in_place(|| text::encode(&mut body, &registry)).expect("writing to a String cannot fail");
        body
    }

    /// Counts a refusal, and logs it unless many of its kind were just logged.
    pub fn report(&self, peer: IpAddr, refusal: &Refusal) {
        let cause = refusal.cause.label();
        self.refused.get_or_create(&[("cause", cause)]).inc();
        if self.may_log(cause) {
            let detail: String = refusal.detail.chars().take(LOGGED_DETAIL).collect();
            // `?` escapes whatever of the client's text is quoted.
            warn!(%peer, %cause, ?detail, "refused a request");
        }
    }

    pub fn may_log(&self, kind: &'static str) -> bool {
        self.log_lines.check(kind).is_ok()
    }

    pub fn count_reload(&self, worked: bool) {
        self.last_reload_successful.set(worked.into());
        self.reloads.get_or_create(&[("result", if worked { "ok" } else { "failed" })]).inc();
    }
}
