//! What an entry of the cache says about a key.

use super::table::{Entry, EntryKind, EntryRef, STATE_WORDS};
use crate::redis::script::key::SharedKey;
use crate::redis::script::state::KeyState;
use crate::redis::store::StoreInner;
use crate::{Allowed, Denied};

/// What this server can say by itself.
pub(in crate::redis) enum CacheAnswer {
    Denied(Denied),
    /// The cost is paid from this lease. Charged alone, it would have left this state in Redis.
    Spent(Allowed, EntryRef, KeyState),
    Nothing,
}

impl Entry {
    /// The words of an entry for `state`, under the limit that has this digest.
    pub(super) fn words(state: KeyState, limit: u64) -> [u64; STATE_WORDS] {
        let state = state.to_words();
        std::array::from_fn(|index| state.get(index).copied().unwrap_or(limit))
    }

    #[inline]
    pub(in crate::redis) fn key_state(&self) -> KeyState {
        let [state @ .., _] = self.state;
        KeyState::from_words(state)
    }
}

impl StoreInner {
    /// Tells apart the limits of an adjustable key, which all have one entry.
    #[inline]
    pub(super) fn limit_digest(&self, key: &SharedKey<'_>) -> u64 {
        if key.limit.adjustable { self.seed.hash_one(key.limit) } else { 0 }
    }

    /// Whether `entry` is a denial, however old, of no more than `cost` under the key's present limit.
    #[inline]
    pub(super) fn denies(&self, entry: &Entry, key: &SharedKey<'_>, cost: u64) -> bool {
        entry.kind == EntryKind::Denial && cost >= entry.units && entry.state[KeyState::WORDS] == self.limit_digest(key)
    }

    /// Answers `cost` from a cached denial, or pays it from a lease.
    #[inline]
    pub fn ask_cache(&self, key: &SharedKey<'_>, cost: u64) -> CacheAnswer {
        let Some((entry, found)) = self.cache.find(key.id) else { return CacheAnswer::Nothing };
        let now = self.clock.read();
        let (state, age) = (entry.key_state(), now.saturating_sub(entry.made));
        if now >= entry.until {
            CacheAnswer::Nothing
        } else if self.denies(&entry, key, cost) {
            CacheAnswer::Denied(state.denied(&key.limit, cost, entry.units, age))
        } else if entry.kind == EntryKind::Lease
            && let Some(left) = self.cache.spend(found, cost)
        {
            let after = state.without(entry.units.saturating_sub(cost));
            CacheAnswer::Spent(state.allowed(&key.limit, cost, left, age), found, after)
        } else {
            CacheAnswer::Nothing
        }
    }
}
