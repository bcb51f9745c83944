//! Answering without Redis: when to keep a denial, and how leases are sized, spent and returned.

use std::sync::Arc;
use std::time::Duration;

use super::table::{Entry, EntryKind, EntryRef, MAX_TOKENS};
use crate::redis::script::key::SharedKey;
use crate::redis::script::state::{KeyState, Kind, ScriptQuota};
use crate::redis::script::wire::{self, Op};
use crate::redis::store::StoreInner;
use crate::{Allowed, Denied};

/// The longest that a denial is kept, in nanoseconds: a refund or a reset on another server goes
/// unseen for this long.
const DENIAL_LIFE: u64 = 1_000_000_000;
/// A lease is sized to last this many nanoseconds at the key's latest rate.
const LEASE_AIM: u64 = 200_000_000;
/// What is unspent after this long goes back.
const LEASE_LIFE: Duration = Duration::from_millis(500);

/// What this server can say by itself.
pub(in crate::redis) enum CacheAnswer {
    Denied(Denied),
    /// The cost is paid from the lease at this place. Charged alone, it would have left this state in Redis.
    Spent(Allowed, EntryRef, KeyState),
    Nothing,
}

/// A caller's part in replacing a lease. Dropped without a new lease, it leaves that to the next caller.
pub(in crate::redis) struct Renewal {
    /// Tokens to ask for on top of the cost.
    pub extra: u64,
    /// Returns what the last lease had left.
    pub leftover: Option<Op>,
    store: Arc<StoreInner>,
    id: u64,
    shape: ScriptQuota,
    /// Empty unless `extra` may have to go back.
    key: Vec<u8>,
    cost: u64,
    asked: u64,
    /// The entry that marks this renewal, and the end of the lease that it replaced.
    mark: Option<(Entry, u64)>,
}

impl StoreInner {
    #[inline]
    pub fn recall(&self, id: u64, shape: &ScriptQuota, cost: u64) -> CacheAnswer {
        let Some((entry, place)) = self.cache.find(id) else { return CacheAnswer::Nothing };
        let now = self.clock.read();
        let age = now.saturating_sub(entry.made);
        match entry.kind {
            _ if now >= entry.until => CacheAnswer::Nothing,
            EntryKind::Denial if cost >= entry.units => {
                CacheAnswer::Denied(KeyState::from_words(entry.state).denied(shape, cost, entry.units, age))
            }
            EntryKind::Lease => match self.cache.spend(place, cost) {
                Some(left) => {
                    let after = KeyState::from_words(entry.state).without(entry.units.saturating_sub(cost));
                    CacheAnswer::Spent(KeyState::from_words(entry.state).allowed(shape, cost, left, age), place, after)
                }
                None => CacheAnswer::Nothing,
            },
            _ => CacheAnswer::Nothing,
        }
    }

    /// Keeps the denial of a call that was made at `asked`. Counting its life from then, and its
    /// age from now, never denies past the retry time and never quotes one too early.
    pub fn keep_denial(&self, id: u64, cost: u64, reading: KeyState, denied: &Denied, asked: u64) {
        let until = asked + denied.retry_nanos().map_or(DENIAL_LIFE, |retry| retry.min(DENIAL_LIFE));
        let made = self.clock.read();
        if made < until {
            self.cache.put(
                id,
                &Entry { kind: EntryKind::Denial, units: cost, made, until, state: reading.to_words() },
                0,
            );
        }
    }

    /// Whether Redis, by admitting `cost` when it was `asked`, shows that the key was refunded or
    /// reset elsewhere: it had denied as much until well after now. Drops that denial if so.
    pub fn was_relieved(&self, id: u64, shape: &ScriptQuota, cost: u64, asked: u64) -> bool {
        let Some((entry, place)) = self.cache.find(id) else { return false };
        if entry.kind != EntryKind::Denial || cost < entry.units || asked < entry.made {
            return false;
        }
        // Counted from before that call was sent, with as much again to spare.
        let age = (self.clock.read() + 2 * DENIAL_LIFE).saturating_sub(entry.until);
        let denied = KeyState::from_words(entry.state).denied(shape, cost, entry.units, age);
        denied.retry_nanos().is_some_and(|retry| retry > 0) && self.cache.remove(place).is_some()
    }

