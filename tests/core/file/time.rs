//! Processes agree on the time, and a reboot counts as refill.

use super::{processes::Worker, *};

/// Far more than a loaded machine needs to start a process, and far less than any error that is looked for.
const SLACK: Duration = Duration::from_secs(120);

#[track_caller]
fn assert_near(found: Duration, expected: Duration) {
    assert!(found.abs_diff(expected) < SLACK, "{found:?} is not {expected:?}");
}

fn reset_after(worker: &mut Worker) -> Duration {
    Duration::from_millis(worker.ask("reset").parse().unwrap())
}

/// Has a process under `wrapper` and a plain one each create a bucket, which the other must see as half empty.
fn assert_agrees(wrapper: &[&str]) {
    for wrappers in [[wrapper, &[]], [&[], wrapper]] {
        let place = Place::new();
        let [mut first, mut second] = wrappers.map(|wrapper| Worker::start(wrapper, &place.path));
        let open = "open 2/day token-bucket 10";
        assert_eq!([first.ask(open), first.ask("take 1 1"), second.ask(open)], ["ok", "1", "ok"]);
        assert_near(reset_after(&mut second), DAY / 2);
        assert_near(reset_after(&mut first), DAY / 2);
    }
}

#[test]
fn a_time_namespace_changes_nothing() {
    assert_agrees(&["unshare", "--map-root-user", "--time", "--boottime=900000", "--monotonic=77000", "--fork"]);
}

#[test]
fn a_wall_clock_that_is_hours_off_neither_refills_nor_drains_a_bucket() {
    for shift in ["+7h", "-7h"] {
        assert_agrees(&["faketime", "--exclude-monotonic", "-f", shift]);
    }
}

#[test]
fn windows_end_with_the_wall_clock_and_at_one_moment_in_every_process() {
    let place = Place::new();
    let (open, period) = ("open 1/3000days fixed-window 10", 3_000 * DAY);
    let mut plain = Worker::start(&[], &place.path);
    assert_eq!([plain.ask(open), plain.ask("take 1 1")], ["ok", "1"]);
    let unix = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let left = period - Duration::from_secs(unix % period.as_secs());
    assert_near(reset_after(&mut plain), left);
    // A step back is not followed at once, and a step forwards is, in all processes.
    for (shift, expected) in [("-20m", left), ("+20m", left - HOUR / 3)] {
        let mut stepped = Worker::start(&["faketime", "--exclude-monotonic", "-f", shift], &place.path);
        assert_eq!(stepped.ask(open), "ok");
        assert_near(reset_after(&mut stepped), expected);
        assert_near(reset_after(&mut plain), expected);
    }
}

#[test]
fn a_bucket_refills_at_the_rate_of_the_real_clock() {
    let place = Place::new();
    let limiter = builder(Quota::per_hour(1)).open(&place.path).unwrap();
    let (outer, _, inner) = (std::time::Instant::now(), limiter.check("alice").unwrap(), std::time::Instant::now());
    while outer.elapsed() < Duration::from_millis(50) {
        let least = inner.elapsed();
        let refilled = HOUR - limiter.peek("alice", 0).unwrap().reset_after();
        let error = Duration::from_micros(20);
        assert!((least..outer.elapsed() + 2 * error).contains(&(refilled + error)), "{refilled:?} after {least:?}");
    }
}

#[test]
fn time_spent_down_counts_as_refill() {
    let place = Place::new();
    let open = || builder(Quota::per_day(24)).open(&place.path).unwrap();
    open().check_n("alice", 24).unwrap();
    for (down, left) in [(0, 0), (5, 5), (2, 7), (24 * 365 * 30, 24)] {
        reboot(&place.path, HOUR * down);
        assert_eq!(remaining(&open(), "alice"), left);
    }
    // Thirty years down have not used up the ten that states have room for.
    open().check_n("alice", 24).unwrap();
    reboot(&place.path, HOUR);
    assert_eq!(remaining(&open(), "alice"), 1);
}

