//! Creates, checks and opens a table file.
//!
//! A file is written whole as a [`Draft`], and then moved to its path. So a path never shows half a
//! file, and of several creators one wins and the others open its file. Nothing is written to an existing
//! file until all of its header has passed every check.

use std::{
    fs::File,
    io::{self, ErrorKind as Io, Read, Write},
    path::Path,
    thread,
    time::Duration,
};

use super::{
    clock::FileClock,
    draft::Draft,
    extents::extent,
    format::{DESCRIPTION_BYTES, Description, HEADER_LOCK, QUOTA_LOCKS, START_AFRESH, USE_LOCK, damaged, quota_lock},
    mapping::Mapping,
    meter::MeterCalls,
    system::{self, Exclusive},
    table::{TableFile, refusal},
};
use crate::{
    Error, ErrorKind, ManualClock, Quota, clock::END_OF_TIME, memory::ensure_available, stable_hash::random_words,
    sync::Ordering::SeqCst,
};

/// How often a file may vanish between its creation and its opening.
const ATTEMPTS: usize = 8;

/// How long a creator waits for another in the same directory, before it goes ahead anyway.
const CREATION_PATIENCE: Duration = Duration::from_secs(5);

/// The time between the two looks at a slot that seems stuck. An insert takes a microsecond.
const SECOND_LOOK: Duration = Duration::from_millis(5);

/// Refuses a URL in place of a path. Python's `Path` leaves only one of its slashes, and a Windows drive has one letter.
pub(crate) fn ensure_not_url(path: &Path) -> Result<(), Error> {
    let is_scheme =
        |text: &str| text.len() > 1 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte));
    match path.to_string_lossy().trim_start_matches([' ', '"', '\'']).split_once(":/") {
        // The rest may hold a password.
        Some((scheme, _)) if is_scheme(scheme) => Err(Error::of(
            ErrorKind::InvalidSetting,
            format!("\"{scheme}://...\" is a URL, not a path; name a place on this machine, or use the Redis store"),
        )),
        _ => Ok(()),
    }
}

/// What a process asks for when it opens a file.
pub(crate) struct Opening<'a> {
    pub(crate) path: &'a Path,
    pub(crate) quota: Quota,
    /// For a new file.
    pub(crate) max_keys: usize,
    pub(crate) manual_clock: Option<ManualClock>,
    pub(crate) meter: MeterCalls,
    /// Whether it only keeps up with a file that exists. It then asks for no quota, and is not one of the file's users.
    pub(crate) observes: bool,
}

