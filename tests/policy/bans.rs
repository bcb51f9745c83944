//! Bans, in memory and in a directory.

use std::net::Ipv4Addr;
use std::time::Duration;

use weirgate::policy::{BanTarget, ErrorKind, Policy, Request};

use crate::{from, frozen, on_clock, rule, user};

const HOUR: Duration = Duration::from_secs(3600);

fn rules(more: &str) -> String {
    format!("{more}\n{}", rule("r", "'user'", "1000000/s", ""))
}

fn ban(policy: &Policy, ip: &str) -> BanTarget {
    policy.ban(&BanTarget::ip(ip), HOUR).unwrap().target
}

fn blocks(policy: &Policy, ip: &str) -> bool {
    policy.check(&from(ip)).is_blocked()
}

#[test]
fn a_ban_blocks_as_deny_does_until_it_ends_and_outlives_a_reload() {
    let text = rules("[exempt]\nusers = ['mallory']");
    let (policy, clock) = on_clock(&text);
    ban(&policy, "203.0.113.9/22");
    policy.ban(&BanTarget::user("mallory"), 2 * HOUR).unwrap();
    policy.reload(text.parse().unwrap()).unwrap();
    for ip in ["203.0.112.0", "203.0.115.255", "::ffff:203.0.113.1", "64:ff9b::203.0.113.1"] {
        assert!(blocks(&policy, ip), "{ip}");
    }
    assert!(!blocks(&policy, "203.0.116.0") && policy.check(&user("Mallory")).is_allowed());
    assert!(policy.peek(&user("mallory")).unwrap().verdict().is_blocked());
    assert!(!policy.snapshot().lacks_address(&Request::new()));
    assert_eq!((policy.stats().unmatched.blocked, policy.stats().bans), (4, 2));

    clock.advance(HOUR - Duration::from_nanos(1));
    assert!(blocks(&policy, "203.0.113.1"));
    clock.advance(Duration::from_nanos(1));
    assert!(!blocks(&policy, "203.0.113.1") && policy.check(&user("mallory")).is_blocked());
    let left = Vec::from_iter(policy.bans().unwrap().into_iter().map(|ban| (ban.target, ban.ends_in)));
    assert_eq!(left, [(BanTarget::user("mallory"), HOUR)]);
    assert_eq!([(); 2].map(|()| policy.unban(&left[0].0).unwrap()), [true, false]);
    assert!(policy.check(&user("mallory")).is_allowed());
}

#[test]
fn an_address_stands_for_its_client() {
    let policy = frozen(&rules("[client]\nipv4_prefix = 30"));
    for (given, banned) in [
        ("2001:db8:1:2::7", "2001:db8:1:2::/64"),
        (" ::ffff:192.0.2.7 ", "192.0.2.4/30"),
        ("198.51.100.7/32", "198.51.100.7/32"),
    ] {
        assert_eq!(ban(&policy, given), BanTarget::ip(banned));
    }
    assert!(blocks(&policy, "2001:db8:1:2:ffff::") && !blocks(&policy, "2001:db8:1:3::"));
    assert!(blocks(&policy, "198.51.100.7") && !blocks(&policy, "198.51.100.6"));
    for listed in policy.bans().unwrap() {
        assert!(policy.unban(&listed.target).unwrap(), "{listed:?}");
    }
    assert_eq!(policy.bans().unwrap(), []);
}

#[test]
fn mistakes_and_a_ban_too_many_are_refused() {
    let (policy, clock) = on_clock(&rules(""));
    let refusal = |target, duration| {
        let error = policy.ban(&target, duration).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadRequest);
        error.to_string()
    };
    for (target, duration, cause) in [
        (BanTarget::ip("0.0.0.0/0"), HOUR, "wider than a /8"),
        (BanTarget::ip("::ffff:0:0/96"), HOUR, "wider than a /8"),
        (BanTarget::ip("2000::/3"), HOUR, "wider than a /16"),
        (BanTarget::ip("203.0.113"), HOUR, "no address or network"),
        (BanTarget::user(""), HOUR, "1 to 256 bytes"),
        (BanTarget::user("a"), Duration::ZERO, "366 days"),
        (BanTarget::user("a"), Duration::MAX, "366 days"),
    ] {
        assert!(refusal(target, duration).contains(cause), "{cause}");
    }
    for user in 0..50_000 {
        policy.ban(&BanTarget::user(user.to_string()), HOUR).unwrap();
    }
    assert!(refusal(BanTarget::user("one more"), HOUR).contains("50000 bans"));
    policy.ban(&BanTarget::user("7"), 2 * HOUR).unwrap();
    clock.advance(HOUR);
    policy.ban(&BanTarget::user("one more"), HOUR).unwrap();
    assert_eq!(policy.stats().bans, 2);
}

