//! Banning, lifting and listing, in memory or in a directory.

use std::time::Duration;

use super::{Ban, BanTarget, Bans, Edit, Home, Page};
use crate::policy::{Error, Policy};

impl Policy {
    /// Blocks `target` as `[deny]` does, until `duration` has passed. It replaces an earlier ban of the same target.
    ///
    /// A ban outlives reloads. On a directory it holds for every process, and outlives them.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use weirgate::policy::{BanTarget, Policy, Request};
    ///
    /// let policy = Policy::from_quota("100/min".parse()?)?;
    /// let ban = policy.ban(&BanTarget::ip("203.0.113.0/24"), Duration::from_secs(3600))?;
    /// assert!(policy.check(&Request::new().ip([203, 0, 113, 7])).is_blocked());
    /// assert!(policy.unban(&ban.target)?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// For a network wider than an IPv4 /8 or an IPv6 /16, a name of over 256 bytes, a duration of zero or of over
    /// 366 days, or if 50,000 bans are in force. Also if the directory cannot be written.
    pub fn ban(&self, target: &BanTarget, duration: Duration) -> Result<Ban, Error> {
        let rules = self.shared.rules.load_full();
        let edit = Edit::new(target, Some(duration), &rules.scope.client)?;
        rules.bans.write(&edit).map(|_| edit.ban(&rules.scope.client))
    }

    /// Lifts the ban of exactly this target, and tells whether there was one. A ban of a wider network stays.
    ///
    /// # Errors
    ///
    /// If the target cannot be [banned](Self::ban), or the directory cannot be written.
    pub fn unban(&self, target: &BanTarget) -> Result<bool, Error> {
        let rules = self.shared.rules.load_full();
        rules.bans.write(&Edit::new(target, None, &rules.scope.client)?)
    }

    /// The bans in force: addresses and networks, and then users.
    ///
    /// # Errors
    ///
    /// If the directory cannot be read.
    pub fn bans(&self) -> Result<Vec<Ban>, Error> {
        let rules = self.shared.rules.load_full();
        rules.bans.catch_up().map(|()| rules.bans.listed(&rules.scope.client))
    }
}

impl Bans {
    pub(super) fn catch_up(&self) -> Result<(), Error> {
        #[cfg(feature = "file")]
        if let Home::Directory(journal) = &self.home {
            return journal.catch_up(self);
        }
        Ok(())
    }

    /// Returns whether `edit` changed anything.
    fn write(&self, edit: &Edit) -> Result<bool, Error> {
        let is_written = match &self.home {
            Home::Memory(_) => self.write_in_memory(edit)?,
            #[cfg(feature = "file")]
            Home::Directory(journal) => journal.write(self, edit)?,
            #[cfg(feature = "redis")]
            Home::SharedStore(_) => {
                let why = "these bans are kept in Redis; call the SharedPolicy, and not its local side";
                return Err(crate::policy::ErrorKind::BadRequest.error(why));
            }
        };
        if is_written {
            edit.log();
        }
        Ok(is_written)
    }

    fn write_in_memory(&self, edit: &Edit) -> Result<bool, Error> {
        let _held = self.following.lock();
        let Some(line) = self.line_for(edit)? else { return Ok(false) };
        self.take_in(&Page { text: line.into(), ..Page::default() });
        self.ring();
        if let Some(text) = self.compacted() {
            self.take_in(&Page { restarts: true, text: text.into(), ..Page::default() });
        }
        Ok(true)
    }
}
