//! Finds out who uses a table file without opening it as a table, and removes one that nobody uses.

use std::{
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use super::{
    format::{DESCRIPTION_BYTES, Description, SEEN_OFFSET, USE_LOCK, quota_lock},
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
        exist: system::is_locked(&file, USE_LOCK)?,
        last_seen: u64::from_le_bytes(seen),
    })
}

/// Removes the table file at `path` if no process has it open. Any other kind of file is left alone.
pub(crate) fn remove_unused(path: &Path) -> io::Result<()> {
    let (file, mut start) = (system::open(path)?, Vec::new());
    (&file).take(DESCRIPTION_BYTES as u64).read_to_end(&mut start)?;
    if Description::read(&start, file.metadata()?.len()).is_ok()
        && let Some(lock) = Exclusive::try_take(file, USE_LOCK)?
        && system::inode(lock.file())?.is_some()
    {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
