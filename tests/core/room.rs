//! Tables that are full, overfull or too large.

use std::hash::{BuildHasherDefault, Hasher};

use weirgate::{Reason, WhenFull};

use super::*;

#[test]
fn no_key_in_debt_is_forgotten_up_to_max_keys() {
    [1, 16, 17, 100, 1_000, 30_000].into_iter().for_each(filling::holds_all_its_keys);
}

#[test]
fn a_key_takes_less_than_37_bytes() {
    let memory = |max_keys| Limiter::<u64>::builder(Quota::per_second(1)).max_keys(max_keys).memory().unwrap();
    assert_eq!([1, 1_000, 1_000_000].map(memory), [1_024, 38_784, 36_781_952]);
}

#[test]
fn a_batch_does_not_deny_a_key_for_a_charge_in_a_later_window() {
    for quota in every_algorithm(1_000, seconds(1.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        limiter.check_batch(&[1, 2], |index, answer| {
            assert!(answer.is_ok(), "{quota:?}, key {index}");
            clock.advance(seconds(1.0));
            limiter.check(&2).unwrap();
        });
    }
}

#[test]
fn a_full_table_that_denies_forgets_nobody() {
    for quota in every_algorithm(1, seconds(3_600.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.max_keys(64).when_full(WhenFull::Deny).build().unwrap();
        assert_eq!(checks(&limiter, 1), "A");
        let denials: Vec<_> = (1..=10_000).filter_map(|key| limiter.check(&key).err()).collect();
        assert!((9_700..=10_000 - 64).contains(&denials.len()), "{quota:?}");
        assert!(denials.iter().all(|denied| denied.reason() == Reason::TableFull));
        assert_eq!((limiter.stats().table_full, limiter.stats().evictions), (denials.len() as u64, 0));
        assert_eq!(limiter.check(&0).unwrap_err().reason(), Reason::TooFast);

        clock.set(seconds(600.0));
        let denied = limiter.charge(&10_001, 1).unwrap_err();
        assert!(denied.to_string().contains("no room") && denied.capacity() == 1);
        clock.advance(denied.retry_after().unwrap() - Duration::from_nanos(1));
        assert!(limiter.check(&10_001).is_err());
        clock.advance(Duration::from_nanos(1));
        assert!(limiter.check(&10_001).is_ok());
    }
}

#[test]
fn a_flood_evicts_its_own_small_debts_and_not_an_abuser() {
    for quota in every_algorithm(10, seconds(3_600.0)) {
        let flood = if quota.algorithm() == Algorithm::TokenBucket { 1_000_000 } else { 20_000 };
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        limiter.check_n(&0, 10).unwrap();
        if quota.algorithm() == Algorithm::SlidingWindow {
            clock.set(seconds(3_600.0));
        }
        assert!((1..=flood).all(|key| limiter.check(&key).is_ok()));
        assert_eq!(checks(&limiter, 1), "D", "{quota:?}");
        assert_eq!(limiter.stats().evictions + limiter.keys_in_debt() as u64, flood + 1, "{quota:?}");
    }
}

#[test]
fn a_flood_frees_a_client_whose_burst_is_one_unless_the_table_denies_or_is_large() {
    // For ten minutes the client asks ten times a second, beside 10,000 new keys a minute.
    let admitted = |burst, max_keys, when_full| {
        let (builder, clock) = on_manual_clock(Quota::per_minute(1).burst(burst));
        let limiter = builder.max_keys(max_keys).when_full(when_full).build().unwrap();
        limiter.check_n(&0, burst).unwrap();
        let is_admitted = |key: &u64| {
            clock.advance(seconds(0.006));
            let _ = limiter.check(key);
            key.is_multiple_of(16) && limiter.check(&0).is_ok()
        };
        (1..=100_000).filter(is_admitted).count()
    };
    assert!((20..=70).contains(&admitted(1, 1_000, WhenFull::Evict)));
    for (burst, max_keys, when_full) in
        [(1, 1_000, WhenFull::Deny), (1, 11_000, WhenFull::Evict), (3, 1_000, WhenFull::Evict)]
    {
        assert!(admitted(burst, max_keys, when_full) <= 10, "{burst}, {max_keys}, {when_full:?}");
    }
}

#[test]
fn more_keys_than_the_machine_can_hold_are_refused() {
    for quota in every_algorithm(1, seconds(1.0)) {
        for max_keys in [usize::MAX / (1 << 20), usize::MAX] {
            let error = Limiter::<u64>::builder(quota).max_keys(max_keys).build().unwrap_err();
            assert!(error.to_string().contains("lower max_keys"), "{error}");
        }
    }
}

#[test]
fn a_log_past_its_budget_denies_early_and_never_admits_more() {
    let (builder, clock) = on_manual_clock(quota("16/s", Algorithm::SlidingLog));
    let limiter = builder.max_keys(32).log_budget(12 * 16).build().unwrap();
    let spend = |key| {
        let admitted = (0..20).filter(|_| {
            clock.advance(seconds(0.01));
            limiter.check(&key).is_ok()
        });
        assert_eq!(admitted.count(), 16);
        limiter.check(&key).unwrap_err().retry_after().unwrap()
    };
    assert_eq!((spend(0), limiter.stats().log_merges), (seconds(0.81), 0));
    assert_eq!((spend(1), limiter.stats().log_merges), (seconds(0.93), 12));
    // Expired keys give their room back, whichever stripe they are in.
    for key in 2..40 {
        clock.advance(seconds(1.0));
        assert_eq!((spend(key), limiter.stats().log_merges), (seconds(0.81), 12));
    }
}

#[derive(Default)]
struct Identity(u64);

impl Hasher for Identity {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = u64::from_ne_bytes(bytes.try_into().unwrap());
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[test]
fn a_hasher_that_passes_integers_through_still_spreads_them() {
    let builder = on_manual_clock(Quota::per_hour(1)).0.max_keys(20_000);
    let limiter = builder.hasher(BuildHasherDefault::<Identity>::default()).build().unwrap();
    assert!((0..20_000).all(|key| limiter.check(&key).is_ok() && limiter.check(&key).is_err()));
    assert_eq!(limiter.stats().evictions, 0);
}
