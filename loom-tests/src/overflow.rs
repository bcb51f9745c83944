//! Keys in the overflow area. The first two keys of a table get its home line, and the next two overflow.

use crate::rig::*;

#[test]
fn first_requests_that_overflow_share_one_bucket() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend([2, 3], 1);
        assert_eq!(count(race(&rig, [|rig| rig.admits(1); 2])), 1);
        assert_eq!(rig.free_slots(), 1);
    });
}

/// The second thread frees a home slot after the first has found none.
#[test]
fn first_requests_at_home_and_in_the_overflow_area_share_one_bucket() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend([2, 3], 1);
        let at_home = |rig: &Rig| {
            rig.reset(&2);
            rig.admits(1)
        };
        assert_eq!(count(race(&rig, [|rig| rig.admits(1), at_home])), 1);
        assert_eq!(rig.free_slots(), 2);
    });
}

#[test]
fn a_refilled_key_that_comes_home_loses_no_charge() {
    model(2, || {
        let rig = Rig::new(burst(4)).spend(1..=4, 1);
        rig.set_time(10);
        race(&rig, [|rig| rig.charges(3); 2]);
        assert_eq!((rig.remaining(3), rig.keys_in_debt()), (2, 1));
    });
}

/// Key 3 has one more unit by second 10. While it is between two slots, second 0 must not count as new.
#[test]
fn an_old_time_does_not_refill_a_key_that_is_coming_home() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend(1..=2, 20).spend(3..=4, 1);
        assert_eq!(count(race(&rig, [|rig| rig.admits_at(3, 0), |rig| rig.admits_at(3, 10)])), 1);
    });
}
