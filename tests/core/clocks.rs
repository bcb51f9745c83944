//! Real clocks, and time that goes back or runs out.

use std::time::{Instant, SystemTime};

use weirgate::Clock;

use super::*;

#[test]
fn a_clock_that_jumps_back_and_forth_mints_nothing() {
    for quota in every_algorithm(3, Duration::from_secs(3)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        let admitted = (0..100).filter(|turn| {
            clock.set(seconds(if turn % 2 == 0 { 10.0 } else { 5.0 }));
            limiter.check(&0).is_ok()
        });
        assert_eq!(admitted.count(), 3, "{quota:?}");
    }
}

#[test]
fn a_key_whose_slot_was_reused_gains_nothing_when_time_goes_back() {
    for quota in every_algorithm(3, Duration::from_secs(3)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.max_keys(1).when_full(weirgate::WhenFull::Deny).build().unwrap();
        let mut admitted = 0;
        for round in 1..20 {
            clock.set(seconds(5.0));
            admitted += checks(&limiter, 5).matches('A').count();
            clock.set(seconds(10.0));
            let others = round * 100..round * 100 + 70;
            assert!(others.clone().filter(|key| limiter.check(key).is_ok()).count() > 0);
            others.for_each(|key| limiter.reset(&key));
        }
        assert!((3..=6).contains(&admitted), "{quota:?} admitted {admitted}");
    }
}

#[test]
fn a_window_never_rolls_back() {
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingWindow] {
        let (limiter, _) = limiter_of("2/min", algorithm);
        assert_eq!(letters([61.0, 61.0, 59.0, 61.0].map(|time| limiter.check_at(&0, 1, seconds(time)))), "AADD");
    }
}

#[test]
fn every_algorithm_is_exact_after_ten_years_and_fails_closed_at_the_end_of_time() {
    for quota in every_algorithm(2, Duration::from_millis(1)).chain([Quota::per_second(12_500_000_000).burst(2)]) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        for before_the_end in [1.0, 0.5, 0.0] {
            clock.set(Duration::from_secs(3_650 * 86_400) - seconds(before_the_end));
            assert_eq!(checks(&limiter, 3), "AAD", "{quota:?}");
        }
        clock.advance(Duration::MAX);
        assert_eq!(checks(&limiter, 4), "AADD", "{quota:?}");
        assert!(limiter.check_at(&0, 1, Duration::MAX).is_err());
        // There is no later time to reserve for. What matters is that this returns.
        let reserved = limiter.reserve(&0, 2, Duration::MAX);
        assert!(reserved.is_err() || reserved.is_ok_and(|turn| turn.delay() > Duration::ZERO));
    }
}

#[test]
fn a_queue_that_reaches_the_end_of_time_refuses_the_next_reservation() {
    // Ten years have 14,600 of these periods, and all of time has 427,000.
    for quota in every_algorithm(1, Duration::from_secs(6 * 3_600)) {
        for is_adjustable in [false, true] {
            let (builder, _) = on_manual_clock(quota);
            let limiter = if is_adjustable { builder.adjustable() } else { builder }.build().unwrap();
            let turns = std::iter::from_fn(|| limiter.reserve(&0, 1, Duration::MAX).ok());
            let last = turns.take(500_000).map(|turn| turn.delay()).enumerate().last().unwrap();
            assert!(last.0 < 430_000 && last.1 >= Duration::from_secs(3_650 * 86_400), "{quota:?}: {last:?}");
        }
    }
}

#[test]
fn real_clocks_keep_pace_with_the_system() {
    for clock in [Clock::default(), Clock::tsc(), Clock::monotonic()] {
        let before = Instant::now();
        let limiter = Limiter::<()>::builder(Quota::per_second(50).burst(1)).clock(clock).max_keys(1).build().unwrap();
        assert!(limiter.check(&()).is_ok());
        std::thread::sleep(seconds(0.03));
        assert!(limiter.check(&()).is_ok());
        let elapsed = limiter.elapsed();
        assert!(elapsed >= seconds(0.029) && elapsed <= before.elapsed().mul_f64(1.01), "{elapsed:?}");
    }
}

