//! How large a limiter's table is, and what happens to a new key for which it has no room.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::Engine;
use crate::{
    Algorithm, Error, WhenFull,
    store::{Event, Step},
};

/// The size that a table starts at, unless another is given.
pub(crate) const INITIAL_KEYS: usize = 100_000;

/// A table grows by itself until it has this size or more.
const ENOUGH_KEYS: usize = 6_000_000;

/// Each part is this many times the last. So there are few parts to search, and they add a seventh to the memory.
const FACTOR: usize = 8;

/// How many nanoseconds after a step has failed it is tried again. A try reads several files.
pub(super) const RETRY: u64 = 1_000_000_000;

/// The nanoseconds between two lines in the log for one table.
#[cfg(feature = "tracing")]
const LOG_INTERVAL: u64 = 60_000_000_000;

/// The sizes that a table of `max_keys` has, that one first. It has others only if it `grows` by itself.
pub(super) fn sizes_from(max_keys: usize, grows: bool) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(max_keys), move |&keys| (grows && keys < ENOUGH_KEYS).then(|| keys * FACTOR))
}

/// One process's settings for a table. They publish nothing else, so all access to them is Relaxed.
#[derive(Debug, Default)]
pub(super) struct Sizing {
    /// Whether the table grows by itself.
    grows: AtomicBool,
    /// A place in [`WHEN_FULL`].
    when_full: AtomicU8,
    /// The size from which the last step failed, and the time before which it is not tried again.
    stuck_at: AtomicUsize,
    next_try: AtomicU64,
    #[cfg(feature = "tracing")]
    log: Log,
}

const WHEN_FULL: [Option<WhenFull>; 3] = [None, Some(WhenFull::Evict), Some(WhenFull::Deny)];

#[cfg(feature = "tracing")]
#[derive(Debug, Default)]
struct Log {
    /// What the lines call the table.
    name: std::sync::OnceLock<String>,
    cannot_grow: Throttle,
    is_full: Throttle,
}

/// The time before which a warning is not logged again.
#[cfg(feature = "tracing")]
#[derive(Debug, Default)]
struct Throttle(AtomicU64);

impl Sizing {
    pub(super) fn new(grows: bool, when_full: Option<WhenFull>) -> Self {
        let sizing = Self::default();
        sizing.set(grows, when_full);
        sizing
    }

    fn set(&self, grows: bool, when_full: Option<WhenFull>) {
        self.grows.store(grows, Relaxed);
        self.when_full.store(WHEN_FULL.iter().take_while(|known| **known != when_full).count() as u8, Relaxed);
    }

    /// A month is billed by, so by default it is never forgotten.
    #[inline(always)]
    pub(super) fn when_full(&self, is_monthly: bool) -> WhenFull {
        let default = if is_monthly { WhenFull::Deny } else { WhenFull::Evict };
        WHEN_FULL[usize::from(self.when_full.load(Relaxed))].unwrap_or(default)
    }
}

impl Engine {
    /// How many keys the table holds now.
    pub(crate) fn max_keys(&self) -> usize {
        if self.algorithm == Algorithm::SlidingLog { self.logs.max_keys() } else { self.storage.max_keys() }
    }

    /// How many keys the table can come to hold by itself, as far as is known.
    #[cfg(feature = "policy")]
    pub(crate) fn most_keys(&self) -> usize {
        let max_keys = self.max_keys();
        let grows = self.sizing.grows.load(Relaxed) && self.sizing.stuck_at.load(Relaxed) != max_keys;
        sizes_from(max_keys, grows).last().unwrap_or(0)
    }

    /// Changes what this process does when the table has no room.
    #[cfg(feature = "policy")]
    pub(crate) fn set_sizing(&self, grows: bool, when_full: Option<WhenFull>) {
        self.sizing.set(grows, when_full);
    }

    /// Grows the table to `max_keys` if it is smaller, and ends its growing by itself.
    pub(crate) fn set_max_keys(&self, max_keys: usize) -> Result<(), Error> {
        while let from = self.max_keys()
            && from < max_keys
        {
            self.grow(from, max_keys, Step::Asked)?;
        }
        self.sizing.grows.store(false, Relaxed);
        Ok(())
    }

    fn grow(&self, from: usize, to: usize, step: Step) -> Result<(), Error> {
        match self.algorithm {
            Algorithm::SlidingLog => self.logs.grow_to(to, step),
            _ => self.storage.grow(from, to, step),
        }
    }

    /// Tries to grow a table in which a new key found no room at the size `from`. `false` means that it is full.
    #[inline(always)]
    pub(super) fn make_room(&self, from: impl FnOnce() -> usize, now: u64) -> bool {
        self.sizing.grows.load(Relaxed) && self.take_a_step(from(), now)
    }

    #[cold]
    #[inline(never)]
    fn take_a_step(&self, from: usize, now: u64) -> bool {
        let to = sizes_from(from, self.sizing.grows.load(Relaxed)).nth(1);
        let Some(to) = to.filter(|_| now >= self.sizing.next_try.load(Relaxed)) else { return false };
        let Err(why) = self.grow(from, to, Step::Needed) else { return true };
        self.log_failure(&why, now);
        self.sizing.stuck_at.store(from, Relaxed);
        self.sizing.next_try.store(now.saturating_add(RETRY), Relaxed);
        false
    }

    /// Counts a shortage, and logs it unless the table has had a line lately.
    #[inline(always)]
    pub(super) fn count(&self, event: Event, _now: u64) {
        self.storage.count(event);
        #[cfg(feature = "tracing")]
        if !matches!(event, Event::LogMerged) && self.sizing.log.is_full.is_due(_now) {
            self.log_shortage(event);
        }
    }

    /// Logs why the table cannot grow, or cannot follow another process that has grown it.
    pub(super) fn log_failure(&self, _why: &Error, _now: u64) {
        #[cfg(feature = "tracing")]
        if self.sizing.log.cannot_grow.is_due(_now) {
            tracing::warn!("{} cannot grow: {_why}", self.sizing.log.name());
        }
    }
}

#[cfg(feature = "tracing")]
impl Engine {
    /// Says what the log calls the table, such as `the table of the rule "api"`. Only the first name counts.
    #[cfg(any(feature = "file", feature = "policy"))]
    pub(crate) fn name(&self, name: String) {
        let _ = self.sizing.log.name.set(name);
    }

    #[cold]
    fn log_shortage(&self, event: Event) {
        let (name, max_keys, stats) = (self.sizing.log.name(), self.max_keys(), self.stats());
        let (does, count) = match event {
            Event::Evicted => ("forgets the usage of keys", stats.evictions),
            _ => ("denies new keys", stats.table_full),
        };
        tracing::warn!("{name} is full at {max_keys} keys, and {does} ({count} so far); raise its max_keys");
    }
}

#[cfg(feature = "tracing")]
impl Log {
    fn name(&self) -> &str {
        self.name.get().map_or("a rate limiter's table", String::as_str)
    }
}

#[cfg(feature = "tracing")]
impl Throttle {
    /// Elects one thread in each interval to log the warning.
    #[inline(always)]
    fn is_due(&self, now: u64) -> bool {
        let later = |next| (now >= next).then(|| now.saturating_add(LOG_INTERVAL));
        self.0.fetch_update(Relaxed, Relaxed, later).is_ok()
    }
}
