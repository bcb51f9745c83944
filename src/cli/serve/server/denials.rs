//! What operators learn about denied requests: who is denied most, and optionally a log line.

use std::time::Instant;

use anyhow::Context;
use serde::Serialize;
use tracing::info;
use weirgate::policy::{Client, RuleAnswer, Verdict};
use weirgate::{Denied, Limiter, Quota, Reason};

use super::clients::{Network, Periods, UserName};
use super::heaviest::Heaviest;
use super::question::Question;

/// By client and rule. Shadow rules have the second list, so that a tight one cannot crowd out the real denials.
type MostDenied<K> = [Heaviest<(K, String)>; 2];

pub struct Denials {
    periods: Periods<300>,
    addresses: MostDenied<Network>,
    users: MostDenied<UserName>,
    /// Paces the lines of `--log-denials`.
    log: Option<Limiter<()>>,
}

/// The body of `/v1/denied`.
#[derive(Serialize)]
pub struct Report {
    /// How far back the counts go.
    seconds: u64,
    addresses: Vec<Row<Network>>,
    users: Vec<Row<UserName>>,
}

#[derive(Serialize)]
struct Row<K> {
    client: K,
    rule: String,
    denied: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
}

impl Denials {
    pub fn new(log: Option<Quota>) -> anyhow::Result<Self> {
        let log = log.map(|quota| Limiter::builder(quota).max_keys(1).build());
        Ok(Self {
            periods: Periods::new(),
            addresses: [Heaviest::new(), Heaviest::new()],
            users: [Heaviest::new(), Heaviest::new()],
            log: log.transpose().context("--log-denials")?,
        })
    }

    /// Notes the denial in `verdict`, or those of the shadow rules among `rules`.
    pub(super) fn record(
        &self,
        time: Instant,
        verdict: &Verdict,
        rules: &[RuleAnswer],
        client: &Client,
        question: &Question<'_>,
    ) {
        let note = |rule: Option<&str>, denied: Denied, shadow: bool| {
            // The client is not to blame for an outage.
            if denied.reason() == Reason::Unavailable {
                return;
            }
            if let Some(rule) = rule {
                let (period, list, user) = (self.periods.at(time), usize::from(shadow), question.user);
                if let Some(group) = question.ip.map(|ip| client.group(ip)) {
                    let key = || (Network::new(group, client, u8::MAX), rule.to_owned());
                    self.addresses[list].add(period, (rule, group), true, key);
                }
                if !user.is_empty() {
                    self.users[list].add(period, (rule, user), true, || (UserName::new(user), rule.to_owned()));
                }
            }
            if self.log.as_ref().is_some_and(|log| log.check(&()).is_ok()) {
                let ([user, method, path], ip) = (question.for_log(), question.ip.map(tracing::field::display));
                let (reason, what) = (denied.reason().as_str(), if shadow { "shadow denied" } else { "denied" });
                // Both formats of the log escape a field that is a string.
                info!(rule, ip, user = &*user, method = &*method, path = &*path, reason, "{what}");
            }
        };

        if let Some(denied) = verdict.denied() {
            note(verdict.rule(), denied, false);
        } else if verdict.shadow_denied() {
            for rule in rules {
                if let Some(Err(denied)) = rule.answer() {
                    note(Some(rule.name()), denied, true);
                }
            }
        }
    }

    pub fn report(&self) -> Report {
        let (period, seconds) = self.periods.now();
        Report { seconds, addresses: rows(&self.addresses, period), users: rows(&self.users, period) }
    }
}

fn rows<K: Clone + Ord>(lists: &MostDenied<K>, period: u64) -> Vec<Row<K>> {
    let of = |shadow: bool| {
        let top = lists[usize::from(shadow)].top(period).into_iter();
        top.map(move |((client, rule), counts)| Row { client, rule, denied: counts.denied, shadow })
    };
    of(false).chain(of(true)).collect()
}
