//! Checks against a change of quota.

use weirgate::{Algorithm, Allowed, Denied, Quota};

use crate::rig::*;

/// What remains of what capacity.
fn standing(rig: &Rig) -> (u64, u64) {
    let allowed = rig.peek(&1, 0).unwrap();
    (allowed.remaining(), allowed.capacity())
}

/// Raises the capacity from 3 to 7 under `request`, which takes one unit.
fn raise_under(old: Quota, new: Quota, request: fn(&Rig) -> Result<Allowed, Denied>) {
    model(1, move || {
        let rig = Rig::new(old);
        rig.set_time(100);
        let rig = rig.spend([1], 1);
        race(
            &(rig.clone(), new, request),
            [
                |(rig, _, request)| {
                    let allowed = request(rig).unwrap();
                    assert!(matches!((allowed.remaining(), allowed.capacity()), (1, 3) | (5, 7)), "{allowed:?}");
                },
                |(rig, new, _)| rig.set_quota(*new).unwrap(),
            ],
        );
        assert_eq!(standing(&rig), (5, 7), "{new:?}");
    });
}

#[test]
fn a_check_has_the_old_quota_or_the_new_and_is_not_lost() {
    raise_under(Quota::per_second(3), Quota::per_second(7), |rig| rig.check(&1));
}

#[test]
fn a_charge_has_the_old_quota_or_the_new_and_is_not_lost() {
    for (old, new) in every_algorithm(3).zip(every_algorithm(7)) {
        raise_under(old, new, |rig| rig.charge(&1, 1));
    }
}

/// Whichever side of the clock's step the change falls on, every thread must put it there.
#[test]
fn a_slower_rate_takes_back_nothing_that_a_check_has_seen() {
    model(1, || {
        let rig = Rig::new(burst(20)).spend([1], 20);
        let slow_down = |rig: &Rig| rig.set_quota(Quota::per_day(1).burst(20)).map(|()| 0).unwrap();
        let look = |rig: &Rig| {
            rig.set_time(10);
            rig.remaining(1)
        };
        let [_, seen] = race(&rig, [slow_down, look]);
        assert!(matches!(seen, 0 | 10));
        assert_eq!(rig.remaining(1), seen);
    });
}

/// The unit has expired by the second change, and would count again if that were dated earlier.
/// A sliding log has the fewest words of settings, and so the fewest orders to try.
#[test]
fn a_check_that_is_paused_across_two_changes_disturbs_neither() {
    fn log(quota: Quota) -> Quota {
        quota.with_algorithm(Algorithm::SlidingLog)
    }
    model(1, || {
        let rig = Rig::new(log(Quota::per_second(2))).spend([1], 1);
        let twice = |rig: &Rig| {
            rig.set_quota(log(Quota::per_second(3))).unwrap();
            rig.set_time(5);
            rig.set_quota(log(Quota::per_day(4))).unwrap();
        };
        race(&rig, [twice, |rig| assert!(rig.peek(&2, 1).is_ok())]);
        assert_eq!(standing(&rig), (4, 4));
    });
}

#[test]
fn racing_changes_leave_the_quota_that_is_reported() {
    model(3, || {
        let rig = Rig::new(burst(2)).spend([1], 1);
        race(&rig, [|rig| rig.set_quota(burst(5)).unwrap(), |rig| rig.set_quota(burst(9)).unwrap()]);
        let capacity = rig.quota().capacity();
        assert_eq!(standing(&rig), (capacity - 1, capacity));
    });
}

/// The key is idle from its overdraft of 7 until the next window, where the change has to rewrite its state.
#[test]
fn an_overdraft_outlasts_a_further_change_and_a_charge_that_races_with_it() {
    fn fixed(count: u64) -> Quota {
        Quota::per_second(count).with_algorithm(Algorithm::FixedWindow)
    }
    model(1, || {
        let rig = Rig::new(fixed(20));
        rig.set_quota(fixed(2)).unwrap();
        rig.charge(&1, 9).unwrap();
        rig.set_time(1);
        race(&rig, [|rig| rig.set_quota(fixed(10)).unwrap(), |rig| assert!(rig.charge(&1, 1).is_ok())]);
        assert_eq!(standing(&rig), (2, 10));
    });
}
