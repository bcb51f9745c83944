//! The tables that hold a policy's state. All of them are built here.

#[cfg(feature = "file")]
use super::directory::{Directory, Visit};
use crate::policy::config::TableSettings;
use crate::policy::matching::By;
use crate::policy::permit::SHARED_STORE;
use crate::stable_hash::{StableHasher, random_words};
use crate::{Builder, Clock, Error, Limiter, Quota};

/// Gives the quota that a local table enforces in place of a limit that a shared store keeps.
pub(crate) type LocalQuota = Box<dyn Fn(&Quota) -> Result<Quota, Error> + Send + Sync>;

/// What every version of a policy builds its tables with.
pub(crate) struct Storage {
    pub(crate) clock: Clock,
    /// Only where there is a shared store.
    pub(crate) local_quota: Option<LocalQuota>,
    /// Makes the keys of the tables from the parts of a request.
    pub(crate) seed: StableHasher,
    /// Where the tables lie, if not on the heap.
    #[cfg(feature = "file")]
    directory: Option<Directory>,
}

/// The buckets of one plan, of a whole adjustable rule, or a rule's lockouts. Clones share them.
#[derive(Clone)]
pub(crate) struct Table {
    pub(crate) limiter: Limiter<u64, StableHasher>,
    /// A random number that permits record, so that a refund goes only to the table that was charged.
    pub(crate) id: u64,
    /// What the limiter was built with, which sets the range of quotas that it can change to.
    pub(crate) first_quota: Quota,
    pub(crate) settings: TableSettings,
    pub(crate) is_file: bool,
}

impl Table {
    /// Puts in force the quota that the table was asked for with. Other versions of the policy see it too.
    pub(crate) fn put_in_force(&self, quota: Quota) -> Result<(), Error> {
        #[cfg(feature = "file")]
        if self.is_file {
            return self.limiter.file().impose_quota();
        }
        self.limiter.set_quota(quota)
    }
}

/// What a table is for. Its states mean the same to every version of a policy for which this is equal.
#[cfg_attr(not(feature = "file"), allow(dead_code))]
pub(crate) struct Purpose<'a> {
    /// The rule, and the plan or that it is for lockouts.
    pub(crate) label: &'a [&'a str],
    pub(crate) by: &'a [By],
    /// Only its algorithm bears on that, and the period of adjustable windows.
    pub(crate) quota: Quota,
    pub(crate) adjustable: bool,
}

/// Gets the tables for one version of a policy.
pub(crate) struct Tables<'a> {
    storage: &'a Storage,
    #[cfg(feature = "file")]
    visit: Option<Visit<'a>>,
}

impl Tables<'_> {
    /// The table that is `kept` from the last version, or else a new one. In a directory it is always a file
    /// that is opened anew, with a first quota that `suits`, since a process asks for a quota by opening.
    #[cfg_attr(not(feature = "file"), allow(unused_variables))]
    pub(crate) fn get(
        &self,
        purpose: &Purpose<'_>,
        kept: Option<&Table>,
        settings: TableSettings,
        builder: impl Fn() -> Builder<u64>,
        suits: impl Fn(Quota) -> bool,
    ) -> Result<Table, Error> {
        #[cfg(feature = "file")]
        if let Some(visit) = &self.visit {
            let kind = format!("{}{}", if purpose.adjustable { "adjustable " } else { "" }, purpose.quota.algorithm());
            let window = purpose.quota.window().filter(|_| purpose.adjustable).map(|nanos| nanos.to_string());
            let meaning: Vec<_> = purpose.by.iter().map(By::to_string).chain([kind]).chain(window).collect();
            let kept = kept.map(|table| table.limiter.file().path.as_path());
            let limiter = visit.table(purpose.label, &meaning, &purpose.quota, kept, builder, suits)?;
            let file = &limiter.file().description;
            let (id, first_quota) = (file.id.max(SHARED_STORE + 1), file.first_quota);
            let settings = TableSettings { max_keys: file.max_keys, ..settings };
            return Ok(Table { limiter, id, first_quota, settings, is_file: true });
        }
        if let Some(table) = kept {
            return Ok(table.clone());
        }
        let limiter = builder().hasher(StableHasher::default()).clock(self.storage.clock.clone()).build()?;
        let id = random_words::<1>()[0].max(SHARED_STORE + 1);
        Ok(Table { first_quota: limiter.quota(), limiter, id, settings, is_file: false })
    }
}

impl Storage {
    pub(crate) fn in_memory(clock: Clock, local_quota: Option<LocalQuota>) -> Self {
        Self {
            clock,
            local_quota,
            seed: StableHasher::default(),
            #[cfg(feature = "file")]
            directory: None,
        }
    }

    #[cfg(feature = "file")]
    pub(crate) fn in_directory(directory: Directory) -> Self {
        Self { clock: Clock::default(), local_quota: None, seed: directory.hasher(), directory: Some(directory) }
    }

    /// The table that gives a directory its secret.
    #[cfg(feature = "file")]
    pub(crate) fn control(&self) -> Option<&Limiter<u64, StableHasher>> {
        self.directory.as_ref().map(|directory| &directory.control)
    }

    pub(crate) fn is_directory(&self) -> bool {
        #[cfg(feature = "file")]
        return self.directory.is_some();
        #[cfg(not(feature = "file"))]
        false
    }

    /// While the result lives, no other process builds a policy on the same directory.
    pub(crate) fn tables(&self) -> Result<Tables<'_>, Error> {
        Ok(Tables {
            storage: self,
            #[cfg(feature = "file")]
            visit: self.directory.as_ref().map(Directory::visit).transpose()?,
        })
    }

    /// Removes the files of tables that no version of the policy uses, in any process.
    pub(crate) fn remove_unused(&self) {
        #[cfg(feature = "file")]
        self.directory.iter().for_each(Directory::remove_unused);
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
        self.evictions = self.evictions.wrapping_add(stats.evictions);
        self.table_full = self.table_full.wrapping_add(stats.table_full);
        self.log_merges = self.log_merges.wrapping_add(stats.log_merges);
        self
    }

    pub(crate) fn plus_lockouts(mut self, table: &Table) -> Self {
        self.lockouts_dropped = self.lockouts_dropped.wrapping_add(table.limiter.stats().table_full);
        self
    }
}
