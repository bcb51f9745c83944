//! A file that grows while processes use it, and growth that runs out of memory or disk.

use super::{
    faults::on_small_disk,
    processes::{ON_HEAP, Worker},
    *,
};

const QUOTA: Quota = Quota::per_month(3);

/// Where the file records the size of its first added part.
const SIZES: u64 = 784;

fn growing(place: &Place) -> Subject {
    builder(QUOTA).initial_keys(100).clock(place.clock.clone()).open(&place.path).unwrap()
}

fn spend(limiter: &Subject, keys: std::ops::Range<u64>) {
    keys.for_each(|key| assert!(limiter.check_n(&key.to_string(), key % 3 + 1).is_ok(), "key {key}"));
}

fn assert_spent(limiter: &Subject, keys: std::ops::Range<u64>) {
    keys.for_each(|key| assert_eq!(remaining(limiter, &key.to_string()), 2 - key % 3, "key {key}"));
}

#[test]
fn processes_that_race_through_each_growth_admit_each_key_once() {
    let place = Place::new();
    let mut workers = [(); 3].map(|()| Worker::start(&[], &place.path));
    workers.iter_mut().for_each(|worker| assert_eq!(worker.ask("open 1/day token-bucket 1.."), "ok"));
    workers.iter_mut().for_each(|worker| worker.send("take 30000 1"));
    assert_eq!(workers.iter_mut().map(|worker| worker.answer().parse::<u64>().unwrap()).sum::<u64>(), 30_000);
    assert_eq!(workers.map(|mut worker| worker.ask("size")), ["32768"; 3]);
}

#[test]
fn an_opening_that_does_not_grow_follows_one_that_does() {
    let place = Place::new();
    let (fixed, grower) = (place.try_open(QUOTA).unwrap(), growing(&place));
    spend(&grower, 0..2_000);
    assert_spent(&fixed, 0..2_000);
    assert_eq!((fixed.max_keys(), fixed.keys_in_debt()), (6_400, 2_000));
    assert!((2_000..30_000).any(|key| fixed.check(&key.to_string()).is_err()));
    assert_eq!(grower.max_keys(), 6_400);
}

#[test]
fn a_raised_max_keys_grows_the_file_for_all_and_outlives_a_reboot() {
    for kind in kinds(3, DAY) {
        let place = Place::new();
        let open = |max_keys| builder_of(kind).max_keys(max_keys).clock(place.clock.clone()).open(&place.path).unwrap();
        let running = open(100);
        spend(&running, 0..100);
        assert_eq!(open(1_000).max_keys(), 1_000);
        spend(&running, 100..1_000);
        drop(running);
        reboot(&place.path, Duration::ZERO);
        let lowered = open(100);
        assert_spent(&lowered, 0..1_000);
        assert_eq!((lowered.max_keys(), lowered.stats()), (1_000, Default::default()));
    }
}

#[test]
fn a_file_has_format_2_only_once_it_has_grown() {
    let place = Place::new();
    let limiter = growing(&place);
    spend(&limiter, 0..100);
    assert_eq!(fs::read(&place.path).unwrap()[8], 1);
    spend(&limiter, 100..500);
    assert_eq!(fs::read(&place.path).unwrap()[8], 2);
}

#[test]
fn a_grown_file_that_is_cut_short_or_has_senseless_sizes_is_refused() {
    let place = Place::new();
    spend(&growing(&place), 0..2_000);
    let sound = fs::read(&place.path).unwrap();
    let assert_unusable = |words| assert_refused(&place.path, ErrorKind::Storage, words, || place.try_open(QUOTA));
    fs::write(&place.path, &sound[..sound.len() - 1]).unwrap();
    assert_unusable("is too short");
    for (offset, size, words) in [(0, 0, "in its sizes"), (8, 5, "in its sizes"), (16, u64::MAX, "is too short")] {
        fs::write(&place.path, &sound).unwrap();
        change_word(&place.path, SIZES + offset, |_| size);
        assert_unusable(words);
    }
}

/// The disk got the part's slots, and not the word that records it.
#[test]
fn a_part_that_a_power_cut_left_unrecorded_gives_no_key_a_second_slot() {
    let place = Place::new();
    let limiter = growing(&place);
    limiter.set_max_keys(800).unwrap();
    limiter.check("alice").unwrap();
    drop(limiter);
    change_word(&place.path, SIZES, |_| 0);
    reboot(&place.path, Duration::ZERO);

    let limiter = growing(&place);
    limiter.check_n("alice", 3).unwrap();
    limiter.set_max_keys(800).unwrap();
    assert_eq!((remaining(&limiter, "alice"), limiter.keys_in_debt()), (0, 1));
}

