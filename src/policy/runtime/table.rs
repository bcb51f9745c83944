//! The tables that hold a policy's state. All of them are built here.

use std::hash::{BuildHasher, RandomState};

use crate::policy::config::TableSettings;
use crate::policy::permit::SHARED_STORE;
use crate::{Builder, Clock, Error, Limiter, Quota};

/// Gives the quota that a local table enforces in place of a limit that a shared store keeps.
pub(crate) type LocalQuota = Box<dyn Fn(&Quota) -> Result<Quota, Error> + Send + Sync>;

/// What every version of a policy builds its tables with.
pub(crate) struct Storage {
    pub(crate) clock: Clock,
    /// Only where there is a shared store.
    pub(crate) local_quota: Option<LocalQuota>,
}

/// The buckets of one plan, of a whole adjustable rule, or a rule's lockouts. Clones share them.
#[derive(Clone)]
pub(crate) struct Table {
    pub(crate) limiter: Limiter<u64>,
    /// A random number that permits record, so that a refund goes only to the table that was charged.
    pub(crate) id: u64,
    /// What the limiter was built with, which sets the range of quotas that it can change to.
    pub(crate) first_quota: Quota,
    pub(crate) settings: TableSettings,
}

impl Storage {
    pub(crate) fn table(&self, builder: Builder<u64>, settings: TableSettings) -> Result<Table, Error> {
        let limiter = builder.clock(self.clock.clone()).build()?;
        let id = RandomState::new().hash_one(()).max(SHARED_STORE + 1);
        Ok(Table { first_quota: limiter.quota(), limiter, id, settings })
    }

    /// Whether a rule with this setting of `local` is kept in a shared store.
    pub(crate) fn shares(&self, local: bool) -> bool {
        self.local_quota.is_some() && !local
    }

    /// What this process enforces of `quota`, in a rule with this setting of `local`.
    pub(crate) fn local_quota(&self, quota: &Quota, local: bool) -> Result<Quota, Error> {
        self.local_quota.as_ref().filter(|_| !local).map_or(Ok(*quota), |local_quota| local_quota(quota))
    }
}

/// The times that tables ran short of room.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shortages {
    pub(crate) evictions: u64,
    pub(crate) table_full: u64,
    pub(crate) log_merges: u64,
    pub(crate) lockouts_dropped: u64,
}

impl Shortages {
    pub(crate) fn plus_buckets(mut self, table: &Table) -> Self {
        let stats = table.limiter.stats();
        self.evictions += stats.evictions;
        self.table_full += stats.table_full;
        self.log_merges += stats.log_merges;
        self
    }

    pub(crate) fn plus_lockouts(mut self, table: &Table) -> Self {
        self.lockouts_dropped += table.limiter.stats().table_full;
        self
    }
}
