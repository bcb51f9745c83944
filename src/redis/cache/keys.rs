//! What the cache says about a key, when it keeps a denial, and what ends one early.

use super::table::{Entry, EntryKind, EntryRef, LocalCache, STATE_WORDS};
use crate::redis::script::key::{Identity, SharedKey};
use crate::redis::script::quota::ScriptQuota;
use crate::redis::script::state::KeyState;
use crate::{Allowed, Clock, Denied};

/// The longest that a denial is kept, in nanoseconds: a refund or a reset on another server goes
/// unseen for this long.
const DENIAL_LIFE: u64 = 1_000_000_000;

pub(in crate::redis) struct Cache {
    pub table: LocalCache,
    pub clock: Clock,
    pub seed: ahash::RandomState,
}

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

impl Cache {
    /// Sets a limit's entries apart from those of the store's other limits.
    #[inline]
    pub fn salt(&self, name: &str, limit: ScriptQuota, lease: bool) -> u64 {
        self.seed.hash_one((name, limit.kind, (!limit.adjustable).then_some(limit), lease))
    }

    /// A rule's key, with its id here.
    #[inline]
    pub fn key<'a>(&self, name: &'a str, limit: ScriptQuota, lease: bool, identity: Identity<'a>) -> SharedKey<'a> {
        SharedKey { name, limit, lease, identity, id: self.seed.hash_one((self.salt(name, limit, lease), identity)) }
    }

    /// Tells apart the limits of an adjustable key, which all have one entry.
    #[inline]
    fn limit_digest(&self, key: &SharedKey<'_>) -> u64 {
        if key.limit.adjustable { self.seed.hash_one(key.limit) } else { 0 }
    }

    /// Whether `entry` is a denial, however old, of no more than `cost` under the key's present limit.
    #[inline]
    fn denies(&self, entry: &Entry, key: &SharedKey<'_>, cost: u64) -> bool {
        entry.kind == EntryKind::Denial && cost >= entry.units && entry.state[KeyState::WORDS] == self.limit_digest(key)
    }

    /// Answers `cost` from a cached denial, or pays it from a lease.
    #[inline]
    pub fn ask(&self, key: &SharedKey<'_>, cost: u64) -> CacheAnswer {
        let Some((entry, found)) = self.table.find(key.id) else { return CacheAnswer::Nothing };
        let now = self.clock.read();
        let (state, age) = (entry.key_state(), now.saturating_sub(entry.made));
        if now >= entry.until {
            CacheAnswer::Nothing
        } else if self.denies(&entry, key, cost) {
            CacheAnswer::Denied(state.denied(&key.limit, cost, entry.units, age))
        } else if entry.kind == EntryKind::Lease
            && let Some(left) = self.table.spend(found, cost)
        {
            let after = state.without(entry.units.saturating_sub(cost));
            CacheAnswer::Spent(state.allowed(&key.limit, cost, left, age), found, after)
        } else {
            CacheAnswer::Nothing
        }
    }

    /// Keeps the denial of a call that was made at `asked`. Counting its life from then, and its
    /// age from now, never denies past the retry time and never quotes one too early.
    pub fn keep_denial(&self, key: &SharedKey<'_>, cost: u64, state: KeyState, denied: &Denied, asked: u64) {
        let until = asked + denied.retry_nanos().map_or(DENIAL_LIFE, |retry| retry.min(DENIAL_LIFE));
        let made = self.clock.read();
        if made < until {
            let state = Entry::words(state, self.limit_digest(key));
            self.table.put(key.id, &Entry { kind: EntryKind::Denial, units: cost, made, until, state }, 0);
        }
    }

    /// Drops the key's denial, and if `lease_too` its lease.
    pub fn forget(&self, key: &SharedKey<'_>, lease_too: bool) {
        let made = self.clock.read();
        let cleared = Entry { kind: EntryKind::Cleared, units: 0, made, until: made, state: [0; STATE_WORDS] };
        match self.table.find(key.id) {
            Some((entry, _)) if !lease_too && matches!(entry.kind, EntryKind::Lease | EntryKind::Renewal) => {}
            Some((_, found)) => drop(self.table.replace(found, key.id, &cleared)),
            None => drop(self.table.put(key.id, &cleared, 0)),
        }
    }

    /// Drops the key's denial, if it would deny `cost`.
    pub fn forget_denial(&self, key: &SharedKey<'_>, cost: u64) {
        if let Some((_, found)) = self.table.find(key.id).filter(|(entry, _)| self.denies(entry, key, cost)) {
            self.table.remove(found);
        }
    }

    /// Whether this server has refunded or reset the key since a call was `asked`, so that its reply
    /// may be out of date.
    pub fn was_cleared(&self, key: &SharedKey<'_>, asked: u64) -> bool {
        self.table.find(key.id).is_some_and(|(entry, _)| entry.kind == EntryKind::Cleared && entry.made > asked)
    }

    /// Whether Redis, by admitting `cost` when it was `asked`, shows that the key was refunded or
    /// reset elsewhere: it had denied as much until well after now. Drops that denial if so.
    pub fn was_relieved(&self, key: &SharedKey<'_>, cost: u64, asked: u64) -> bool {
        let Some((entry, found)) = self.table.find(key.id) else { return false };
        if !self.denies(&entry, key, cost) || asked < entry.made {
            return false;
        }
        // Counted from before that call was sent, with a second to spare.
        let age = (self.clock.read() + 2 * DENIAL_LIFE).saturating_sub(entry.until);
        let denied = entry.key_state().denied(&key.limit, cost, entry.units, age);
        denied.retry_nanos().is_some_and(|retry| retry > 0) && self.table.remove(found).is_some()
    }
}
