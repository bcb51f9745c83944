//! Quotas given with the call, months, places in flight, lockouts and settling.

use weirgate::{Algorithm, Quota, check_all};

use crate::rig::*;

/// The first second of February 1970.
const FEBRUARY: u64 = 31 * 86_400;

#[test]
fn checks_under_two_quotas_share_one_count() {
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingWindow] {
        model(3, move || {
            let rig = Rig::adjustable(Quota::per_second(9).with_algorithm(algorithm)).spend([1], 1);
            let under = |rig: &Rig, count| {
                let quota = Quota::per_second(count).with_algorithm(rig.quota().algorithm());
                rig.with_quota(quota).unwrap().check(&1).is_ok()
            };
            let [low, high] = race(&(rig.clone(), under), [|(rig, under)| under(rig, 2), |(rig, under)| under(rig, 3)]);
            assert!(high);
            assert_eq!(rig.remaining(1), 7 - u64::from(low));
        });
    }
}

#[test]
fn checks_under_two_rates_both_add_their_time() {
    model(3, || {
        let rig = Rig::adjustable(burst(9)).spend([1], 1);
        let slow = |rig: &Rig| rig.with_quota(Quota::new(1, seconds(3)).burst(2)).unwrap().check(&1).is_ok();
        assert_eq!(race(&rig, [slow, |rig| rig.admits(1)]), [true; 2]);
        assert_eq!(rig.remaining(1), 4);
    });
}

#[test]
fn a_refund_that_races_the_end_of_its_month_takes_nothing_from_the_next() {
    for build in [Rig::new, Rig::adjustable] {
        model(3, move || {
            let rig = build(Quota::per_month(2));
            let (_, receipt) = rig.check_with_receipt(&1, 2).unwrap();
            let turn = |(rig, _): &(Rig, _)| {
                rig.set_time(FEBRUARY);
                assert!(rig.admits(1));
            };
            race(&(rig.clone(), receipt), [turn, |(rig, receipt)| assert!(rig.settle(&1, *receipt, 0).is_ok())]);
            assert_eq!(rig.remaining(1), 1);
        });
    }
}

#[test]
fn a_place_that_is_given_back_late_frees_no_other() {
    model(3, || {
        let rig = Rig::new(Quota::concurrent(1, seconds(1)));
        let (_, receipt) = rig.check_with_receipt(&1, 1).unwrap();
        let take_later = |(rig, _): &(Rig, _)| {
            rig.set_time(2);
            assert!(rig.admits(1));
        };
        race(&(rig.clone(), receipt), [take_later, |(rig, receipt)| assert!(rig.settle(&1, *receipt, 0).is_ok())]);
        assert_eq!(rig.remaining(1), 0);
    });
}

#[test]
fn a_place_counts_whole_in_the_next_period() {
    model(3, || {
        let rig = Rig::new(Quota::concurrent(3, seconds(2))).spend([1], 2);
        rig.set_time(3);
        assert_eq!(count(race(&rig, [|rig| rig.admits(1); 2])), 1);
    });
}

#[test]
fn a_lockout_in_force_outlasts_a_race_for_the_last_slot() {
    model(2, || {
        let rig = Rig::lockouts(seconds(60)).spend(1..SLOTS, 1);
        assert_eq!(count(race(&rig, [|rig| rig.admits(10), |rig| rig.admits(11)])), 1);
        assert!((1..SLOTS).all(|key| rig.peek(&key, 1).is_err()));
    });
}

#[test]
fn a_request_that_races_its_lockout_does_not_start_it() {
    model(2, || {
        let rigs = [Rig::new(burst(3)).spend([1], 1), Rig::lockouts(seconds(60))];
        let guess = |[limit, lock]: &[Rig; 2]| check_all(&mut [limit.claim(&1, 1), lock.condition(&1, 1)]).is_ok();
        let [guessed, locked] = race(&rigs, [guess, |[_, lock]| lock.admits(1)]);
        assert!(locked && !guess(&rigs));
        assert_eq!(rigs[0].remaining(1), 2 - u64::from(guessed));
    });
}
