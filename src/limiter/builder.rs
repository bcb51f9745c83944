use std::{fmt, hash::Hash, marker::PhantomData};

#[cfg(feature = "file")]
use {
    crate::{StableHasher, StableKey},
    std::path::Path,
};

use super::share::Curve;
use crate::{
    Clock, Error, FairLimiter, HashKey, KeyHasher, Limiter, Quota, WhenFull,
    engine::{Blueprint, Engine, INITIAL_KEYS},
};

/// Sets up a [`Limiter`]. Made by [`Limiter::builder`].
#[must_use]
pub struct Builder<K: ?Sized, S = KeyHasher> {
    blueprint: Blueprint,
    clock: Option<Clock>,
    hasher: S,
    key: PhantomData<fn(&K)>,
}

impl<K: Hash + ?Sized> Builder<K> {
    pub(crate) fn new(quota: Quota) -> Self {
        let blueprint = Blueprint {
            quota: quota.for_limiter(false),
            max_keys: INITIAL_KEYS,
            grows: true,
            when_full: None,
            log_budget: 64 << 20,
        };
        Self { blueprint, clock: None, hasher: KeyHasher::default(), key: PhantomData }
    }
}

impl<K: Hash + ?Sized, S: HashKey<K>> Builder<K, S> {
    /// Fixes how many keys can be in debt at one time with none forgotten. Without this, the table starts
    /// at 100,000 and [grows](crate::guide::embedding#sizing) to 6,400,000 as keys need it.
    ///
    /// A key is in debt until its whole capacity remains again. The table takes 36.8 bytes for
    /// each, all at once in [`build`](Self::build). A sliding log's store grows with use.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        (self.blueprint.max_keys, self.blueprint.grows) = (max_keys, false);
        self
    }

    /// Lets the table start at another size than 100,000 keys, and grow from there. It replaces an earlier
    /// [`max_keys`](Self::max_keys).
    pub fn initial_keys(mut self, keys: usize) -> Self {
        (self.blueprint.max_keys, self.blueprint.grows) = (keys, true);
        self
    }

    /// What happens to new keys when the table is full and cannot grow. The default is [`WhenFull::Deny`] for
    /// a calendar month, and otherwise [`WhenFull::Evict`].
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.blueprint.when_full = Some(when_full);
        self
    }

    /// Lets each key have a quota of its own, given with the call: see [`Limiter::with_quota`].
    ///
    /// The table is no larger. The [guide](crate::guide::embedding#a-limit-for-each-key) says what
    /// else differs from a plain limiter.
    pub fn adjustable(mut self) -> Self {
        self.blueprint.quota = self.blueprint.quota.for_limiter(true);
        self
    }

    /// Whether the limiter, once built, will take `quota` for a key.
    #[cfg(feature = "policy")]
    pub(crate) fn accepts(&self, quota: &Quota) -> Result<(), Error> {
        self.blueprint.accepts(quota)
    }

    /// The most bytes that a sliding log spends on timestamps beyond each key's first four, at 16
    /// bytes each. The default is 64 MiB.
    ///
    /// Past it, timestamps that lie close together are merged. That never admits too much, and no
    /// request counts as much as a third of a period too long. It is counted in [`Stats::log_merges`](crate::Stats::log_merges).
    pub fn log_budget(mut self, bytes: usize) -> Self {
        self.blueprint.log_budget = bytes;
        self
    }

    /// The source of time: a [`Clock`], or a [`ManualClock`](crate::ManualClock) in tests.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Hashes keys with `hasher`, such as the standard library's keyed SipHash.
    ///
    /// A key is known only by its hash, so clients who can find equal hashes can share a limit.
    pub fn hasher<H: HashKey<K>>(self, hasher: H) -> Builder<K, H> {
        Builder { blueprint: self.blueprint, clock: self.clock, hasher, key: PhantomData }
    }

    /// The most bytes that the limiter's keys will take until its table grows, without allocating them.
    ///
    /// # Errors
    /// As [`build`](Self::build), but for a lack of memory.
    pub fn memory(&self) -> Result<usize, Error> {
        self.blueprint.memory(false)
    }

    /// As [`memory`](Self::memory), once the table has grown as far as it can by itself.
    ///
    /// # Errors
    /// As [`memory`](Self::memory).
    pub fn most_memory(&self) -> Result<usize, Error> {
        self.blueprint.memory(true)
    }

    /// Builds the limiter, and touches all of its table so that no check meets a page fault.
    ///
    /// # Errors
    /// If the quota makes no sense or is out of range, or the machine lacks the memory for `max_keys`.
    pub fn build(self) -> Result<Limiter<K, S>, Error> {
        Ok(Limiter::from_parts(Engine::new(&self.blueprint, self.clock.unwrap_or_default())?, self.hasher))
    }

    /// Builds a limiter in which all keys share the quota fairly. The size is that of its table of keys.
    ///
    /// # Errors
    /// As [`build`](Self::build), and unless the quota is a token bucket or [`Quota::concurrent`].
    pub fn build_fair(self) -> Result<FairLimiter<K, S>, Error> {
        let (quota, clock) = (self.blueprint.quota.for_limiter(false), self.clock.unwrap_or_default());
        Curve::validate(&quota)?;
        let shared = Engine::new(&Blueprint { quota, max_keys: 1, grows: false, ..self.blueprint }, clock.clone())?;
        let counts = Blueprint { quota: Curve::of_counts(&quota).for_limiter(true), ..self.blueprint };
        Ok(FairLimiter::from_parts(shared, Limiter::from_parts(Engine::new(&counts, clock)?, self.hasher)))
    }
}

