//! A new table file, under a temporary name until it is whole.
//!
//! Its creator keeps it locked. So a draft with no lock is that of a killed process, and the next creator removes it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use tempfile::NamedTempFile;

use super::system;
use crate::sync::between_system_calls;

const PREFIX: &str = ".weirgate-draft-";

/// It is removed when this is dropped.
pub(super) struct Draft(NamedTempFile);

impl Draft {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        remove_abandoned(directory);
        // Forked processes draw the same random names.
        let prefix = format!("{PREFIX}{}-", std::process::id());
        let draft = tempfile::Builder::new().prefix(&prefix).rand_bytes(12).tempfile_in(directory)?;
        between_system_calls();
        // If another creator has been quicker to lock it, it removes the draft, and `publish` finds none.
        system::try_lock_whole(draft.as_file(), true)?;
        system::prepare(draft.as_file(), directory)?;
        Ok(Self(draft))
    }

    pub(super) fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Moves the file to `path`, unless another is there or this one has been removed. The caller looks at `path` next.
    pub(super) fn publish(self, path: &Path) -> io::Result<()> {
        let published = self.0.persist_noclobber(path).map_err(|failure| failure.error);
        between_system_calls();
        match published {
            Err(error) if !matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => Err(error),
            _ => Ok(()),
        }
    }
}

/// What cannot be removed is left for the next time.
fn remove_abandoned(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && let Ok(draft) = system::open(&entry.path())
            && system::try_lock_whole(&draft, true).unwrap_or(false)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