impl Opening<'_> {
    /// Opens or creates the file. An existing one keeps its quota until [`TableFile::impose_quota`].
    pub(crate) fn open(&self) -> Result<TableFile, Error> {
        ensure_not_url(self.path)?;
        for _ in 0..ATTEMPTS {
            match system::open(self.path) {
                Err(error) if error.kind() == Io::NotFound && !self.observes => self.create()?,
                Err(error) => return Err(self.unusable(error)),
                Ok(file) => {
                    let description = self.describe(&file)?;
                    self.ensure_suits(&description.first_quota)?;
                    // Until this lock is held, `remove_unused` may take the file away.
                    system::lock_shared(&file, USE_LOCK).map_err(|why| self.unusable(why))?;
                    if system::inode(&file).map_err(|why| self.unusable(why))?.is_some() {
                        return self.join(file, description);
                    }
                }
            }
        }
        Err(refusal(self.path, "cannot be created: it is a link that leads nowhere, or something keeps removing it"))
    }

    fn describe(&self, file: &File) -> Result<Description, Error> {
        let mut start = Vec::new();
        let length = file.metadata().map_err(|why| self.unusable(why))?.len();
        file.take(DESCRIPTION_BYTES as u64).read_to_end(&mut start).map_err(|why| self.unusable(why))?;
        Description::read(&start, length).map_err(|fault| refusal(self.path, fault))
    }

    /// Refuses a file that began with `first`, unless its states can be read under the quota that is asked for.
    fn ensure_suits(&self, first: &Quota) -> Result<(), Error> {
        let kind =
            |quota: &Quota| format!("{}{}", if quota.adjustable { "adjustable " } else { "" }, quota.algorithm());
        let (kind, fault) = if kind(first) != kind(&self.quota) {
            (ErrorKind::Mismatch, format!("it is for {}, not {}", kind(first), kind(&self.quota)))
        } else if (self.meter.first_settings)(first, 0).is_err() {
            return Err(refusal(self.path, damaged("description")));
        } else if let Err(error) = (self.meter.can_change)(first, &self.quota) {
            (error.kind(), error.to_string())
        } else {
            return Ok(());
        };
        let advice = "choose another path, or remove the file once no process uses it";
        Err(Error::of(kind, format!("the table file {:?} cannot take this limit ({fault}); {advice}", self.path)))
    }

    fn map(&self, file: &File, description: Description) -> Result<TableFile, Error> {
        self.allocate(file, description.file_bytes() as u64)?;
        let map = || {
            let clock = FileClock::new(Mapping::new(file, &description)?, self.manual_clock.clone())?;
            TableFile::new(std::path::absolute(self.path)?, file, description, clock, self.meter)
        };
        map().map_err(|why| self.unusable(why))
    }

    fn allocate(&self, file: &File, bytes: u64) -> Result<(), Error> {
        system::allocate(file, 0..bytes).map_err(|why| match why.kind() {
            Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => refusal(
                self.path,
                format_args!("has no room for its {bytes} bytes: {why}; make room, or lower max_keys"),
            ),
            _ => self.unusable(why),
        })
    }

    /// Where the last of the parts that `table` records ends. Its `file` must reach that far.
    fn end_of_parts(&self, table: &TableFile, file: &File) -> Result<u64, Error> {
        let sizes = table.storage.added_sizes().ok_or_else(|| table.refusal(damaged("sizes")))?;
        let end = extent(table.clock.mapping.len(), &sizes).end;
        match file.metadata().map_err(|why| self.unusable(why))?.len() {
            length if length >= end => Ok(end),
            length => {
                Err(table.refusal(format!("is too short: it has {length} bytes and needs {end}; {START_AFRESH}")))
            }
        }
    }

    fn join(&self, file: File, description: Description) -> Result<TableFile, Error> {
        let mut table = self.map(&file, description)?;
        let lock = Exclusive::wait_for(file, HEADER_LOCK).map_err(|why| self.unusable(why))?;
        let (header, clock) = (table.header(), &table.clock);
        // Some containers have a boot id of their own, so a file with a live user is in the boot that it records.
        // `USE_LOCK` would not tell: after a reboot, other openers hold it while they wait for the header lock.
        let has_users = system::is_locked_from(lock.file(), QUOTA_LOCKS).map_err(|why| self.unusable(why))?;
        let boot = system::boot();
        let has_rebooted = !has_users && header.time.has_rebooted(boot, clock.moment());
        if !header.time.is_sound(has_rebooted, || clock.moment().machine) {
            return Err(table.refusal(damaged("time")));
        }
        // Unsound settings are damage, unless the power failed while the disk was writing them.
        let is_torn = !has_sound_settings(&table);
        if is_torn && !(has_rebooted && header.changing.load(SeqCst) == 1) {
            return Err(table.refusal(damaged("settings")));
        }
        table.ensure_same_windows(&self.quota)?;
        let end = if is_torn { clock.mapping.len() } else { self.end_of_parts(&table, lock.file())? };

        if is_torn {
            header.begun.store(0, SeqCst);
            clock.mapping.clear_region();
            write_first_settings(&table, header.time.seen.load(SeqCst))?;
            clock.mapping.flush().map_err(|why| self.unusable(why))?;
        }
        // A power cut, or a copy of a growing file, can leave a part that is not recorded. The next must start empty.
        if !has_users && lock.file().metadata().is_ok_and(|file| file.len() > end) {
            tracing::warn!("the table file {:?} ends in a part that it does not record, which is dropped", self.path);
            lock.file().set_len(end).map_err(|why| self.unusable(why))?;
        }
        self.allocate(lock.file(), end)?;
        table.storage.follow()?;
        if has_rebooted {
            header.time.resume(boot, clock.moment(), &table.quota());
            table.redo_change(&lock)?;
        } else if !has_users && let Some(boot) = boot {
            // The last user may not have known it.
            header.time.boot.store(boot, SeqCst);
        }
        table.finish_change(&lock)?;
        table.observes = self.observes;
        table.wanted.store(&self.quota, false);
        let byte = if self.observes { QUOTA_LOCKS } else { quota_lock(&self.quota) };
        system::lock_shared(lock.file(), byte).map_err(|why| self.unusable(why))?;
        drop(lock);
        table.was_cleared = is_torn;
        table.storage.table().recover(|| thread::sleep(SECOND_LOOK));
        Ok(table)
    }

    /// Makes sure that there is a file at the path, or has been.
    fn create(&self) -> Result<(), Error> {
        let directory = self.path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let failed = |why| refusal(self.path, format_args!("cannot be created in {directory:?}: {why}"));
        // Creators take turns only to spare the disk: together they could need more room than it has.
        let lock = File::open(directory).ok();
        if let Some(lock) = &lock {
            let _ = system::keep_trying(CREATION_PATIENCE, || system::try_lock_whole(lock, true));
        }
        let write = || {
            let draft = Draft::new(directory).map_err(failed)?;
            self.write_new(draft.file())?;
            draft.publish(self.path).map_err(failed)
        };
        let created = if self.path.exists() { Ok(()) } else { write() };
        if let Some(lock) = lock {
            let _ = system::try_lock_whole(&lock, false).and_then(|_| lock.sync_all());
        }
        created
    }

    fn write_new(&self, mut file: &File) -> Result<(), Error> {
        let [id, secret @ ..] = random_words::<9>();
        let description = Description { first_quota: self.quota, max_keys: self.max_keys, id, secret };
        ensure_available(description.file_bytes())?;
        let table = self.map(file, description)?;
        file.write_all(&table.description.to_bytes()).map_err(|why| self.unusable(why))?;
        table.header().time.start(system::boot(), table.clock.moment());
        write_first_settings(&table, table.timeline.now())?;
        table.clock.mapping.flush().map_err(|why| self.unusable(why))
    }

    fn unusable(&self, why: io::Error) -> Error {
        refusal(self.path, format_args!("cannot be used: {why}"))
    }
}

/// Gives a region of zeroes the file's first quota, from the time `now` on.
fn write_first_settings(table: &TableFile, now: u64) -> Result<(), Error> {
    let first = &table.description.first_quota;
    table.storage.settings().initialize((table.meter.first_settings)(first, now)?);
    table.record(0).store(first, false);
    Ok(())
}

/// Whether the settings are those of the recorded quota, so that no arithmetic on them can fail.
fn has_sound_settings(table: &TableFile) -> bool {
    let settings = table.storage.settings();
    let recorded = |changes: u64| table.record(changes).quota(&table.description.first_quota);
    let (changes, changing) = (settings.changes(), table.header().changing.load(SeqCst));
    let before = recorded(changes + 1).filter(|_| changing == 1);
    changing <= 1
        && table.storage.table().earliest_time() <= END_OF_TIME
        && recorded(changes).is_some_and(|quota| (table.meter.is_sound)(settings, &quota, before))
}
