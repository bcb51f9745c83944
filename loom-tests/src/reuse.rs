//! A slot changes hands while another thread is at work on its old key.

use crate::rig::*;

/// A full table in which key 1 has the least debt, so that its slot goes first.
fn full(rig: Rig) -> Rig {
    rig.spend([1], 1).spend(2..=4, 4)
}

#[test]
fn reuse_loses_no_charge() {
    for key in 1..=4 {
        model(3, move || {
            let rig = full(Rig::new(burst(4)));
            rig.set_time(10);
            let verdicts = race(&(rig.clone(), key), [|(rig, key)| rig.admits(*key), |(rig, _)| rig.admits(5)]);
            assert_eq!(verdicts, [true; 2]);
            assert_eq!([key, 5].map(|key| rig.remaining(key)), [3, 3]);
            assert_eq!(rig.free_slots(), SLOTS - 2);
        });
    }
}

/// On a frozen clock the newcomer's state is the very number that it displaced.
#[test]
fn a_charge_does_not_land_on_the_key_that_evicted_it() {
    model(3, || {
        let rig = full(Rig::evicting(burst(4)));
        assert_eq!(race(&rig, [|rig| rig.admits(1), |rig| rig.admits(5)]), [true; 2]);
        let (old, new) = (rig.remaining(1), rig.remaining(5));
        assert!(old >= 2 && new >= 3, "{old}, {new}");
        assert_eq!(rig.keys_in_debt() as u64 + rig.stats().evictions, 5 + u64::from(old == 3));
    });
}

#[test]
fn a_refund_does_not_land_on_the_key_that_evicted_it() {
    model(4, || {
        let rig = full(Rig::evicting(burst(4)));
        race(&rig, [|rig| rig.refund(&1, 1), |rig| assert!(rig.admits(5))]);
        assert_eq!([1, 5].map(|key| rig.remaining(key)), [4, 3]);
    });
}

#[test]
fn a_slot_that_goes_to_another_key_and_back_is_not_misread() {
    model(4, || {
        let rig = full(Rig::evicting(burst(4)));
        race(&rig, [|rig| assert!(rig.remaining(1) >= 3), |rig| assert!(rig.admits(5) && rig.admits(1))]);
    });
}

/// Key 1 has two units up to second 10: the one that it has spent, and one more.
#[test]
fn an_old_time_does_not_refill_a_key_that_lost_its_slot() {
    for key in 1..=2 {
        model(3, move || {
            let rig = Rig::new(burst(1)).spend(1..=2, 1);
            let [early, newcomer] =
                race(&(rig.clone(), key), [|(rig, key)| rig.admits_at(*key, 0), |(rig, _)| rig.admits_at(5, 10)]);
            assert!(newcomer);
            assert_eq!(count([early, rig.admits_at(key, 10)]), 1);
        });
    }
}

/// Between one thread's decision and its commit, the key is inserted, refills and loses its slot.
#[test]
fn a_decision_is_not_committed_after_its_key_came_and_went() {
    model(1, || {
        let rig = Rig::new(burst(1)).spend([2], 20);
        let come_and_go = |rig: &Rig| rig.admits_at(1, 0) & rig.admits_at(5, 10);
        let [paused, other] = race(&rig, [|rig| rig.admits_at(1, 0), come_and_go]);
        assert!(count([paused, other, rig.admits_at(1, 10)]) <= 2);
    });
}

/// The second newcomer leaves the watermark alone, trusting the first to have raised it.
#[test]
fn the_watermark_covers_a_slot_that_another_thread_reuses() {
    model(2, || {
        let rig = Rig::new(burst(1)).spend(1..=2, 1);
        rig.set_time(10);
        let second = |rig: &Rig| {
            rig.charges(6);
            if let Some(key) = (1..=2).find(|key| rig.admits_at(*key, 0)) {
                assert!(!rig.admits(key));
            }
        };
        race(&rig, [|rig| rig.charges(5), second]);
    });
}

/// By the clock no other key is ever in debt, but at the paused thread's time all four seem to be.
#[test]
fn a_paused_newcomer_is_not_told_that_the_table_is_full() {
    model(2, || {
        let rig = Rig::new(burst(1));
        let fill = |rig: &Rig| {
            rig.set_time(100);
            (1..=4).for_each(|key| _ = rig.admits_at(key, 10));
        };
        race(&rig, [|rig| assert_eq!(rig.check(&5).err(), None), fill]);
    });
}
