//! What a process does for a file once a second. It has no thread of its own, since none would survive a
//! fork, so the work is done by the first operation on a key after it has come due.

use std::{
    fmt,
    io::{self, Write},
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::{
    clock::FileClock,
    format::{HEADER_LOCK, quota_lock},
    system::{self, Exclusive},
    table::TableFile,
    time::SECOND,
};
use crate::{Quota, clock::TimeSource, sync::Ordering::SeqCst, table::Suspect};

/// How many slots are looked at each time, which takes a few microseconds.
const SWEEP: usize = 1_024;

/// An open file, and how far its upkeep has come. The atomics publish nothing, and the CAS of `due` elects one thread.
pub(crate) struct Upkeep {
    /// A copy of the file's, which spares each check a load.
    clock: FileClock,
    due: AtomicU64,
    pub(crate) file: TableFile,
    /// The slot at which the sweep goes on, and its digest if it seemed stuck.
    next_slot: AtomicUsize,
    digest: AtomicU64,
    /// Whether the file was gone from its path at the last look.
    is_lost: AtomicBool,
}

impl Upkeep {
    /// Brings the file's time up to date. The rest is due in a second, when this process has put its quota in force.
    pub(crate) fn start(file: TableFile) -> Self {
        file.compare_time();
        let (clock, due) = (file.clock.clone(), (file.clock.read(true) + SECOND).into());
        Self { clock, due, file, next_slot: 0.into(), digest: 0.into(), is_lost: false.into() }
    }

    /// Gives the time afterwards. Unless it is `in_order`, that may be read before earlier loads finish.
    #[inline(always)]
    pub(crate) fn run_if_due(&self, in_order: bool) -> u64 {
        let now = self.clock.read(in_order);
        if now < self.due.load(Relaxed) { now } else { self.run(now) }
    }

    #[cold]
    #[inline(never)]
    fn run(&self, now: u64) -> u64 {
        if self.due.fetch_update(Relaxed, Relaxed, |due| (due <= now).then_some(now + SECOND)).is_ok() {
            self.file.compare_time();
            self.sweep();
            self.report_if_lost();
            // If this fails, the quota in force stays, and it is tried again in a second.
            let _ = self.tend_quota();
        }
        self.clock.read(true)
    }

    /// Wins back the slots that killed processes have left stuck, one at a time.
    fn sweep(&self) {
        let (table, index) = (self.file.storage.table(), self.next_slot.load(Relaxed));
        table.win_back(Suspect { index, digest: self.digest.load(Relaxed) });
        let end = (index + SWEEP).min(table.slot_count());
        let next = table.suspects(index..end).next().unwrap_or(Suspect { index: end % table.slot_count(), digest: 0 });
        self.next_slot.store(next.index, Relaxed);
        self.digest.store(next.digest, Relaxed);
    }

    /// Says once that the limit is split, on standard error if the program keeps no log.
    fn report_if_lost(&self) {
        let Ok(is_lost) = system::is_lost(&self.file.path, self.file.inode) else { return };
        if self.is_lost.swap(is_lost, Relaxed) || !is_lost {
            return;
        }
        let line = self.file.refusal(format_args!("is lost: {}; restart the processes that use it", system::LOST));
        if tracing::enabled!(tracing::Level::ERROR) {
            tracing::error!("{line}");
        } else {
            let _ = writeln!(io::stderr(), "weirgate: {line}");
        }
    }

    /// Finishes the change of a killed process, and replaces a quota whose last process has gone.
    fn tend_quota(&self) -> io::Result<()> {
        let file = &self.file;
        let is_foreign =
            |(quota, stays): (Quota, bool)| !stays && !file.observes && file.wanted.quota(&quota) != Some(quota);
        let is_unfinished = file.header().changing.load(SeqCst) != 0;
        if !is_unfinished && !is_foreign(file.in_force()) {
            return Ok(());
        }
        let Some(lock) = Exclusive::try_take(file.reopen()?, HEADER_LOCK)? else { return Ok(()) };
        let is_orphan = is_foreign(file.in_force()) && !system::is_locked(lock.file(), quota_lock(&file.quota()))?;
        if is_orphan { file.impose_wanted(&lock) } else { file.finish_change(&lock) }.map_err(io::Error::other)
    }
}

impl fmt::Debug for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}
