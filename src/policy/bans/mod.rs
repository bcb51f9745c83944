//! Bans: what `[deny]` does, for a time and without an edit of the policy.
//!
//! Every store keeps them as a *journal*, a line for each ban or lifting, and each process follows that into a
//! [`List`] of its own. A check asks three things in turn, takes no lock, and mostly stops at the first or second:
//!
//! 1. The *signal*, a word that is zero while no ban is in force. Whoever adds to the journal gives it a new value.
//!    In a directory it lies in a mapped file, which is how a process learns that there is more to read.
//! 2. The [`Filter`], which rules out nearly every client that is not banned.
//! 3. The list.

#[cfg(feature = "file")]
mod file;
mod filter;
mod list;
mod target;
mod verbs;

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;

use self::filter::Filter;
#[cfg(any(feature = "file", feature = "redis"))]
pub(crate) use self::list::Cursor;
use self::list::List;
pub(crate) use self::list::Page;
pub(crate) use self::target::Edit;
pub use self::target::{Ban, BanTarget};
use super::error::{Error, ErrorKind};
use super::matching::Client;
use super::request::Request;
use super::runtime::fork::ProcessLock;
use crate::Clock;
use crate::clock::nanos;
use crate::stable_hash::random_words;

const MOST_BANS: usize = 50_000;

/// A thread looks whether the last ban has ended once in this many checks.
const CHECKS_A_LOOK: u32 = 1024;

pub(crate) struct Bans {
    /// Points into `home`.
    signal: NonNull<AtomicU64>,
    /// The signal as of which `list` is whole.
    seen: AtomicU64,
    filter: OnceLock<Filter>,
    list: ArcSwap<List>,
    /// Held from reading the cursor to taking in what follows it. A check only tries it. A shared store has its own.
    following: ProcessLock,
    home: Home,
    /// `None` for the wall clock.
    clock: Option<Clock>,
    /// What a shared store's time is ahead of `clock`, wrapping. It publishes nothing, so Relaxed.
    offset: AtomicU64,
}

// SAFETY: `signal` points to an atomic that `home` keeps alive, and all else is `Send` and `Sync`.
unsafe impl Send for Bans {}
// SAFETY: as above.
unsafe impl Sync for Bans {}

/// Where the journal is.
enum Home {
    /// Nowhere: the list is all there is.
    Memory(Arc<AtomicU64>),
    #[cfg(feature = "redis")]
    SharedStore(Arc<AtomicU64>),
    #[cfg(feature = "file")]
    Directory(file::Journal),
}

impl Bans {
    pub(crate) fn in_memory(clock: Clock) -> Arc<Self> {
        Self::new(Home::Memory(Arc::default()), Some(clock))
    }

    fn new(home: Home, clock: Option<Clock>) -> Arc<Self> {
        let signal = match &home {
            Home::Memory(signal) => &**signal,
            #[cfg(feature = "redis")]
            Home::SharedStore(signal) => &**signal,
            #[cfg(feature = "file")]
            Home::Directory(journal) => journal.signal(),
        };
        let (seen, filter, list, following, offset) = Default::default();
        Arc::new(Self { signal: signal.into(), seen, filter, list, following, home, clock, offset })
    }

