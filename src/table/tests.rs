//! Where keys are put, which speed and room depend on though no answer shows it, and what a thread
//! makes of slots that others have left half changed.

use std::{cell::Cell, collections::HashSet};

use super::{layout::GROUP, probe::Position, slot::Content, *};
use crate::{limiter::pause_tests::before_each_access, sync::pausable::BEFORE_ACCESS};

/// A table that lives for ever, so that other threads can use it.
fn table(max_keys: usize) -> Table<'static> {
    let layout = Box::leak(Box::new(Layout::new(max_keys)));
    let words = (0..layout.words()).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak();
    Table { layout, words, watermark: Box::leak(Box::default()) }
}

fn probe(table: Table<'_>, hash: u64) -> Probe<'_> {
    Probe::new(table.layout, table.words, hash)
}

/// Gives a key the state `next`, at a time when states up to `floor` have refilled.
#[derive(Default)]
struct Put<'a> {
    next: u64,
    floor: u64,
    keeps_debts: bool,
    /// What another thread does while this one reads the clock again.
    meanwhile: Option<&'a dyn Fn()>,
    /// The floor once it has.
    later_floor: u64,
    /// The arguments of the last decision.
    asked: (u64, u64),
    evictions: Cell<usize>,
}

impl Change for Put<'_> {
    fn decide(&mut self, state: u64, not_before: u64) -> Decision {
        self.asked = (state, not_before);
        Decision { next: self.next, time: self.floor.max(not_before), floor: self.floor }
    }

    fn refresh_time(&mut self) {
        self.meanwhile.take().inspect(|other| other());
        self.floor = self.floor.max(self.later_floor);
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
fn put(table: Table<'_>, hash: u64, next: u64, floor: u64) -> usize {
    let mut change = Put { next, floor, ..Put::default() };
    assert!(table.update(hash, &mut change).is_ok());
    change.evictions.get()
}

fn random_hashes(count: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(7);
    (0..count).map(|_| random.u64(..)).collect()
}

#[test]
fn nineteen_keys_in_twenty_are_at_home_in_a_fresh_table() {
    for hashes in [random_hashes(10_000), (0..10_000).collect()] {
        let table = table(hashes.len());
        assert_eq!(hashes.iter().map(|hash| put(table, *hash, 5, 1)).sum::<usize>(), 0);
        let at_home = hashes.iter().filter(|hash| table.find(**hash).is_some()).count();
        assert!(at_home >= 9_500, "{at_home}");
        assert!(hashes.iter().all(|hash| table.find_in_debt(*hash, 4).is_some_and(|(_, state)| state == 5)));
        assert!(hashes.iter().all(|hash| table.find_in_debt(*hash, 5).is_none()));
        assert_eq!(table.states().count(), hashes.len());
    }
}

#[test]
fn nine_keys_in_ten_are_at_home_in_steady_turnover_and_none_is_evicted() {
    let (keys, hashes) = (5_000, random_hashes(100_000));
    let table = table(keys);
    assert!((0..).zip(&hashes).all(|(time, hash)| put(table, *hash, time + keys as u64, time) == 0));
    let in_debt = &hashes[hashes.len() - keys..];
    assert!(in_debt.iter().all(|hash| table.find_in_debt(*hash, 0).is_some()));
    assert!((4_450..4_600).contains(&in_debt.iter().filter(|hash| table.find(**hash).is_some()).count()));
}

#[test]
fn every_line_goes_with_every_pair_of_groups_and_every_tag_is_used() {
    let table = table(20);
    let slots = |hash| {
        let probe = probe(table, hash);
        (probe.home.as_ptr(), probe.group(0).as_ptr(), probe.group(1).as_ptr())
    };
    assert_eq!(random_hashes(2_000).into_iter().map(slots).collect::<HashSet<_>>().len(), 10 * 3 * 3);
    assert_eq!((0..2_000).map(|hash| Fingerprint::of(hash).tag()).collect::<HashSet<_>>().len(), 256);
}

/// The state that the new key, whose hash is zero, is given.
const NEW: u64 = 100;

fn positions() -> impl Iterator<Item = Position> {
    (0..LINE).map(Position::home).chain((0..2 * GROUP).map(|at| Position::overflow(at / GROUP, at % GROUP)))
}

/// The smallest table, drawn with a mark for each slot. A digit is a state, refilled up to 4, `.` is
/// vacant, `p` is pending for another key and `n` for the new key. `r` is the new key, refilled, `d` is
/// the new key in debt, and `N` is the new key with its new state.
fn drawn(marks: &str) -> Table<'static> {
    let table = table(1);
    for ((at, position), mark) in (1..).zip(positions()).zip(marks.replace(' ', "").chars()) {
        let (hash, state) = match mark {
            '.' => continue,
            'n' => (0, None),
            'r' => (0, Some(4)),
            'd' => (0, Some(5)),
            _ => (at, mark.to_digit(10)),
        };
        let probe = probe(table, hash);
        let slot = probe.take_over(position, probe.slot(position).load().unwrap()).unwrap();
        assert!(state.is_none_or(|state| slot.set(state.into())));
    }
    table
}

