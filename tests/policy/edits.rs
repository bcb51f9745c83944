//! An edit that gives a rule other tables: by restart, beside the old version, in a crowd and under SIGKILL.
//! `scenarios::edits` has what holds after a reload on every store.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use weirgate::policy::{Config, Settlement};

use super::directory::{Machine, eventually, remaining};
use super::scenarios::edits::{rates, shapes};
use super::*;

/// The two shapes of each rate that a file can hold.
fn versions() -> impl Iterator<Item = [String; 2]> {
    rates().filter(|limit| !limit.contains("log")).map(|limit| shapes(&limit).map(text))
}

fn text(rule: String) -> String {
    format!("rule = [{{ max_keys = 500, {rule} }}]")
}

fn admitted(policy: &Policy, request: Request<'_>, times: usize) -> usize {
    run(policy, vec![request; times]).matches('A').count()
}

#[test]
fn a_restart_carries_the_usage_and_the_old_file_goes_once_it_has_refilled() {
    for [plain, adjustable] in versions() {
        let machine = Machine::new();
        for (text, left) in [(&plain, 10), (&adjustable, 7), (&plain, 4), (&adjustable, 1)] {
            let policy = machine.open(text);
            assert_eq!((remaining(&policy, user("al")), policy.state_warnings()), (vec![left], vec![]), "{text}");
            admitted(&policy, user("al"), 3);
        }
        machine.clock.advance(Duration::from_secs(40 * 86_400));
        eventually(|| machine.try_open(&adjustable).is_ok() && machine.tables() == ["r.1"]);
    }
}

#[test]
fn two_versions_that_run_side_by_side_hold_one_limit() {
    for versions in versions().flat_map(|[one, other]| [[one.clone(), other.clone()], [other, one]]) {
        let machine = Machine::new();
        let old = machine.open(&versions[0]);
        assert_eq!(admitted(&old, user("al"), 2), 2);
        let (new, restarted) = (machine.open(&versions[1]), machine.open(&versions[0]));
        let answers: String =
            (0..4).flat_map(|_| [&new, &old, &restarted]).map(|policy| run(policy, [user("al")])).collect();
        assert_eq!(answers, "AAAAAAAADDDD", "{}", versions[1]);
        new.reset(&user("al").rules(&["r"])).unwrap();
        assert_eq!([&old, &new, &restarted].map(|policy| remaining(policy, user("al"))), [[10]; 3]);
    }
}

#[test]
fn what_the_old_version_adds_to_one_plan_counts_in_the_sum() {
    let [plain, adjustable] = shapes("limit = '10/month', plans.pro = '20/month'").map(text);
    let (machine, pro) = (Machine::new(), user("al").plan("pro"));
    let old = machine.open(&plain);
    assert_eq!([admitted(&old, user("al"), 6), admitted(&old, pro, 2)], [6, 2]);
    let new = machine.open(&adjustable);
    assert_eq!([admitted(&new, pro, 1), admitted(&old, pro, 3), admitted(&new, pro, 20)], [1, 3, 8]);
}

#[test]
fn a_place_that_the_old_version_gives_back_is_free_in_the_new() {
    let (machine, plain) = (Machine::new(), "name = 'r', by = ['user'], concurrent = 1");
    let [old, new] = [plain.into(), format!("{plain}, overrides.bo = 2")].map(|rule| machine.open(&text(rule)));
    for (holder, other, settler) in [(&old, &new, &old), (&old, &new, &new), (&new, &old, &new), (&old, &new, &old)] {
        let permit = holder.try_check(&user("al")).unwrap().into_permit().unwrap();
        assert_eq!(run(other, [user("al")]), "D");
        settler.settle(&Request::new(), &Settlement::new().permit(&permit)).unwrap();
    }
}

