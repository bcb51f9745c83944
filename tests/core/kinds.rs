//! Quotas given with the call, calendar months, places in flight, lockouts and settling.

use weirgate::{ErrorKind, Reason, Receipt, check_all, reserve_all};

use super::{usage::Kind, *};

const HOUR: Duration = Duration::from_secs(3_600);

fn adjustable(quota: Quota) -> (Limiter<u64>, ManualClock) {
    let (builder, clock) = on_manual_clock(quota);
    (builder.adjustable().build().unwrap(), clock)
}

fn agrees_with_the_model(kind: Kind, seeds: u64) {
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let data: Vec<u8> = (0..random.usize(20..1_000)).map(|_| random.u8(..)).collect();
        assert!(std::panic::catch_unwind(|| usage::run(kind, &data)).is_ok(), "seed {seed}");
    }
}

#[test]
fn quotas_given_with_the_call_agree_with_their_model() {
    agrees_with_the_model(Kind::Adjustable, 200);
}

#[test]
fn months_agree_with_their_model() {
    agrees_with_the_model(Kind::Month, 60);
}

#[test]
fn places_agree_with_their_model() {
    agrees_with_the_model(Kind::Concurrent, 100);
}

#[test]
fn lockouts_agree_with_their_model() {
    agrees_with_the_model(Kind::Lockout, 50);
}

#[test]
fn a_cut_of_a_bucket_keeps_the_time_owed() {
    let (limiter, clock) = adjustable(Quota::per_minute(1_000));
    limiter.check_n(&0, 1_000).unwrap();
    let cut = limiter.with_quota(Quota::per_minute(10)).unwrap();
    assert_eq!(cut.check(&0).unwrap_err().retry_after(), Some(seconds(6.0)));
    clock.set(seconds(60.0));
    assert_eq!(letters([10, 1].map(|cost| cut.check_n(&0, cost))), "AD");
}

#[test]
fn an_adjustable_bucket_is_full_after_each_period_and_holds_exactly_its_burst() {
    for count in [3, 7, 999, 7_000_003] {
        let (limiter, clock) = adjustable(Quota::per_minute(count));
        for _ in 0..100 {
            assert_eq!(letters([count - 1, 1, 1].map(|cost| limiter.check_n(&0, cost))), "AAD", "{count}");
            clock.advance(seconds(60.0));
        }
    }
}

#[test]
fn a_quota_that_does_not_suit_the_limiter_is_refused_by_kind() {
    let fault = |own: Quota, given: Quota| {
        let error = adjustable(own).0.with_quota(given).unwrap_err();
        (error.kind(), error.to_string())
    };
    let (bucket, window) = (Quota::per_second(1), |limit| quota(limit, Algorithm::FixedWindow));
    let sliding = |limit| quota(limit, Algorithm::SlidingWindow);
    let log = |limit| quota(limit, Algorithm::SlidingLog);
    for (own, given, kind, words) in [
        (bucket, window("1/s"), ErrorKind::Mismatch, "must be a token-bucket"),
        (bucket, bucket.queue(1), ErrorKind::Mismatch, "must be a token-bucket"),
        (bucket, Quota::per_month(1), ErrorKind::Mismatch, "must be a token-bucket"),
        (bucket, bucket.burst(0), ErrorKind::InvalidLimit, "at least 1"),
        (bucket, Quota::new(1, Duration::ZERO), ErrorKind::OutOfRange, "above zero"),
        (bucket, Quota::per_day(1).burst(418), ErrorKind::OutOfRange, "within 416 days"),
        (bucket, Quota::per_second(3_000_000_000), ErrorKind::OutOfRange, "up to 16000000/s"),
        (window("1/s"), window("1/min"), ErrorKind::Mismatch, "which is 1s"),
        (Quota::per_month(1), window("1/30days"), ErrorKind::Mismatch, "which is month"),
        (Quota::per_month(1), Quota::per_month(1 << 50), ErrorKind::OutOfRange, "up to 1125899906842623"),
        (sliding("1/s"), sliding("131072/s"), ErrorKind::OutOfRange, "up to 131071"),
        (window("1/s"), window("1/s").burst(1), ErrorKind::InvalidLimit, "only token-bucket"),
        (window("1/s"), Quota::per_second(1), ErrorKind::Mismatch, "must be a fixed-window"),
        (sliding("1/30days"), quota("1/month", Algorithm::SlidingWindow), ErrorKind::InvalidLimit, "calendar month"),
        (bucket.queue(1), Quota::per_second(0).queue(1), ErrorKind::InvalidLimit, "count of zero"),
        (log("1/s"), log("1/min"), ErrorKind::Mismatch, "same period"),
    ] {
        let (found, message) = fault(own, given);
        assert!(found == kind && message.contains(words), "{given:?}: {found:?}, {message}");
    }
    assert!(adjustable(bucket).0.with_quota(Quota::per_second(1_000_000_000)).is_ok());

    // A quota that was read from an adjustable limiter does not make another one adjustable.
    let plain = on_manual_clock(adjustable(bucket).0.quota()).0.build().unwrap();
    assert!(plain.with_quota(bucket).unwrap_err().to_string().contains("Builder::adjustable"));
    assert_eq!("1/fortnight".parse::<Quota>().unwrap_err().kind(), ErrorKind::InvalidLimit);
    let build = |max_keys| Limiter::<u64>::builder(bucket).max_keys(max_keys).build().unwrap_err().kind();
    assert_eq!([0, usize::MAX].map(build), [ErrorKind::InvalidSetting, ErrorKind::OutOfMemory]);
}

