//! What operators learn about denied requests: who is denied most, and optionally a log line.

use anyhow::Context;
use tracing::info;
use weirgate::policy::Client;
use weirgate::{Limiter, Quota};

use super::most_denied::{MostDenied, Report};
use super::question::Question;

/// The bytes of a client's text that a line shows.
const LOGGED_TEXT: usize = 256;

pub struct Denials {
    most: MostDenied,
    /// Paces the lines of `--log-denials`.
    log: Option<Limiter<()>>,
}

impl Denials {
    pub fn new(log: Option<Quota>) -> anyhow::Result<Self> {
        let log = log.map(|quota| Limiter::builder(quota).max_keys(1).build());
        Ok(Self { most: MostDenied::new(), log: log.transpose().context("--log-denials")? })
    }

    pub(super) fn record(&self, rule: &str, client: &Client, question: &Question<'_>) {
        self.most.record(rule, client, question.ip, question.user);
        if self.log.as_ref().is_some_and(|log| log.check(&()).is_ok()) {
            // A query can hold credentials, and so can headers.
            let path = question.path.split(|&byte| byte == b'?').next().unwrap_or_default();
            let [user, method, path] = [question.user, question.method, path]
                .map(|text| String::from_utf8_lossy(&text[..text.len().min(LOGGED_TEXT)]));
            let ip = question.ip.map(tracing::field::display);
            // Both formats of the log escape a field that is a string.
            info!(rule, ip, user = &*user, method = &*method, path = &*path, "denied");
        }
    }

    /// The body of `/v1/denied`.
    pub fn report(&self) -> Report {
        self.most.report()
    }
}
