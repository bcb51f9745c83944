//! An open table file, and the protocol by which processes change its quota.
//!
//! Checks take no lock. A process that changes the header or the settings first takes the *header lock*, a
//! lock that the kernel releases if it dies. These hold at every step, so it can die at any:
//!
//! 1. The record that the settings' version selects holds the quota in force. A change writes the other record first.
//! 2. While the version is odd, every check works out the new settings by itself.
//! 3. `changing`, the new quota and the time are on the disk before the settings differ. `changing` is cleared only
//!    when the settings are on it too.
//!
//! So whoever next has the lock and finds `changing` set only has to finish what readers already compute. After a power
//! cut the states can be newer than the settings, and the change is [made again](TableFile::redo_change).

use std::{fmt, fs::File, io, path::PathBuf, sync::Arc, time::Duration};

use super::{
    clock::FileClock,
    extents::FileExtents,
    format::{Description, HEADER_LOCK, Header, QuotaRecord},
    meter::MeterCalls,
    system::{self, Exclusive},
};
use crate::{Clock, Error, ErrorKind, ManualClock, Quota, clock::Timeline, store::Storage, sync::Ordering::SeqCst};

pub(crate) struct TableFile {
    /// Absolute, since the process may change its directory.
    pub(crate) path: PathBuf,
    pub(super) inode: Option<(u64, u64)>,
    pub(crate) description: Description,
    pub(super) clock: FileClock,
    /// Reads `clock`.
    pub(super) timeline: Timeline,
    pub(super) storage: Arc<Storage>,
    pub(super) meter: MeterCalls,
    /// The quota that this process opened the file with, or has set since. Written only under the header lock.
    pub(super) wanted: QuotaRecord,
    /// Whether this opening had to forget all usage.
    pub(super) was_cleared: bool,
    /// Whether this process wants no quota.
    pub(super) observes: bool,
}

/// An error that says of the file at `path` what `fault` says.
pub(super) fn refusal(path: &std::path::Path, fault: impl fmt::Display) -> Error {
    Error::of(ErrorKind::Storage, format!("the table file {path:?} {fault}"))
}

impl TableFile {
    pub(super) fn new(
        path: PathBuf,
        file: &File,
        description: Description,
        clock: FileClock,
        meter: MeterCalls,
    ) -> io::Result<Self> {
        let inode = system::inode(file)?;
        Ok(Self {
            storage: Arc::new(clock.mapping.storage(|mapping| FileExtents::new(path.clone(), file, inode, mapping))),
            path,
            inode,
            description,
            timeline: Timeline::new(Clock::from_source(Arc::new(clock.clone())), false),
            clock,
            meter,
            wanted: QuotaRecord::default(),
            was_cleared: false,
            observes: false,
        })
    }

    pub(super) fn header(&self) -> &Header {
        self.clock.mapping.header()
    }

    /// A word that all the file's processes share, and that only a policy's bans use.
    #[cfg(feature = "policy")]
    pub(crate) fn ban_signal(&self) -> &std::sync::atomic::AtomicU64 {
        self.clock.mapping.ban_signal()
    }

    /// The region, for an engine.
    pub(crate) fn storage(&self) -> Arc<Storage> {
        Arc::clone(&self.storage)
    }

    /// The file's time, which is Unix time.
    pub(crate) fn timeline(&self) -> Timeline {
        Timeline::new(self.timeline.clock.clone(), false)
    }

    /// Compares the file's time with the wall clock.
    pub(super) fn compare_time(&self) {
        self.header().time.compare(self.clock.moment(), &self.quota());
    }

    /// The record of the quota after this many changes.
    pub(super) fn record(&self, changes: u64) -> &QuotaRecord {
        &self.header().quotas[changes as usize % 2]
    }

    /// The quota in force, and whether it [stays](QuotaRecord::stays). It takes no lock.
    pub(super) fn in_force(&self) -> (Quota, bool) {
        let (first, settings) = (&self.description.first_quota, self.storage.settings());
        loop {
            let changes = settings.changes();
            let (quota, stays) = (self.record(changes).quota(first), self.record(changes).stays());
            if settings.changes() == changes {
                return (quota.unwrap_or(*first), stays);
            }
        }
    }

    /// The quota in force.
    pub(crate) fn quota(&self) -> Quota {
        self.in_force().0
    }

