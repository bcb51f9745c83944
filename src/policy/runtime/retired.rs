//! A table that the policy in force does not count in, and that is kept until all of its keys have refilled.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwapOption, Guard};

use super::table::{Purpose, Table};
use crate::clock::nanos;

/// The least nanoseconds between two looks at a table's users or its keys.
const LOOK_INTERVAL: u64 = 1_000_000_000;

/// The atomics publish nothing, and a late sight of one only delays what it ends, so Relaxed.
pub(crate) struct Retired {
    table: ArcSwapOption<Table>,
    /// Whether `table` is still there, for a check that would not load it.
    is_kept: AtomicBool,
    /// Alive while an earlier version of this process's policy counts in the table.
    users: Weak<Purpose>,
    /// Whether a process counted in its file at the last look. It is never set again: a version that starts later
    /// knows of this one, and keeps both tables up.
    has_processes: AtomicBool,
    /// When to look again, in nanoseconds of the limiter's life.
    due: AtomicU64,
}

impl Retired {
    pub(super) fn new(table: &Table) -> Self {
        Self {
            table: ArcSwapOption::from_pointee(Table {
                purpose: Purpose::clone(&table.purpose).into(),
                ..table.clone()
            }),
            is_kept: true.into(),
            users: Arc::downgrade(&table.purpose),
            has_processes: table.is_file.into(),
            due: 0.into(),
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        self.is_kept.load(Relaxed)
    }

    /// `None` once it has refilled.
    pub(super) fn table(&self) -> Guard<Option<Arc<Table>>> {
        self.table.load()
    }

    /// The table, for a version of the policy that may count in it again.
    pub(super) fn revive(&self) -> Option<Table> {
        let table = Table::clone(self.table().as_ref()?);
        Some(Table { purpose: self.users.upgrade().unwrap_or_else(|| Purpose::clone(&table.purpose).into()), ..table })
    }

    /// Whether another version of the policy may still count in it.
    pub(super) fn is_in_use(&self) -> bool {
        self.has_processes.load(Relaxed) || self.users.strong_count() > 0
    }

    /// Lets the table go if nobody counts in it and it has refilled. It may read the whole table.
    pub(crate) fn tend(&self) {
        let Some(table) = self.table.load_full() else { return };
        #[cfg(feature = "file")]
        if self.has_processes.load(Relaxed)
            && (table.limiter.verify_file().is_err() || !crate::store::file::has_users(&table.limiter.file().path))
        {
            self.has_processes.store(false, Relaxed);
        }
        if self.is_in_use() {
            return;
        }
        match table.limiter.keys_in_debt() {
            0 => {
                self.is_kept.store(false, Relaxed);
                self.table.store(None);
            }
            _ => drop(self.due.fetch_max(nanos(table.limiter.elapsed() + table.quota.period() / 4), Relaxed)),
        }
    }

    /// For a check, since a policy has no thread of its own. One thread in a while does the work.
    pub(super) fn tend_if_due(&self) {
        let Some(now) = self.table().as_ref().map(|table| nanos(table.limiter.elapsed())) else { return };
        if self.due.fetch_update(Relaxed, Relaxed, |due| (due <= now).then_some(now + LOOK_INTERVAL)).is_ok() {
            self.tend();
        }
    }
}