/// Bans and lifts at random through either policy, often enough for several compactions, and checks both.
fn agree_with_a_plain_list(policies: [&Policy; 2], clock: &weirgate::ManualClock) {
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), Vec::<(u32, u32, Duration)>::new());
    for _ in 0..1_500 {
        let (policy, now, free) = (policies[rng.usize(..2)], clock.now(), [0, 3, 8, 9][rng.usize(..4)]);
        let start = (0x0a00_0000 | rng.u32(..32) << 9 | rng.u32(..2)) >> free << free;
        let target = BanTarget::ip(format!("{}/{}", Ipv4Addr::from(start), 32 - free));
        let old = model.extract_if(.., |ban| (ban.0, ban.1) == (start, free)).next();
        if rng.bool() {
            assert_eq!(policy.unban(&target).unwrap(), old.is_some_and(|old| old.2 > now));
        } else {
            model.push((start, free, now + policy.ban(&target, HOUR * rng.u32(1..60)).unwrap().ends_in));
        }
        clock.advance(HOUR);
        model.retain(|ban| ban.2 > clock.now());
        for ip in [start, start + 7, start + 300, 0x0a00_0000 | rng.u32(..1 << 14)] {
            let is_banned = model.iter().any(|&(start, free, _)| ip >> free << free == start);
            let request = Request::new().ip(Ipv4Addr::from(ip));
            assert_eq!(policies.map(|policy| policy.check(&request).is_blocked()), [is_banned; 2]);
        }
    }
    assert_eq!(policies.map(|policy| policy.bans().unwrap().len()), [model.len(); 2]);
}

#[test]
fn memory_agrees_with_a_plain_list() {
    let (policy, clock) = on_clock(&rules(""));
    agree_with_a_plain_list([&policy, &policy], &clock);
}

#[cfg(all(feature = "file", target_os = "linux"))]
mod in_a_directory {
    use std::fs;

    use super::*;

    fn open(directory: &tempfile::TempDir) -> Policy {
        Policy::open(rules("").parse().unwrap(), directory).unwrap()
    }

    #[test]
    fn two_policies_agree_with_a_plain_list_and_the_file_stays_short() {
        let (directory, clock) = (tempfile::tempdir().unwrap(), weirgate::ManualClock::new());
        let open = || Policy::open_with_clock(rules("").parse().unwrap(), &directory, clock.clone()).unwrap();
        agree_with_a_plain_list([&open(), &open()], &clock);
        assert!(fs::read_to_string(directory.path().join("bans.v1")).unwrap().lines().count() <= 256);
    }

    #[test]
    fn a_crowd_loses_no_ban_and_never_lets_a_banned_client_in() {
        let directory = tempfile::tempdir().unwrap();
        let watcher = open(&directory);
        ban(&watcher, "192.0.2.1");
        std::thread::scope(|scope| {
            let writers = [0, 1, 2].map(|writer| {
                let policy = open(&directory);
                scope.spawn(move || {
                    for round in 0..200 {
                        ban(&policy, &format!("10.0.{writer}.{}", round % 10));
                    }
                })
            });
            while !writers.iter().all(|writer| writer.is_finished()) {
                assert!(blocks(&watcher, "192.0.2.1"));
            }
        });
        assert_eq!(watcher.stats().bans, 31);
    }

    #[test]
    fn the_retry_of_an_unban_whose_writer_was_killed_reaches_the_others() {
        let directory = tempfile::tempdir().unwrap();
        let (watcher, retrier, file) = (open(&directory), open(&directory), directory.path().join("bans.v1"));
        let [lifted, _] = ["192.0.2.1", "192.0.2.2"].map(|ip| ban(&watcher, ip));
        assert!(blocks(&watcher, "192.0.2.1"));
        fs::write(&file, fs::read_to_string(&file).unwrap() + "ip 192.0.2.1/32 0 1f\n").unwrap();
        assert!(!retrier.unban(&lifted).unwrap());
        assert_eq!(["192.0.2.1", "192.0.2.2"].map(|ip| blocks(&watcher, ip)), [false, true]);
    }

    #[test]
    fn bans_outlive_a_restart_and_a_writer_that_was_killed() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("bans.v1");
        open(&directory).ban(&BanTarget::user("a b\n%"), HOUR).unwrap();
        let stored = "ip 192.0.2.0/24 9000000000000000000 1f\nnonsense\nip 198.51.100.0/24 90000";
        fs::write(&file, fs::read_to_string(&file).unwrap() + stored).unwrap();
        ban(&open(&directory), "203.0.113.7");

        let policy = open(&directory);
        assert!(policy.check(&user("a b\n%")).is_blocked());
        assert_eq!(["192.0.2.9", "198.51.100.9", "203.0.113.7"].map(|ip| blocks(&policy, ip)), [true, false, true]);

        fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap();
        let error = Policy::open(rules("").parse().unwrap(), &directory).unwrap_err();
        assert!(error.to_string().contains("bans.v1"), "{error}");
    }
}
