//! Where keys are put, which speed and room depend on though no answer shows it, and what a thread
//! makes of slots that others have left half changed.

use std::collections::HashSet;

use super::{
    insert::Insertion,
    layout::{GROUP, LINE},
    probe::Position,
    slot::Content,
    *,
};
use crate::{
    limiter::pause_tests::before_each_access,
    sync::{AtomicU64, pausable::BEFORE_ACCESS},
};

/// A table that lives for ever, so that other threads can use it.
fn table(max_keys: usize) -> &'static Table<'static> {
    let layout = Layout::new(max_keys);
    let words = (0..layout.words()).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak();
    Box::leak(Box::new(Table::new(&layout, words, Box::leak(Box::default()), None)))
}

/// Gives a key the state `next`, at a time when states up to `floor` have refilled, as the engine
/// would. Returns the number of evictions.
fn put(table: &Table<'_>, hash: u64, next: u64, floor: u64) -> usize {
    let (probe, change) = (table.probe(hash), Change { next, time: floor, floor });
    let pending = match probe.lookup() {
        Lookup::Live(live) if table.update(live, change) => return 0,
        Lookup::Live(_) => None,
        Lookup::Absent(pending) => pending,
    };
    let insertion = probe.insert(pending.unwrap_or_else(|| victim(&probe, floor)), change);
    assert!(insertion.committed);
    insertion.evicted.into()
}

fn victim(probe: &Probe<'_, '_>, floor: u64) -> Victim {
    let home = probe.lowest_at_home();
    if home.is_free(floor) {
        return home;
    }
    let (Room::Free(victim) | Room::Full(victim)) = probe.room_in_overflow(home, floor);
    victim
}

fn state(table: &Table<'_>, hash: u64) -> Option<u64> {
    let Lookup::Live(live) = table.probe(hash).lookup() else { return None };
    Some(live.state)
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
        assert!(hashes.iter().all(|hash| state(table, *hash) == Some(5)));
        assert_eq!(table.states().count(), hashes.len());
    }
}

#[test]
fn nine_keys_in_ten_are_at_home_in_steady_turnover_and_none_is_evicted() {
    let (keys, hashes) = (5_000, random_hashes(100_000));
    let table = table(keys);
    assert!((0..).zip(&hashes).all(|(time, hash)| put(table, *hash, time + keys as u64, time) == 0));
    let in_debt = &hashes[hashes.len() - keys..];
    assert!(in_debt.iter().all(|hash| state(table, *hash).is_some()));
    assert!((4_450..4_600).contains(&in_debt.iter().filter(|hash| table.find(**hash).is_some()).count()));
}

#[test]
fn every_line_goes_with_every_pair_of_groups_and_every_tag_is_used() {
    let table = table(20);
    let slots = |hash| {
        let probe = table.probe(hash);
        (probe.home.as_ptr(), probe.group(0).as_ptr(), probe.group(1).as_ptr())
    };
    assert_eq!(random_hashes(2_000).into_iter().map(slots).collect::<HashSet<_>>().len(), 10 * 3 * 3);
    assert_eq!((0..2_000).map(|hash| Fingerprint::of(hash).tag()).collect::<HashSet<_>>().len(), 256);
}

#[test]
fn tags_match_alike_on_every_processor() {
    for pair in random_hashes(2_000).chunks(2) {
        // With four values of a tag, most words have several matches.
        let words = [pair[0], pair[1]].map(|word| word & 0x8181_8181_8181_8181);
        assert_eq!(probe::equal_bytes(words, 0x81), probe::equal_bytes_portably(words, 0x81));
    }
}

/// The state that the new key, whose hash is zero, is given.
const NEW: u64 = 100;

fn positions() -> impl Iterator<Item = Position> {
    (0..LINE + 2 * GROUP).map(Position)
}

/// The smallest table, drawn with a mark for each slot. A digit is a state, refilled up to 4, `.` is
/// vacant, `p` is pending for another key and `n` for the new key. `r` is the new key, refilled, `d` is
/// the new key in debt, and `N` is the new key with its new state.
fn drawn(marks: &str) -> &'static Table<'static> {
    let table = table(1);
    for ((at, position), mark) in (1..).zip(positions()).zip(marks.replace(' ', "").chars()) {
        let (hash, state) = match mark {
            '.' => continue,
            'n' => (0, None),
            'r' => (0, Some(4)),
            'd' => (0, Some(5)),
            _ => (at, mark.to_digit(10)),
        };
        let probe = table.probe(hash);
        let slot = probe.take_over(position, probe.slot(position).load().unwrap()).unwrap();
        assert!(state.is_none_or(|state| slot.set(state.into())));
    }
    table
}

fn picture(table: &Table<'_>) -> String {
    let mark = |position| match table.probe(0).slot(position).load().unwrap().content() {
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
        assert_eq!(state(table, 0), Some(NEW), "{why}");
    }
}

#[test]
fn a_key_without_room_is_told_the_first_state_to_refill() {
    for (marks, lowest) in [("pppp pppppppp pppppppp", None), ("9p99 99999979 99999999", Some(7))] {
        let probe = drawn(marks).probe(0);
        assert!(
            matches!(probe.room_in_overflow(probe.lowest_at_home(), 4), Room::Full(slot) if slot.state() == lowest)
        );
    }
}

#[test]
fn a_rank_can_put_another_state_first() {
    let highest_first = |marks| drawn(marks).probe(0).lowest_ranked(|state| 10 - state).state();
    assert_eq!(["5p65 55555555 55555555", "5p55 55555555 5555p585"].map(highest_first), [Some(6), Some(8)]);
    assert_eq!(highest_first("pppp pppppppp pppppppp"), None);
}

