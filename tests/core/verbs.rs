//! Refunds, debts, waiting and changes of quota.

use weirgate::Reason;

use super::*;

const FOREVER: Duration = Duration::MAX;

#[test]
fn a_late_charge_goes_into_debt_and_a_reset_clears_it() {
    let (limiter, clock) = bucket("1/s burst 5");
    assert_eq!(limiter.charge(&0, 12).unwrap().remaining(), 0);
    assert_eq!(limiter.check(&0).unwrap_err().retry_after(), Some(seconds(8.0)));
    clock.set(seconds(8.0));
    assert_eq!(checks(&limiter, 2), "AD");
    limiter.reset(&0);
    assert_eq!(remaining(&limiter, 0), 5);
}

#[test]
fn the_largest_debts_saturate_and_stay_denied() {
    for quota in every_algorithm(5, seconds(60.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        for _ in 0..3 {
            assert!(limiter.charge(&0, u64::MAX).is_ok());
            clock.advance(seconds(1.0));
        }
        assert!(limiter.check(&0).unwrap_err().retry_after() >= Some(seconds(57.0)), "{quota:?}");
        assert_eq!(remaining(&limiter, 1), 5);
        limiter.refund(&0, u64::MAX);
        assert_eq!(remaining(&limiter, 0), 5, "{quota:?}");
    }
}

#[test]
fn a_charge_given_back_in_the_next_window_adds_nothing() {
    let (limiter, clock) = limiter_of("2/10s", Algorithm::FixedWindow);
    clock.set(seconds(9.0));
    let reservation = limiter.reserve(&1, 1, Duration::ZERO).unwrap();
    assert_eq!(checks(&limiter, 1), "A");
    clock.set(seconds(11.0));
    limiter.refund(&0, 1);
    assert_eq!(checks(&limiter, 3), "AAD");
    assert!(limiter.check(&1).is_ok());
    reservation.cancel();
    assert_eq!(remaining(&limiter, 1), 1);
}

#[test]
fn a_late_cancellation_gives_back_only_what_has_not_refilled() {
    let (limiter, clock) = bucket("1/s burst 5");
    let reservation = limiter.reserve(&0, 4, Duration::ZERO).unwrap();
    clock.set(seconds(3.0));
    assert!(limiter.check_n(&0, 4).is_ok());
    reservation.cancel();
    assert_eq!(remaining(&limiter, 0), 1);
}

#[test]
fn a_sliding_window_takes_a_cancellation_out_of_the_window_that_held_it() {
    for (time, left) in [(5.0, 9), (10.0, 9), (20.0, 9)] {
        let (limiter, clock) = limiter_of("10/10s", Algorithm::SlidingWindow);
        let reservation = limiter.reserve(&0, 4, Duration::ZERO).unwrap();
        clock.set(seconds(time));
        assert_eq!(checks(&limiter, 1), "A");
        reservation.cancel();
        assert_eq!(remaining(&limiter, 0), left, "at {time}");
    }
}

#[test]
fn waiters_are_served_in_arrival_order() {
    let (limiter, _) = bucket("1/s burst 5");
    limiter.check_n(&0, 5).unwrap();
    assert_eq!([5, 1, 1].map(|cost| limiter.reserve(&0, cost, FOREVER).unwrap().delay()), [5.0, 6.0, 7.0].map(seconds));
    for quota in every_algorithm(5, seconds(5.0)) {
        let limiter = on_manual_clock(quota).0.build().unwrap();
        let delays = [3, 5, 1, 4, 1, 1].map(|cost| limiter.reserve(&0, cost, FOREVER).unwrap().delay());
        assert!(delays.is_sorted() && limiter.check(&0).is_err(), "{quota:?}: {delays:?}");
    }
}

#[test]
fn a_cancelled_waiter_gives_back_its_turn_only_if_nobody_is_behind() {
    for quota in every_algorithm(1, seconds(1.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        let turn = |key| limiter.reserve(&key, 1, FOREVER).unwrap();
        let (_, alone, _, passed, behind) = (turn(0), turn(0), turn(1), turn(1), turn(1));
        let (first_turn, last_turn) = (alone.delay(), behind.delay());
        clock.set(seconds(0.5));
        alone.cancel();
        passed.cancel();
        assert!(seconds(0.5) + turn(1).delay() >= last_turn + seconds(1.0), "{quota:?}");
        clock.set(first_turn);
        assert_eq!(checks(&limiter, 2), "AD", "{quota:?}");
    }
}

#[test]
fn a_charge_with_waiters_behind_it_is_not_given_back() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow] {
        let (limiter, _) = limiter_of("1/s", algorithm);
        let turn = || limiter.reserve(&0, 1, FOREVER).unwrap();
        let (at_once, _waiter) = (turn(), turn());
        at_once.cancel();
        assert_eq!(turn().delay(), seconds(2.0));

        let (limiter, _) = limiter_of("2/s", algorithm);
        let first = limiter.reserve(&0, 1, FOREVER).unwrap();
        assert_eq!(checks(&limiter, 1), "A");
        first.cancel();
        assert_eq!(checks(&limiter, 2), "AD");
    }
}

