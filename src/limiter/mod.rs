//! The public face of the core.

mod builder;
#[cfg(feature = "policy")]
mod carry;
mod claim;
mod fair;
mod hold;
pub(crate) mod joint;
#[cfg(all(test, feature = "file", target_os = "linux", not(weirgate_loom)))]
mod kill_tests;
mod pacer;
#[cfg(all(test, not(weirgate_loom)))]
pub(crate) mod pause_tests;
mod prefetched;
mod receipt;
mod reservation;
pub(crate) mod share;
#[cfg(feature = "tokio")]
mod wait_list;
mod with_quota;

use std::{fmt, hash::Hash, marker::PhantomData, sync::Arc, time::Duration};

pub use builder::Builder;
pub use claim::Claim;
pub use fair::{FairLimiter, FairReceipt};
pub use joint::{Refusal, check_all, reserve_all};
pub use pacer::Pacer;
pub use prefetched::Prefetched;
pub use receipt::Receipt;
pub use reservation::Reservation;
pub use with_quota::WithQuota;

use crate::{
    Allowed, Denied, Error, HashKey, KeyHasher, Quota, Stats, WhenFull,
    algorithm::KeyLimit,
    clock::{END_OF_TIME, nanos},
    engine::Engine,
    operation::When,
};

/// A rate limit for each key of type `K`. Clones share their state.
///
/// ```
/// use weirgate::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_minute(2));
/// assert_eq!(limiter.check("alice")?.remaining(), 1);
/// assert_eq!(limiter.check("alice")?.remaining(), 0);
/// assert!(limiter.check("alice").is_err());
/// assert!(limiter.check("bob").is_ok());
/// # Ok::<(), weirgate::Denied>(())
/// ```
///
/// Keys are hashed and never stored. Checks take no lock and need no clean-up, and allocate only when the
/// table grows, unless the algorithm is the sliding log. For one limit on outbound calls, see [`Pacer`].
pub struct Limiter<K: ?Sized, S = KeyHasher> {
    engine: Arc<Engine>,
    hasher: S,
    key: PhantomData<fn(&K)>,
}

impl<K: Hash + ?Sized> Limiter<K> {
    /// A limiter that starts with room for 100,000 keys in debt, in 3.7 MB, and grows as they need it.
    ///
    /// # Panics
    /// Where [`Builder::build`] returns an error.
    #[track_caller]
    pub fn new(quota: Quota) -> Self {
        match Self::builder(quota).build() {
            Ok(limiter) => limiter,
            Err(error) => panic!("{error}"),
        }
    }

    /// Starts a limiter whose size, clock or hasher is chosen.
    pub fn builder(quota: Quota) -> Builder<K> {
        Builder::new(quota)
    }

    /// Starts a limiter that locks keys out for `duration`, and never forgets a lockout in force.
    ///
    /// [`check`](Self::check) starts a key's lockout, and does not extend one that is in force. A
    /// [`condition`](Self::condition) or a [`peek`](Self::peek) of one unit is denied while it lasts, and
    /// [`reset`](Self::reset) ends it. With no room for a new lockout, `check` is denied with
    /// [`Reason::TableFull`](crate::Reason::TableFull) and counted in [`stats`](Self::stats).
    pub fn lockout(duration: Duration) -> Builder<K> {
        Builder::new(Quota::new(1, duration)).adjustable().when_full(WhenFull::Deny)
    }
}

impl<K: Hash + ?Sized, S: HashKey<K>> Limiter<K, S> {
    pub(crate) fn from_parts(engine: Engine, hasher: S) -> Self {
        Self { engine: Arc::new(engine), hasher, key: PhantomData }
    }

    #[inline(always)]
    fn hash(&self, key: &K) -> u64 {
        self.hasher.hash_key(key)
    }

    /// Admits and charges one unit, or denies it and charges nothing.
    #[inline(always)]
    pub fn check(&self, key: &K) -> Result<Allowed, Denied> {
        self.check_n(key, 1)
    }

    /// Admits and charges all of `cost`, or none of it. A cost of zero is admitted and changes nothing.
    #[inline(always)]
    pub fn check_n(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.engine.check(self.hash(key), cost, KeyLimit::NONE)
    }

    /// As [`check_n`](Self::check_n), with a receipt for [`settle`](Self::settle).
    pub fn check_with_receipt(&self, key: &K, cost: u64) -> Result<(Allowed, Receipt), Denied> {
        self.claim(key, cost).check_with_receipt()
    }

