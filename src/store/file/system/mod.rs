//! What a table in a file needs of the operating system. Only Linux has all of it.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
#[cfg_attr(not(feature = "policy"), allow(dead_code, reason = "only a policy creates a directory"))]
mod calls;

use std::{
    fs::File,
    io,
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub(crate) use calls::*;

/// How long to wait for a lock. Its holder needs milliseconds, unless it is stopped or its disk hangs.
const PATIENCE: Duration = Duration::from_secs(30);

/// What to say of a file that [is lost](is_lost).
pub(super) const LOST: &str = "it has been removed or replaced, so new processes do not share this limit";

/// Calls `attempt` until it succeeds, or until `patience` has run out.
pub(super) fn keep_trying(patience: Duration, attempt: impl Fn() -> io::Result<bool>) -> io::Result<()> {
    let start = Instant::now();
    while !attempt()? {
        if start.elapsed() > patience {
            let why = format!("another process has kept it locked for {} s, and may be stopped", patience.as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// The file that has `id` as its [`inode`], opened anew so that its locks are shared with no other thread or process.
pub(super) fn reopen(path: &Path, id: Option<(u64, u64)>) -> io::Result<File> {
    match open(path) {
        Ok(file) if inode(&file)? == id => Ok(file),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Err(io::Error::other(LOST)),
    }
}

/// Takes a shared lock on `byte`, which lasts until `file` and every mapping of it are gone.
pub(super) fn lock_shared(file: &File, byte: u64) -> io::Result<()> {
    keep_trying(PATIENCE, || try_lock_shared(file, byte))
}

/// An exclusive lock on one byte of a file. The kernel releases it if the process dies.
pub(crate) struct Exclusive {
    file: File,
    byte: u64,
}

impl Exclusive {
    pub(super) fn wait_for(file: File, byte: u64) -> io::Result<Self> {
        keep_trying(PATIENCE, || try_lock_exclusive(&file, byte))?;
        Ok(Self { file, byte })
    }

    pub(super) fn try_take(file: File, byte: u64) -> io::Result<Option<Self>> {
        Ok(try_lock_exclusive(&file, byte)?.then(|| Self { file, byte }))
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }
}

impl Drop for Exclusive {
    /// Closing the file would not do: a mapping or a forked child may keep it open.
    fn drop(&mut self) {
        unlock(&self.file, self.byte);
    }
}