#[test]
fn a_place_at_the_head_of_a_queue_is_not_given_back() {
    let limiter = on_manual_clock(Quota::per_second(1).queue(5)).0.build().unwrap();
    let head = limiter.reserve(&0, 1, FOREVER).unwrap();
    assert_eq!(limiter.check(&0).unwrap().delay(), seconds(1.0));
    head.cancel();
    assert_eq!(limiter.check(&0).unwrap().delay(), seconds(2.0));
}

#[test]
fn a_deadline_that_cannot_be_met_fails_at_once_and_charges_nothing() {
    let (limiter, _) = bucket("1/s burst 1");
    limiter.check(&0).unwrap();
    assert_eq!(limiter.wait(&0, 1, seconds(0.3)).unwrap_err().retry_after(), Some(seconds(1.0)));
    assert_eq!(limiter.wait(&0, 2, FOREVER).unwrap_err().reason(), Reason::NeverFits);
    assert_eq!(limiter.reserve(&0, 1, seconds(1.0)).unwrap().delay(), seconds(1.0));

    let (leaky, _) = limiter_of("1/s queue 9", Algorithm::LeakyBucket);
    leaky.check(&0).unwrap();
    assert_eq!(leaky.wait(&0, 1, seconds(0.3)).unwrap_err().retry_after(), Some(seconds(1.0)));
}