#[test]
fn a_reservation_under_a_given_quota_takes_the_next_window() {
    let (limiter, clock) = adjustable(quota("9/min", Algorithm::FixedWindow));
    let view = limiter.with_quota(quota("2/min", Algorithm::FixedWindow)).unwrap();
    let delays = [2, 1, 1, 1].map(|cost| reserve_all(&mut [view.claim(&0, cost)], HOUR).unwrap().delay());
    assert_eq!(delays, [0.0, 60.0, 60.0, 120.0].map(seconds));
    assert_eq!(view.charge(&0, 0).unwrap().overdrawn(), 3);
    view.charge(&0, u64::MAX).unwrap();
    clock.set(seconds(180.0));
    assert_eq!(view.peek(&0, 0).unwrap().remaining(), 2);
}

#[test]
fn a_month_turns_on_the_first_in_a_leap_year_too() {
    // 2028-02-01 and 2028-03-01, at 00:00 UTC.
    let (february, march) = (Duration::from_secs(1_832_976_000), Duration::from_secs(1_835_481_600));
    let clock = ManualClock::at(february);
    let limiter = Limiter::builder("1_000_000_000_000/month".parse().unwrap()).clock(clock.clone()).build().unwrap();
    assert_eq!(limiter.check_n(&0, 1_000_000_000_000).unwrap().reset_after(), 29 * 24 * HOUR);
    clock.set(march - Duration::from_nanos(1));
    assert_eq!(checks(&limiter, 1), "D");
    clock.set(march);
    assert_eq!(limiter.check(&0).unwrap().reset_after(), 31 * 24 * HOUR);

    assert_ne!(Quota::per_month(1), quota("1/30days", Algorithm::FixedWindow));
    limiter.set_quota(quota("5/day", Algorithm::FixedWindow)).unwrap();
    assert_eq!(limiter.check(&0).map(|it| (it.remaining(), it.reset_after())), Ok((3, 24 * HOUR)));
}

#[test]
fn an_overdraft_counts_from_a_lowered_count() {
    for scale in [1, 1_000_000_000] {
        let [(lowered, clock), (always, other)] =
            [5_000, 1_000].map(|count| limiter_of(&format!("{}/month", count * scale), Algorithm::FixedWindow));
        lowered.set_quota(Quota::per_month(1_000 * scale)).unwrap();
        let standing = |limiter: &Limiter<u64>| limiter.peek(&0, 0).map(|it| (it.overdrawn(), it.reset_after()));
        for limiter in [&lowered, &always] {
            limiter.charge(&0, 4_500 * scale).unwrap();
            limiter.refund(&0, 1_000 * scale);
            assert_eq!(limiter.check(&0).unwrap_err().retry_after(), Some((31 + 28 + 31) * 24 * HOUR));
        }
        for day in (0..140).step_by(10) {
            [&clock, &other].iter().for_each(|clock| clock.set(day * 24 * HOUR));
            assert_eq!((standing(&lowered), lowered.keys_in_debt()), (standing(&always), always.keys_in_debt()));
        }
    }
}

