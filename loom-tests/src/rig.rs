//! What every model is made of: tiny limiters on one manual clock, and threads that race on them.

use std::{
    hash::{BuildHasherDefault, Hasher},
    ops::Deref,
    sync::atomic::Ordering,
    time::Duration,
};

use weirgate::{Algorithm, Builder, Limiter, ManualClock, Quota, WhenFull};

pub const SLOTS: u64 = 4;

/// Runs `body` in every order with up to `preemptions` forced switches, or `LOOM_MAX_PREEMPTIONS`.
pub fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    // A thread that spins, waiting for another, runs into this limit.
    builder.max_branches = 5_000;
    builder.check(body);
}

/// Runs each job on a thread of its own, with a clone of `shared`.
pub fn race<S: Clone + 'static, T: 'static, const N: usize>(shared: &S, jobs: [fn(&S) -> T; N]) -> [T; N] {
    let threads = jobs.map(|job| {
        let shared = shared.clone();
        loom::thread::spawn(move || job(&shared))
    });
    threads.map(|thread| thread.join().unwrap())
}

pub fn count<const N: usize>(verdicts: [bool; N]) -> u64 {
    verdicts.into_iter().map(u64::from).sum()
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A token bucket that earns one unit a second.
pub fn burst(burst: u64) -> Quota {
    Quota::per_second(1).burst(burst)
}

/// A quota of `count` a second under every algorithm, each with a capacity of `count`.
pub fn every_algorithm(count: u64) -> impl Iterator<Item = Quota> {
    Algorithm::ALL.iter().map(move |&algorithm| match algorithm {
        Algorithm::LeakyBucket => Quota::per_second(count).queue(count - 1),
        _ => Quota::per_second(count).with_algorithm(algorithm),
    })
}

/// A key is its own hash, so that every run of a model takes the same slots.
#[derive(Default)]
pub struct Identity(u64);

impl Hasher for Identity {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = u64::from_ne_bytes(bytes.try_into().unwrap());
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// A limiter and its clock.
#[derive(Clone)]
pub struct Rig {
    limiter: Limiter<u64, BuildHasherDefault<Identity>>,
    clock: ManualClock,
}

impl Rig {
    pub fn new(quota: Quota) -> Self {
        Self::build(quota, WhenFull::Deny, ManualClock::new())
    }

    pub fn evicting(quota: Quota) -> Self {
        Self::build(quota, WhenFull::Evict, ManualClock::new())
    }

    pub fn adjustable(quota: Quota) -> Self {
        Self::finish(Limiter::builder(quota).adjustable().when_full(WhenFull::Deny), ManualClock::new())
    }

    pub fn lockouts(duration: Duration) -> Self {
        Self::finish(Limiter::lockout(duration), ManualClock::new())
    }

    /// A table whose first four slots are all that it has until it grows.
    pub fn growing(quota: Quota) -> Self {
        let clock = ManualClock::new();
        let builder = Limiter::builder(quota).initial_keys(1).clock(clock.clone());
        Self { limiter: builder.hasher(BuildHasherDefault::default()).build().unwrap(), clock }
    }

    /// Two limiters on one clock.
    pub fn pair(quotas: [Quota; 2]) -> [Self; 2] {
        let clock = ManualClock::new();
        quotas.map(|quota| Self::build(quota, WhenFull::Deny, clock.clone()))
    }

    fn build(quota: Quota, when_full: WhenFull, clock: ManualClock) -> Self {
        Self::finish(Limiter::builder(quota).when_full(when_full), clock)
    }

    fn finish(builder: Builder<u64>, clock: ManualClock) -> Self {
        let builder = builder.max_keys(1).clock(clock.clone());
        Self { limiter: builder.hasher(BuildHasherDefault::default()).build().unwrap(), clock }
    }

    /// Charges `cost` to each of `keys`, whether or not it fits.
    pub fn spend(self, keys: impl IntoIterator<Item = u64>, cost: u64) -> Self {
        for key in keys {
            self.charge(&key, cost).unwrap();
        }
        self
    }

    pub fn set_time(&self, to: u64) {
        self.clock.set(seconds(to));
        // Real time does not linger in a store buffer.
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    pub fn admits(&self, key: u64) -> bool {
        self.check(&key).is_ok()
    }

    /// A charge skips the hot path's look at the key's line, which leaves far fewer orders to try.
    pub fn charges(&self, key: u64) {
        self.charge(&key, 1).unwrap();
    }

    pub fn admits_at(&self, key: u64, time: u64) -> bool {
        self.check_at(&key, 1, seconds(time)).is_ok()
    }

    pub fn remaining(&self, key: u64) -> u64 {
        self.peek(&key, 0).unwrap().remaining()
    }

    /// Fills the table with new keys, and tells how many it took.
    pub fn free_slots(&self) -> u64 {
        (100..=100 + SLOTS).take_while(|key| self.admits(*key)).count() as u64
    }
}

impl Deref for Rig {
    type Target = Limiter<u64, BuildHasherDefault<Identity>>;

    fn deref(&self) -> &Self::Target {
        &self.limiter
    }
}