#[test]
fn a_blocking_wait_ends_when_the_clock_reaches_its_turn() {
    let (limiter, clock) = bucket("1/hour");
    limiter.wait(&0, 1, FOREVER).unwrap();
    let reservation = limiter.reserve(&0, 1, FOREVER).unwrap();
    let waiter = std::thread::spawn(|| reservation.wait());
    clock.set(seconds(3_599.0));
    std::thread::sleep(seconds(0.05));
    assert!(!waiter.is_finished());
    clock.set(seconds(3_600.0));
    waiter.join().unwrap();

    let limiter = Limiter::new(Quota::per_second(50).burst(1));
    (0..4).for_each(|_| limiter.wait("key", 1, FOREVER).unwrap());
    assert!(limiter.elapsed() >= seconds(0.0599));
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn an_async_wait_keeps_its_charge_when_it_ends_and_gives_it_back_when_dropped() {
    let (limiter, clock) = bucket("1/s burst 1");
    limiter.wait_async(&0, 1, FOREVER).await.unwrap();
    assert!(limiter.wait_async(&0, 1, seconds(0.3)).await.is_err());
    drop(limiter.wait_async(&0, 1, FOREVER));
    assert!(tokio::time::timeout(seconds(0.02), limiter.wait_async(&0, 1, FOREVER)).await.is_err());

    let waiter = tokio::spawn(limiter.wait_async(&0, 1, seconds(1.0)));
    clock.set(seconds(1.0));
    waiter.await.unwrap().unwrap();
    assert_eq!(checks(&limiter, 1), "D");
}

#[test]
fn a_new_quota_keeps_what_each_key_has_used() {
    for (index, ten) in every_algorithm(10, seconds(60.0)).enumerate() {
        let same_but = |count| every_algorithm(count, seconds(60.0)).nth(index).unwrap();
        let limiter = on_manual_clock(ten).0.build().unwrap();
        limiter.check_n(&0, 8).unwrap();
        limiter.set_quota(same_but(5)).unwrap();
        assert_eq!((remaining(&limiter, 0), checks(&limiter, 1)), (0, "D".to_owned()), "{ten:?}");
        limiter.clone().set_quota(same_but(12)).unwrap();
        assert_eq!(checks(&limiter, 2), "AA");
        limiter.set_quota(same_but(12)).unwrap();
        assert_eq!((checks(&limiter, 3), limiter.quota()), ("AAD".to_owned(), same_but(12)), "{ten:?}");
    }
}

#[test]
fn a_new_period_keeps_the_use_until_its_own_window_ends() {
    for (algorithm, at_the_boundary) in [(Algorithm::FixedWindow, 10), (Algorithm::SlidingWindow, 2)] {
        let (limiter, clock) = limiter_of("10/min", algorithm);
        clock.set(seconds(125.0));
        limiter.check_n(&0, 8).unwrap();
        limiter.set_quota(quota("10/50s", algorithm)).unwrap();
        clock.set(seconds(149.9));
        assert_eq!(remaining(&limiter, 0), 2);
        clock.set(seconds(150.0));
        assert_eq!(remaining(&limiter, 0), at_the_boundary);
    }
}

#[test]
fn frequent_changes_neither_gain_nor_lose_part_of_a_token() {
    let (limiter, clock) = bucket("999999/s burst 100");
    limiter.check_n(&0, 100).unwrap();
    for change in 0..10_000 {
        limiter.set_quota(Quota::per_second(1 + 2 * (change % 2)).burst(100)).unwrap();
        clock.advance(seconds(0.001));
    }
    assert_eq!(remaining(&limiter, 0), 20);
}

#[test]
fn a_rate_can_rise_a_thousandfold_and_beyond_its_range_is_refused() {
    for (count, period) in [(1, 31_536_000), (1_000, 31_536_000), (1, 1), (999, 60), (999_999, 1)] {
        let (builder, clock) = on_manual_clock(Quota::new(count, Duration::from_secs(period)));
        let limiter = builder.build().unwrap();
        limiter.set_quota(Quota::new(1_000 * count, Duration::from_secs(period))).unwrap();
        clock.set(Duration::from_secs(9 * 31_536_000));
        assert_eq!(letters([1_000 * count, 1].map(|cost| limiter.check_n(&0, cost))), "AD");
        clock.advance(Duration::from_secs(period) / 2);
        assert_eq!(remaining(&limiter, 0), 500 * count);
    }
    let refusal = |limiter: &Limiter<u64>, quota| limiter.set_quota(quota).unwrap_err().to_string();
    let (limiter, _) = bucket("1/s");
    for too_much in [Quota::per_second(1_526), Quota::per_second(1).burst((1 << 35) + 1)] {
        assert!(refusal(&limiter, too_much).contains("from 0 to 1525/s and capacities up to 34359738368"));
    }
    assert!(refusal(&limiter, quota("1/s", Algorithm::FixedWindow)).contains("cannot become a fixed-window"));
    assert!(refusal(&limiter, Quota::per_second(1).burst(0)).contains("at least 1"));
    assert_eq!(checks(&limiter, 2), "AD");
    limiter.set_quota(Quota::per_second(1_525).burst(1 << 35)).unwrap();

    let (limiter, _) = limiter_of("100/min", Algorithm::SlidingWindow);
    for too_much in ["131072/min", "1/587ms"] {
        let message = refusal(&limiter, quota(too_much, Algorithm::SlidingWindow));
        assert!(message.contains("counts from 0 to 131071 and periods from 588 ms"), "{message}");
    }
    limiter.set_quota(quota("131071/588ms", Algorithm::SlidingWindow)).unwrap();
}
