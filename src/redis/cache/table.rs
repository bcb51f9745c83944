//! What this server knows about busy keys: recent denials, and leased tokens.
//!
//! It is a cache of fixed size in which nobody waits. Each slot is a sequence lock whose version
//! shares a word with the lease's balance, so one CAS both validates what was read and spends from it.
//! Whoever meets a slot that is being written does without it and asks Redis.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, fence};

/// The size of a key's state and its limit's digest, which this table copies and does not read.
/// loom tries every mix of old and new words, so it gets only one.
pub const STATE_WORDS: usize = if cfg!(weirgate_loom) { 1 } else { 7 };
/// The slots in which one key's entry can be.
const WAYS: usize = 4;
/// One step of the version, which is the upper half of `Slot::head` and odd during a write.
const WRITING: u64 = 1 << 32;
pub const MAX_TOKENS: u64 = WRITING - 1;
/// Nanoseconds after its end at which a lease that nobody has returned counts as abandoned.
const ABANDONED: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// Redis refused `Entry::units`.
    Denial,
    /// Redis granted `Entry::units`, of which the slot's tokens are left.
    Lease,
    /// Some caller is fetching the next lease.
    Renewal,
    /// This server has refunded or reset the key, so a denial that was asked for earlier is stale.
    Cleared,
}

/// Times are nanoseconds of the store's clock.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub kind: EntryKind,
    pub units: u64,
    pub made: u64,
    pub until: u64,
    pub state: [u64; STATE_WORDS],
}

/// One version of one slot.
#[derive(Clone, Copy, Debug)]
pub struct EntryRef {
    index: usize,
    head: u64,
}

impl EntryRef {
    /// The balance when the slot was read.
    pub fn tokens(self) -> u64 {
        self.head & MAX_TOKENS
    }
}

#[derive(Debug, Default)]
struct Slot {
    /// The version in the upper half, and the unspent tokens in the lower.
    head: AtomicU64,
    id: AtomicU64,
    kind: AtomicU64,
    units: AtomicU64,
    made: AtomicU64,
    until: AtomicU64,
    state: [AtomicU64; STATE_WORDS],
}

#[derive(Debug)]
pub struct LocalCache {
    slots: Box<[CachePadded<Slot>]>,
}

impl LocalCache {
    pub fn new(keys: usize) -> Self {
        Self { slots: (0..keys.max(WAYS).next_power_of_two()).map(|_| CachePadded::default()).collect() }
    }

    #[inline]
    fn ways(&self, id: u64) -> impl Iterator<Item = (usize, &Slot)> {
        (0..WAYS).map(move |way| {
            let index = (id as usize ^ way) & (self.slots.len() - 1);
            (index, &*self.slots[index])
        })
    }

    /// The entry for `id`, however old.
    #[inline]
    pub fn find(&self, id: u64) -> Option<(Entry, EntryRef)> {
        let (index, slot) = self.ways(id).find(|(_, slot)| slot.id.load(Relaxed) == id)?;
        // Pairs with the Release store that ends `write`.
        let head = slot.head.load(Acquire);
        let owner = slot.id.load(Relaxed);
        let entry = Entry {
            kind: match slot.kind.load(Relaxed) {
                0 => EntryKind::Denial,
                1 => EntryKind::Lease,
                2 => EntryKind::Renewal,
                _ => EntryKind::Cleared,
            },
            units: slot.units.load(Relaxed),
            made: slot.made.load(Relaxed),
            until: slot.until.load(Relaxed),
            state: std::array::from_fn(|word| slot.state[word].load(Relaxed)),
        };
        // Pairs with the fence in `write`: if a field above is a later writer's, so is the version below.
        fence(Acquire);
        let again = slot.head.load(Relaxed);
        let whole = head & WRITING == 0 && again >> 32 == head >> 32;
        (whole && owner == id).then_some((entry, EntryRef { index, head: again }))
    }

    /// Changes the balance of the entry at `found`, if it is still there. Returns the old balance.
    #[inline]
    fn adjust(&self, found: EntryRef, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let version = found.head & !MAX_TOKENS;
        let update = |head: u64| match head & !MAX_TOKENS == version {
            true => Some(version | change(head & MAX_TOKENS)?),
            false => None,
        };
        // The balance publishes nothing, and a CAS continues the release sequence of `write`.
        Some(self.slots[found.index].head.fetch_update(Relaxed, Relaxed, update).ok()? & MAX_TOKENS)
    }

    /// Takes `cost` from a lease, and returns what is left.
    #[inline]
    pub fn spend(&self, found: EntryRef, cost: u64) -> Option<u64> {
        Some(self.adjust(found, |tokens| tokens.checked_sub(cost))? - cost)
    }

    /// Puts back what `spend` took. Returns whether the lease was still there, and had room.
    pub fn unspend(&self, found: EntryRef, cost: u64) -> bool {
        self.adjust(found, |tokens| tokens.checked_add(cost).filter(|&sum| sum <= MAX_TOKENS)).is_some()
    }

