//! Tables that grow, by themselves or when `max_keys` is raised.

use std::thread;

use weirgate::{Reason, Stats, WhenFull};

use super::*;

#[test]
fn by_default_no_customer_gets_a_second_month() {
    let limiter = Limiter::builder(Quota::per_month(5)).clock(ManualClock::new()).build().unwrap();
    assert_eq!(limiter.max_keys(), 100_000);
    assert!((0..250_000u64).all(|key| limiter.check_n(&key, 5).is_ok()));
    assert!((0..250_000).all(|key| limiter.check(&key).unwrap_err().reason() == Reason::TooFast));
    assert_eq!((limiter.max_keys(), limiter.keys_in_debt(), limiter.stats()), (800_000, 250_000, Stats::default()));
}

#[test]
fn a_drained_client_with_a_burst_of_one_outlasts_a_flood() {
    for quota in every_algorithm(1, seconds(3_600.0)) {
        let limiter = on_manual_clock(quota).0.initial_keys(10).build().unwrap();
        assert!((0..20_000).all(|key| limiter.check(&key).is_ok()));
        assert!((0..20_000).all(|key| limiter.check(&key).is_err()), "{quota}");
        assert_eq!((limiter.keys_in_debt(), limiter.stats()), (20_000, Stats::default()), "{quota}");
    }
}

#[test]
fn racing_threads_share_one_bucket_for_each_key_through_every_growth() {
    for quota in every_algorithm(2, seconds(3_600.0)) {
        let limiter = on_manual_clock(quota).0.initial_keys(1).build().unwrap();
        let admitted: usize = thread::scope(|scope| {
            let spend = || (0..10_000).filter(|key| limiter.check(key).is_ok()).count();
            [(); 4].map(|()| scope.spawn(spend)).into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!((admitted, limiter.keys_in_debt(), limiter.stats()), (20_000, 10_000, Stats::default()), "{quota}");
    }
}

#[test]
fn keys_that_refill_need_no_growth() {
    let (builder, clock) = on_manual_clock(Quota::per_second(1));
    let limiter = builder.initial_keys(1_000).build().unwrap();
    for key in 0..50_000 {
        clock.advance(seconds(0.001));
        limiter.check(&key).unwrap();
    }
    assert_eq!(limiter.max_keys(), 1_000);
}

#[test]
fn a_raised_max_keys_keeps_all_usage_and_a_lowered_one_keeps_the_size() {
    for quota in every_algorithm(9, seconds(3_600.0)) {
        let limiter = on_manual_clock(quota).0.max_keys(100).when_full(WhenFull::Deny).build().unwrap();
        assert!((0..100).all(|key| limiter.check_n(&key, key % 9 + 1).is_ok()));
        limiter.set_max_keys(2_000).unwrap();
        limiter.set_max_keys(10).unwrap();
        assert!((100..2_000).all(|key| limiter.check_n(&key, key % 9 + 1).is_ok()), "{quota}");
        assert!((0..2_000).all(|key| remaining(&limiter, key) == 8 - key % 9), "{quota}");
        assert!((2_000..20_000).any(|key| limiter.check(&key).is_err()), "{quota}");
        assert!(limiter.set_max_keys(usize::MAX).unwrap_err().to_string().contains("lower max_keys"));
        assert_eq!(limiter.max_keys(), 2_000);
    }
}

#[test]
fn a_table_grows_thirteen_times_and_then_says_so() {
    let (limiter, _) = bucket("1/h");
    for key in 1..=13 {
        limiter.check(&key).unwrap();
        limiter.set_max_keys(1_000 + key as usize).unwrap();
    }
    assert!(limiter.set_max_keys(2_000).unwrap_err().to_string().contains("can grow 13 times"));
    assert!((1..=13).all(|key| limiter.check(&key).is_err()));
}

#[test]
fn a_full_table_denies_for_a_month_and_evicts_for_the_rest_unless_told() {
    let shortages = |limiter: Limiter<u64>| {
        limiter.check_batch(&Vec::from_iter(0..100), |_, _| ());
        (limiter.stats().evictions, limiter.stats().table_full)
    };
    let tiny = |quota| on_manual_clock(quota).0.max_keys(1);
    let (month, day) = (Quota::per_month(1), quota("1/day", Algorithm::FixedWindow));
    assert_eq!(shortages(tiny(month).build().unwrap()), (0, 80));
    assert_eq!(shortages(tiny(month).when_full(WhenFull::Evict).build().unwrap()), (80, 0));
    assert_eq!(shortages(tiny(day).build().unwrap()), (80, 0));
    let changed = tiny(day).build().unwrap();
    changed.set_quota(month).unwrap();
    assert_eq!(shortages(changed), (0, 80));
}

#[test]
fn the_most_memory_counts_every_part() {
    let builder = Limiter::<u64>::builder(Quota::per_second(1));
    assert_eq!([builder.memory(), builder.most_memory()].map(|bytes| bytes.unwrap() / 100_000), [36, 2_684]);
    let builder = builder.max_keys(1_000);
    assert_eq!(builder.most_memory(), builder.memory());
}

#[cfg(feature = "tracing")]
#[test]
fn a_full_table_is_logged_once_a_minute() {
    let (log, (builder, clock)) = (tempfile::NamedTempFile::new().unwrap(), on_manual_clock(Quota::per_month(1)));
    let limiter = builder.max_keys(1).build().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, || {
        for key in 0..150 {
            clock.advance(seconds(1.0));
            let _ = limiter.check(&key);
        }
    });
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(log.matches("is full at 1 keys, and denies new keys").count(), 3, "{log}");
    assert!(log.contains("(121 so far)"), "{log}");
}
