//! Prometheus metrics of a [`Policy`].
//!
//! Nothing here runs during a check: a scrape reads the counters that the policy keeps anyway.
//! The only labels are rule names and outcomes, so no client can create a series.
//!
//! | Series | Type | Meaning |
//! |---|---|---|
//! | `weirgate_requests_total{rule, outcome}` | counter | decisions: `allowed`, `denied`, `degraded`, `shadow_denied`, `exempt`, `skipped`, `blocked` |
//! | `weirgate_keys_in_debt{rule}` | gauge | keys whose bucket is not full |
//! | `weirgate_max_keys{rule}` | gauge | how many of those its tables hold at their present size |
//! | `weirgate_table_fill_ratio{rule}` | gauge | keys in debt over the most that the table can grow to, in the fullest plan; 0 with `by = []` |
//! | `weirgate_evictions_total{rule}` | counter | keys forgotten while in debt |
//! | `weirgate_table_full_total{rule}` | counter | requests denied for lack of a slot |
//! | `weirgate_log_merges_total{rule}` | counter | timestamps that a sliding log merged, because its budget was spent |
//! | `weirgate_lockouts_dropped_total{rule}` | counter | lockouts that did not start for lack of a slot |
//! | `weirgate_bans` | gauge | bans in force |
//! | `weirgate_lost_files` | gauge | files of the state directory that were removed or replaced while in use |
//!
//! A `SharedPolicy` (feature `redis`) adds those of its store:
//!
//! | Series | Type | Meaning |
//! |---|---|---|
//! | `weirgate_redis_up` | gauge | 1 while checks can be decided in Redis |
//! | `weirgate_redis_checks_total` | counter | requests that Redis answered |
//! | `weirgate_outage_answers_total` | counter | requests that the outage setting answered |
//! | `weirgate_redis_overload_answers_total` | counter | those of them that were not sent, as too many were waiting |
//! | `weirgate_redis_failed_updates_total` | counter | settlements, refunds and resets that Redis did not confirm |
//!
//! A request that is blocked, or to which no rule applies, is counted under `rule=""`. Only rules that
//! have to be settled have the outcome `skipped`. Counting the keys in debt reads
//! every table, so an async application with millions of keys should scrape on a blocking thread.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::policy::{Policy, RuleStats, Stats};

/// The `Content-Type` to send with the text of [`render`].
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What has metrics: a [`Policy`], several of them and, with the feature `redis`, a `SharedPolicy` or its `Store` alone.
pub trait Source: sealed::Register {}

mod sealed {
    pub trait Register {
        fn register(&self, registry: &mut super::Registry);
    }
}

impl Source for Policy {}

impl sealed::Register for Policy {
    fn register(&self, registry: &mut Registry) {
        registry.register_collector(Box::new(PolicyCollector(vec![self.clone()])));
    }
}

/// Several policies as one. No two of them may have a rule of the same name.
impl Source for Vec<Policy> {}

impl sealed::Register for Vec<Policy> {
    fn register(&self, registry: &mut Registry) {
        registry.register_collector(Box::new(PolicyCollector(self.clone())));
    }
}

/// The body of a `/metrics` route, for an application that has no other metrics.
///
/// ```
/// use weirgate::Quota;
/// use weirgate::policy::{Policy, Request};
///
/// let policy = Policy::from_quota(Quota::per_minute(10))?;
/// policy.check(&Request::new().ip([192, 0, 2, 1]));
///
/// let text = weirgate::metrics::render(&policy);
/// assert!(text.contains(r#"weirgate_requests_total{rule="default",outcome="allowed"} 1"#));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn render(policy: &impl Source) -> String {
    let mut registry = Registry::default();
    register(policy, &mut registry);
    let mut body = String::new();
    text::encode(&mut body, &registry).expect("writing to a String cannot fail");
    body
}

/// Adds the policy's metrics to a registry of `prometheus-client` 0.26. They follow its reloads.
pub fn register(policy: &impl Source, registry: &mut Registry) {
    policy.register(registry);
}

#[derive(Debug)]
struct PolicyCollector(Vec<Policy>);

