//! The limiters that are compared, each set up as its own documentation first shows.

use std::{
    num::NonZeroU32,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use weirgate::{Algorithm, Limiter, Quota};

use crate::keys::Key;

/// Checks each key once, and tells how many were admitted.
pub type Checks<K> = Box<dyn Fn(&[K]) -> usize + Sync>;

/// One token for each `interval`, up to `burst`.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub interval: Duration,
    pub burst: u32,
}

impl Limit {
    /// Admits everything, and every key stays in debt.
    pub const IN_DEBT: Self = Self { interval: Duration::from_secs(3_600), burst: 1_000_000 };
    /// Admits everything on one key, which stays in debt.
    pub const DEEP: Self = Self { interval: Duration::from_secs(1), burst: 1_000_000_000 };
    /// Admits everything, and a key is full again a microsecond after a check.
    pub const REFILLED: Self = Self { interval: Duration::from_micros(1), burst: 1_000_000 };
    /// Denies all but a key's first check.
    pub const STRICT: Self = Self { interval: Duration::from_secs(3_600), burst: 1 };

    pub fn quota(self) -> Quota {
        Quota::new(1, self.interval).burst(self.burst.into())
    }

    /// A quota of `algorithm` that admits every check of a benchmark. In the table every key stays in debt.
    pub fn roomy(algorithm: Algorithm) -> Quota {
        match algorithm {
            Algorithm::TokenBucket => Self::DEEP.quota(),
            Algorithm::LeakyBucket => Quota::per_second(1).queue(1_000_000_000),
            // A short period, so that the timestamps stay within their budget.
            Algorithm::SlidingLog => Quota::new(30_000_000, Duration::from_millis(10)).with_algorithm(algorithm),
            _ => Quota::per_day(30_000_000).with_algorithm(algorithm),
        }
    }

    fn for_governor(self) -> governor::Quota {
        governor::Quota::with_period(self.interval).unwrap().allow_burst(NonZeroU32::new(self.burst).unwrap())
    }
}

fn each<K: Key>(admits: impl Fn(&K) -> bool + Sync + 'static) -> Checks<K> {
    Box::new(move |keys| keys.iter().filter(|key| admits(key)).count())
}

fn limiter<K: Key>(quota: Quota, max_keys: usize) -> Limiter<K> {
    Limiter::builder(quota).max_keys(max_keys).build().unwrap()
}

pub fn weirgate<K: Key>(quota: Quota, max_keys: usize) -> Checks<K> {
    let limiter = limiter(quota, max_keys);
    each(move |key| limiter.check(key).is_ok())
}

pub fn weirgate_in_batches<K: Key>(quota: Quota, max_keys: usize) -> Checks<K> {
    let limiter = limiter(quota, max_keys);
    Box::new(move |keys| {
        let mut admitted = 0;
        for batch in keys.chunks(32) {
            limiter.check_batch(batch, |_, answer| admitted += usize::from(answer.is_ok()));
        }
        admitted
    })
}

pub fn governor<K: Key>(limit: Limit) -> Checks<K> {
    let limiter = governor::RateLimiter::keyed(limit.for_governor());
    each(move |key| limiter.check_key(key).is_ok())
}

/// governor with weirgate's hash function in place of SipHash.
pub fn governor_with_ahash<K: Key>(limit: Limit) -> Checks<K> {
    let limiter = governor::RateLimiter::dashmap_with_hasher(limit.for_governor(), ahash::RandomState::new());
    each(move |key| limiter.check_key(key).is_ok())
}

/// It needs exclusive access, so it is run on one thread only, and locked once for many checks.
/// Its other store, `AdaptiveStore`, sweeps the whole map on every check while that is 3/4 full.
pub fn throttlecrab<K: Key>(limit: Limit) -> Checks<K> {
    let limiter = Mutex::new(throttlecrab::RateLimiter::new(throttlecrab::PeriodicStore::new()));
    let count = (Duration::from_secs(3_600).as_nanos() / limit.interval.as_nanos()) as i64;
    Box::new(move |keys| {
        let (mut limiter, mut buffer) = (limiter.lock().unwrap(), String::new());
        let mut admits = |key: &&K| {
            limiter.rate_limit(key.text(&mut buffer), limit.burst.into(), count, 3_600, 1, SystemTime::now()).unwrap().0
        };
        keys.iter().filter(&mut admits).count()
    })
}

/// An approximate counter: a count-min sketch of 4 by 1,024 cells, whatever the number of keys.
pub fn pingora<K: Key>(limit: Limit) -> Checks<K> {
    let rate = pingora_limits::rate::Rate::new(limit.interval.max(Duration::from_secs(1)));
    each(move |key| rate.observe(key, 1) <= limit.burst as isize)
}

/// No limiter, but the least that one must do: a clock read, a hash and one CAS. For one thread.
pub fn floor<K: Key>() -> Checks<K> {
    let (clock, hasher, word) = (quanta::Clock::new(), ahash::RandomState::new(), AtomicU64::new(0));
    each(move |key| {
        let old = word.load(Ordering::Acquire);
        let new = old ^ hasher.hash_one(key) ^ clock.raw();
        word.compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    })
}
