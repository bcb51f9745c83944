//! The server's metrics, and a log of refusals that a flood cannot swamp.

use std::net::IpAddr;
use std::time::Instant;

use bytes::Bytes;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::sync::Mutex;
use tracing::warn;
use weirgate::{Limiter, Quota};

use super::histogram::Histogram;
use super::refusal::{Cause, ServerRefusal};

/// Log lines of one kind.
const LOG_QUOTA: Quota = Quota::per_minute(6).burst(5);
/// The characters of a refusal's detail that are logged.
const LOGGED_DETAIL: usize = 300;

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

/// A scrape reads every table. So scrapers take turns, which keeps them to one core, and all who
/// were waiting when a scrape began share its result, which keeps their queue short.
struct Scrapes {
    registry: Registry,
    /// For each format, when its latest scrape began, and the body.
    latest: [Option<(Instant, Bytes)>; 2],
}

pub struct Telemetry {
    scrapes: Mutex<Scrapes>,
    refused: Counters,
    incomplete: Counters,
    reloads: Counters,
    last_reload_successful: Gauge,
    log_lines: Limiter<str>,
    pub connections: Gauge,
    pub(super) decision_time: Histogram,
}

impl Telemetry {
    /// Adds the server's own series to those in `registry`.
    pub(super) fn new(mut registry: Registry, max_connections: usize, dropped_log_lines: &Counter) -> Self {
        let mut counters = |name, help, label, values: &[&'static str]| {
            let family = Counters::default();
            // Each series exists from the start, so that its first rise is seen.
            values.iter().for_each(|&value| drop(family.get_or_create(&[(label, value)])));
            registry.register(name, help, family.clone());
            family
        };
        let refused = counters("weirgate_refused", "Requests that got no decision", "cause", Cause::LABELS);
        let help = "Checks from a proxy that lacked something that a rule needs";
        let incomplete = counters("weirgate_incomplete_checks", help, "missing", &["path", "method"]);
        let reloads = counters("weirgate_reloads", "Policy reloads", "result", &["ok", "failed"]);

        let last_reload_successful = Gauge::default();
        last_reload_successful.set(1);
        registry.register(
            "weirgate_last_reload_successful",
            "0 while the last reload has failed",
            last_reload_successful.clone(),
        );

        let (connections, decision_time) = (Gauge::default(), Histogram::new());
        registry.register("weirgate_connections", "Open connections", connections.clone());
        let help = "Open connections beyond which a new one is refused";
        registry.register("weirgate_max_connections", help, ConstGauge::new(max_connections as u64));
        let help = "Time to decide a check, with the wait for Redis";
        registry.register("weirgate_decision_duration_seconds", help, decision_time.clone());
        registry.register("weirgate_log_lines_dropped", "Lines that stderr could not take", dropped_log_lines.clone());

        let log_lines = Limiter::builder(LOG_QUOTA).max_keys(64).build();
        Self {
            scrapes: Mutex::new(Scrapes { registry, latest: [None, None] }),
            refused,
            incomplete,
            reloads,
            last_reload_successful,
            log_lines: log_lines.expect("a small table and a plain quota"),
            connections,
            decision_time,
        }
    }

    /// The body of `/metrics`, in OpenMetrics or in Prometheus's own text format.
    pub async fn scrape(&self, open_metrics: bool) -> Bytes {
        let asked = Instant::now();
        let Scrapes { registry, latest } = &mut *self.scrapes.lock().await;
        let latest = &mut latest[usize::from(open_metrics)];
        if let Some((_, body)) = latest.as_ref().filter(|(begun, _)| *begun > asked) {
            return body.clone();
        }
        let (begun, mut body) = (Instant::now(), String::new());
        let encode = if open_metrics { text::encode } else { prometheus_text::encode };
        tokio::task::block_in_place(|| encode(&mut body, registry)).expect("writing to a String cannot fail");
        latest.insert((begun, body.into())).1.clone()
    }

    /// Counts a refusal, and logs it unless many of its kind were just logged.
    pub fn report(&self, peer: IpAddr, refusal: &ServerRefusal) {
        let cause = refusal.cause.label();
        self.refused.get_or_create(&[("cause", cause)]).inc();
        if self.may_log(cause) {
            let detail: String = refusal.detail.chars().take(LOGGED_DETAIL).collect();
            // The detail may quote the client. Both formats of the log escape a field that is a string.
            warn!(%peer, %cause, detail, "refused a request");
        }
    }

    /// Counts a proxy's check that lacked the `path` or the `method`, and warns at a bounded rate.
    pub(super) fn report_missing(&self, peer: IpAddr, missing: &'static str, header: &str) {
        self.incomplete.get_or_create(&[("missing", missing)]).inc();
        if self.may_log(missing) {
            warn!(
                %peer,
                "a check had no {missing}, so the rules that need one were skipped; have the proxy send it in \
                 {header} (see {missing}_header under [client]), or from Envoy as the descriptor entry `{missing}`"
            );
        }
    }

    pub fn may_log(&self, kind: &'static str) -> bool {
        self.log_lines.check(kind).is_ok()
    }

    pub(super) fn count_reload(&self, worked: bool) {
        self.last_reload_successful.set(worked.into());
        self.reloads.get_or_create(&[("result", if worked { "ok" } else { "failed" })]).inc();
    }
}
