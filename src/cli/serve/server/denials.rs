//! What operators learn about denied requests: who is denied most, and optionally a log line.

use anyhow::Context;
use serde::Serialize;
use tracing::info;
use weirgate::policy::{Client, RuleAnswer, Verdict};
use weirgate::{Denied, Limiter, Quota, Reason};

use super::most_denied::{MostDenied, Row};
use super::question::Question;

pub struct Denials {
    enforced: MostDenied,
    /// Apart, so that a tight rule on trial cannot crowd out the real denials.
    shadow: MostDenied,
    /// Paces the lines of `--log-denials`.
    log: Option<Limiter<()>>,
}

/// The body of `/v1/denied`.
#[derive(Serialize)]
pub struct Report {
    /// How far back the counts go.
    seconds: u64,
    addresses: Vec<Listed>,
    users: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    row: Row,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
}

impl Denials {
    pub fn new(log: Option<Quota>) -> anyhow::Result<Self> {
        let log = log.map(|quota| Limiter::builder(quota).max_keys(1).build());
        Ok(Self {
            enforced: MostDenied::new(),
            shadow: MostDenied::new(),
            log: log.transpose().context("--log-denials")?,
        })
    }

    /// Notes the denial in `verdict`, or those of the shadow rules among `rules`.
    pub(super) fn record(&self, verdict: &Verdict, rules: &[RuleAnswer], client: &Client, question: &Question<'_>) {
        let note = |rule: Option<&str>, denied: Denied, shadow: bool| {
            // The client is not to blame for an outage.
            if denied.reason() == Reason::Unavailable {
                return;
            }
            if let Some(rule) = rule {
                let list = if shadow { &self.shadow } else { &self.enforced };
                list.record(rule, client, question.ip, question.user);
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
        let (enforced, shadow) = (self.enforced.top(), self.shadow.top());
        let both = |enforced: Vec<Row>, shadow: Vec<Row>| {
            let shadow = shadow.into_iter().map(|row| Listed { row, shadow: true });
            enforced.into_iter().map(|row| Listed { row, shadow: false }).chain(shadow).collect()
        };
        Report {
            seconds: enforced.seconds,
            addresses: both(enforced.addresses, shadow.addresses),
            users: both(enforced.users, shadow.users),
        }
    }
}
