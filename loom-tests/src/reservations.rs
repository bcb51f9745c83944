//! Places in line, taken and given back.

use std::{cell::Cell, rc::Rc};

use weirgate::{Algorithm, Quota, reserve_all};

use crate::{charges::outlast_a_pause, rig::*};

/// Reserves one unit, and gives its delay in seconds.
fn turn(rig: &Rig) -> u64 {
    rig.reserve(&1, 1, seconds(100)).unwrap().delay().as_secs_f64().round() as u64
}

/// The seconds from one unit to the next, at one a second.
fn spacing(quota: Quota) -> u64 {
    if quota.algorithm() == Algorithm::SlidingWindow { 2 } else { 1 }
}

#[test]
fn racing_reservations_get_successive_turns() {
    for quota in every_algorithm(1) {
        model(3, move || {
            let rig = Rig::new(quota).spend([1], 1);
            let [first, second] = race(&rig, [turn; 2]);
            let turns = [first.min(second), first.max(second), turn(&rig)];
            assert_eq!(turns, [1, 2, 3].map(|place| place * spacing(quota)), "{quota:?}");
        });
    }
}

#[test]
fn racing_reservations_leave_no_gap_in_a_queue() {
    model(3, || {
        let rig = Rig::new(Quota::per_second(1).queue(9)).spend([1], 1);
        let twice = |rig: &Rig| turn(rig) + turn(rig);
        assert_eq!(race(&rig, [turn, twice]).iter().sum::<u64>(), 1 + 2 + 3);
        assert_eq!(turn(&rig), 4);
    });
}

#[test]
fn a_cancelled_turn_is_not_given_to_two() {
    for quota in every_algorithm(1) {
        model(3, move || {
            let rig = Rig::new(quota).spend([1], 1);
            let held = Rc::new(Cell::new(rig.reserve(&1, 1, seconds(100)).ok()));
            let [_, racer] = race(
                &(rig.clone(), held),
                [
                    |(_, held)| {
                        held.take().unwrap().cancel();
                        0
                    },
                    |(rig, _)| turn(rig),
                ],
            );
            assert!([1, 2].contains(&(racer / spacing(quota))), "{quota:?}: {racer}");
            assert_eq!(turn(&rig), racer + spacing(quota), "{quota:?}");
        });
    }
}

#[test]
fn a_joint_reservation_that_loses_its_turn_moves_whole() {
    model(3, || {
        let rigs = Rig::pair([burst(1); 2]).map(|rig| rig.spend([1], 1));
        let joint = |[left, right]: &[Rig; 2]| {
            let reserved = reserve_all(&mut [left.claim(&1, 1), right.claim(&1, 1)], seconds(1));
            reserved.map_or(0, |reservation| reservation.delay().as_secs_f64().round() as u64)
        };
        let turns = race(&rigs, [joint, |[_, right]| turn(right)]);
        let next = rigs.each_ref().map(turn);
        assert!(matches!((turns, next), ([1, 2], [2, 3]) | ([0, 1], [1, 2])), "{turns:?}, then {next:?}");
    });
}

#[test]
fn a_paused_reservation_is_not_wrongly_refused() {
    for quota in every_algorithm(3) {
        outlast_a_pause(quota, 1, |rig| assert!(rig.reserve(&1, 1, seconds(1)).is_ok()));
    }
}
