//! The table in which a Redis store keeps denials and leased tokens.

use std::sync::Arc;

use weirgate::redis_cache::{Entry, EntryKind, EntryRef, LocalCache, MAX_TOKENS, STATE_WORDS};

use crate::rig::{model, race};

type Shared = (Arc<LocalCache>, EntryRef);

/// An entry whose every field shows `mark`.
fn entry(mark: u64) -> Entry {
    Entry { kind: EntryKind::Lease, units: mark, made: mark, until: mark, state: [mark; STATE_WORDS] }
}

/// A cache in which key 1 has a lease of `tokens`.
fn leased(tokens: u64) -> Shared {
    let cache = LocalCache::new(1);
    let found = cache.put(1, &entry(1), tokens).unwrap();
    (Arc::new(cache), found)
}

/// The mark of the key's entry, or 0 if it has none.
fn read(cache: &LocalCache, id: u64) -> u64 {
    let Some((found, _)) = cache.find(id) else { return 0 };
    let mark = found.units;
    assert_eq!((found.made, found.until, found.state), (mark, mark, [mark; STATE_WORDS]), "half an entry");
    mark
}

fn balance(cache: &LocalCache) -> u64 {
    cache.find(1).map_or(0, |(_, found)| found.tokens())
}

#[test]
fn a_reader_sees_a_whole_entry_or_none() {
    model(2, || {
        let [_, seen] =
            race(&leased(0), [|(cache, _)| cache.put(1, &entry(2), 0).map_or(0, |_| 2), |(cache, _)| read(cache, 1)]);
        assert!(seen <= 2);
    });
}

#[test]
fn a_reader_never_gets_the_entry_of_the_key_that_took_its_slot() {
    model(2, || {
        let [_, seen] = race(
            &leased(0),
            [|(cache, found)| cache.replace(*found, 5, &entry(5)).unwrap(), |(cache, _)| read(cache, 1)],
        );
        assert!(seen <= 1);
    });
}

#[test]
fn racing_writers_leave_one_whole_entry() {
    model(2, || {
        let shared = leased(0);
        let stored = race(
            &shared,
            [
                |(cache, _)| cache.put(1, &entry(2), 7).map_or(0, |_| 7),
                |(cache, _)| cache.put(1, &entry(3), 9).map_or(0, |_| 9),
            ],
        );
        assert!(read(&shared.0, 1) > 1);
        assert_eq!(balance(&shared.0), stored.iter().sum());
    });
}

#[test]
fn a_token_is_spent_or_returned_but_not_both() {
    model(3, || {
        let spend: fn(&Shared) -> u64 = |(cache, found)| cache.spend(*found, 2).map_or(0, |_| 2);
        let taken = race(&leased(3), [spend, spend, |(cache, found)| cache.remove(*found).unwrap()]);
        assert_eq!(taken.iter().sum::<u64>(), 3);
    });
}

#[test]
fn a_lease_is_returned_once() {
    model(3, || {
        let remove: fn(&Shared) -> Option<u64> = |(cache, found)| cache.remove(*found);
        let mut returned = race(&leased(3), [remove, remove]);
        returned.sort();
        assert_eq!(returned, [None, Some(3)]);
    });
}

#[test]
fn tokens_that_are_put_back_are_kept_or_refused() {
    model(3, || {
        let shared = leased(0);
        let [back, _] = race(
            &shared,
            [|(cache, found)| cache.unspend(*found, 4), |(cache, _)| cache.put(1, &entry(2), 0).is_some()],
        );
        assert_eq!(balance(&shared.0), if back { 4 } else { 0 });
    });
}

#[test]
fn a_balance_never_runs_over_into_the_version() {
    model(3, || {
        let shared = leased(MAX_TOKENS - 3);
        let unspend: fn(&Shared) -> bool = |(cache, found)| cache.unspend(*found, 2);
        assert_eq!(crate::rig::count(race(&shared, [unspend, unspend])), 1);
        assert_eq!(balance(&shared.0), MAX_TOKENS - 1);
    });
}
