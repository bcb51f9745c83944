//! What the core allocates, under a counting allocator.

#[path = "support/counting.rs"]
mod counting;

use std::time::Duration;

use counting::measure;
use weirgate::{Algorithm, Limiter, ManualClock, Quota, WhenFull, check_all};

#[test]
fn nothing_is_allocated_after_construction() {
    for &algorithm in Algorithm::ALL.iter().filter(|algorithm| **algorithm != Algorithm::SlidingLog) {
        for when_full in [WhenFull::Evict, WhenFull::Deny] {
            let quota = Quota::per_hour(2).with_algorithm(algorithm);
            let limiter = Limiter::builder(quota).max_keys(100).when_full(when_full).build().unwrap();
            let (_, used) = measure(|| {
                for key in 0..2_000u64 {
                    let _ = [limiter.check(&key), limiter.check_n(&key, 2), limiter.peek(&key, 1)];
                    let _ = check_all(&mut [limiter.claim(&key, 1), limiter.claim(&0, 1)]);
                    limiter.check_batch(&[key, key / 2], |_, _| {});
                    limiter.refund(&(key / 3), 1);
                }
                limiter.set_quota(Quota::per_hour(3).with_algorithm(algorithm)).unwrap();
            });
            assert_eq!(used.allocations, 0);
            assert!(limiter.stats().evictions + limiter.stats().table_full > 0);
        }
    }
}

#[test]
fn fair_sharing_allocates_nothing() {
    for quota in [Quota::per_hour(500), Quota::concurrent(500, Duration::from_secs(60))] {
        let limiter = Limiter::builder(quota).max_keys(100).build_fair().unwrap();
        let (denied, used) = measure(|| (0..1_000u64).filter(|key| limiter.check(&(key % 2 * key)).is_err()).count());
        assert!(used.allocations == 0 && denied > 0);
    }
}

#[test]
fn a_quota_given_with_the_call_and_settling_allocate_nothing() {
    let hour = Duration::from_secs(3_600);
    let kinds: [&dyn Fn(u64) -> Quota; 4] = [
        &Quota::per_hour,
        &Quota::per_month,
        &|count| Quota::per_hour(count).with_algorithm(Algorithm::SlidingWindow),
        &|count| Quota::concurrent(count, hour),
    ];
    for quota in kinds {
        let limiter = Limiter::builder(quota(1)).adjustable().max_keys(100).when_full(WhenFull::Evict).build().unwrap();
        let lockouts = Limiter::lockout(hour).max_keys(10).build().unwrap();
        let (_, used) = measure(|| {
            for key in 0..500u64 {
                let view = limiter.with_quota(quota(2 + key)).unwrap();
                let (_, receipt) = view.check_with_receipt(&key, 1).unwrap();
                assert!(check_all(&mut [view.claim(&key, 1), lockouts.condition(&key, 1)]).is_ok());
                let _ = [view.settle(&key, receipt, key % 3), view.check(&key), lockouts.check(&key)];
            }
        });
        assert_eq!(used.allocations, 0);
    }
}

#[test]
fn a_pacer_takes_under_two_kilobytes() {
    let build = || weirgate::Pacer::new(Quota::per_second(1)).unwrap();
    drop(build());
    let (_pacer, used) = measure(build);
    assert!(used.held < 2_048, "{used:?}");
}

#[test]
fn a_key_takes_at_most_40_bytes_whatever_its_length() {
    drop(Limiter::<str>::new(Quota::per_hour(1)));
    for max_keys in [1_000, 1_023, 4_096, 100_000, 1_000_000] {
        let builder = Limiter::<str>::builder(Quota::per_hour(1)).max_keys(max_keys);
        let stated = builder.memory().unwrap();
        let (limiter, used) = measure(|| builder.build().unwrap());
        assert!(stated <= used.held && used.held <= 40 * max_keys, "{used:?} for {max_keys}");
        assert!(stated + 2 * max_keys >= used.held);
        let key = "k".repeat(100_000);
        assert_eq!(measure(|| limiter.check(&key).unwrap()).1.allocations, 0);
    }
}

#[test]
fn a_sliding_log_grows_with_use_up_to_its_stated_memory() {
    for (count, budget) in [(50, 10_000), (8, usize::MAX)] {
        let clock = ManualClock::new();
        let quota = Quota::per_hour(count).with_algorithm(Algorithm::SlidingLog);
        let builder = Limiter::builder(quota).max_keys(320).log_budget(budget).clock(clock.clone());
        let stated = builder.memory().unwrap();
        let (limiter, fresh) = measure(|| builder.build().unwrap());
        let flood = || {
            for key in (0..3_000u64).flat_map(|key| [key; 9]) {
                clock.advance(Duration::from_millis(1));
                let _ = limiter.check(&(key / 2));
            }
        };
        let grown = measure(flood).1.held;
        assert!(fresh.held < stated / 20 && stated * 3 / 4 < grown && grown <= stated, "{fresh:?} {grown} {stated}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn checks_meet_no_page_fault() {
    let minor_faults = || {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        stat.rsplit(')').next().unwrap().split_whitespace().nth(7).unwrap().parse::<u64>().unwrap()
    };
    let faults_in_filling = |max_keys| {
        let limiter = Limiter::builder(Quota::per_hour(1)).max_keys(max_keys).build().unwrap();
        let before = minor_faults();
        assert!((0..max_keys.min(50_000)).all(|key| limiter.check(&key).is_ok()));
        minor_faults() - before
    };
    // The first run brings in the code and the stack.
    faults_in_filling(1_000);
    assert_eq!(faults_in_filling(2_000_000), 0);
}
