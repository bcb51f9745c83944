//! Threads on a key that has no slot yet.

use crate::rig::*;

/// Key 1 has spent its only unit, from one slot, and no other slot is left set aside.
fn assert_one_bucket<const N: usize>(rig: &Rig, verdicts: [bool; N]) {
    assert_eq!(count(verdicts), 1);
    assert_eq!(rig.free_slots(), SLOTS - 1);
}

#[test]
fn two_first_requests_share_one_bucket() {
    model(3, || {
        let rig = Rig::new(burst(1));
        assert_one_bucket(&rig, race(&rig, [|rig| rig.admits(1); 2]));
    });
}

#[test]
fn three_first_requests_share_one_bucket() {
    model(1, || {
        let rig = Rig::new(burst(5)).spend([2], 1);
        // The three are alike, so letting this thread go first spares loom the mirror images.
        let others = [rig.clone(), rig.clone()].map(|rig| loom::thread::spawn(move || rig.charges(1)));
        rig.charges(1);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!((rig.remaining(1), rig.free_slots()), (2, SLOTS - 2));
    });
}

#[test]
fn first_requests_that_all_fit_are_all_charged() {
    for quota in every_algorithm(3) {
        model(2, move || {
            let rig = Rig::new(quota);
            assert_eq!(race(&rig, [|rig| rig.admits(1); 2]), [true; 2], "{quota:?}");
            assert_eq!((rig.remaining(1), rig.keys_in_debt()), (1, 1), "{quota:?}");
        });
    }
}

/// The second thread frees a slot that the first has passed over, so they choose different ones.
#[test]
fn first_requests_that_choose_different_slots_share_one_bucket() {
    for other in 2..6 {
        model(3, move || {
            let rig = (Rig::new(burst(1)).spend([other], 1), other);
            let verdicts = race(
                &rig,
                [
                    |(rig, _)| rig.admits(1),
                    |(rig, other)| {
                        rig.reset(other);
                        rig.admits(1)
                    },
                ],
            );
            assert_one_bucket(&rig.0, verdicts);
        });
    }
}

#[test]
fn two_keys_do_not_share_the_last_slot() {
    model(4, || {
        let rig = Rig::new(burst(1)).spend(3..=5, 1);
        let verdicts = race(&rig, [|rig| rig.admits(1), |rig| rig.admits(2)]);
        assert_eq!(count(verdicts), 1);
        assert_eq!([1, 2].map(|key| rig.remaining(key) == 0), verdicts);
        assert_eq!(rig.stats().table_full, 1);
    });
}

#[test]
fn first_requests_do_not_evict_each_other() {
    model(3, || {
        let rig = Rig::evicting(burst(3)).spend(2..=5, 3);
        assert_eq!(count(race(&rig, [|rig| rig.check_n(&1, 2).is_ok(); 2])), 1);
    });
}
