//! How a rule's settings become the builders of its tables.

use std::time::Duration;

use crate::{Algorithm, Builder, Limiter, Quota, WhenFull};

/// What a table is built with, and keeps for life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TableSettings {
    pub(crate) max_keys: usize,
    pub(crate) when_full: WhenFull,
    pub(crate) log_budget: Option<usize>,
    pub(crate) adjustable: bool,
}

impl TableSettings {
    /// What `Limiter::lockout` gives by default.
    pub(crate) fn for_permits() -> Self {
        Self { max_keys: 100_000, when_full: WhenFull::Deny, log_budget: None, adjustable: true }
    }

    pub(crate) fn builder(self, quota: Quota) -> Builder<u64> {
        let mut builder = Limiter::builder(quota).max_keys(self.max_keys).when_full(self.when_full);
        if let Some(bytes) = self.log_budget {
            builder = builder.log_budget(bytes);
        }
        if self.adjustable { builder.adjustable() } else { builder }
    }

    pub(crate) fn lockouts(self, duration: Duration) -> Builder<u64> {
        Limiter::lockout(duration).max_keys(self.max_keys)
    }

    /// `quota` as a limit of the adjustable rule whose own limit is `own`. A limit's text names no
    /// algorithm, so it takes the rule's. One that implies another is left for the table to refuse.
    pub(crate) fn adapt(quota: &Quota, own: &Quota) -> Quota {
        match (quota.algorithm(), own.algorithm()) {
            (Algorithm::Concurrent, Algorithm::Concurrent) => Quota::concurrent(quota.count(), own.period()),
            (Algorithm::TokenBucket, algorithm) if algorithm != Algorithm::Concurrent => {
                quota.with_algorithm(algorithm)
            }
            _ => *quota,
        }
    }
}
