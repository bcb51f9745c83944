//! The journal of a policy's directory. Writers take the control file's header lock, and readers need none.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Bans, Cursor, Edit, Home, Page};
use crate::policy::error::{Error, ErrorKind};
use crate::store::file;
use crate::{Clock, Limiter, StableHasher};

const JOURNAL: &str = "bans.v1";
const DRAFT: &str = "bans.draft";

/// The nanoseconds after which checks try again to read a journal that they could not.
const RETRY: u64 = 1_000_000_000;

pub(super) struct Journal {
    control: Limiter<u64, StableHasher>,
    path: PathBuf,
    /// It publishes nothing, so Relaxed.
    retry_at: AtomicU64,
}

impl Bans {
    /// Reads the bans of the directory that has this `control` file.
    pub(crate) fn in_directory(control: Limiter<u64, StableHasher>, clock: Option<Clock>) -> Result<Arc<Self>, Error> {
        let path = control.file().path.with_file_name(JOURNAL);
        let bans = Self::new(Home::Directory(Journal { control, path, retry_at: 0.into() }), clock);
        bans.catch_up()?;
        Ok(bans)
    }
}

impl Journal {
    pub(super) fn signal(&self) -> &AtomicU64 {
        self.control.file().ban_signal()
    }

    /// For a check, which must not wait. Returns whether the list is now whole.
    pub(super) fn try_follow(&self, bans: &Bans) -> bool {
        let now = bans.now();
        let Some(_held) = (now >= self.retry_at.load(Relaxed)).then(|| bans.following.try_lock()).flatten() else {
            return false;
        };
        let failed = |why| {
            self.retry_at.store(now + RETRY, Relaxed);
            tracing::warn!("new bans are not enforced: {}", self.unusable(why));
        };
        self.follow(bans).map_err(failed).is_ok()
    }

    /// It also rings, for a writer that was killed before it could, or a signal that a power cut has lost.
    pub(super) fn catch_up(&self, bans: &Bans) -> Result<(), Error> {
        let _held = bans.following.lock();
        self.follow(bans).map_err(|why| self.unusable(why))?;
        if bans.list.load().last_end > bans.now() {
            bans.ring();
        }
        Ok(())
    }

    fn follow(&self, bans: &Bans) -> io::Result<()> {
        let page = self.read(&bans.cursor())?;
        if page.is_news() {
            bans.take_in(&page);
        }
        Ok(())
    }

    fn read(&self, cursor: &Cursor) -> io::Result<Page> {
        let mut file = match file::open_trusted(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Page { restarts: cursor.position > 0, ..Page::default() });
            }
            file => file?,
        };
        let mut read_from = |position| {
            let mut text = Vec::new();
            file.seek(SeekFrom::Start(position)).and_then(|_| file.read_to_end(&mut text)).map(|_| text)
        };
        let tail = read_from(cursor.position - cursor.last_line.len() as u64)?;
        let (restarts, start, mut text) = match tail.strip_prefix(&cursor.last_line[..]) {
            Some(new) => (false, cursor.position, new.to_vec()),
            None => (true, 0, read_from(0)?),
        };
        // The rest of a line is still to come, or its writer was killed.
        text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        Ok(Page { restarts, position: start + text.len() as u64, text })
    }

    /// Returns whether `edit` changed anything.
    pub(super) fn write(&self, bans: &Bans, edit: &Edit) -> Result<bool, Error> {
        let _lock = self.control.file().lock_header().map_err(|why| ErrorKind::Io.error(why))?;
        let _held = bans.following.lock();
        self.follow(bans).map_err(|why| self.unusable(why))?;
        let Some(line) = bans.line_for(edit)? else {
            // This may be the retry of a writer that was killed before it rang.
            bans.ring();
            return Ok(false);
        };
        match bans.cursor().position {
            0 => self.replace(&line),
            position => self.append(position, &line),
        }
        .map_err(|why| self.unusable(why))?;
        bans.ring();
        self.follow(bans).map_err(|why| self.unusable(why))?;
        if let Some(Err(why)) = bans.compacted().map(|text| self.replace(&text)) {
            tracing::warn!("ended bans are not removed: {}", self.unusable(why));
        }
        Ok(true)
    }

    fn append(&self, position: u64, line: &str) -> io::Result<()> {
        let mut file = file::open_trusted(&self.path)?;
        file.set_len(position)?;
        file.seek(SeekFrom::End(0))?;
        file.write_all(line.as_bytes())
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let draft = self.path.with_file_name(DRAFT);
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft)?;
        file::prepare(&file, &self.path.with_file_name(""))?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, &self.path)
    }

    fn unusable(&self, why: io::Error) -> Error {
        ErrorKind::Io.error(format_args!("the file of bans {:?} cannot be used: {why}", self.path))
    }
}
