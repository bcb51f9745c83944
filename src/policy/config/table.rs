//! How a rule's settings become the builders of its tables.

use std::time::Duration;

use crate::{Algorithm, Builder, Limiter, Quota, WhenFull};

/// What a version of a policy asks of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TableSettings {
    /// Without it the table grows by itself.
    pub(crate) max_keys: Option<usize>,
    pub(crate) when_full: Option<WhenFull>,
    pub(crate) log_budget: Option<usize>,
    pub(crate) adjustable: bool,
}

impl TableSettings {
    /// The record grows as far as any table does by itself, and never evicts.
    pub(crate) fn for_permits() -> Self {
        Self { max_keys: None, when_full: Some(WhenFull::Deny), log_budget: None, adjustable: true }
    }

    pub(crate) fn builder(self, quota: Quota) -> Builder<u64> {
        let builder = self.max_keys.into_iter().fold(Limiter::builder(quota), Builder::max_keys);
        let builder = self.when_full.into_iter().fold(builder, Builder::when_full);
        let builder = self.log_budget.into_iter().fold(builder, Builder::log_budget);
        if self.adjustable { builder.adjustable() } else { builder }
    }

    pub(crate) fn lockouts(self, duration: Duration) -> Builder<u64> {
        self.max_keys.into_iter().fold(Limiter::lockout(duration), Builder::max_keys)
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