impl Collector for PolicyCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(stats) = self.0.iter().map(Policy::stats).reduce(together) else { return Ok(()) };
        let (encoder, rules) = (&mut encoder, &stats.rules);
        encode_outcomes(encoder, &stats)?;

        let bans = encoder.encode_descriptor("weirgate_bans", "Bans in force.", None, MetricType::Gauge)?;
        ConstGauge::new(stats.bans as u64).encode(bans)?;

        let help = "Files of the state directory that were removed or replaced while in use.";
        let lost = encoder.encode_descriptor("weirgate_lost_files", help, None, MetricType::Gauge)?;
        ConstGauge::new(stats.lost_files as u64).encode(lost)?;

        let help = "Keys whose bucket is not full.";
        encode_by_rule(encoder, rules, "weirgate_keys_in_debt", help, |rule| {
            ConstGauge::new(rule.keys_in_debt as u64)
        })?;
        let help = "Keys in debt that the rule holds at its present size, over all its plans.";
        encode_by_rule(encoder, rules, "weirgate_max_keys", help, |rule| ConstGauge::new(rule.max_keys as u64))?;
        let help = "Keys in debt as a share of the most that the table can grow to, in the fullest plan.";
        encode_by_rule(encoder, rules, "weirgate_table_fill_ratio", help, |rule| ConstGauge::new(rule.fill_ratio))?;
        let help = "Timestamps that a sliding log merged because its budget was spent.";
        encode_by_rule(encoder, rules, "weirgate_log_merges", help, |rule| ConstCounter::new(rule.log_merges))?;
        let help = "Lockouts that did not start for lack of a slot.";
        encode_by_rule(encoder, rules, "weirgate_lockouts_dropped", help, |rule| {
            ConstCounter::new(rule.lockouts_dropped)
        })?;
        let help = "Permits that have no guard against a repeat, as their record was full or out of reach.";
        encode_by_rule(encoder, rules, "weirgate_permits_unrecorded", help, |rule| {
            ConstCounter::new(rule.counts.unrecorded)
        })?;
        let help = "Keys forgotten while in debt.";
        encode_by_rule(encoder, rules, "weirgate_evictions", help, |rule| ConstCounter::new(rule.evictions))?;
        let help = "Requests denied for lack of a slot.";
        encode_by_rule(encoder, rules, "weirgate_table_full", help, |rule| ConstCounter::new(rule.table_full))
    }
}

fn together(mut all: Stats, more: Stats) -> Stats {
    all.rules.extend(more.rules);
    all.bans = all.bans.max(more.bans);
    all.lost_files += more.lost_files;
    all.unmatched.allowed += more.unmatched.allowed;
    all.unmatched.exempt += more.unmatched.exempt;
    all.unmatched.blocked += more.unmatched.blocked;
    all
}

fn encode_outcomes(encoder: &mut DescriptorEncoder, stats: &Stats) -> fmt::Result {
    // Zeros are written too: Prometheus cannot see the rise of a series that begins above zero.
    let by_rule = stats.rules.iter().flat_map(|RuleStats { name, counts, needs_settling, .. }| {
        [
            ("allowed", counts.allowed),
            ("denied", counts.denied),
            ("degraded", counts.degraded),
            ("shadow_denied", counts.shadow_denied),
            ("exempt", counts.exempt),
        ]
        .into_iter()
        .chain(needs_settling.then_some(("skipped", counts.skipped)))
        .map(|(outcome, count)| (name.as_str(), outcome, count))
    });
    let unmatched = [
        ("", "allowed", stats.unmatched.allowed),
        ("", "exempt", stats.unmatched.exempt),
        ("", "blocked", stats.unmatched.blocked),
    ];

    let help = "Decisions, by rule and outcome.";
    let mut family = encoder.encode_descriptor("weirgate_requests", help, None, MetricType::Counter)?;
    by_rule.chain(unmatched).try_for_each(|(rule, outcome, count)| {
        let labels = [("rule", rule), ("outcome", outcome)];
        ConstCounter::new(count).encode(family.encode_family(&labels)?)
    })
}

fn encode_by_rule<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    rules: &[RuleStats],
    name: &str,
    help: &str,
    metric: impl Fn(&RuleStats) -> M,
) -> fmt::Result {
    let Some(first) = rules.first() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, metric(first).metric_type())?;
    rules.iter().try_for_each(|rule| metric(rule).encode(family.encode_family(&[("rule", rule.name.as_str())])?))
}

#[cfg(feature = "redis")]
mod shared {
    use super::*;
    use crate::redis::{SharedPolicy, Store};

    impl Source for SharedPolicy {}

    impl sealed::Register for SharedPolicy {
        fn register(&self, registry: &mut Registry) {
            register(self.local(), registry);
            register(self.store(), registry);
        }
    }

    impl Source for Store {}

    impl sealed::Register for Store {
        fn register(&self, registry: &mut Registry) {
            registry.register_collector(Box::new(StoreCollector(self.clone())));
        }
    }

    #[derive(Debug)]
    struct StoreCollector(Store);

    impl Collector for StoreCollector {
        fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
            let mut encode = |name, help, metric: &dyn EncodeMetric| {
                metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
            };
            let stats = self.0.stats();
            encode(
                "weirgate_redis_up",
                "1 while checks can be decided in Redis.",
                &ConstGauge::new(u64::from(stats.up)),
            )?;
            encode("weirgate_redis_checks", "Requests that Redis answered.", &ConstCounter::new(stats.redis_checks))?;
            let help = "Requests that the outage setting answered.";
            encode("weirgate_outage_answers", help, &ConstCounter::new(stats.outage_answers))?;
            let help = "Outage answers to requests that were not sent to Redis, as too many were waiting.";
            encode("weirgate_redis_overload_answers", help, &ConstCounter::new(stats.overload_answers))?;
            let help = "Settlements, refunds and resets that Redis did not confirm.";
            encode("weirgate_redis_failed_updates", help, &ConstCounter::new(stats.failed_updates))
        }
    }
}