#[test]
fn a_copy_that_began_before_the_first_growth_and_ended_after_it_opens() {
    let place = Place::new();
    let limiter = growing(&place);
    spend(&limiter, 0..100);
    let start = fs::read(&place.path).unwrap();
    spend(&limiter, 100..500);
    let copy = Place::new();
    fs::write(&copy.path, [&start[..], &fs::read(&place.path).unwrap()[start.len()..]].concat()).unwrap();
    assert_spent(&growing(&copy), 0..100);
}

#[test]
fn a_file_grows_and_is_followed_when_its_path_can_no_longer_be_opened() {
    let place = Place::new();
    let (behind, grower) = (growing(&place), growing(&place));
    fs::rename(&place.path, place.path.with_extension("moved")).unwrap();
    spend(&grower, 0..500);
    assert_spent(&behind, 0..500);
}

#[test]
fn a_process_that_cannot_follow_denies_the_keys_that_it_cannot_find() {
    let place = Place::new();
    let [mut behind, mut grower] = [(); 2].map(|()| Worker::start(&[], &place.path));
    let open = |max_keys| format!("open 2/day token-bucket {max_keys}");
    assert_eq!([behind.ask(&open(100)), behind.ask("take 50 1"), behind.ask("cap 4000")], ["ok", "50", "true"]);
    assert_eq!([grower.ask(&open(500_000)), behind.ask("take 200 1")], ["ok", "50"]);
    assert_eq!([behind.ask("cap 40000"), behind.ask("take 200 1")], ["true", "150"]);
}

#[test]
fn a_grown_file_has_no_hole_that_a_full_disk_could_not_fill() {
    let place = Place::new();
    spend(&growing(&place), 0..2_000);
    let file = fs::metadata(&place.path).unwrap();
    assert!(std::os::unix::fs::MetadataExt::blocks(&file) * 512 >= file.len());
}

#[test]
fn a_table_that_cannot_learn_what_memory_is_left_does_not_grow() {
    let mut worker = Worker::start(&[], Path::new(ON_HEAP));
    assert_eq!([worker.ask("open 1/month fixed-window 20000.."), worker.ask("use up descriptors")], ["ok", "ok"]);
    worker.ask("take 60000 1");
    assert_eq!(worker.ask("size"), "20000");
}

#[test]
fn a_small_disk_ends_the_growth_and_not_the_process() {
    let place = Place::new();
    let mut worker = on_small_disk(&place, "true");
    assert_eq!(worker.ask("open 1/month fixed-window 100.."), "ok");
    // The part for 6,400 keys would take more than half of the 256 KiB.
    let admitted: u64 = worker.ask("take 5000 2").parse().unwrap();
    assert!((900..1_500 + 800).contains(&admitted), "{admitted}");
    assert_eq!(worker.ask("size"), "800");
    let error = worker.ask("open 1/month fixed-window 8000");
    assert!(error.contains("cannot have 8000 keys"), "{error}");
    assert_eq!([worker.ask("size"), worker.ask("take 800 1")], ["800", "0"]);
}

#[test]
fn a_memory_cap_ends_the_growth_and_not_the_process() {
    // The step from 20,000 keys takes 5.9 MB, and is taken only if twice that is left.
    for (path, kib, size) in [(ON_HEAP, 9_000, "20000"), (ON_HEAP, 14_000, "160000"), ("", 9_000, "20000")] {
        let place = Place::new();
        let mut worker = Worker::start(&[], if path.is_empty() { &place.path } else { Path::new(path) });
        assert_eq!(
            [worker.ask("open 1/month fixed-window 20000.."), worker.ask(&format!("cap {kib}"))],
            ["ok", "true"]
        );
        let admitted: u64 = worker.ask("take 60000 2").parse().unwrap();
        assert_eq!((worker.ask("size"), admitted == 60_000), (size.into(), size == "160000"));
        assert!((20_000..=60_000).contains(&admitted), "{admitted}");
    }
}

#[test]
fn a_table_that_is_dropped_goes_back_to_the_system() {
    for max_keys in [20_000, 100_000] {
        let mut worker = Worker::start(&[], Path::new(ON_HEAP));
        let mut resident_with = |max_keys: u64| {
            assert_eq!(worker.ask(&format!("open 1/day token-bucket {max_keys}")), "ok");
            worker.ask("resident").parse::<u64>().unwrap()
        };
        let before = resident_with(1);
        let table = resident_with(max_keys) - before;
        (0..16).for_each(|_| _ = resident_with(max_keys));
        let kept = resident_with(1).saturating_sub(before);
        assert!(kept < table / 2, "{kept} KiB are kept, and one table has {table}");
    }
}