#[test]
fn an_idle_key_keeps_its_overdraft_through_further_changes() {
    for (count, overdrawn) in [(20, 15), (5, 30), (30, 5)] {
        let clock = ManualClock::new();
        let limiter = Limiter::builder(Quota::per_month(50)).initial_keys(1).clock(clock.clone()).build().unwrap();
        limiter.set_quota(Quota::per_month(10)).unwrap();
        // They lie in several parts of the table.
        (0..200).for_each(|key| assert_eq!(limiter.charge(&key, 45).unwrap().overdrawn(), 35));
        clock.set(40 * 24 * HOUR);
        limiter.set_quota(Quota::per_month(count)).unwrap();
        (0..200).for_each(|key| assert_eq!(limiter.peek(&key, 0).unwrap().overdrawn(), overdrawn, "under {count}"));
    }
}

#[test]
fn the_slots_of_paid_overdrafts_are_used_again() {
    let clock = ManualClock::new();
    let builder = Limiter::<u64>::builder(Quota::per_month(50)).max_keys(1).when_full(weirgate::WhenFull::Deny);
    let limiter = builder.clock(clock.clone()).build().unwrap();
    limiter.set_quota(Quota::per_month(10)).unwrap();
    let fill = |keys: std::ops::Range<u64>| keys.filter(|key| limiter.charge(key, 15).is_ok()).count();
    let slots = fill(0..500);
    clock.set(40 * 24 * HOUR);
    assert_eq!(fill(500..1_000), 0);
    clock.set(70 * 24 * HOUR);
    assert_eq!((fill(1_000..1_500), limiter.stats().evictions), (slots, 0));
}

#[test]
fn an_estimate_is_settled_up_or_down() {
    let (limiter, _) = bucket("10000/hour");
    let (_, receipt) = limiter.check_with_receipt(&0, 1_500).unwrap();
    assert_eq!(limiter.settle(&0, receipt, 50_000).unwrap().overdrawn(), 40_000);
    assert_eq!(limiter.check(&0).unwrap_err().retry_after().unwrap().as_secs(), 4 * 3_600);
    let (_, receipt) = limiter.check_with_receipt(&1, 1_500).unwrap();
    assert_eq!(limiter.settle(&1, receipt, 200).unwrap().remaining(), 9_800);
}

#[test]
fn a_refund_is_dropped_once_its_charge_no_longer_counts() {
    for quota in every_algorithm(5, seconds(1.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let limiter = builder.build().unwrap();
        let (_, receipt) = limiter.check_with_receipt(&0, 4).unwrap();
        clock.set(seconds(2.0));
        limiter.check_n(&0, 5).unwrap();
        assert_eq!(limiter.settle(&0, receipt, 0).unwrap().remaining(), 0, "{quota:?}");
        assert_eq!(limiter.settle(&0, Receipt::undated(4), 1).unwrap().remaining(), 3, "{quota:?}");
        for mark in [1, 1 << 40, u64::MAX >> 1, u64::MAX] {
            assert!(limiter.settle(&0, Receipt::from_words([u64::MAX, mark]), 0).unwrap().remaining() <= 5);
        }
    }
}

#[test]
fn racing_threads_get_exactly_the_places_and_give_them_all_back() {
    let limiter = on_manual_clock(Quota::concurrent(5, HOUR)).0.build().unwrap();
    for _ in 0..3 {
        let receipts: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..40).map(|_| scope.spawn(|| limiter.check_with_receipt(&0, 1))).collect();
            threads.into_iter().filter_map(|thread| thread.join().unwrap().ok()).collect()
        });
        assert_eq!(receipts.len(), 5);
        receipts.into_iter().for_each(|(_, receipt)| assert!(limiter.settle(&0, receipt, 0).is_ok()));
        assert_eq!(limiter.keys_in_debt(), 0);
    }
}

