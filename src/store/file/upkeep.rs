//! What a process does for a file once a second. It has no thread of its own, since none would survive a
//! fork, so the work is done by whichever check first reads the clock after it has come due.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    clock::FileClock,
    format::{TURN_LOCK, quota_lock},
    system::{self, Exclusive},
    table::TableFile,
    time::SECOND,
};
use crate::{Clock, Quota, clock::TimeSource, sync::Ordering::SeqCst, table::Suspect};

/// How many slots are looked at each time, which takes a few microseconds.
const SWEEP: usize = 1_024;

/// The file's time, with the upkeep. The fields publish nothing, and the CAS of `due` elects one thread.
struct Upkeep {
    clock: FileClock,
    due: AtomicU64,
    file: Arc<TableFile>,
    /// The slot at which the sweep goes on, and its digest if it seemed stuck.
    next_slot: AtomicUsize,
    digest: AtomicU64,
}

/// The clock for a limiter on `file`.
pub(crate) fn clock_with_upkeep(file: Arc<TableFile>) -> Clock {
    let (clock, due) = (file.clock.clone(), AtomicU64::new(0));
    Clock::from_source(Arc::new(Upkeep { clock, due, file, next_slot: AtomicUsize::new(0), digest: AtomicU64::new(0) }))
}

impl TimeSource for Upkeep {
    fn is_manual(&self) -> bool {
        self.clock.is_manual()
    }

    fn read(&self, in_order: bool) -> u64 {
        let now = self.clock.read(in_order);
        if now < self.due.load(Relaxed) { now } else { self.run(now) }
    }
}

impl Upkeep {
    /// Gives the time at its end.
    #[cold]
    #[inline(never)]
    fn run(&self, now: u64) -> u64 {
        let due = self.due.fetch_update(Relaxed, Relaxed, |due| (due <= now).then_some(now + SECOND));
        if let Ok(due) = due {
            self.file.header().time.compare(self.clock.moment(), &self.file.quota());
            // The first time is during the opening, when the process has yet to put its own quota in force.
            if due != 0 {
                self.sweep();
                // If this fails, the quota in force stays, and it is tried again in a second.
                let _ = self.tend_quota();
            }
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

    /// Finishes the change of a killed process, and replaces a quota whose last process has gone.
    fn tend_quota(&self) -> io::Result<()> {
        let file = &self.file;
        let is_foreign =
            |(quota, stays): (Quota, bool)| !stays && !file.observes && file.wanted.quota(&quota) != Some(quota);
        let is_unfinished = file.header().changing.load(SeqCst) != 0;
        if !is_unfinished && !is_foreign(file.in_force()) {
            return Ok(());
        }
        let Some(turn) = Exclusive::try_take(file.reopen()?, TURN_LOCK)? else { return Ok(()) };
        let is_orphan = is_foreign(file.in_force()) && !system::is_locked(turn.file(), quota_lock(&file.quota()))?;
        if is_orphan { file.impose_wanted(&turn) } else { file.finish_change(&turn) }.map_err(io::Error::other)
    }
}
