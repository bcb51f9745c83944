//! Where keys are put, which speed and room depend on though no answer shows it, and what a thread
//! makes of a window that others have left half changed.

use std::{cell::Cell, collections::HashSet};

use super::{slot::Content, *};

/// Gives a key the state `next`, at a time when states up to `floor` have refilled.
#[derive(Default)]
struct Put<'a> {
    next: u64,
    floor: u64,
    keeps_debts: bool,
    /// What another thread does while this one reads the clock again.
    meanwhile: Option<&'a dyn Fn()>,
    /// The arguments of the last decision.
    asked: (u64, u64),
    evictions: Cell<usize>,
}

impl Change for Put<'_> {
    fn decide(&mut self, state: u64, not_before: u64) -> Step {
        self.asked = (state, not_before);
        Step { next: self.next, time: self.floor, floor: self.floor }
    }

    fn catch_up(&mut self) {
        self.meanwhile.take().inspect(|other| other());
    }

    fn rank(&self, state: u64) -> u64 {
        state
    }

    fn may_evict(&self) -> bool {
        !self.keeps_debts
    }

    fn evicted(&self) {
        self.evictions.set(self.evictions.get() + 1);
    }
}

/// Returns the number of evictions.
fn put(table: &Table, hash: u64, next: u64, floor: u64) -> usize {
    let mut change = Put { next, floor, ..Put::default() };
    assert!(table.update(hash, &mut change).is_ok());
    change.evictions.get()
}

fn random_hashes(count: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(7);
    (0..count).map(|_| random.u64(..)).collect()
}

#[test]
fn nineteen_keys_in_twenty_are_in_their_line() {
    for hashes in [random_hashes(10_000), (0..10_000).collect()] {
        let table = Table::new(hashes.len()).unwrap();
        assert_eq!(hashes.iter().map(|hash| put(&table, *hash, 5, 1)).sum::<usize>(), 0);
        let near = hashes.iter().filter(|hash| table.find(**hash).is_some()).count();
        assert!(near >= 9_300, "{near}");
        assert_eq!(hashes.iter().filter(|hash| table.guess(**hash).is_likely(**hash)).count(), near);
        assert!(hashes.iter().all(|hash| table.search(*hash).is_some_and(|(_, state)| state == 5)));
    }
}

#[test]
fn every_line_goes_with_every_other_group() {
    let table = Table::new(20).unwrap();
    let windows: HashSet<_> =
        random_hashes(2_000).into_iter().map(|hash| table.window(hash).map(std::ptr::from_ref)).collect();
    assert_eq!(windows.len(), 12 * 5);
    assert!(windows.iter().all(|lines| HashSet::from(*lines).len() == 4));
}

#[test]
fn ten_keys_take_three_groups() {
    assert_eq!([0, 9, 10, 13, 14, 19, 1_000].map(Table::groups_for), [2, 2, 3, 3, 4, 5, 300]);
    assert_eq!(Table::bytes_for(10), size_of_val(&*Table::new(10).unwrap().groups));
}

/// The state that the newcomer, whose hash is zero, is given.
const NEW: u64 = 100;

/// A table of one window, drawn with a mark for each slot. A digit is a state, refilled up to 4, `.`
/// is vacant, `p` is set aside for another key and `n` for the newcomer, and `N` is the newcomer.
fn drawn(marks: &str) -> Table {
    let table = Table::new(1).unwrap();
    let window = table.window(0);
    for (at, mark) in marks.chars().filter(|mark| *mark != ' ').enumerate().filter(|(_, mark)| *mark != '.') {
        let hash = if mark == 'n' { 0 } else { at as u64 + 1 };
        let seen = slot_of(&window, at).read().unwrap().claim(Fingerprint::of(hash)).unwrap();
        assert!(mark.to_digit(10).is_none_or(|state| seen.set(state.into())));
    }
    table
}

