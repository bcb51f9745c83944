//! The limiters that are compared, each set up as its own documentation first shows.

use std::{
    hash::BuildHasher,
    num::NonZeroU32,
    sync::{
        Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use weirgate::{Algorithm, Clock, Limiter, Quota};

use crate::keys::{self, Key};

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

    pub fn for_governor(self) -> governor::Quota {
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
    Way::Alone.of(limiter(quota, max_keys))
}

/// How many keys before its check a key is prefetched.
const AHEAD: usize = 8;

/// How a caller uses a limiter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Alone,
    /// `prefetch` and `check`, which each hash the key.
    Prefetching,
    /// `prefetched`, which hashes it once.
    HashingOnce,
    Batches,
}

impl Way {
    /// What a row's name ends in.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Alone => "",
            Self::Prefetching => ", `prefetch`",
            Self::HashingOnce => ", `prefetched`",
            Self::Batches => ", batches",
        }
    }

    pub fn weirgate<K: Key>(self, quota: Quota, max_keys: usize) -> Checks<K> {
        self.of(limiter(quota, max_keys))
    }

    pub fn of<K: Key>(self, limiter: Limiter<K>) -> Checks<K> {
        match self {
            Self::Alone => each(move |key| limiter.check(key).is_ok()),
            Self::Prefetching => Box::new(move |keys| {
                let admits = |at: &usize| {
                    keys.get(at + AHEAD).inspect(|key| limiter.prefetch(key));
                    limiter.check(&keys[*at]).is_ok()
                };
                (0..keys.len()).filter(admits).count()
            }),
            Self::HashingOnce => Box::new(move |keys| {
                let fetch = |at: usize| limiter.prefetched(&keys[at.min(keys.len() - 1)]);
                let mut ring: [_; AHEAD] = std::array::from_fn(fetch);
                let admits = |at: &usize| std::mem::replace(&mut ring[at % AHEAD], fetch(at + AHEAD)).check().is_ok();
                (0..keys.len()).filter(admits).count()
            }),
            Self::Batches => Box::new(move |keys| {
                let mut admitted = 0;
                for batch in keys.chunks(32) {
                    limiter.check_batch(batch, |_, answer| admitted += usize::from(answer.is_ok()));
                }
                admitted
            }),
        }
    }
}

pub fn weirgate_with_coarse_clock<K: Key>(quota: Quota, max_keys: usize) -> Checks<K> {
    let limiter = Limiter::builder(quota).max_keys(max_keys).clock(Clock::coarse()).build().unwrap();
    each(move |key| limiter.check(key).is_ok())
}

/// A limiter of [`Limit::IN_DEBT`] that holds the first `count` keys. They arrived at the end of a
/// steady turnover, in which `count` keys were always in debt, so they lie where that put them.
pub fn weirgate_after_turnover(count: usize) -> Checks<u64> {
    let limiter = limiter(Limit::IN_DEBT.quota(), count);
    for (turn, index) in (0..3 * count).rev().enumerate() {
        limiter.check_at(&keys::nth(index), 1, Limit::IN_DEBT.interval.mul_f64(turn as f64 / count as f64)).unwrap();
    }
    each(move |key| limiter.check(key).is_ok())
}

pub fn governor<K: Key>(limit: Limit) -> Checks<K> {
    let limiter = governor::RateLimiter::keyed(limit.for_governor());
    each(move |key| limiter.check_key(key).is_ok())
}

/// governor, which drops its refilled keys after every `count` checks, as a flood of new keys needs.
pub fn governor_with_retain_recent<K: Key, S>(limit: Limit, count: usize) -> Checks<K>
where
    S: BuildHasher + Clone + Default + Send + Sync + 'static,
{
    let limiter = governor::RateLimiter::<K, _, _, _>::dashmap_with_hasher(limit.for_governor(), S::default());
    let checks = AtomicUsize::new(0);
    Box::new(move |keys: &[K]| {
        let run = |keys: &[K]| {
            if checks.fetch_add(keys.len(), Ordering::Relaxed) % count < keys.len() {
                limiter.retain_recent();
            }
            keys.iter().filter(|key| limiter.check_key(key).is_ok()).count()
        };
        keys.chunks(1_000).map(run).sum()
    })
}

/// governor with aHash, and a clock that a thread of its own updates each millisecond.
pub fn governor_with_upkeep_clock<K: Key>(limit: Limit) -> Checks<K> {
    let clock = governor::clock::QuantaUpkeepClock::from_interval(Duration::from_millis(1)).unwrap();
    let limiter =
        governor::RateLimiter::dashmap_with_clock_and_hasher(limit.for_governor(), clock, ahash::RandomState::new());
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

/// rater's limiter by address. It holds under 9,000 keys, and refills by the millisecond.
pub fn rater<K: Key>(limit: Limit, keys: usize, sample: &K) -> Option<Checks<K>> {
    let millis = limit.interval.as_millis() as u64;
    (keys < 9_000 && millis > 0 && sample.address().is_some()).then(|| {
        let manager = rater::IpRateLimiterManager::new(rater::RateLimiterConfig::new(limit.burst.into(), 1, millis));
        each(move |key: &K| key.address().is_some_and(|address| manager.try_acquire(address)))
    })
}

/// What one would write by hand: GCRA in an `scc::HashMap` that is sized in advance, with aHash.
pub fn scc<K: Key>(limit: Limit, keys: usize) -> Checks<K> {
    let (clock, map) = (quanta::Clock::new(), scc::HashMap::with_capacity_and_hasher(keys, ahash::RandomState::new()));
    let (start, interval) = (clock.raw(), limit.interval.as_nanos() as u64);
    let tolerance = interval * u64::from(limit.burst - 1);
    each(move |key: &K| {
        let now = clock.delta_as_nanos(start, clock.raw());
        let take = |full_at: &AtomicU64| {
            let next = |full_at: u64| (full_at <= now + tolerance).then(|| full_at.max(now) + interval);
            full_at.fetch_update(Ordering::AcqRel, Ordering::Acquire, next).is_ok()
        };
        map.read_sync(key, |_, full_at| take(full_at))
            .unwrap_or_else(|| take(&map.entry_sync(key.clone()).or_default()))
    })
}

/// No limiter, but the least that one must do: a hash, a clock read and one CAS, at a random place in
/// as many bytes as a table for `max_keys`. Those bytes get huge pages where the table's do.
pub fn floor<K: Key>(max_keys: usize) -> Checks<K> {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes = Limiter::<K>::builder(Quota::per_second(1)).max_keys(max_keys).memory().unwrap();
    let mut words = Vec::<AtomicU64>::with_capacity((bytes + HUGE_PAGE) / 8);
    let first = words.as_ptr().align_offset(HUGE_PAGE);
    #[cfg(target_os = "linux")]
    // SAFETY: the range lies inside the vector's capacity, and this advice changes no contents.
    unsafe {
        libc::madvise(words.as_mut_ptr().add(first).cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE);
    }
    words.resize_with(first + bytes / 8, || AtomicU64::new(1));
    let (clock, hasher, count) = (quanta::Clock::new(), ahash::RandomState::new(), bytes as u128 / 8);
    each(move |key| {
        let word = &words[first + ((u128::from(hasher.hash_one(key)) * count) >> 64) as usize];
        let old = word.load(Ordering::Acquire);
        word.compare_exchange(old, old ^ clock.raw(), Ordering::AcqRel, Ordering::Relaxed).is_ok()
    })
}