    #[inline(always)]
    fn signal(&self) -> &AtomicU64 {
        // SAFETY: it lies on the heap or in a mapping, which `home` keeps for as long as `self` lives.
        unsafe { self.signal.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn catch(&self, request: &Request<'_>) -> bool {
        // Acquire pairs with the store in `ring`.
        let signal = self.signal().load(Acquire);
        signal != 0 && self.look_up(request, signal)
    }

    #[inline(never)]
    fn look_up(&self, request: &Request<'_>, signal: u64) -> bool {
        thread_local!(static CHECKS: Cell<u32> = const { Cell::new(0) });
        let checks = CHECKS.replace(CHECKS.get().wrapping_add(1));
        // Acquire pairs with the store in `tend`.
        if signal != self.seen.load(Acquire) || checks.is_multiple_of(CHECKS_A_LOOK) {
            self.tend();
        }
        self.filter.get().is_some_and(|filter| filter.may_catch(request)) && self.is_listed(request)
    }

    #[cold]
    fn is_listed(&self, request: &Request<'_>) -> bool {
        self.list.load().end_for(request).is_some_and(|end| end > self.now())
    }

    /// Catches up with the signal, and clears it if the last ban has ended.
    #[cold]
    fn tend(&self) {
        let signal = self.signal().load(Acquire);
        if signal != self.seen.load(Acquire) {
            #[cfg(feature = "file")]
            if let Home::Directory(journal) = &self.home
                && !journal.try_follow(self)
            {
                return;
            }
            self.seen.store(signal, Release);
        }
        if self.list.load().last_end <= self.now() {
            // It fails if there has been a ban since, and publishes nothing.
            let _ = self.signal().compare_exchange(signal, 0, Relaxed, Relaxed);
        }
    }

    /// Tells every check that the journal has changed.
    pub(crate) fn ring(&self) {
        self.signal().store(random_words::<1>()[0] | 1, Release);
    }

    /// The journal's time, in nanoseconds.
    fn now(&self) -> u64 {
        match &self.clock {
            Some(clock) => clock.read().wrapping_add(self.offset.load(Relaxed)),
            None => SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos),
        }
    }

    /// How far this process has read the journal.
    #[cfg(any(feature = "file", feature = "redis"))]
    pub(crate) fn cursor(&self) -> Cursor {
        self.list.load().cursor.clone()
    }

    /// Takes in what follows the [`cursor`](Self::cursor). One thread at a time may do so.
    pub(crate) fn take_in(&self, page: &Page) {
        let mut list = if page.restarts { List::default() } else { List::clone(&self.list.load()) };
        let filter = self.filter.get_or_init(Filter::new);
        list.read(page, self.now(), |target| filter.add(target));
        let list = Arc::new(list);
        self.list.store(Arc::clone(&list));
        if page.restarts {
            filter.keep_only(list.bans().map(|(target, _)| target));
        }
    }

    /// The line that `edit` adds to the journal. There is none for lifting a ban that is not in force.
    pub(crate) fn line_for(&self, edit: &Edit) -> Result<Option<String>, Error> {
        let (list, now) = (self.list.load(), self.now());
        let is_in_force = list.end_of(&edit.target).is_some_and(|end| end > now);
        let Some(duration) = edit.duration else { return Ok(is_in_force.then(|| list::line(&edit.target, 0))) };
        if !is_in_force && list.len() >= MOST_BANS && list.in_force(now).count() >= MOST_BANS {
            return Err(ErrorKind::BadRequest.error(format_args!(
                "{MOST_BANS} bans are in force, which is the most; lift some, or ban networks in place of addresses"
            )));
        }
        Ok(Some(list::line(&edit.target, now.saturating_add(nanos(duration)))))
    }

    /// A journal of only the bans in force, if it is time to replace the present one by that.
    pub(crate) fn compacted(&self) -> Option<String> {
        self.list.load().compacted(self.now())
    }

    /// The bans in force, as far as this process has read: networks and then users, each in order.
    pub(crate) fn listed(&self, client: &Client) -> Vec<Ban> {
        let (list, now) = (self.list.load(), self.now());
        let mut bans = Vec::from_iter(list.in_force(now));
        bans.sort_unstable();
        bans.into_iter().map(|(target, end)| target.ban(Duration::from_nanos(end - now), client)).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.tend();
        self.list.load().in_force(self.now()).count()
    }

    pub(crate) fn may_have_users(&self) -> bool {
        self.tend();
        self.signal().load(Relaxed) != 0 && self.filter.get().is_some_and(Filter::has_users)
    }
}

#[cfg(feature = "redis")]
impl Bans {
    /// Its store brings the journal and the time.
    pub(crate) fn of_shared_store(clock: Clock) -> Arc<Self> {
        Self::new(Home::SharedStore(Arc::default()), Some(clock))
    }

    /// Notes that the store's time is `now`, in nanoseconds.
    pub(crate) fn set_time(&self, now: u64) {
        if let Some(clock) = self.clock.as_ref().filter(|clock| !clock.is_manual()) {
            self.offset.store(now.wrapping_sub(clock.read()), Relaxed);
        }
    }
}
