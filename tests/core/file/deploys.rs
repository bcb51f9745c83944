//! Old and new workers that bring different settings to one file.

use super::{processes::Worker, *};

fn count(limiter: &Subject) -> u64 {
    limiter.quota().count()
}

#[test]
fn the_last_limit_that_was_opened_is_in_force_and_usage_is_kept() {
    let place = Place::new();
    let old = place.open("100/day");
    old.check_n("alice", 60).unwrap();
    let new = place.open("200/day");
    for _ in 0..3 {
        [&old, &new].into_iter().for_each(|limiter| place.run_on(limiter));
        assert_eq!([&old, &new].map(|it| (count(it), remaining(it, "alice"))), [(200, 140); 2]);
    }
}

/// The other worker is a process of its own: a child that another test starts would hold this one's locks
/// for a moment.
#[test]
fn a_limit_goes_with_its_last_worker() {
    let place = Place::new();
    let survivor = builder(Quota::per_day(100)).open(&place.path).unwrap();
    survivor.check_n("alice", 60).unwrap();
    let [first, second] = [0; 2].map(|_| {
        let mut worker = Worker::start(&[], &place.path);
        assert_eq!(worker.ask("open 200/day token-bucket 100"), "ok");
        worker
    });
    let a_second_later = || {
        std::thread::sleep(Duration::from_millis(1_010));
        (remaining(&survivor, "alice"), count(&survivor))
    };
    drop(first);
    assert_eq!(a_second_later(), (140, 200));
    drop(second);
    assert_eq!(a_second_later(), (40, 100));
}

#[test]
fn a_quota_that_was_set_outlasts_its_process_but_not_the_next_opening() {
    let place = Place::new();
    let worker = place.open("100/day");
    place.open("100/day").set_quota(Quota::per_day(5)).unwrap();
    place.run_on(&worker);
    assert_eq!(count(&worker), 5);
    place.open("100/day");
    assert_eq!(count(&worker), 100);
}

#[test]
fn a_limit_that_the_states_cannot_hold_is_refused() {
    let (place, quota) = (Place::new(), Quota::per_day(10));
    place.open("10/day").check("alice").unwrap();
    let refused =
        |kind, words, builder: Builder<str>| assert_refused(&place.path, kind, words, || builder.open(&place.path));
    let window = quota.with_algorithm(Algorithm::FixedWindow);
    refused(ErrorKind::Mismatch, "is for token-bucket, not fixed-window", builder(window));
    refused(ErrorKind::Mismatch, "not adjustable token-bucket", builder(quota).adjustable());
    refused(ErrorKind::OutOfRange, "choose another path", builder(Quota::per_second(1 << 30)));
}

#[test]
fn a_file_that_was_removed_or_replaced_is_reported() {
    let place = Place::new();
    let limiter = place.open("10/day");
    limiter.verify_file().unwrap();
    fs::remove_file(&place.path).unwrap();
    assert_eq!(limiter.verify_file().unwrap_err().kind(), ErrorKind::Storage);
    let change = || limiter.set_quota(Quota::per_day(5)).unwrap_err().to_string();
    assert!(change().contains("removed or replaced"));
    let newcomer = place.open("10/day");
    assert!(change().contains("removed or replaced"));
    assert_eq!([&limiter, &newcomer].map(count), [10, 10]);
}

#[test]
fn checks_alone_log_once_that_their_file_was_removed_or_replaced() {
    for is_replaced in [false, true] {
        let (place, log) = (Place::new(), tempfile::NamedTempFile::new().unwrap());
        let (limiter, subscriber) =
            (place.open("10/day"), tracing_subscriber::fmt().with_writer(log.reopen().unwrap()));
        let lines_after_a_while = || {
            (0..3).for_each(|_| place.run_on(&limiter));
            fs::read_to_string(&log).unwrap().matches("removed or replaced").count()
        };
        tracing::subscriber::with_default(subscriber.finish(), || {
            assert_eq!(lines_after_a_while(), 0);
            fs::remove_file(&place.path).unwrap();
            let _newcomer = is_replaced.then(|| place.open("10/day"));
            assert_eq!(lines_after_a_while(), 1);
        });
    }
}

#[test]
fn a_process_with_no_log_says_on_standard_error_that_its_file_was_removed() {
    let place = Place::new();
    let errors = place.directory.path().join("errors");
    let mut worker = Worker::start(&["sh", "-c", "exec \"$@\" 2>\"$0\"", errors.to_str().unwrap()], &place.path);
    assert_eq!(worker.ask("open 10/day token-bucket 100"), "ok");
    fs::remove_file(&place.path).unwrap();
    std::thread::sleep(Duration::from_millis(1_010));
    assert_eq!(worker.ask("take 1 1"), "1");
    assert!(fs::read_to_string(errors).unwrap().contains("removed or replaced"));
}

#[test]
fn an_opening_with_the_quota_that_was_set_makes_it_go_with_its_last_worker() {
    let place = Place::new();
    let survivor = builder(Quota::per_day(100)).open(&place.path).unwrap();
    builder(Quota::per_day(100)).open(&place.path).unwrap().set_quota(Quota::per_day(5)).unwrap();
    assert_eq!(Worker::start(&[], &place.path).ask("open 5/day token-bucket 100"), "ok");
    std::thread::sleep(Duration::from_millis(1_010));
    assert_eq!((remaining(&survivor, "alice"), count(&survivor)), (100, 100));
}

#[test]
fn adjustable_windows_refuse_another_period_so_that_a_limit_for_one_key_keeps_its_meaning() {
    let period = HOUR * 5 / 6;
    for (kind, shorter) in kinds(1_000, HOUR).zip(kinds(20, period)).filter(|(kind, _)| keeps_period(*kind)) {
        let place = Place::new();
        let shorter =
            if kind.0.is_monthly() { Quota::new(20, period).with_algorithm(kind.0.algorithm()) } else { shorter.0 };
        let open = |quota| builder_of((quota, true)).clock(place.clock.clone()).open(&place.path);
        let (old, other) = (open(kind.0).unwrap(), open(kind.0).unwrap());
        let kept = old.with_quota(kind.0).unwrap();
        kept.check_n("alice", 1_000).unwrap();
        assert_refused(&place.path, ErrorKind::Mismatch, "keep the period", || open(shorter));
        assert_refused(&place.path, ErrorKind::Mismatch, "keep the period", || {
            other.set_quota(shorter).map(|()| other)
        });
        place.clock.advance(period + HOUR / 12);
        assert!(kept.check("alice").is_err(), "{kind:?}");
    }
}

#[test]
fn an_idle_key_keeps_its_overdraft_through_a_later_deploy() {
    let place = Place::new();
    place.open("50/month");
    assert_eq!(place.open("10/month").charge("alice", 45).unwrap().overdrawn(), 35);
    place.clock.advance(40 * DAY);
    assert_eq!(place.open("20/month").peek("alice", 0).unwrap().overdrawn(), 15);
}
