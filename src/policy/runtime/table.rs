//! The tables that hold a policy's state. All of them are built here.

use std::sync::Arc;

#[cfg(feature = "file")]
use super::directory::{Directory, Visit};
use crate::policy::bans::Bans;
use crate::policy::config::{Contents, TableSettings, WantedTable};
use crate::policy::matching::By;
use crate::policy::permit::SHARED_STORE;
use crate::policy::verdict::Name;
use crate::stable_hash::{StableHasher, random_words};
use crate::{Algorithm, Clock, Error, Limiter, Quota, WhenFull};

/// Gives the quota that a local table enforces in place of a limit that a shared store keeps.
pub(crate) type LocalQuota = Box<dyn Fn(&Quota) -> Result<Quota, Error> + Send + Sync>;

/// Tells a shared store of a rule whose limit a reload may have made slower.
pub(crate) type OnSlower = Box<dyn Fn(&super::rules::ActiveRule) + Send + Sync>;

/// What every version of a policy builds its tables with.
pub(crate) struct TableFactory {
    pub(crate) clock: Clock,
    /// Only where there is a shared store.
    pub(crate) local_quota: Option<LocalQuota>,
    pub(crate) on_slower: Option<OnSlower>,
    /// Makes the keys of the tables from the parts of a request.
    pub(crate) seed: StableHasher,
    /// Unused with a directory, whose bans each version reads anew.
    pub(crate) bans: Arc<Bans>,
    /// Where the tables lie, if not on the heap.
    #[cfg(feature = "file")]
    pub(crate) directory: Option<Directory>,
}

/// The buckets of one plan, of a whole adjustable rule, or a rule's lockouts. Clones share them.
#[derive(Clone)]
pub(crate) struct Table {
    pub(crate) limiter: Limiter<u64, StableHasher>,
    /// A random number that permits record, so that a refund goes only to the table that was charged.
    pub(crate) id: u64,
    /// What the limiter was built with, which sets the range of quotas that it can change to.
    pub(crate) first_quota: Quota,
    /// What this version of the policy asks for, or in a retired table what was last in force.
    pub(crate) quota: Quota,
    pub(crate) settings: TableSettings,
    /// Only the versions of the policy that count in the table share this.
    pub(crate) purpose: Arc<Purpose>,
    pub(crate) is_file: bool,
    /// Whether this version of the policy created it.
    pub(crate) is_new: bool,
}

impl Table {
    /// Puts in force the quota that the table was asked for with. Other versions of the policy see it too.
    pub(crate) fn put_in_force(&self) -> Result<(), Error> {
        #[cfg(feature = "file")]
        if self.is_file {
            return self.limiter.file().impose_quota();
        }
        self.limiter.set_quota(self.quota)
    }

    /// Gives the table the size that is asked for, and what to do when it is full. A table cannot shrink again, so
    /// this comes after all that can fail. If it cannot have that size, it says why and stays as it is.
    pub(super) fn resize(&self) -> Result<(), String> {
        let (Purpose { rule, contents, .. }, TableSettings { max_keys, when_full, .. }) =
            (&*self.purpose, self.settings);
        let (engine, of) = (
            self.limiter.engine(),
            match contents {
                Contents::Lockouts => " of lockouts",
                Contents::Shares => " of clients",
                _ => "",
            },
        );
        engine.name(format!("the table{of} of the rule {rule:?}"));
        engine.set_sizing(
            max_keys.is_none(),
            if *contents == Contents::Lockouts { Some(WhenFull::Deny) } else { when_full },
        );
        let Some(asked) = max_keys else { return Ok(()) };
        let why = engine.set_max_keys(asked).map_or_else(|why| why.to_string(), |()| "a table never shrinks".into());
        match engine.max_keys() {
            size if size == asked => Ok(()),
            size => Err(format!("rule {rule:?} keeps max_keys = {size} with its usage, and not {asked}: {why}")),
        }
    }

    #[cfg(feature = "file")]
    pub(super) fn of_file(limiter: Limiter<u64, StableHasher>, purpose: Purpose, settings: TableSettings) -> Self {
        let file = &limiter.file().description;
        let (id, first_quota) = (file.id.max(SHARED_STORE + 1), file.first_quota);
        let quota = limiter.quota();
        Self { limiter, id, first_quota, quota, settings, purpose: purpose.into(), is_file: true, is_new: false }
    }
}

