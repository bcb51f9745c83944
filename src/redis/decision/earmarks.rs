//! Room in local buckets that is set aside for requests on their way to Redis.
//!
//! A bucket cannot take a charge back a round trip later: it has refilled meanwhile, or others have
//! queued behind. So it is charged only once Redis has admitted the request. Until then an earmark
//! keeps more requests from going to Redis than the bucket has room for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_utils::CachePadded;

use crate::algorithm::Figures;
use crate::{Allowed, Denied, Quota};

const SHARDS: usize = 32;

/// The units held of each bucket, by its limiter and its key's hash.
type Units = HashMap<(usize, u64), u64, ahash::RandomState>;

#[derive(Default)]
struct Shard {
    units: Mutex<Units>,
    /// The length of `units`. Relaxed is enough: an earmark that is missed costs a round trip, and the
    /// bucket itself still keeps the limit.
    buckets: AtomicUsize,
}

impl Shard {
    fn lock(&self) -> MutexGuard<'_, Units> {
        self.units.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(in crate::redis) struct Earmarks([CachePadded<Shard>; SHARDS]);

/// Dropping it frees the room.
pub(in crate::redis) struct Earmark<'a> {
    earmarks: &'a Earmarks,
    bucket: (usize, u64),
    cost: u64,
}

impl Earmarks {
    fn shard(&self, (_, hash): (usize, u64)) -> &Shard {
        &self.0[hash as usize % SHARDS]
    }

    /// Whether any of the bucket's room may be held. It takes no lock.
    pub fn may_cover(&self, bucket: (usize, u64)) -> bool {
        self.shard(bucket).buckets.load(Relaxed) > 0
    }

    /// Sets `cost` aside in a bucket that a peek has found to have room for it, unless other
    /// requests hold that room.
    pub fn take(
        &self,
        bucket: (usize, u64),
        quota: &Quota,
        peeked: &Allowed,
        cost: u64,
    ) -> Result<Earmark<'_>, Denied> {
        let shard = self.shard(bucket);
        let mut units = shard.lock();
        let held = units.entry(bucket).or_default();
        if *held > 0 && cost > peeked.remaining().saturating_sub(*held) {
            return Err(denial(quota, peeked.standing.figures(0), *held, cost));
        }
        *held += cost;
        shard.buckets.store(units.len(), Relaxed);
        Ok(Earmark { earmarks: self, bucket, cost })
    }
}

/// The denial that a bucket with these figures would give if `held` were charged.
fn denial(quota: &Quota, figures: Figures, held: u64, cost: u64) -> Denied {
    let (count, period) = (u128::from(quota.count().max(1)), u128::from(quota.period_nanos()));
    let until_free = |units: u64| {
        let owed = (u128::from(figures.reset) * count).saturating_add(u128::from(held) * period);
        let spare = u128::from(figures.capacity.saturating_sub(units)) * period;
        u64::try_from(owed.saturating_sub(spare).div_ceil(count)).unwrap_or(u64::MAX)
    };
    let remaining = figures.remaining.saturating_sub(held);
    let [wait, refill, reset] = [cost, remaining + 1, figures.capacity].map(until_free);
    Denied::from_figures(Figures { remaining, wait, refill, reset, ..figures }, cost)
}

impl Drop for Earmark<'_> {
    fn drop(&mut self) {
        let shard = self.earmarks.shard(self.bucket);
        let mut units = shard.lock();
        if let Entry::Occupied(mut held) = units.entry(self.bucket) {
            *held.get_mut() -= self.cost;
            if *held.get() == 0 {
                held.remove();
            }
        }
        shard.buckets.store(units.len(), Relaxed);
    }
}
