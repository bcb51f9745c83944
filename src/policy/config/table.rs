//! How a rule's settings become the builders of its tables.

use crate::policy::permit::GUARD;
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

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Contents {
    /// The buckets of the plan of this name, which is empty for the rule's own limit. With none, those of all the plans
    /// of an adjustable rule.
    Counts(Option<Box<str>>),
    /// Their twin for settled failures.
    Failures(Option<Box<str>>),
    Lockouts,
    /// The counts of the clients that share a fair rule.
    Shares,
    /// The policy's record of permits, which belongs to no rule.
    Permits,
}

/// One of the tables that a version of a policy needs.
pub(crate) struct WantedTable {
    pub(crate) contents: Contents,
    pub(crate) settings: TableSettings,
    pub(crate) quota: Quota,
}

impl WantedTable {
    /// The record grows as far as any table does by itself.
    pub(super) fn of_permits() -> Self {
        let settings = TableSettings { max_keys: None, when_full: None, log_budget: None, adjustable: true };
        Self { contents: Contents::Permits, settings, quota: Quota::new(1, GUARD) }
    }

    pub(crate) fn builder(&self) -> Builder<u64> {
        match self.contents {
            Contents::Lockouts | Contents::Permits => {
                let builder = Limiter::lockout(self.quota.period());
                if let Some(max_keys) = self.settings.max_keys { builder.max_keys(max_keys) } else { builder }
            }
            _ => self.settings.builder(self.quota),
        }
    }

    /// Its bytes at the start. A policy is valid only if they can be worked out.
    pub(crate) fn memory(&self) -> usize {
        self.builder().memory().unwrap_or(0)
    }
}

impl TableSettings {
    pub(crate) fn builder(self, quota: Quota) -> Builder<u64> {
        let builder = self.max_keys.into_iter().fold(Limiter::builder(quota), Builder::max_keys);
        let builder = self.when_full.into_iter().fold(builder, Builder::when_full);
        let builder = self.log_budget.into_iter().fold(builder, Builder::log_budget);
        if self.adjustable { builder.adjustable() } else { builder }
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