    /// Puts `quota` in force for every process, until one of them sets or opens the file with another.
    pub(crate) fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.ensure_same_windows(&quota)?;
        let lock = self.lock_header()?;
        self.change(&lock, quota, true)?;
        self.wanted.store(&quota, true);
        Ok(())
    }

    /// Refuses another period for adjustable windows. A limit for one key holds only its count, so a process
    /// that has made one would admit that count in each of the new windows.
    pub(super) fn ensure_same_windows(&self, quota: &Quota) -> Result<(), Error> {
        let (in_force, path) = (self.quota(), &self.path);
        if !in_force.adjustable || in_force.window() == quota.window() {
            return Ok(());
        }
        let fault = format!(
            "the table file {path:?} has adjustable windows, which keep the period of \"{in_force}\"; choose another path"
        );
        Err(quota.error(ErrorKind::Mismatch, &fault))
    }

    /// Says so if this opening had to forget all usage.
    pub(crate) fn warning(&self) -> Option<String> {
        let why = "its limit was half written when the machine stopped";
        self.was_cleared.then(|| format!("the table file {:?} has forgotten all usage: {why}", self.path))
    }

    /// Puts the quota that the file was opened with in force, while a process lives that did so.
    pub(crate) fn impose_quota(&self) -> Result<(), Error> {
        self.impose_wanted(&self.lock_header()?)
    }

    pub(super) fn impose_wanted(&self, lock: &Exclusive) -> Result<(), Error> {
        let wanted = self.wanted.quota(&self.description.first_quota);
        wanted.map_or(Ok(()), |quota| self.change(lock, quota, self.wanted.stays()))
    }

    /// Waits until no other thread or process has the header lock.
    pub(crate) fn lock_header(&self) -> Result<Exclusive, Error> {
        self.reopen().and_then(|file| Exclusive::wait_for(file, HEADER_LOCK)).map_err(|why| self.unusable(why))
    }

    /// Fails if a process that opened the path now would not get this file.
    pub(crate) fn ensure_at_path(&self) -> Result<(), Error> {
        self.reopen().map(drop).map_err(|why| self.unusable(why))
    }

    pub(super) fn reopen(&self) -> io::Result<File> {
        system::reopen(&self.path, self.inode)
    }

    fn change(&self, lock: &Exclusive, quota: Quota, stays: bool) -> Result<(), Error> {
        (self.meter.can_change)(&self.description.first_quota, &quota)?;
        self.finish_change(lock)?;
        let changes = self.storage.settings().changes();
        if self.quota() == quota {
            self.record(changes).store(&quota, stays);
            return Ok(());
        }
        let header = self.header();
        // A redo could not tell the states that need this from those of the new settings, so it comes first.
        self.restate(lock)?;
        self.record(changes + 1).store(&quota, stays);
        header.begun_at.store(self.timeline.now(), SeqCst);
        header.begun.store(changes + 1, SeqCst);
        header.changing.store(1, SeqCst);
        // A window may end during the flush.
        let flushed = self.flush().and_then(|()| self.restate(lock));
        let changed = flushed.and_then(|()| (self.meter.change)(self.storage.settings(), quota, &self.timeline));
        changed.inspect_err(|_| header.begun.store(0, SeqCst))?;
        // The quota is in force. If the disk fails now, `changing` stays set, which is safe.
        let _ = self.finish_change(lock);
        Ok(())
    }

    /// Makes the settings follow a change that was begun before a reboot, in a file that has sound settings.
    ///
    /// Checks may have followed it from any time since it began, or never. States of a faster token clock would show
    /// debt that nobody made under a slower one. So it takes over at whichever end of that span leaves the higher floor.
    pub(super) fn redo_change(&self, _lock: &Exclusive) -> Result<(), Error> {
        let (header, settings, now) = (self.header(), self.storage.settings(), self.timeline.now());
        let number = settings.next_to_finish();
        let is_begun = header.changing.load(SeqCst) != 0 && header.begun.load(SeqCst) == number;
        let Some(quota) = self.record(number).quota(&self.description.first_quota).filter(|_| is_begun) else {
            return Ok(());
        };
        let begun_at = header.begun_at.load(SeqCst).min(now);
        let [Some(if_early), Some(if_late)] =
            [begun_at, now].map(|at| (self.meter.floor_after)(settings, &quota, at, now))
        else {
            return Ok(());
        };
        let switch = if if_early >= if_late { begun_at } else { now };
        let at_switch = Timeline::new(ManualClock::at(Duration::from_nanos(switch)).into(), false);
        if settings.changes() < number {
            return (self.meter.change)(settings, quota, &at_switch);
        }
        (self.meter.finish_change)(settings, &at_switch);
        Ok(())
    }

    /// Readies the states for a change. The disk has them before the settings differ.
    fn restate(&self, lock: &Exclusive) -> Result<(), Error> {
        if (self.meter.restate)(&self.storage, self.timeline.now())? {
            lock.file().sync_data().map_err(|why| self.unusable(why))?;
        }
        Ok(())
    }

    /// Completes the last change, whichever process began it.
    pub(super) fn finish_change(&self, _lock: &Exclusive) -> Result<(), Error> {
        if self.header().changing.load(SeqCst) == 0 {
            return Ok(());
        }
        (self.meter.finish_change)(self.storage.settings(), &self.timeline);
        self.flush()?;
        let Header { changing, begun, begun_at, .. } = self.header();
        [changing, begun, begun_at].into_iter().for_each(|word| word.store(0, SeqCst));
        self.flush()
    }

    fn flush(&self) -> Result<(), Error> {
        self.clock.mapping.flush_settings().map_err(|why| self.unusable(why))
    }

    pub(super) fn unusable(&self, why: io::Error) -> Error {
        self.refusal(format_args!("cannot be used: {why}"))
    }

    pub(super) fn refusal(&self, fault: impl fmt::Display) -> Error {
        refusal(&self.path, fault)
    }
}

/// Leaves the secret out.
impl fmt::Debug for TableFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableFile").field("path", &self.path).finish_non_exhaustive()
    }
}