#[cfg(feature = "file")]
impl<K: Hash + StableKey + ?Sized> Builder<K> {
    /// Builds the limiter on the file at `path`, which it creates if there is none. All processes that open
    /// that path, or are forked from one that has, share one limit, and its state outlives them.
    ///
    /// This builder's quota comes into force for all of them, and each key keeps what it has used. An
    /// existing file grows to a larger [`max_keys`](Self::max_keys), and never shrinks. The [guide](crate::guide::processes)
    /// covers deploys, reboots and where to put the file.
    ///
    /// # Errors
    /// As [`build`](Self::build), and for a sliding log or any clock but a manual one. If the file is not a
    /// sound table, is another user's or has no room on its disk, the kind is
    /// [`Storage`](crate::ErrorKind::Storage). If it cannot hold this quota, the kind is that of
    /// [`Limiter::set_quota`]. The file is then left as it was.
    pub fn open(self, path: impl AsRef<Path>) -> Result<Limiter<K, StableHasher>, Error> {
        let (Blueprint { max_keys, grows, .. }, limiter) = (self.blueprint, self.join(path.as_ref())?);
        let name = format!("the table file {:?}", limiter.file().path);
        if !grows {
            limiter.set_max_keys(max_keys)?;
            if limiter.max_keys() > max_keys {
                tracing::warn!("{name} keeps its size of {} keys, though max_keys is {max_keys}", limiter.max_keys());
            }
        }
        limiter.engine.name(name);
        limiter.file().impose_quota()?;
        Ok(limiter)
    }

    /// As [`open`](Self::open), but an existing file keeps its quota and its size for now.
    pub(crate) fn join(self, path: &Path) -> Result<Limiter<K, StableHasher>, Error> {
        self.attach(path, false)
    }

    /// As [`join`](Self::join), for a file that exists and whose quota this process never changes.
    #[cfg(feature = "policy")]
    pub(crate) fn observe(self, path: &Path) -> Result<Limiter<K, StableHasher>, Error> {
        self.attach(path, true)
    }

    fn attach(self, path: &Path, observes: bool) -> Result<Limiter<K, StableHasher>, Error> {
        let engine = Engine::on_file(&self.blueprint, self.clock, path, observes)?;
        let limiter = Limiter::<K, _>::from_parts(engine, StableHasher::default());
        Ok(Limiter { hasher: StableHasher::with_secret(limiter.file().description.secret), ..limiter })
    }
}

impl<K: ?Sized, S> fmt::Debug for Builder<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("blueprint", &self.blueprint)
            .field("clock", &self.clock)
            .finish_non_exhaustive()
    }
}