    /// Puts `entry` in the place of the one read at `found`, if that is still there. Returns the
    /// tokens that it had left, which are now the caller's.
    pub fn replace(&self, found: EntryRef, id: u64, entry: &Entry) -> Option<u64> {
        let slot = &self.slots[found.index];
        let lock = |head: u64| (head >> 32 == found.head >> 32).then_some(head.wrapping_add(WRITING));
        // Acquire pairs with the Release store that ended the last `write`.
        let head = slot.head.fetch_update(Acquire, Relaxed, lock).ok()?;
        slot.write(head, id, entry, 0);
        Some(head & MAX_TOKENS)
    }

    /// As `replace`, leaving no entry.
    pub fn remove(&self, found: EntryRef) -> Option<u64> {
        let blank = Entry { kind: EntryKind::Cleared, units: 0, made: 0, until: 0, state: [0; STATE_WORDS] };
        self.replace(found, 0, &blank)
    }

    /// Keeps an entry, in place of the key's own or the one that ends first. It never overwrites
    /// tokens that are yet to be returned.
    pub fn put(&self, id: u64, entry: &Entry, tokens: u64) -> Option<EntryRef> {
        let free = |slot: &Slot| {
            let head = slot.head.load(Relaxed);
            let abandoned = slot.until.load(Relaxed).saturating_add(ABANDONED) < entry.made;
            let in_use = head & WRITING != 0 || (head & MAX_TOKENS != 0 && !abandoned);
            (!in_use).then_some(head)
        };
        let (index, slot) = self.ways(id).find(|(_, slot)| slot.id.load(Relaxed) == id).or_else(|| {
            self.ways(id).filter(|(_, slot)| free(slot).is_some()).min_by_key(|(_, slot)| slot.until.load(Relaxed))
        })?;
        let head = free(slot)?;
        // Acquire pairs with the Release store that ended the last `write`.
        slot.head.compare_exchange(head, head.wrapping_add(WRITING), Acquire, Relaxed).ok()?;
        Some(EntryRef { index, head: slot.write(head, id, entry, tokens) })
    }
}

impl Slot {
    /// Fills a slot that the caller has locked when it showed `head`, and returns the new head.
    fn write(&self, head: u64, id: u64, entry: &Entry, tokens: u64) -> u64 {
        // Pairs with the fence in `find`.
        fence(Release);
        self.id.store(id, Relaxed);
        self.kind.store(entry.kind as u64, Relaxed);
        self.units.store(entry.units, Relaxed);
        self.made.store(entry.made, Relaxed);
        self.until.store(entry.until, Relaxed);
        for (word, value) in self.state.iter().zip(entry.state) {
            word.store(value, Relaxed);
        }
        let head = (head & !MAX_TOKENS).wrapping_add(2 * WRITING) | tokens;
        self.head.store(head, Release);
        head
    }
}

#[cfg(all(test, not(weirgate_loom)))]
mod tests {
    use super::*;

    fn lease(units: u64, until: u64) -> Entry {
        Entry { kind: EntryKind::Lease, units, made: 0, until, state: [units; STATE_WORDS] }
    }

    #[test]
    fn a_full_set_drops_the_entry_that_ends_first_but_never_tokens() {
        let cache = LocalCache::new(WAYS);
        for (id, tokens) in [(1, 5), (2, 0), (3, 0), (4, 0)] {
            cache.put(id, &lease(9, id), tokens).unwrap();
        }
        cache.put(5, &lease(9, 5), 0).unwrap();
        assert_eq!([1, 2, 3, 4, 5].map(|id| cache.find(id).is_some()), [true, false, true, true, true]);
        assert!(cache.put(1, &lease(9, 6), 0).is_none());
    }

    #[test]
    fn tokens_that_do_not_fit_the_balance_are_refused_and_leave_the_slot_usable() {
        let cache = LocalCache::new(WAYS);
        let found = cache.put(1, &lease(6_000_000_000, 1), 3_000_000_000).unwrap();
        assert!(!cache.unspend(found, 3_000_000_000));
        assert_eq!(cache.remove(cache.find(1).unwrap().1), Some(3_000_000_000));
    }

    #[test]
    fn racing_threads_neither_lose_nor_invent_tokens_nor_see_half_an_entry() {
        let cache = LocalCache::new(WAYS);
        let work = |seed| {
            let (mut rng, mut balance) = (fastrand::Rng::with_seed(seed), 0i64);
            for _ in 0..100_000 {
                let id = rng.u64(1..=6);
                let Some((entry, found)) = cache.find(id) else {
                    let units = 100 * id + rng.u64(..100);
                    balance += cache.put(id, &lease(units, 1), 20).map_or(0, |_| 20);
                    continue;
                };
                assert_eq!((entry.units / 100, entry.state), (id, [entry.units; STATE_WORDS]));
                if rng.u8(..20) == 0 {
                    balance -= cache.remove(found).unwrap_or(0) as i64;
                } else if cache.spend(found, 3).is_some() && !(rng.bool() && cache.unspend(found, 3)) {
                    balance -= 3;
                }
            }
            balance
        };
        let balance: i64 = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..4).map(|seed| scope.spawn(move || work(seed))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        let left: u64 = cache.slots.iter().map(|slot| slot.head.load(Relaxed) & MAX_TOKENS).sum();
        assert_eq!(balance, left as i64);
    }
}