#[test]
fn an_insert_that_is_out_of_date_leaves_nothing_behind() {
    let change = Change { next: NEW, time: 4, floor: 4 };
    for (why, before, after) in [
        ("the key is live at home", ".d99 ........ ........", ".599 ........ ........"),
        ("the key is live in the overflow area", "9999 ........ d.......", "9999 ........ 5......."),
        ("it is live there though its home has room", ".999 d....... ........", ".999 5....... ........"),
        ("it is live at home as well as tagged", "9d99 ........ ........", "9599 ........ ........"),
        ("the key has an earlier pending slot", "n.99 ........ ........", "p.99 ........ ........"),
        ("the least indebted key is this key", "9d99 99999999 99999999", "9599 99999999 99999999"),
    ] {
        let table = drawn(before);
        let probe = table.probe(0);
        assert_eq!(probe.insert(victim(&probe, 4), change), Insertion { committed: false, evicted: false }, "{why}");
        assert_eq!(picture(table), after, "{why}");
    }
    let table = drawn("9.99 ........ ........");
    table.watermark.cover(5, 5, 5);
    assert!(!table.probe(0).insert(table.probe(0).lowest_at_home(), change).committed);
    assert_eq!(picture(table), "9.99 ........ ........");
}

#[test]
fn an_insert_that_is_out_of_date_leaves_the_pending_slot_of_another_thread() {
    let table = drawn("9n99 ........ ........");
    let Lookup::Absent(Some(pending)) = table.probe(0).lookup() else { panic!("the slot is pending") };
    table.watermark.cover(5, 5, 5);
    assert!(!table.probe(0).insert(pending, Change { next: NEW, time: 4, floor: 4 }).committed);
    assert_eq!(picture(table), "9p99 ........ ........");
}

#[test]
fn a_slot_that_is_initializing_is_not_taken_over() {
    let (table, position) = (drawn("9999 ........ ........"), Position(1));
    let (probe, slot) = (table.probe(0), table.probe(0).slot(position));
    let meanwhile = |_: &SlotSnapshot<'_>| {
        let victim = Victim { position, value: slot.load_racy() };
        assert!(!probe.insert(victim, Change { next: NEW, time: 4, floor: 4 }).committed);
    };
    assert!(slot.load().unwrap().take_over(Fingerprint::of(77), meanwhile).is_some());
}

#[test]
fn the_watermark_moves_only_for_a_state_that_it_does_not_cover() {
    let table = table(1);
    for (state, dropped_at, watermark) in [(3, 4, 4), (4, 8, 4), (5, 9, 9)] {
        put(table, 0, state, table.watermark.time());
        put(table, 0, 0, dropped_at);
        assert_eq!(table.watermark.time(), watermark);
    }
    table.watermark.cover(20, 10, 9);
    assert_eq!(table.watermark.time(), 9, "a debt that is paid back while the floor stands");
}

#[test]
fn most_new_keys_match_no_tag_of_a_full_table() {
    let (table, hashes) = (table(1_000), random_hashes(6_000));
    hashes[..5_000].iter().for_each(|hash| _ = put(table, *hash, 5, 1));
    assert!(hashes[5_000..].iter().filter(|hash| table.probe(**hash).tag_matches() == 0).count() > 900);
}

#[test]
fn a_key_is_not_absent_if_its_later_slot_goes_live_during_the_lookup() {
    let mut commits = 0;
    for step in 0..80 {
        let probe = drawn("n... ........ .n......").probe(0);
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
    assert!((1..80).contains(&commits), "the steps must reach past the lookup's end");
}

#[cfg(feature = "file")]
mod recovery {
    use super::*;

    #[test]
    fn a_slot_that_is_pending_for_another_insert_at_the_second_look_is_left_alone() {
        let table = drawn("pp99 ........ ........");
        table.recover(|| {
            let slot = table.probe(0).slot(Position(0));
            assert!(slot.load().unwrap().take_over(Fingerprint::of(1), |_| ()).is_some());
        });
        assert_eq!(picture(table), "p.99 ........ ........");
    }

    /// The insert is only paused, but its slot is recovered and given to another key.
    #[test]
    fn an_insert_that_is_taken_for_dead_disturbs_no_later_owner() {
        const OTHER: u64 = 77;
        let mut recoveries = 0;
        for (step, is_reused) in (0..80).flat_map(|step| [(step, false), (step, true)]) {
            let table = drawn("9999 ........ ........");
            let meanwhile = move || {
                table.recover(|| ());
                assert!(!is_reused || put(table, OTHER, 7, 4) == 0);
            };
            let (probe, mut meanwhile) = (table.probe(0), Some(meanwhile));
            let victim = victim(&probe, 4);
            before_each_access(move |access| {
                if let Some(meanwhile) = meanwhile.take_if(|_| access == step) {
                    std::thread::spawn(meanwhile).join().unwrap();
                }
            });
            let committed = probe.insert(victim, Change { next: NEW, time: 4, floor: 4 }).committed;
            BEFORE_ACCESS.set(None);
            let picture = picture(table);
            assert_eq!(state(table, 0), committed.then_some(NEW), "step {step}: {picture}");
            assert_eq!(state(table, OTHER).is_some(), picture.contains('7'), "step {step}: {picture}");
            assert!(picture.chars().all(|mark| "9 .N7".contains(mark)), "step {step}: {picture}");
            recoveries += usize::from(!committed && !is_reused);
        }
        assert!((1..80).contains(&recoveries), "the steps must reach past the insert's end");
    }
}