#[test]
fn a_machine_that_starts_in_1970_keeps_each_debt_and_adds_none() {
    let place = Place::new();
    builder(Quota::per_day(2)).open(&place.path).unwrap().check("0").unwrap();
    reboot(&place.path, Duration::ZERO);
    let mut worker = Worker::start(&["faketime", "--exclude-monotonic", "1970-01-02"], &place.path);
    assert_eq!(worker.ask("open 2/day token-bucket 100"), "ok");
    let owed = reset_after(&mut worker);
    assert!(owed <= DAY / 2 && owed > DAY / 2 - 2 * SLACK, "{owed:?}");
}

#[test]
fn after_a_power_cut_any_mix_of_old_and_new_sectors_opens_and_makes_up_no_debt() {
    for (kind, seed) in kinds(50, 300 * DAY).zip(1..) {
        let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(seed));
        let builder = || builder_of(kind).max_keys(300).when_full(weirgate::WhenFull::Evict);
        let open = |path: &Path| builder().clock(place.clock.clone()).open(path).unwrap();
        let (limiter, mut used, mut versions) = (open(&place.path), [0; 500], Vec::new());
        for _ in 0..6 {
            for key in std::iter::repeat_with(|| random.usize(..500)).take(150) {
                used[key] += u64::from(limiter.check(&key.to_string()).is_ok());
            }
            versions.push(fs::read(&place.path).unwrap());
        }
        let sector = |at: usize| random.choice(&versions).unwrap().chunks(512).nth(at).unwrap();
        let disk: Vec<u8> = (0..versions[0].len().div_ceil(512)).flat_map(sector).copied().collect();
        let path = place.directory.path().join("disk");
        fs::write(&path, disk).unwrap();
        reboot(&path, Duration::ZERO);

        let limiter = open(&path);
        let owed: Vec<_> = (0..500).map(|key| 50 - remaining(&limiter, &key.to_string())).collect();
        assert!(owed.iter().zip(used).all(|(owed, used)| *owed <= used), "{kind:?}");
        assert!(owed.iter().sum::<u64>() > 100, "{kind:?}");
        assert!((0..2_000).all(|key| limiter.check(&key.to_string()).is_ok()), "{kind:?}");
    }
}

#[test]
fn another_boot_id_is_no_reboot_while_the_file_has_a_user() {
    for changing in [0, 1] {
        let place = Place::new();
        let open = || builder(Quota::per_day(24)).open(&place.path).unwrap();
        let host = open();
        host.check_n("alice", 24).unwrap();
        change_word(&place.path, BOOT, |boot| !boot);
        change_word(&place.path, SKEW, |skew| skew.wrapping_add(5 * HOUR.as_nanos() as u64));
        change_word(&place.path, CHANGING, |_| changing);
        let container = open();
        assert_eq!([&host, &container].map(|it| (remaining(it, "alice"), it.state_warning())), [(0, None), (0, None)]);
    }
}

#[test]
fn a_crowd_that_opens_after_a_reboot_does_not_hide_it() {
    let place = Place::new();
    let open = || builder(Quota::per_day(24)).open(&place.path).unwrap();
    for _ in 0..20 {
        open().check_n("alice", 24).unwrap();
        reboot(&place.path, DAY + HOUR);
        let start = std::sync::Barrier::new(4);
        let work = || {
            start.wait();
            assert_eq!(remaining(&open(), "alice"), 24);
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    }
}

/// Release 0.1.1 marks a change with this word alone.
#[test]
fn an_unfinished_change_and_a_reboot_keep_the_usage() {
    let place = Place::new();
    place.open("10/day").check("alice").unwrap();
    change_word(&place.path, CHANGING, |_| 1);
    reboot(&place.path, Duration::ZERO);
    let limiter = place.open("10/day");
    assert_eq!((remaining(&limiter, "alice"), limiter.state_warning()), (9, None));
}

#[test]
fn usage_that_is_forgotten_with_half_written_settings_is_reported() {
    let place = Place::new();
    place.open("10/day").check("alice").unwrap();
    change_word(&place.path, CHANGING, |_| 1);
    change_word(&place.path, REGION + 24, |rate| !rate);
    reboot(&place.path, Duration::ZERO);
    let limiter = place.open("10/day");
    assert!(limiter.state_warning().unwrap().contains("has forgotten all usage"));
    assert_eq!((remaining(&limiter, "alice"), place.open("10/day").state_warning()), (10, None));
}
