//! Threads on a table that gains a part.

use crate::rig::*;

/// The second thread closes the part in which the first is inserting, and brings the same key.
#[test]
fn first_requests_on_both_sides_of_a_growth_share_one_bucket() {
    model(2, || {
        let rig = Rig::new(burst(1));
        let after_growth = |rig: &Rig| {
            rig.set_max_keys(2).unwrap();
            rig.admits(1)
        };
        assert_eq!((count(race(&rig, [|rig| rig.admits(1), after_growth])), rig.keys_in_debt()), (1, 1));
    });
}

#[test]
fn threads_that_race_to_grow_add_one_part_and_share_one_bucket() {
    model(2, || {
        let rig = Rig::growing(burst(3)).spend(2..=5, 1);
        race(&rig, [|rig| rig.charges(1); 2]);
        assert_eq!((rig.remaining(1), rig.keys_in_debt(), rig.max_keys()), (1, 5, 8));
        assert_eq!(rig.stats(), Default::default());
    });
}

#[test]
fn racing_raises_reach_the_larger_size_and_keep_each_key() {
    model(2, || {
        let rig = Rig::new(burst(1));
        fn raise(rig: &Rig, max_keys: u64) {
            rig.set_max_keys(max_keys as usize).unwrap();
            rig.charges(max_keys);
        }
        race(&rig, [|rig| raise(rig, 2), |rig| raise(rig, 3)]);
        assert_eq!((rig.remaining(2), rig.remaining(3), rig.max_keys()), (0, 0, 3));
    });
}

#[test]
fn a_key_in_an_older_part_loses_no_charge() {
    model(3, || {
        let rig = Rig::new(burst(3)).spend([1], 1);
        let after_growth = |rig: &Rig| {
            rig.set_max_keys(2).unwrap();
            rig.charges(1);
        };
        race(&rig, [|rig| assert!(rig.admits(1)), after_growth]);
        assert_eq!((rig.remaining(1), rig.keys_in_debt()), (0, 1));
    });
}

/// Key 1 has one more unit by second 10. While it is between two parts, second 0 must not count as new.
#[test]
fn an_old_time_does_not_refill_a_key_that_moves_to_the_newest_part() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend([1], 1);
        rig.set_max_keys(2).unwrap();
        assert_eq!(count(race(&rig, [|rig| rig.admits_at(1, 0), |rig| rig.admits_at(1, 10)])), 1);
    });
}