    /// Takes on the fetching of the key's next lease. `None` if another caller is at it, in which
    /// case this one pays Redis for its own cost and waits for nobody.
    pub fn renew(self: &Arc<Self>, subject: &SharedKey<'_>, cost: u64, now: u64) -> Option<Renewal> {
        let SharedKey { id, shape, .. } = *subject;
        let renewal = |extra, leftover, mark| {
            let key = if extra > 0 { self.key_of(subject) } else { Vec::new() };
            Some(Renewal { extra, leftover, store: self.clone(), id, shape, key, cost, asked: now, mark })
        };
        let (last, place) = match self.cache.find(id) {
            Some((entry, place)) if entry.kind == EntryKind::Lease => (entry, place),
            Some((entry, _)) if entry.kind == EntryKind::Renewal && now < entry.until => return None,
            _ => return renewal(0, None, None),
        };
        if now < last.until && place.tokens() >= cost {
            return None;
        }
        let until = now + 2 * self.router.connector.deadline.as_nanos() as u64;
        let mark = Entry { kind: EntryKind::Renewal, until, ..last };
        let left = self.cache.replace(place, id, &mark)?;

        // At most double what the last lease spent: a short burst must not take a long lease.
        let spent = last.units.saturating_sub(left);
        let elapsed = now.saturating_sub(last.made).max(LEASE_AIM / 2);
        let wanted = (u128::from(spent) * u128::from(LEASE_AIM) / u128::from(elapsed)) as u64;
        renewal(
            // The cost may have to go back into the lease, so the balance needs room for both.
            wanted.min(MAX_TOKENS).saturating_sub(cost),
            (left > 0).then_some(Op::Undo { units: left, after: KeyState::from_words(last.state) }),
            Some((Entry { units: spent, ..mark }, last.until)),
        )
    }

    /// Drops the key's denial, and if `lease_too` its lease.
    pub fn forget(&self, id: u64, lease_too: bool) {
        if let Some((entry, place)) = self.cache.find(id)
            && (lease_too || entry.kind == EntryKind::Denial)
        {
            self.cache.remove(place);
        }
    }
}

impl Renewal {
    /// Whether tokens are lost if its call is abandoned.
    pub fn moves_tokens(&self) -> bool {
        self.extra > 0 || self.leftover.is_some()
    }

    /// Keeps the `units` that Redis granted in the state `before`, and sees that whatever is not
    /// spent in time goes back.
    pub fn keep(mut self, units: u64, before: KeyState) {
        let (store, shape, key) = (self.store.clone(), self.shape, std::mem::take(&mut self.key));
        let (tokens, after) = (units.saturating_sub(self.cost), before.charged(&shape, units));
        let mut life = LEASE_LIFE.as_nanos() as u64;
        if shape.kind == Kind::Fixed {
            life = life.min(after.window_left(&shape) * 1_000);
        }
        let (made, until) = (store.clock.read(), self.asked + life);
        let place = store.cache.put(
            self.id,
            &Entry { kind: EntryKind::Lease, units, made, until, state: after.to_words() },
            tokens,
        );
        self.mark = None;
        if tokens == 0 {
            return;
        }
        let outstanding = store.leases.subscribe();
        self.store.router.runtime.spawn(async move {
            let mut units = tokens;
            if let Some(place) = place {
                tokio::time::sleep(LEASE_LIFE).await;
                units = store.cache.remove(place).unwrap_or(0);
            }
            if units > 0 {
                let _ = store.router.call(wire::group([store.step(key, &shape, Op::Undo { units, after })])).await;
            }
            drop(outstanding);
        });
    }
}

/// Puts the last lease back, spent, so that the next caller asks for a batch of the same size.
impl Drop for Renewal {
    fn drop(&mut self) {
        if let Some((mark, until)) = self.mark
            && let Some((entry, place)) = self.store.cache.find(self.id)
            && (entry.kind, entry.until) == (EntryKind::Renewal, mark.until)
        {
            self.store.cache.replace(place, self.id, &Entry { kind: EntryKind::Lease, until, ..mark });
        }
    }
}
