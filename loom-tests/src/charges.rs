//! Threads on a key that has its slot.

use weirgate::Quota;

use crate::rig::*;

#[test]
fn racing_charges_get_exactly_what_remains() {
    for quota in every_algorithm(3) {
        model(3, move || {
            let rig = Rig::new(quota).spend([1], 1);
            assert_eq!(count(race(&rig, [|rig| rig.admits(1); 3])), 2, "{quota:?}");
            assert_eq!(rig.remaining(1), 0);
        });
    }
}

#[test]
fn a_batch_and_a_check_lose_no_charge() {
    model(4, || {
        let rig = Rig::new(burst(5)).spend([1], 1);
        race(&rig, [|rig| rig.check_batch(&[1, 1], |_, answer| assert!(answer.is_ok())), |rig| assert!(rig.admits(1))]);
        assert_eq!(rig.remaining(1), 1);
    });
}

#[test]
fn a_refund_and_a_charge_both_count() {
    for quota in every_algorithm(5) {
        // A refund of all that was spent vacates the slot under the charge.
        for spent in [2, 3] {
            model(4, move || {
                let rig = Rig::new(quota).spend([1], spent);
                race(&rig, [|rig| rig.refund(&1, 2), |rig| assert!(rig.admits(1))]);
                assert_eq!(rig.remaining(1), 6 - spent, "{quota:?}");
            });
        }
    }
}

/// Key 1 has room at every moment, but not if its later state is judged at the earlier time.
pub fn outlast_a_pause(quota: Quota, spent: u64, request: fn(&Rig)) {
    model(2, move || {
        let rig = Rig::new(quota).spend([1], spent);
        let later = |rig: &Rig| {
            rig.set_time(10);
            assert!(rig.admits(1));
        };
        race(&rig, [request, later]);
    });
}

#[test]
fn a_paused_check_is_not_wrongly_denied() {
    for quota in every_algorithm(3) {
        outlast_a_pause(quota, 0, |rig| assert!(rig.admits(1)));
        outlast_a_pause(quota, 1, |rig| assert!(rig.admits(1)));
        outlast_a_pause(quota, 1, |rig| assert!(rig.peek(&1, 1).is_ok()));
    }
}
