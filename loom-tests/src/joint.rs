//! Several limiters charged all or nothing.

use weirgate::{Algorithm, check_all};

use crate::{charges::outlast_a_pause, rig::*};

fn both(first: &Rig, second: &Rig) -> bool {
    check_all(&mut [first.claim(&1, 1), second.claim(&1, 1)]).is_ok()
}

#[test]
fn a_request_that_loses_the_last_unit_has_cost_nothing() {
    for quota in every_algorithm(3) {
        // A new key is charged first, wherever it stands among the claims.
        for (spent, request) in [(0, both as fn(&Rig, &Rig) -> bool), (0, |wide, narrow| both(narrow, wide)), (1, both)]
        {
            model(3, move || {
                let [wide, narrow] = Rig::pair([quota, burst(2)]);
                let rigs = [wide.spend([1], spent), narrow.spend([1], 1)];
                let [joint, single] = race(
                    &(rigs.clone(), request),
                    [|([wide, narrow], request)| request(wide, narrow), |([_, narrow], _)| narrow.admits(1)],
                );
                assert_ne!(joint, single);
                assert_eq!(rigs.map(|rig| rig.remaining(1)), [3 - spent - u64::from(joint), 0], "{quota:?}");
            });
        }
    }
}

#[test]
fn an_undo_leaves_the_charges_of_other_threads() {
    // A leaky bucket keeps the place of a request that has another queued behind it.
    for quota in every_algorithm(4).filter(|quota| quota.algorithm() != Algorithm::LeakyBucket) {
        model(3, move || {
            let rigs = Rig::pair([quota, burst(2)]).map(|rig| rig.spend([1], 1));
            assert_eq!(count(race(&rigs, [|[wide, narrow]| both(wide, narrow); 2])), 1);
            assert_eq!(rigs.map(|rig| rig.remaining(1)), [2, 0], "{quota:?}");
        });
    }
}

/// Each may see the other's first charge, so both may be refused.
#[test]
fn opposite_orders_never_over_admit_and_charge_both_alike() {
    model(3, || {
        let rigs = Rig::pair([burst(2); 2]).map(|rig| rig.spend([1], 1));
        let admitted = count(race(&rigs, [|[left, right]| both(left, right), |[left, right]| both(right, left)]));
        assert!(admitted <= 1);
        assert_eq!(rigs.map(|rig| rig.remaining(1)), [1 - admitted; 2]);
    });
}

/// At second 10 the bucket is full with or without the charge, so there is nothing to give back.
#[test]
fn a_late_undo_mints_nothing() {
    model(3, || {
        let [wide, narrow] = Rig::pair([burst(2), weirgate::Quota::per_day(1).burst(2)]);
        let rigs = [wide.spend([1], 1), narrow.spend([1], 1)];
        let drain = |[wide, narrow]: &[Rig; 2]| {
            let won = narrow.admits(1);
            wide.set_time(10);
            won && wide.check_n(&1, 2).is_ok()
        };
        let [_, drained] = race(&rigs, [|[wide, narrow]| both(wide, narrow), drain]);
        assert!(!drained || rigs[0].remaining(1) == 0);
    });
}

#[test]
fn a_paused_request_is_not_wrongly_refused() {
    for quota in every_algorithm(3) {
        outlast_a_pause(quota, 1, |rig| assert!(check_all(&mut [rig.claim(&1, 1)]).is_ok()));
    }
    outlast_a_pause(burst(3), 1, |rig| assert!(check_all(&mut [rig.claim(&1, 1), rig.claim(&2, 1)]).is_ok()));
}
