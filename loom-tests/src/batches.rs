//! A batch, which reads the clock once and finds its slots ahead, beside another thread.

use crate::rig::*;

/// How many of `takes` a batch admits.
fn admitted<const N: usize>(rig: &Rig, takes: [(u64, u64); N]) -> u64 {
    let mut admitted = 0;
    rig.check_batch_n(takes.iter().map(|(key, cost)| (key, *cost)), |_, answer| admitted += u64::from(answer.is_ok()));
    admitted
}

#[test]
fn a_batch_and_a_first_request_share_one_bucket() {
    model(2, || {
        let rig = Rig::new(burst(2));
        let counts = race(&rig, [|rig| admitted(rig, [(1, 1), (1, 1)]), |rig| rig.admits(1).into()]);
        assert_eq!((counts[0] + counts[1], rig.free_slots()), (2, SLOTS - 1));
    });
}

#[test]
fn a_batch_and_a_check_of_an_overflowed_key_lose_no_charge() {
    model(2, || {
        let rig = Rig::new(burst(4)).spend(1..=3, 1);
        assert_eq!(race(&rig, [|rig| admitted(rig, [(3, 2)]), |rig| rig.admits(3).into()]), [1, 1]);
        assert_eq!(rig.remaining(3), 0);
    });
}

/// The other thread lets key 1 refill, and gives its slot away. The batch may have read the clock before that.
#[test]
fn a_batch_does_not_charge_a_key_that_lost_its_slot_at_its_own_old_time() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend([1], 1).spend([2], 20);
        let displace = |rig: &Rig| {
            rig.set_time(10);
            rig.admits(3).into()
        };
        let [batch, _] = race(&rig, [|rig| admitted(rig, [(1, 1)]), displace]);
        assert_eq!(batch + u64::from(rig.admits(1)), 1);
    });
}

#[test]
fn a_batch_does_not_deny_a_key_for_a_charge_at_a_later_time() {
    model(2, || {
        let rig = Rig::new(burst(3)).spend([1], 1);
        let later = |rig: &Rig| {
            rig.set_time(10);
            rig.admits(1).into()
        };
        assert_eq!(race(&rig, [|rig| admitted(rig, [(1, 1)]), later]), [1, 1]);
    });
}