/// The window once the newcomer is in it, and the number of evictions.
fn after_a_newcomer(before: &str) -> (String, usize) {
    let table = drawn(before);
    let evictions = put(&table, 0, NEW, 4);
    let mark = |slot: &Slot| match slot.read().unwrap().content() {
        Content::Vacant => '.',
        Content::Live(NEW) => 'N',
        Content::Live(state) => char::from_digit(state as u32, 10).unwrap(),
        Content::Pending | Content::Claimed => 'p',
    };
    (table.window(0).map(|line| line.iter().map(mark).collect::<String>()).join(" "), evictions)
}

#[test]
fn a_new_key_takes_the_best_free_slot() {
    for (why, before, after) in [
        ("the first vacant slot", "9.9. .... .... ....", "9N9. .... .... ...."),
        ("vacant before refilled", "92.9 .... .... ....", "92N9 .... .... ...."),
        ("refilled in its line before vacant beside it", "9499 .... .... ....", "9N99 .... .... ...."),
        ("refilled for longest", "3192 .... .... ....", "3N92 .... .... ...."),
        ("the other line of a roomy home", "9999 .... .... ....", "9999 N... .... ...."),
        ("a roomy second group", "9999 9... 9999 ....", "9999 9... 9999 N..."),
        ("a roomy second group before reuse", "9919 9... 9... ....", "9919 9... 9N.. ...."),
        ("the less busy group", "9999 9... 9929 9...", "9999 9... 99N9 9..."),
        ("home if both are as busy", "9999 9... 9999 9...", "9999 9N.. 9999 9..."),
        ("home while few are busy", "9994 9... 1111 1...", "999N 9... 1111 1..."),
        ("a slot that is set aside is busy", "99p9 9... 9929 9...", "99p9 9... 99N9 9..."),
        ("the last slot", "9999 9999 9999 9994", "9999 9999 9999 999N"),
        ("a surplus is vacated, oldest first", "9193 4249 9999 9...", "9N9. ..49 9999 9..."),
        ("a vacant slot adds to the surplus", "9.93 42.. 9999 9...", "9N93 4... 9999 9..."),
        ("all that are refilled in a busy group", "9999 9999 9999 9213", "9999 9999 9999 9.N."),
    ] {
        assert_eq!(after_a_newcomer(before), (after.to_owned(), 0), "{why}");
    }
}

#[test]
fn a_crowded_window_gives_up_its_lowest_live_state() {
    assert_eq!(after_a_newcomer("9p97 9999 9899 9p69"), ("9p97 9999 9899 9pN9".to_owned(), 1));
    assert_eq!(after_a_newcomer("9599 9999 9999 9959"), ("9N99 9999 9999 9959".to_owned(), 1));
}

#[test]
fn of_a_keys_pending_slots_the_first_goes_live_and_the_rest_are_withdrawn() {
    assert_eq!(after_a_newcomer("9pn9 n... .p.n ...."), ("9pN9 .... .p.. ....".to_owned(), 0));
}

#[test]
fn a_window_that_is_all_set_aside_has_nothing_to_evict_or_wait_for() {
    let refusal = drawn("pppp pppp pppp pppp").update(0, &mut Put { next: NEW, floor: 4, ..Put::default() });
    assert_eq!(refusal.map_err(|full| full.lowest), Err(0));
}

#[test]
fn a_key_that_got_the_last_slot_from_another_thread_is_not_refused() {
    let table = drawn("9999 9999 9999 9995");
    let other = || assert_eq!(put(&table, 0, 50, 5), 0);
    let mut change = Put { next: NEW, floor: 4, keeps_debts: true, meanwhile: Some(&other), ..Put::default() };
    assert!(table.update(0, &mut change).is_ok());
    assert_eq!(change.asked, (50, 0));
}

#[test]
fn the_watermark_moves_only_for_a_state_that_it_does_not_cover() {
    let table = Table::new(1).unwrap();
    for (state, dropped_at, watermark) in [(3, 4, 4), (4, 8, 4), (5, 9, 9)] {
        put(&table, 0, state, 0);
        put(&table, 0, 0, dropped_at);
        let mut absent = Put::default();
        assert!(table.update(0, &mut absent).is_ok());
        assert_eq!(absent.asked, (0, watermark));
    }
}