#[test]
fn a_coarse_clock_admits_each_retry_and_at_most_a_step_more_than_the_limit() {
    for quota in every_algorithm(1, Duration::from_micros(1_300)) {
        let limiter = Limiter::<u64>::builder(quota).clock(Clock::coarse()).max_keys(1).build().unwrap();
        let ways: [&dyn Fn() -> Result<Allowed, Denied>; 3] =
            [&|| limiter.check(&0), &|| Ok(weirgate::check_all(&mut [limiter.claim(&0, 1)])?), &|| {
                let mut last = None;
                limiter.check_batch([&0], |_, answer| last = Some(answer));
                last.unwrap()
            }];
        for check in ways.into_iter().cycle().take(30) {
            let Err(denied) = check() else { continue };
            let retry = Instant::now() + denied.retry_after().unwrap();
            while Instant::now() < retry {}
            assert!(check().is_ok(), "{quota:?}: {denied:?}");
        }
        // One for the capacity, one for a window's edge, and a step of 10 ms.
        assert!(30 <= 2 + (limiter.elapsed() + seconds(0.01)).as_micros() / 1_300, "{quota:?}");
    }
}

#[test]
fn windows_on_a_real_clock_end_on_unix_time() {
    let left_of_the_year =
        || 365.0 * 86_400.0 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() % (365.0 * 86_400.0);
    let before = left_of_the_year();
    let limiter = Limiter::new(quota("9/year", Algorithm::FixedWindow));
    for pause in [0.0, 1.1] {
        std::thread::sleep(seconds(pause));
        let reset = limiter.check("key").unwrap().reset_after().as_secs_f64();
        assert!(reset >= left_of_the_year() - 0.01 && reset <= before - pause + 0.5, "{reset} after {before}");
    }
}

#[test]
fn given_times_count_from_when_the_limiter_was_built() {
    let clock = ManualClock::at(seconds(50.0));
    let limiter = Limiter::builder(quota("1/min", Algorithm::FixedWindow)).clock(clock.clone()).build().unwrap();
    assert_eq!(letters([0.0, 9.0, 10.0].map(|time| limiter.check_at("key", 1, seconds(time)))), "ADA");
    clock.advance(seconds(7.0));
    assert_eq!((limiter.elapsed(), clock.now()), (seconds(7.0), seconds(57.0)));
}

#[test]
fn a_time_before_a_quota_change_mints_nothing() {
    for (before, after) in every_algorithm(2, seconds(1.0)).zip(every_algorithm(3, seconds(1.0))) {
        let (builder, clock) = on_manual_clock(before);
        let limiter = builder.build().unwrap();
        clock.set(seconds(100.0));
        limiter.set_quota(after).unwrap();
        assert_eq!((0..1_000).filter(|_| limiter.check_at(&1, 1, seconds(5.0)).is_ok()).count(), 3, "{after:?}");
    }
}

#[test]
fn a_reservation_is_made_while_the_clock_is_before_a_quota_change() {
    for (before, after) in every_algorithm(2, seconds(1.0)).zip(every_algorithm(1, seconds(1.0))) {
        let (builder, clock) = on_manual_clock(before);
        let limiter = builder.build().unwrap();
        clock.set(seconds(100.0));
        limiter.set_quota(after).unwrap();
        limiter.check(&1).unwrap();
        clock.set(seconds(50.0));
        assert!(limiter.reserve(&1, 1, seconds(1_000.0)).unwrap().delay() >= seconds(1.0), "{after:?}");
    }
}

#[test]
fn an_empty_refund_and_a_clock_that_goes_back_mint_nothing() {
    for quota in every_algorithm(100, seconds(1.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        let rounds = (0..50).filter(|_| {
            clock.set(seconds(0.0));
            let admitted = limiter.check_n(&1, 100).is_ok();
            clock.set(seconds(10.0));
            limiter.refund(&1, 0);
            admitted
        });
        assert!(rounds.count() <= 2, "{quota:?}");
    }
}
