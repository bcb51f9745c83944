//! Several limiters, all or nothing.

use weirgate::{Reason, WhenFull, check_all, reserve_all};

use super::*;

#[test]
fn a_refusal_charges_nothing_and_names_the_longest_wait() {
    for quota in every_algorithm(5, seconds(60.0)) {
        let roomy = on_manual_clock(quota).0.build().unwrap();
        let (quick, slow) = (bucket("1/s").0, bucket("1/hour").0);
        let mut claims = [roomy.claim(&0, 2), quick.claim(&0, 1), slow.claim(&0, 1), quick.claim(&1, 1)];
        assert_eq!(claims[0].answer(), None);
        assert_eq!(check_all(&mut claims).unwrap().reset_after(), seconds(1.0));
        assert_eq!(claims[0].answer().unwrap().unwrap().remaining(), 3);

        let refusal = check_all(&mut claims).unwrap_err();
        assert_eq!((refusal.index(), refusal.denied().retry_after()), (2, Some(seconds(3_600.0))));
        assert_eq!(refusal.to_string(), "claim 2: rate limit exceeded; retry after 3600s");
        assert_eq!(remaining(&roomy, 0), 3);
        assert_eq!(check_all(&mut [quick.claim(&0, 1), quick.claim(&1, 1)]).unwrap_err().index(), 0);
    }
    assert!(check_all(&mut []).is_ok_and(|allowed| allowed.remaining() == u64::MAX && allowed.capacity() == u64::MAX));
}

#[test]
fn a_full_table_undoes_the_charges_before_it() {
    let full = on_manual_clock(Quota::per_hour(1)).0.max_keys(1).when_full(WhenFull::Deny).build().unwrap();
    (1..=20).for_each(|key| assert!(full.check(&key).is_ok()));
    for quota in every_algorithm(5, seconds(60.0)) {
        let first = on_manual_clock(quota).0.build().unwrap();
        first.check(&0).unwrap();
        let refusal = check_all(&mut [first.claim(&0, 2), full.claim(&0, 1)]).unwrap_err();
        assert_eq!((refusal.index(), refusal.denied().reason()), (1, Reason::TableFull));
        assert_eq!(reserve_all(&mut [first.claim(&0, 5), full.claim(&0, 1)], Duration::MAX).unwrap_err().index(), 1);
        assert_eq!(remaining(&first, 0), 4, "{quota:?}");
    }
}

#[test]
fn one_key_claimed_twice_must_fit_both_costs() {
    let (limiter, _) = bucket("1/s burst 5");
    assert_eq!(check_all(&mut [limiter.claim(&0, 2), limiter.claim(&0, 2)]).unwrap().remaining(), 1);
    let mut twice = [limiter.claim(&0, 3), limiter.claim(&0, 3)];
    assert_eq!(reserve_all(&mut twice, Duration::MAX).unwrap_err().denied().reason(), Reason::NeverFits);
}

#[test]
fn the_answer_has_the_longest_delay() {
    let (leaky, tight) = (limiter_of("1/s queue 9", Algorithm::LeakyBucket).0, bucket("2/s").0);
    let answers = [(); 2].map(|()| check_all(&mut [leaky.claim(&0, 1), tight.claim(&0, 1)]).unwrap());
    assert_eq!(answers.map(|it| (it.remaining(), it.delay())), [(1, seconds(0.0)), (0, seconds(1.0))]);
}

#[test]
fn each_limiter_is_decided_on_its_own_clock() {
    let ((still, _), (moving, clock)) = (bucket("1/s burst 9"), bucket("1/s"));
    let real = Limiter::new(Quota::per_day(9));
    for _ in 0..3 {
        assert!(check_all(&mut [still.claim(&0, 1), moving.claim(&0, 1), real.claim(&0, 1)]).is_ok());
        clock.advance(seconds(1.0));
    }
    assert_eq!([remaining(&still, 0), remaining(&moving, 0), remaining(&real, 0)], [6, 1, 6]);
    assert!(check_all(&mut [real.claim(&1, 1), moving.claim(&0, 1)]).is_ok());
    assert_eq!(moving.peek(&0, 0).unwrap().reset_after(), seconds(1.0));
}

#[test]
fn joint_waiters_keep_to_every_limit_at_the_times_they_are_granted() {
    for quota in every_algorithm(2, seconds(2.0)) {
        let (builder, clock) = on_manual_clock(quota);
        let calls = builder.build().unwrap();
        let tokens = Limiter::builder(Quota::per_second(100)).clock(clock).build().unwrap();
        tokens.charge(&0, 1_100).unwrap();
        let reserve = |max_wait| reserve_all(&mut [calls.claim(&0, 1), tokens.claim(&0, 1)], max_wait);
        assert_eq!(reserve(seconds(10.0)).unwrap_err().index(), 1);
        reserve(Duration::MAX).unwrap().cancel();
        assert_eq!(remaining(&calls, 0), 2);

        // Had the calls been charged on arrival, all would go within a tenth of a second.
        let turns = [(); 7].map(|()| reserve(Duration::MAX).unwrap().delay());
        assert!(turns[0].abs_diff(seconds(10.01)) < seconds(0.001) && turns.is_sorted());
        assert!(turns[6] >= seconds(15.0), "{quota:?}: {turns:?}");
    }
}

#[test]
fn a_claim_that_was_merged_into_another_keeps_its_own_cost() {
    let (limiter, _) = bucket("1/s burst 100");
    let mut claims = [limiter.claim(&1, 10), limiter.claim(&1, 20)];
    check_all(&mut claims).unwrap();
    check_all(&mut claims[1..]).unwrap();
    assert_eq!(remaining(&limiter, 1), 50);
}

/// Had the second come back whole, 102 units could be spent at one moment.
#[test]
fn cancellations_that_overlap_never_leave_more_than_the_burst() {
    let (limiter, clock) = bucket("1/s burst 100");
    let [first, second] = [50, 3].map(|cost| limiter.reserve(&1, cost, Duration::ZERO).unwrap());
    first.cancel();
    clock.set(seconds(2.0));
    limiter.check_n(&1, 99).unwrap();
    second.cancel();
    assert_eq!(remaining(&limiter, 1), 1);
}
