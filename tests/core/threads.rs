//! Real threads on real clocks. The loom models try every order; these try real volumes.

use std::sync::Barrier;

use weirgate::check_all;

use super::*;

/// Runs `work` on `threads` threads at once, and adds up what they return.
fn together(threads: u64, work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let (start, work) = (&Barrier::new(threads as usize), &work);
    std::thread::scope(|scope| {
        let spawn = |thread| {
            scope.spawn(move || {
                start.wait();
                work(thread)
            })
        };
        (0..threads).map(spawn).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

#[test]
fn fifty_threads_on_one_new_key_get_exactly_the_limit() {
    for quota in every_algorithm(100, seconds(86_400.0)) {
        let limiter = on_manual_clock(quota).0.build().unwrap();
        assert_eq!(together(50, |_| checks(&limiter, 20).matches('A').count() as u64), 100, "{quota:?}");
    }
}

#[test]
fn threads_racing_for_many_new_keys_get_one_bucket_each() {
    let limiter = Limiter::builder(Quota::per_day(1)).max_keys(50_000).build().unwrap();
    assert_eq!(together(4, |_| (0..50_000).filter(|key| limiter.check(key).is_ok()).count() as u64), 50_000);
}

#[test]
fn a_busy_key_gets_its_burst_and_what_it_earns() {
    let limiter = Limiter::new(Quota::per_second(100).burst(200));
    limiter.check(&0u64).unwrap();
    let earned_by = |elapsed: Duration| 200 + (elapsed.as_secs_f64() * 100.0) as u64;
    let mut admitted = 1 + together(8, |_| checks(&limiter, 200).matches('A').count() as u64);
    let drained_at = limiter.elapsed();
    admitted += together(8, |_| {
        let busy =
            std::iter::repeat_with(|| limiter.check(&0)).take_while(|_| limiter.elapsed() < drained_at + seconds(0.5));
        busy.flatten().count() as u64
    });
    admitted += checks(&limiter, 200).matches('A').count() as u64;
    assert!(admitted <= earned_by(limiter.elapsed()) + 1, "{admitted}");
    // Each thread may have been admitted once more, on the check that found its time was up.
    assert!(admitted + 8 >= earned_by(seconds(0.5)), "{admitted}");
}

#[test]
fn all_or_nothing_in_opposite_orders_leaves_both_charged_alike() {
    let (left, right) = (bucket("5000/day").0, bucket("9000/day").0);
    let admitted = together(8, |thread| {
        let pair = if thread % 2 == 0 { [&left, &right] } else { [&right, &left] };
        (0..2_000).filter(|_| check_all(&mut pair.map(|limiter| limiter.claim(&0, 1))).is_ok()).count() as u64
    });
    assert_eq!((admitted, remaining(&left, 0), remaining(&right, 0)), (5_000, 0, 4_000));
}

#[test]
fn checks_during_quota_changes_lose_no_charge() {
    let limiter = Limiter::<u64>::builder(Quota::per_day(1).burst(100_000)).build().unwrap();
    let admitted = together(4, |thread| match thread {
        0 => (0..20_000).filter(|turn| limiter.set_quota(Quota::per_day(1 + turn % 2).burst(100_000)).is_err()).count()
            as u64,
        _ => checks(&limiter, 40_000).matches('A').count() as u64,
    });
    assert_eq!(admitted, 100_000);
}