    /// Corrects an earlier charge to the `used` units that the request turned out to cost.
    ///
    /// Use beyond the receipt's cost is [charged](Self::charge) now. Units that were not used go back
    /// only as far as the charge still counts: not after its window has ended, or its debt has
    /// drained. Settling at zero gives back a [place](Quota::concurrent).
    ///
    /// ```
    /// use weirgate::{Limiter, Quota};
    ///
    /// let tokens = Limiter::new(Quota::per_day(10_000));
    /// let (_, receipt) = tokens.check_with_receipt("alice", 1_500)?;
    /// assert_eq!(tokens.settle("alice", receipt, 200)?.remaining(), 9_800);
    /// # Ok::<(), weirgate::Denied>(())
    /// ```
    ///
    /// # Errors
    /// As [`charge`](Self::charge).
    pub fn settle(&self, key: &K, receipt: Receipt, used: u64) -> Result<Allowed, Denied> {
        self.under(KeyLimit::NONE).settle(key, receipt, used)
    }

    /// As [`check_n`](Self::check_n), at the time `elapsed` after the limiter was built.
    ///
    /// One reading of [`elapsed`](Self::elapsed) can serve many checks. Time that goes back mints
    /// nothing, so a time far ahead of the clock holds back the checks that read the clock.
    pub fn check_at(&self, key: &K, cost: u64, elapsed: Duration) -> Result<Allowed, Denied> {
        let time = (self.engine.began + nanos(elapsed)).min(END_OF_TIME);
        self.engine.take(self.hash(key), cost, When::At(time), KeyLimit::NONE).0
    }

    /// Checks one unit for each key, and hands `each` the key's index and answer, in order.
    ///
    /// The whole batch is decided at one reading of the clock, and its keys are fetched from memory
    /// together. In a large table that is several times faster than single checks.
    #[inline]
    pub fn check_batch<'k>(
        &self,
        keys: impl IntoIterator<Item = &'k K>,
        each: impl FnMut(usize, Result<Allowed, Denied>),
    ) where
        K: 'k,
    {
        self.check_batch_n(keys.into_iter().map(|key| (key, 1)), each);
    }

    /// As [`check_batch`](Self::check_batch), with a cost for each key, such as a packet's bytes.
    #[inline]
    pub fn check_batch_n<'k>(
        &self,
        requests: impl IntoIterator<Item = (&'k K, u64)>,
        each: impl FnMut(usize, Result<Allowed, Denied>),
    ) where
        K: 'k,
    {
        self.under(KeyLimit::NONE).check_batch_n(requests, each);
    }

    /// Starts to fetch the key's memory, and changes nothing. Call it when you learn who the client is, and check
    /// once you have parsed the request: in a large table the check then has no wait for memory.
    #[inline(always)]
    pub fn prefetch(&self, key: &K) {
        self.engine.prefetch(self.hash(key));
    }

    /// As [`prefetch`](Self::prefetch), and keeps the key's hash for the check, so that the key is hashed once.
    ///
    /// ```
    /// let limiter = weirgate::Limiter::new(weirgate::Quota::per_minute(10));
    /// let client = limiter.prefetched("alice");
    /// // Parse the request here.
    /// assert_eq!(client.check()?.remaining(), 9);
    /// # Ok::<(), weirgate::Denied>(())
    /// ```
    #[inline(always)]
    pub fn prefetched(&self, key: &K) -> Prefetched<'_> {
        Prefetched::new(&self.engine, self.hash(key))
    }

    /// Whether `cost` would be admitted now. Nothing is charged, so the answer shows what remains
    /// before it. With a cost of zero it only shows where the key stands.
    pub fn peek(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.claim(key, cost).peek()
    }

    /// Charges `cost` whether or not it fits, for a cost that is known only once the work is done.
    ///
    /// The key is then denied until its debt has drained.
    ///
    /// # Errors
    /// Only [`Reason::TableFull`](crate::Reason::TableFull), when a new key's charge has no room.
    pub fn charge(&self, key: &K, cost: u64) -> Result<Allowed, Denied> {
        self.claim(key, cost).charge()
    }

    /// Pays `cost` back to the key, up to its whole capacity.
    pub fn refund(&self, key: &K, cost: u64) {
        let _ = self.claim(key, cost).refund(None);
    }

    /// Forgets the key's debt.
    pub fn reset(&self, key: &K) {
        self.claim(key, 0).reset();
    }

    /// Names a cost for [`check_all`](crate::check_all) or [`reserve_all`](crate::reserve_all).
    /// Nothing is charged yet.
    #[inline]
    pub fn claim(&self, key: &K, cost: u64) -> Claim<'_> {
        Claim::new(&self.engine, self.hash(key), cost)
    }

    /// As [`claim`](Self::claim), for a cost that must fit but is not charged.
    #[inline]
    pub fn condition(&self, key: &K, cost: u64) -> Claim<'_> {
        self.claim(key, cost).uncharged_if(true)
    }

    /// Charges `cost` for the earliest time at which it fits, behind earlier reservations.
    ///
    /// # Errors
    /// If that time is more than `max_wait` away, or the cost can never fit. Nothing is charged then.
    pub fn reserve(&self, key: &K, cost: u64, max_wait: Duration) -> Result<Reservation, Denied> {
        Ok(crate::reserve_all(&mut [self.claim(key, cost)], max_wait)?)
    }

    /// Reserves `cost` and blocks the thread until its turn.
    ///
    /// # Errors
    /// At once, where [`reserve`](Self::reserve) fails.
    pub fn wait(&self, key: &K, cost: u64, max_wait: Duration) -> Result<(), Denied> {
        self.reserve(key, cost, max_wait).map(Reservation::wait)
    }

    /// Reserves `cost` now, and gives a future that ends at its turn. Dropping the future before
    /// then hands the turn to another task, or gives it back: see [`Reservation::wait_async`].
    ///
    /// # Errors
    /// At once, where [`reserve`](Self::reserve) fails.
    #[cfg(feature = "tokio")]
    pub fn wait_async(
        &self,
        key: &K,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<(), Denied>> + Send + use<K, S> {
        reservation::wait_for(self.reserve(key, cost, max_wait))
    }
}

