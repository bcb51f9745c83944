//! Invalidation that also reaches responses which are still on their way to the cache.
//!
//! A request takes a [`Validity`] for its URL and its key before the service is called, and the
//! entry that it leaves keeps them. Invalidating a name revokes the validity that all of these
//! share, and the next request gets a new one. A name takes memory only while someone holds it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

#[derive(Default)]
pub(super) struct Validities {
    /// By the hash of the name. A collision only invalidates more than it had to.
    held: Mutex<HashMap<u64, Weak<Validity>>>,
    seed: ahash::RandomState,
}

pub(super) struct Validity {
    revoked: AtomicBool,
    hash: u64,
    registry: Arc<Validities>,
}

impl Validities {
    pub(super) fn hold(self: &Arc<Self>, name: impl Hash) -> Arc<Validity> {
        let hash = self.seed.hash_one(name);
        let mut held = self.lock();
        let shared = held.entry(hash).or_default();
        shared.upgrade().unwrap_or_else(|| {
            let validity = Arc::new(Validity { revoked: AtomicBool::new(false), hash, registry: Arc::clone(self) });
            *shared = Arc::downgrade(&validity);
            validity
        })
    }

    pub(super) fn revoke(&self, name: impl Hash) {
        let mut held = self.lock();
        let validity = held.remove(&self.seed.hash_one(name)).and_then(|shared| shared.upgrade());
        if let Some(validity) = &validity {
            // Relaxed: the flag guards no other data.
            validity.revoked.store(true, Ordering::Relaxed);
        }
        // Before `validity`, which takes the lock if this was its last holder.
        drop(held);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Weak<Validity>>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Validity {
    pub(super) fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::Relaxed)
    }
}

impl Drop for Validity {
    fn drop(&mut self) {
        let mut held = self.registry.lock();
        // The name may have a newer validity by now.
        if held.get(&self.hash).is_some_and(|shared| shared.strong_count() == 0) {
            held.remove(&self.hash);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_forgotten_with_its_last_holder() {
        let validities = Arc::<Validities>::default();
        let old = validities.hold("a");
        validities.revoke("a");
        let new = validities.hold("a");
        assert_eq!((old.is_revoked(), new.is_revoked()), (true, false));
        drop(old);
        assert_eq!(validities.lock().len(), 1);
        drop(new);
        validities.revoke("never held");
        assert_eq!(validities.lock().len(), 0);
    }
}
