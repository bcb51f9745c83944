//! Finds out who uses a table file without opening it as a table, and removes one that nobody uses.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use super::{
    format::{DESCRIPTION_BYTES, Description, QUOTA_LOCKS, SEEN_OFFSET, USE_LOCK, quota_lock},
    system::{self, Exclusive},
};
use crate::Quota;

/// What is known of a file's users.
#[derive(Default)]
pub(crate) struct Users {
    /// A live process has opened the file with the quota that was asked about.
    pub(crate) have_quota: bool,
    pub(crate) exist: bool,
    /// The file's time at their last check, to within a second.
    pub(crate) last_seen: u64,
}

pub(crate) fn users(path: &Path, quota: &Quota) -> io::Result<Users> {
    let (mut file, mut seen) = (system::open(path)?, [0; 8]);
    file.seek(SeekFrom::Start(SEEN_OFFSET as u64))?;
    file.read_exact(&mut seen)?;
    Ok(Users {
        have_quota: system::is_locked(&file, quota_lock(quota))?,
        exist: system::is_locked_from(&file, QUOTA_LOCKS + 1)?,
        last_seen: u64::from_le_bytes(seen),
    })
}

/// Whether a live process has opened the file with a quota. One that only observes it locks the lowest of those bytes.
pub(crate) fn has_users(path: &Path) -> bool {
    let is_locked = system::open(path).and_then(|file| system::is_locked_from(&file, QUOTA_LOCKS + 1));
    is_locked.unwrap_or_else(|error| error.kind() != io::ErrorKind::NotFound)
}

/// The quota that the file was created with, which tells its algorithm and whether it is adjustable.
pub(crate) fn first_quota(path: &Path) -> io::Result<Quota> {
    Ok(describe(&system::open(path)?)?.first_quota)
}

fn describe(file: &File) -> io::Result<Description> {
    let (length, mut start) = (file.metadata()?.len(), Vec::new());
    file.take(DESCRIPTION_BYTES as u64).read_to_end(&mut start)?;
    Description::read(&start, length).map_err(io::Error::other)
}

/// Removes the table file at `path` if no process has it open. Any other kind of file is left alone.
pub(crate) fn remove_unused(path: &Path) -> io::Result<()> {
    let file = system::open(path)?;
    if describe(&file).is_ok()
        && let Some(lock) = Exclusive::try_take(file, USE_LOCK)?
        && system::inode(lock.file())?.is_some()
    {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