impl<K: ?Sized, S> Limiter<K, S> {
    /// The quota in force.
    pub fn quota(&self) -> Quota {
        self.engine.quota()
    }

    /// Changes the quota from now on. Each key keeps the units that it has used, and no check waits.
    /// In an [adjustable](Builder::adjustable) bucket it keeps the time that it owes. On a file it changes
    /// the quota of every process, and waits until the disk has it.
    ///
    /// # Errors
    /// If the algorithm differs, or the quota is outside the range that this limiter's state has
    /// room for, which the error names. On a file, adjustable windows also refuse another period. The old
    /// quota then stays.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.engine.set_quota(quota)
    }

    /// How many keys can be in debt at one time before the table has to grow, or is full.
    pub fn max_keys(&self) -> usize {
        self.engine.max_keys()
    }

    /// Grows the table to `max_keys`, and stops it growing by itself. Every key keeps its usage, and no check
    /// waits. A table that is as large already keeps its size. On a file, every process follows.
    ///
    /// The new size is taken in addition to the old, so raise it in large steps.
    ///
    /// # Errors
    /// If the memory or the disk lacks the room, or the table has grown 13 times. It then stays as it is.
    pub fn set_max_keys(&self, max_keys: usize) -> Result<(), Error> {
        self.engine.set_max_keys(max_keys)
    }

    /// Makes sure that a process which opened this limiter's path now would share its table. Checks only
    /// log that the file has gone, so call this from a health check. It does nothing for a table in memory.
    ///
    /// # Errors
    /// If the file has been removed or replaced, or can no longer be opened.
    #[cfg(feature = "file")]
    pub fn verify_file(&self) -> Result<(), Error> {
        self.engine.file().map_or(Ok(()), |file| file.ensure_at_path())
    }

    /// A sentence for a log if opening the file made it forget all usage. That happens to the first process
    /// after a reboot, if the machine stopped during a change of the quota and the disk did not write a sector whole.
    #[cfg(feature = "file")]
    pub fn state_warning(&self) -> Option<String> {
        self.engine.file()?.warning()
    }

    /// What a policy needs of the table's size.
    #[cfg(feature = "policy")]
    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The file of a limiter that has one.
    #[cfg(feature = "file")]
    pub(crate) fn file(&self) -> &crate::store::file::TableFile {
        self.engine.file().expect("the limiter was opened on a path")
    }

    /// The time on the limiter's clock since it was built.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.engine.now_after_upkeep().saturating_sub(self.engine.began))
    }

    /// How often the limiter has run short of room.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// How many keys have less than their whole capacity. It reads the whole table, so keep it off
    /// the hot path.
    pub fn keys_in_debt(&self) -> usize {
        self.engine.keys_in_debt()
    }
}

impl<K: ?Sized, S: Clone> Clone for Limiter<K, S> {
    fn clone(&self) -> Self {
        Self { engine: Arc::clone(&self.engine), hasher: self.hasher.clone(), key: PhantomData }
    }
}

impl<K: ?Sized, S> fmt::Debug for Limiter<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("quota", &self.quota()).field("stats", &self.stats()).finish_non_exhaustive()
    }
}