fn picture(table: Table<'_>) -> String {
    let mark = |position| match probe(table, 0).slot(position).load().unwrap().content() {
        Content::Vacant => '.',
        Content::Live(NEW) => 'N',
        Content::Live(state) => char::from_digit(state as u32, 10).unwrap(),
        Content::Pending | Content::Initializing => 'p',
    };
    let marks: String = positions().map(mark).collect();
    format!("{} {} {}", &marks[..4], &marks[4..12], &marks[12..])
}

#[test]
fn a_key_takes_the_best_slot() {
    for (why, before, after, evictions) in [
        ("the first vacant slot", "9.9. ........ ........", "9N9. ........ ........", 0),
        ("vacant before refilled", "92.9 ........ ........", "92N9 ........ ........", 0),
        ("refilled at home before any overflow", "9499 ........ ........", "9N99 ........ ........", 0),
        ("refilled longest ago", "3192 ........ ........", "3N92 ........ ........", 0),
        ("the first group on a tie", "9999 9....... 9.......", "9999 9N...... 9.......", 0),
        ("the less busy group", "9999 99...... 94444344", "9999 99...... 94444N44", 0),
        ("a pending slot is busy", "999p 9p...... 9.......", "999p 9p...... 9N......", 0),
        ("the last slot", "9999 99999999 99999994", "9999 99999999 9999999N", 0),
        ("a key in debt stays where it is", ".999 9d...... ........", ".999 9N...... ........", 0),
        ("a refilled key stays at home", ".r99 ........ ........", ".N99 ........ ........", 0),
        ("a refilled key comes home", "9949 9r...... ........", "99N9 9....... ........", 0),
        ("or goes to the less busy group", "9999 9r...... ........", "9999 9....... N.......", 0),
        ("the first pending slot goes live", "9pn9 n....... .p.n....", "9pN9 ........ .p......", 0),
        ("the lowest live state is evicted", "9p97 99999899 9p699999", "9p97 99999899 9pN99999", 1),
        ("at home on a tie", "9599 99999959 99999999", "9N99 99999959 99999999", 1),
    ] {
        let table = drawn(before);
        assert_eq!((put(table, 0, NEW, 4), picture(table).as_str()), (evictions, after), "{why}");
        assert_eq!(table.find_in_debt(0, 4).map(|(_, state)| state), Some(NEW), "{why}");
    }
}

#[test]
fn a_key_without_room_is_told_the_first_state_to_refill() {
    for (marks, keeps_debts, lowest) in [("pppp pppppppp pppppppp", false, 0), ("9p99 99999979 99999999", true, 7)] {
        let refusal = drawn(marks).update(0, &mut Put { next: NEW, floor: 4, keeps_debts, ..Put::default() });
        assert_eq!(refusal.map_err(|full| full.lowest), Err(lowest));
    }
}

#[test]
fn a_slot_that_refills_during_the_search_is_not_evicted() {
    let (table, mut change) =
        (drawn("9999 99999999 99999995"), Put { next: NEW, floor: 4, later_floor: 5, ..Put::default() });
    assert!(table.update(0, &mut change).is_ok());
    assert_eq!((picture(table).as_str(), change.evictions.get()), ("9999 99999999 9999999N", 0));
    assert_eq!(table.watermark.time(), 5);
}

#[test]
fn a_key_that_got_the_last_slot_from_another_thread_is_not_refused() {
    let table = drawn("9999 99999999 99999995");
    let other = || assert_eq!(put(table, 0, 50, 5), 0);
    let mut change = Put { next: NEW, floor: 4, keeps_debts: true, meanwhile: Some(&other), ..Put::default() };
    assert!(table.update(0, &mut change).is_ok());
    assert_eq!(change.asked, (50, 0));
}

#[test]
fn the_watermark_moves_only_for_a_state_that_it_does_not_cover() {
    let table = table(1);
    for (state, dropped_at, watermark) in [(3, 4, 4), (4, 8, 4), (5, 9, 9)] {
        put(table, 0, state, 0);
        put(table, 0, 0, dropped_at);
        let mut absent = Put::default();
        assert!(table.update(0, &mut absent).is_ok());
        assert_eq!(absent.asked, (0, watermark));
    }
}

#[test]
fn a_key_is_not_absent_if_its_later_slot_goes_live_during_the_lookup() {
    let mut commits = 0;
    for step in 0..40 {
        let probe = probe(drawn("n... ........ .n......"), 0);
        let later = probe.slot(Position::overflow(1, 1));
        let pending = later.load().unwrap();
        before_each_access(move |access| {
            if access == step {
                std::thread::spawn(move || pending.set(5)).join().unwrap();
            }
        });
        let is_absent = matches!(probe.lookup(), Lookup::Absent(_));
        BEFORE_ACCESS.set(None);
        let is_live = later.load().unwrap().state().is_some();
        assert_ne!(is_absent, is_live, "committed at step {step}");
        commits += usize::from(is_live);
    }
    assert!((1..40).contains(&commits), "the steps must reach past the lookup's end");
}
