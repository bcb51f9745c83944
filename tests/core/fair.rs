//! One capacity that is shared fairly. The `fair` benchmark holds the figures under steady loads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weirgate::{FairLimiter, Reason};

use super::*;

fn fair(quota: Quota) -> (FairLimiter<u64>, ManualClock) {
    let (builder, clock) = on_manual_clock(quota);
    (builder.build_fair().unwrap(), clock)
}

fn burst(limiter: &FairLimiter<u64>, key: u64) -> usize {
    (0..).take_while(|_| limiter.check(&key).is_ok()).count()
}

#[test]
fn nobody_is_cut_while_over_half_remains() {
    let (limiter, clock) = fair(Quota::per_second(1_000));
    for _ in 0..20 {
        assert!((0..500).all(|_| limiter.check(&0).is_ok()));
        clock.advance(seconds(0.5));
    }
    clock.advance(seconds(1.0));
    assert!(limiter.check_n(&0, 1_000).is_ok());
}

#[test]
fn a_client_over_its_share_charges_nothing_and_is_told_when_to_return() {
    let (limiter, clock) = fair(Quota::per_second(1_000));
    let taken = burst(&limiter, 0);
    let denied = (0..1_000).map(|_| limiter.check(&0).unwrap_err()).next_back().unwrap();
    assert_eq!((denied.reason(), denied.capacity()), (Reason::OverShare, 1_000));
    assert_eq!(limiter.check(&1).unwrap().remaining(), 999 - taken as u64);
    clock.advance(2 * denied.retry_after().unwrap());
    assert!(denied.retry_after() < Some(seconds(0.01)) && limiter.check(&0).is_ok());
}

#[test]
fn threads_never_exceed_the_quota_and_leave_room_for_a_newcomer() {
    for quota in [Quota::per_hour(5_000), Quota::concurrent(5_000, seconds(60.0))] {
        let (limiter, admitted) = (&fair(quota).0, &AtomicU64::new(0));
        std::thread::scope(|scope| {
            for key in [0, 0, 1, 1] {
                scope.spawn(move || admitted.fetch_add(burst(limiter, key) as u64, Relaxed));
            }
        });
        let left = (2..).take_while(|key| limiter.check(key).is_ok()).count() as u64;
        assert!(left > 100 && left + admitted.load(Relaxed) == 5_000, "{left} and {admitted:?}");
    }
}

#[test]
fn a_refund_counts_only_what_has_not_faded() {
    let (limiter, clock) = fair(Quota::per_second(1_000));
    let (_, receipt) = limiter.check_with_receipt(&0, 900, 1).unwrap();
    clock.advance(seconds(60.0));
    assert!(burst(&limiter, 0) > 500);
    limiter.settle(&0, receipt, 0);
    assert_eq!(burst(&limiter, 0), 0);
}

#[test]
fn even_two_places_are_shared() {
    for places in 2..12 {
        let (limiter, _) = fair(Quota::concurrent(places, seconds(60.0)));
        assert!(burst(&limiter, 0) as u64 >= places / 2 && limiter.check(&1).is_ok(), "{places}");
    }
}

#[test]
fn extreme_quotas_and_costs_get_plain_answers() {
    for limit in ["0/s", "1/s", "1/3650days", "12500000000/s", "1000/ms", "5/s burst 1", "1/s burst 1000000000"] {
        let (limiter, clock) = fair(limit.parse().unwrap());
        let (limiter, capacity) = (limiter.max_weight(u32::MAX), limit.parse::<Quota>().unwrap().capacity());
        for weight in [0, 1, u32::MAX] {
            assert!(limiter.check_weighted(&0, capacity, weight).is_ok() || weight > 0, "{limit}");
            assert!(limiter.check_weighted(&0, 0, weight).is_ok(), "{limit}");
            assert!(limiter.check_weighted(&0, 1, weight).is_err(), "{limit}");
            for cost in [capacity + 1, u64::MAX] {
                assert_eq!(limiter.check_weighted(&0, cost, weight).unwrap_err().reason(), Reason::NeverFits);
            }
        }
        clock.advance(Duration::from_secs(3_650 * 86_400));
        assert!(limiter.check_n(&0, capacity.min(1)).is_ok(), "{limit}");
    }
    let error = Limiter::<u64>::builder(Quota::per_month(5)).build_fair().unwrap_err();
    assert!(error.to_string().contains("only token-bucket and concurrent"), "{error}");
}