/// Spends each key's ten units from four threads, which take turns with the policies. Returns what each key got.
fn crowd(policies: &[&Policy], names: &[String]) -> Vec<usize> {
    let spend = |first: usize| {
        let policy = policies[first % policies.len()];
        Vec::from_iter(names.iter().map(|name| admitted(policy, user(name), 6)))
    };
    let spent =
        thread::scope(|scope| [0, 1, 2, 3].map(|first| scope.spawn(move || spend(first))).map(|it| it.join().unwrap()));
    (0..names.len()).map(|key| spent.iter().map(|of_thread| of_thread[key]).sum()).collect()
}

#[test]
fn a_crowd_that_races_for_the_carry_gets_exactly_what_is_left() {
    let names = Vec::from_iter((0..400).map(|n| n.to_string()));
    for ([plain, adjustable], stays) in versions().flat_map(|texts| [(texts.clone(), false), (texts, true)]) {
        let machine = Machine::new();
        let old = machine.open(&plain);
        names.iter().for_each(|name| assert_eq!(admitted(&old, user(name), 3), 3));
        let old = stays.then_some(old);
        let new = machine.open(&adjustable);
        let policies = Vec::from_iter(old.iter().chain([&new]));
        let spent = crowd(&policies, &names);
        // A request that loses the race for the last unit is undone, and may meanwhile have kept another out.
        let late = names.iter().map(|name| admitted(&new, user(name), 9));
        assert!(spent.iter().zip(late).all(|(spent, late)| spent + late == 7), "{adjustable}: {spent:?}");
    }
}

#[test]
fn edits_in_the_middle_of_a_crowd_let_nobody_over_the_limit() {
    let names = Vec::from_iter((0..400).map(|n| n.to_string()));
    for limit in rates() {
        let (versions, done) =
            (shapes(&limit).map(|rule| text(rule).parse::<Config>().unwrap()), AtomicBool::new(false));
        let policy = Policy::with_clock(versions[0].clone(), ManualClock::new()).unwrap();
        assert!(policy.check(&user("first")).is_allowed());
        let spent = thread::scope(|scope| {
            let edits = versions.iter().cycle().take_while(|_| !done.load(Relaxed));
            scope.spawn(|| edits.for_each(|version| drop(policy.reload(version.clone()).unwrap())));
            let spent = crowd(&[&policy], &names);
            done.store(true, Relaxed);
            spent
        });
        // Only a request that is in flight during an edit can count twice.
        assert!(spent.iter().all(|spent| *spent <= 10) && spent.iter().sum::<usize>() >= 3_900, "{limit}: {spent:?}");
    }
}

const KILLED: &str = "WEIRGATE_TEST_KILLED_IN";

#[test]
fn a_process_that_is_killed_while_it_carries_loses_and_doubles_nothing() {
    let [plain, adjustable] = shapes("limit = '10/3000days', plans.pro = '20/3000days', algorithm = 'sliding-window'")
        .map(|rule| text(rule).replace("500", "20000"));
    let names = Vec::from_iter((0..20_000).map(|n| n.to_string()));
    let open = |text: &str, directory: &std::path::Path| Policy::open(text.parse().unwrap(), directory).unwrap();
    if let Some(directory) = std::env::var_os(KILLED) {
        let policy = open(&adjustable, directory.as_ref());
        println!("carrying");
        return names.iter().for_each(|name| drop(remaining(&policy, user(name))));
    }
    let directory = Machine::new().directory;
    let old = open(&plain, directory.path());
    names.iter().for_each(|name| assert_eq!(run(&old, [user(name).cost(3), user(name).plan("pro").cost(2)]), "AA"));
    for round in 0..5 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--nocapture", "a_process_that_is_killed_while"]).env(KILLED, directory.path());
        let mut child = child.stdout(Stdio::piped()).spawn().unwrap();
        assert!(BufReader::new(child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with("carrying")));
        thread::sleep(Duration::from_millis(3 + 10 * round));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let new = open(&adjustable, directory.path());
    names.iter().for_each(|name| assert_eq!(remaining(&new, user(name)), [5]));
}

#[tokio::test]
async fn a_faster_limit_keeps_its_retry_time_and_its_rate() {
    super::scenarios::edits::a_faster_limit_keeps_its_retry_time_and_its_rate::<Policy>().await;
}