#[test]
fn a_place_is_taken_at_once_and_never_waited_for() {
    let places = on_manual_clock(Quota::concurrent(2, seconds(1.0))).0.build().unwrap();
    let (rate, _) = bucket("1/min");
    let both = || reserve_all(&mut [rate.claim(&0, 1), places.claim(&0, 1)], HOUR);
    assert_eq!([both(), both()].map(|turn| turn.unwrap().delay()), [0.0, 60.0].map(seconds));
    assert_eq!(both().map(drop).map_err(|it| (it.index(), it.denied().retry_after())), Err((1, Some(seconds(2.0)))));
}

#[test]
fn a_lockout_is_not_extended_or_evicted_and_one_without_room_is_counted() {
    let clock = ManualClock::new();
    let lockouts: Limiter<u64> = Limiter::lockout(HOUR).max_keys(1).clock(clock.clone()).build().unwrap();
    let (limiter, _) = bucket("5/hour");
    let guess = || check_all(&mut [limiter.claim(&0, 1), lockouts.condition(&0, 1)]).map_err(Denied::from);
    assert_eq!(letters([guess(), guess()]), "AA");
    lockouts.check(&0).unwrap();
    clock.set(HOUR / 2);
    let no_room = (1..1_000)
        .filter_map(|key| lockouts.check(&key).err())
        .inspect(|it| assert_eq!(it.reason(), Reason::TableFull));
    assert_eq!((no_room.count() as u64, 0), (lockouts.stats().table_full, lockouts.stats().evictions));
    assert!(lockouts.stats().table_full > 900 && lockouts.check(&0).is_err());
    assert_eq!((guess().unwrap_err().retry_after(), remaining(&limiter, 0)), (Some(HOUR / 2), 3));
    clock.set(HOUR);
    assert!(guess().is_ok());
}

#[test]
fn a_longer_sliding_window_keeps_the_use_of_the_short_ones_inside_it() {
    let (limiter, clock) = limiter_of("100/min", Algorithm::SlidingWindow);
    clock.set(seconds(57.5 * 60.0));
    limiter.check_n(&2, 100).unwrap();
    clock.set(seconds(58.0 * 60.0 + 59.0));
    limiter.check_n(&0, 100).unwrap();
    limiter.check_n(&1, 30).unwrap();
    clock.set(seconds(59.0 * 60.0 + 1.0));
    let (_, receipt) = limiter.check_with_receipt(&1, 20).unwrap();
    let all = || [0, 1, 2].map(|key| remaining(&limiter, key));
    limiter.set_quota(quota("100/hour", Algorithm::SlidingWindow)).unwrap();
    assert_eq!((all(), limiter.keys_in_debt()), ([0, 50, 100], 2));
    limiter.settle(&1, receipt, 0).unwrap();
    clock.set(HOUR + HOUR / 2);
    assert_eq!(all(), [50, 85, 100]);

    // A second change, and one of the count alone, before the first has run out.
    for limit in ["100/2hours", "110/2hours"] {
        limiter.set_quota(quota(limit, Algorithm::SlidingWindow)).unwrap();
    }
    assert_eq!((all(), limiter.keys_in_debt()), ([10, 80, 110], 2));
    clock.set(4 * HOUR);
    assert_eq!((all(), limiter.keys_in_debt()), ([110; 3], 0));
}

#[test]
fn a_hundred_thousand_claims_are_checked_and_their_repeats_added_up() {
    let limiter = on_manual_clock(Quota::per_hour(3)).0.max_keys(50_000).build().unwrap();
    let mut claims: Vec<_> = (0..100_000).map(|index| limiter.claim(&(index % 50_000), 1)).collect();
    assert_eq!(check_all(&mut claims).unwrap().remaining(), 1);
    assert!(check_all(&mut claims).is_err());
    assert!((0..50_000).all(|key| remaining(&limiter, key) == 1));
}
