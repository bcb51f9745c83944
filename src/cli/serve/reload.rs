//! Reading the policy file again: on SIGHUP, and with `--watch` when it has changed.
//!
//! The file is polled. Change notifications would have to follow every symlink on its path, and
//! do not work on network file systems.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::task::block_in_place;
use weirgate::policy::Config;

use super::process::signals::Hangups;
use super::server::Server;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a file must stay unchanged. The first half of a policy is often a valid policy.
const QUIET_TIME: Duration = Duration::from_secs(1);

pub struct PolicyFile {
    path: PathBuf,
    /// The version that was read last, whether or not it was valid.
    read: Option<Version>,
    /// The version that the last poll saw, and when it was first seen.
    seen: (Option<Version>, Instant),
}

/// What tells one version of a file from another without reading it.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    length: u64,
    modified: Option<SystemTime>,
    /// The device, the inode and its time of change. These differ even if a tool has kept the
    /// length and the time of modification.
    #[cfg(unix)]
    inode: (u64, u64, i64, i64),
}

impl Version {
    /// Follows symlinks. A file that is missing has no version.
    fn of(path: &Path) -> Option<Self> {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        let file = fs::metadata(path).ok()?;
        Some(Self {
            length: file.len(),
            modified: file.modified().ok(),
            #[cfg(unix)]
            inode: (file.dev(), file.ino(), file.ctime(), file.ctime_nsec()),
        })
    }
}

impl PolicyFile {
    /// Call this before the first read, so that a change during the start is not missed.
    pub fn new(path: &Path) -> Self {
        let version = Version::of(path);
        Self { path: path.to_owned(), read: version, seen: (version, Instant::now()) }
    }

    /// Reloads `server` for as long as it is polled. Checks go on meanwhile, on other threads.
    pub async fn follow(mut self, server: Arc<Server>, mut hangups: Hangups, watch: bool) {
        loop {
            tokio::select! {
                () = hangups.next() => block_in_place(|| self.reload(&server)),
                () = tokio::time::sleep(POLL_INTERVAL), if watch => block_in_place(|| self.poll(&server)),
            }
        }
    }

    /// Reading a pipe could wait for ever, and every later reload with it.
    fn load(&self) -> anyhow::Result<Config> {
        let is_special = fs::metadata(&self.path).is_ok_and(|file| !file.is_file());
        anyhow::ensure!(!is_special, "{:?} is not a regular file, so it cannot be read again", self.path);
        Ok(Config::load(&self.path)?)
    }

    fn reload(&mut self, server: &Server) {
        self.read = Version::of(&self.path);
        server.reload(&self.path, self.load());
    }

    fn poll(&mut self, server: &Server) {
        let version = Version::of(&self.path);
        if version != self.seen.0 {
            self.seen = (version, Instant::now());
        } else if version != self.read && self.seen.1.elapsed() >= QUIET_TIME {
            let config = self.load();
            // If a writer has begun since the poll, what was read may be half of its work.
            if Version::of(&self.path) == version {
                self.read = version;
                server.reload(&self.path, config);
            }
        }
    }
}
