//! When a denial is cached, and what ends it early.

use super::table::{Entry, EntryKind, STATE_WORDS};
use crate::Denied;
use crate::redis::script::key::SharedKey;
use crate::redis::script::state::KeyState;
use crate::redis::store::StoreInner;

/// The longest that a denial is kept, in nanoseconds: a refund or a reset on another server goes
/// unseen for this long.
const DENIAL_LIFE: u64 = 1_000_000_000;

impl StoreInner {
    /// Keeps the denial of a call that was made at `asked`. Counting its life from then, and its
    /// age from now, never denies past the retry time and never quotes one too early.
    pub fn keep_denial(&self, key: &SharedKey<'_>, cost: u64, state: KeyState, denied: &Denied, asked: u64) {
        let until = asked + denied.retry_nanos().map_or(DENIAL_LIFE, |retry| retry.min(DENIAL_LIFE));
        let made = self.clock.read();
        if made < until {
            let state = Entry::words(state, self.limit_digest(key));
            self.cache.put(key.id, &Entry { kind: EntryKind::Denial, units: cost, made, until, state }, 0);
        }
    }

    /// Drops the key's denial, and if `lease_too` its lease.
    pub fn forget(&self, key: &SharedKey<'_>, lease_too: bool) {
        let made = self.clock.read();
        let cleared = Entry { kind: EntryKind::Cleared, units: 0, made, until: made, state: [0; STATE_WORDS] };
        match self.cache.find(key.id) {
            Some((entry, _)) if !lease_too && matches!(entry.kind, EntryKind::Lease | EntryKind::Renewal) => {}
            Some((_, found)) => drop(self.cache.replace(found, key.id, &cleared)),
            None => drop(self.cache.put(key.id, &cleared, 0)),
        }
    }

    /// Drops the key's denial, if it would deny `cost`.
    pub fn forget_denial(&self, key: &SharedKey<'_>, cost: u64) {
        if let Some((_, found)) = self.cache.find(key.id).filter(|(entry, _)| self.denies(entry, key, cost)) {
            self.cache.remove(found);
        }
    }

    /// Whether this server has refunded or reset the key since a call was `asked`, so that its reply
    /// may be out of date.
    pub fn was_cleared(&self, key: &SharedKey<'_>, asked: u64) -> bool {
        self.cache.find(key.id).is_some_and(|(entry, _)| entry.kind == EntryKind::Cleared && entry.made > asked)
    }

    /// Whether Redis, by admitting `cost` when it was `asked`, shows that the key was refunded or
    /// reset elsewhere: it had denied as much until well after now. Drops that denial if so.
    pub fn was_relieved(&self, key: &SharedKey<'_>, cost: u64, asked: u64) -> bool {
        let Some((entry, found)) = self.cache.find(key.id) else { return false };
        if !self.denies(&entry, key, cost) || asked < entry.made {
            return false;
        }
        // Counted from before that call was sent, with a second to spare.
        let age = (self.clock.read() + 2 * DENIAL_LIFE).saturating_sub(entry.until);
        let denied = entry.key_state().denied(&key.limit, cost, entry.units, age);
        denied.retry_nanos().is_some_and(|retry| retry > 0) && self.cache.remove(found).is_some()
    }
}
