//! A bad deploy that is rolled back, a start that fails and a restored backup lose no usage.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use weirgate::policy::{Change, ErrorKind};

use super::directory::{Machine, by_user, eventually, remaining};
use super::*;

const DAY: Duration = Duration::from_secs(86_400);

fn good() -> String {
    by_user("quota", "3/month", "plans = { pro = '5/month' }\nlockout = '1day'")
}

fn bad_deploys() -> [String; 6] {
    [
        rule("other", "", "9/s", ""),
        good().replace("quota", "qouta"),
        good().replace("month", "M"),
        good().replace("'user'", "'ip'"),
        by_user("quota", "3/month", ""),
        by_user("quota", "3/month", "plans = { por = '5/month' }"),
    ]
}

fn spend(policy: &Policy) {
    assert_eq!(run(policy, [user("al"), user("al").plan("pro"), user("al").plan("pro")]), "AAA");
    assert_eq!(run(policy, [user("bo"); 4]), "AAAD");
}

#[track_caller]
fn assert_spent(policy: &Policy) {
    assert_eq!([user("al"), user("al").plan("pro")].map(|request| remaining(policy, request)), [[2], [3]]);
    assert_eq!(policy.check(&user("bo")).denied().unwrap().reason(), weirgate::Reason::LockedOut);
}

#[test]
fn a_rollback_finds_the_usage_by_reload_and_by_restart() {
    for bad in bad_deploys() {
        let machine = Machine::new();
        for policy in [frozen(&good()), machine.open(&good())] {
            spend(&policy);
            for text in [&bad, &bad, &good()] {
                policy.reload(text.parse().unwrap()).unwrap();
            }
            assert_spent(&policy);
        }
        drop([machine.open(&bad), machine.open(&bad)]);
        assert_spent(&machine.open(&good()));
    }
}

#[test]
fn a_removed_rule_is_kept_until_it_has_refilled_and_no_longer() {
    let (machine, other) = (Machine::new(), rule("other", "", "9/s", ""));
    let in_memory = Policy::with_clock(good().parse().unwrap(), machine.clock.clone()).unwrap();
    for policy in [in_memory, machine.open(&good())] {
        let reload = |text: &str| policy.reload(text.parse().unwrap()).unwrap().rules;
        spend(&policy);
        assert_eq!(reload(&other)[1], ("quota".into(), Change::Removed));
        assert_eq!(reload(&good())[0].1, Change::Restored);
        reload(&other);
        machine.clock.advance(31 * DAY);
        assert_eq!([reload(&other), reload(&good())].map(|rules| rules[0].1.clone()), [Change::Kept, Change::Added]);
    }
    eventually(|| machine.try_open(&other).is_ok() && machine.tables() == ["other.1"]);
}

#[test]
fn a_start_says_that_a_rule_starts_fresh() {
    for fresh in [good().replace("month", "M"), good().replace("'user'", "'ip'")] {
        let machine = Machine::new();
        spend(&machine.open(&good()));
        let warnings = machine.open(&fresh).state_warnings();
        assert!(matches!(&warnings[..], [only] if only.contains("\"quota\" starts fresh")), "{warnings:?}");
        assert_eq!(machine.open(&good()).state_warnings(), [""; 0]);
    }
}

#[test]
fn a_start_that_fails_leaves_the_files_and_their_limits() {
    let machine = Machine::new();
    spend(&machine.open(&good()));
    let (files, shorter) = (machine.tables(), by_user("quota", "3/s", "algorithm = 'fixed-window'"));
    let failing = shorter + &by_user("new", "1/s", "") + &by_user("log", "1/s", "algorithm = 'sliding-log'");
    assert!(machine.try_open(&failing).is_err());
    assert_eq!(machine.tables(), files);
    machine.clock.advance(Duration::from_secs(60));
    assert_spent(&machine.open(&good()));
}

#[test]
fn a_directory_that_lacks_its_control_file_is_refused_until_that_is_back() {
    let machine = Machine::new();
    spend(&machine.open(&good()));
    let (control, files) = (machine.directory.path().join("policy.table"), machine.tables());
    let bytes = fs::read(&control).unwrap();
    fs::remove_file(&control).unwrap();
    let error = machine.try_open(&good()).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("policy.table is missing"), "{error}");
    assert!(machine.tables() == files && !control.exists());
    fs::write(&control, bytes).unwrap();
    assert_spent(&machine.open(&good()));
}

/// The commands are those of the manual.
#[test]
fn a_directory_is_backed_up_and_restored_while_it_is_in_use() {
    let manual = include_str!("../../docs/processes.md").split_once("## Back up and restore").unwrap().1;
    let home = tempfile::tempdir_in("/dev/shm").unwrap();
    let shell = |block: usize| {
        let commands = manual.split("```sh").nth(block).unwrap().split("```").next().unwrap();
        assert!(Command::new("sh").args(["-ec", commands]).current_dir(&home).status().unwrap().success());
    };
    let text = by_user("r", "1000000/300days", "max_keys = 2000");
    let open = || Policy::open(text.parse().unwrap(), home.path().join("state")).unwrap();
    let (policy, names, done) = (open(), Vec::from_iter((0..1_000).map(|n| n.to_string())), AtomicBool::new(false));
    let spend = |cost| names.iter().for_each(|name| assert!(policy.check(&user(name).cost(cost)).is_allowed()));
    let has_usage = |policy: &Policy| names.iter().all(|name| remaining(policy, user(name))[0] < 600_000);
    spend(500_000);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                spend(1)
            }
        });
        shell(1);
        done.store(true, Relaxed);
    });

    names.iter().for_each(|name| policy.reset(&user(name).rules(&["r"])).unwrap());
    shell(2);
    assert!(policy.stats().lost_files == 2 && has_usage(&open()) && !has_usage(&policy));
    policy.reload(text.parse().unwrap()).unwrap();
    assert!(policy.stats().lost_files == 0 && has_usage(&policy));
    assert!(
        policy.check(&user("new").cost(1_000_000)).is_allowed() && !open().check(&user("new").cost(1_000)).is_allowed()
    );
}

#[test]
fn a_child_that_is_forked_during_a_reload_can_reload() {
    unsafe extern "C" {
        fn fork() -> i32;
        fn alarm(seconds: u32) -> u32;
        fn waitpid(child: i32, status: &mut i32, options: i32) -> i32;
        safe fn _exit(status: i32) -> !;
    }
    let versions = ["5/day", "6/day"].map(|limit| by_user("r", limit, "").parse::<weirgate::policy::Config>().unwrap());
    let machine = Machine::new();
    for policy in [frozen(&by_user("r", "5/day", "")), machine.open(&by_user("r", "5/day", ""))] {
        let done = AtomicBool::new(false);
        let reload = |turn: usize| policy.reload(versions[turn % 2].clone()).is_ok();
        assert!(reload(1));
        let child = |turn| {
            let mut status = 0;
            // SAFETY: the child only reloads and exits, and the parent waits for it.
            unsafe {
                match fork() {
                    0 => {
                        alarm(60);
                        _exit((!reload(turn)).into())
                    }
                    child => waitpid(child, &mut status, 0),
                };
            }
            status
        };
        let failed = std::thread::scope(|scope| {
            scope.spawn(|| {
                for turn in (0..).take_while(|_| !done.load(Relaxed)) {
                    reload(turn);
                    std::thread::sleep(Duration::from_micros(50));
                }
            });
            let failed = (0..40).map(child).find(|status| *status != 0);
            done.store(true, Relaxed);
            failed
        });
        assert_eq!(failed, None);
    }
}