/// What a table is for. Its states mean the same to every version of a policy for which this is equal.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Purpose {
    pub(crate) rule: Name,
    pub(crate) by: Vec<By>,
    pub(crate) algorithm: Algorithm,
    pub(crate) contents: Contents,
    /// Whether it stands in for a shared store during an outage.
    pub(crate) is_fallback: bool,
}

/// Gets the tables for one version of a policy. The files that it creates are removed unless it is [kept](Self::keep).
pub(crate) struct Tables<'a> {
    factory: &'a TableFactory,
    #[cfg(feature = "file")]
    pub(super) visit: Option<Visit<'a>>,
}

impl Tables<'_> {
    /// The table that is `kept` from an earlier version, or else a new one. In a directory it is always a file
    /// that is opened anew, with a first quota that `suits`, since a process asks for a quota by opening.
    #[cfg_attr(not(feature = "file"), allow(unused_variables))]
    pub(crate) fn get(
        &mut self,
        purpose: Purpose,
        wanted @ &WantedTable { settings, quota, .. }: &WantedTable,
        kept: Option<&Table>,
        suits: impl Fn(Quota) -> bool,
    ) -> Result<Table, Error> {
        #[cfg(feature = "file")]
        if let Some(visit) = &mut self.visit {
            let kept = kept.map(|table| table.limiter.file().path.as_path());
            let (limiter, is_new) = visit.table(&purpose, &quota, kept, || wanted.builder(), suits)?;
            return Ok(Table { quota, is_new, ..Table::of_file(limiter, purpose, settings) });
        }
        if let Some(table) = kept {
            let settings = TableSettings { log_budget: table.settings.log_budget, ..settings };
            return Ok(Table { quota, settings, is_new: false, ..table.clone() });
        }
        let limiter = wanted.builder().hasher(StableHasher::default()).clock(self.factory.clock.clone()).build()?;
        let (id, purpose) = (random_words::<1>()[0].max(SHARED_STORE + 1), purpose.into());
        Ok(Table { limiter, id, first_quota: quota, quota, settings, purpose, is_file: false, is_new: true })
    }

    pub(crate) fn keep(&mut self) {
        #[cfg(feature = "file")]
        self.visit.iter_mut().for_each(Visit::keep);
    }
}

impl TableFactory {
    pub(crate) fn in_memory(clock: Clock, local_quota: Option<LocalQuota>) -> Self {
        Self {
            bans: Bans::in_memory(clock.clone()),
            clock,
            local_quota,
            on_slower: None,
            seed: StableHasher::default(),
            #[cfg(feature = "file")]
            directory: None,
        }
    }

    #[cfg(feature = "file")]
    pub(crate) fn in_directory(directory: Directory) -> Self {
        Self { seed: directory.hasher(), directory: Some(directory), ..Self::in_memory(Clock::default(), None) }
    }

    /// A table that belongs to no rule, and that reloads leave alone.
    #[cfg(feature = "tokio")]
    #[cfg_attr(not(feature = "file"), allow(unused_variables))]
    pub(crate) fn side_table(
        &self,
        name: &str,
        builder: crate::Builder<[u8]>,
    ) -> Result<Limiter<[u8], StableHasher>, Error> {
        #[cfg(feature = "file")]
        if let Some(directory) = &self.directory {
            return directory.side_table(name, builder);
        }
        builder.hasher(StableHasher::default()).clock(self.clock.clone()).build()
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
            factory: self,
            #[cfg(feature = "file")]
            visit: self.directory.as_ref().map(Directory::visit).transpose()?,
        })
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
    pub(crate) fn zip_with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            evictions: combine(self.evictions, other.evictions),
            table_full: combine(self.table_full, other.table_full),
            log_merges: combine(self.log_merges, other.log_merges),
            lockouts_dropped: combine(self.lockouts_dropped, other.lockouts_dropped),
        }
    }

    pub(crate) fn plus(self, table: &Table) -> Self {
        let (crate::Stats { evictions, table_full, log_merges, .. }, none) = (table.limiter.stats(), Self::default());
        let more = match table.purpose.contents {
            Contents::Counts(_) | Contents::Shares => Self { evictions, table_full, log_merges, ..none },
            Contents::Lockouts => Self { lockouts_dropped: table_full, ..none },
            Contents::Failures(_) | Contents::Permits => none,
        };
        self.zip_with(more, u64::wrapping_add)
    }
}
