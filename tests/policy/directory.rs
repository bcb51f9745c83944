//! A policy on a directory. Each `Policy` here stands for a process: they share nothing but the files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weirgate::policy::{Change, Config, Decision, Error, ErrorKind, Settlement};

use super::scenarios::{self, Subject};
use super::*;

pub(super) struct Machine {
    pub(super) directory: TempDir,
    pub(super) clock: ManualClock,
}

impl Machine {
    pub(super) fn new() -> Self {
        let clock = ManualClock::at(Duration::from_secs(1_800_000_000));
        Self { directory: tempfile::tempdir_in("/dev/shm").unwrap(), clock }
    }

    pub(super) fn try_open(&self, text: &str) -> Result<Policy, Error> {
        Policy::open_with_clock(text.parse().unwrap(), &self.directory, self.clock.clone())
    }

    pub(super) fn open(&self, text: &str) -> Policy {
        self.try_open(text).unwrap()
    }

    /// The names of the tables' files, without their hashes.
    pub(super) fn tables(&self) -> Vec<String> {
        let names =
            fs::read_dir(&self.directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let shorten = |name: String| {
            name.split('.').filter(|part| part.len() != 16 && *part != "table").collect::<Vec<_>>().join(".")
        };
        let mut names: Vec<_> = names.map(shorten).filter(|name| name != "policy").collect();
        names.sort();
        names
    }
}

/// A child that another test starts holds this process's file locks until it has loaded its own program.
#[track_caller]
pub(super) fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20));
    }
}

/// Two processes: the first checks, and the second takes the other verbs.
struct Workers {
    policies: [Policy; 2],
    has_second: AtomicBool,
    _machine: Machine,
}

impl Workers {
    fn other(&self) -> &Policy {
        &self.policies[usize::from(self.has_second.load(Relaxed))]
    }
}

impl Subject for Workers {
    async fn new(config: Config, clock: ManualClock) -> Self {
        let machine = Machine { clock, ..Machine::new() };
        let open = || Policy::open_with_clock(config.clone(), &machine.directory, machine.clock.clone());
        let policies = match open() {
            Ok(first) => [first, open().unwrap()],
            // Some scenarios go through every algorithm. Their round with the one that is refused runs in memory.
            Err(error) => {
                assert!(error.to_string().contains("sliding-log cannot be kept in a file"), "{error}");
                let policy = Policy::with_clock(config, machine.clock.clone()).unwrap();
                [policy.clone(), policy]
            }
        };
        Self { policies, has_second: AtomicBool::new(true), _machine: machine }
    }

    /// A scenario takes this to reload it, which the second process would not follow.
    fn local(&self) -> &Policy {
        self.has_second.store(false, Relaxed);
        &self.policies[0]
    }

    async fn try_check(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.policies[0].try_check(request)
    }

    async fn peek(&self, request: &Request<'_>) -> Result<Decision, Error> {
        self.other().peek(request)
    }

    async fn settle(&self, request: &Request<'_>, settlement: &Settlement<'_>) -> Result<(), Error> {
        self.other().settle(request, settlement)
    }

    async fn reset(&self, request: &Request<'_>) -> Result<(), Error> {
        self.other().reset(request)
    }

    async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.other().refund(request)
    }
}

scenarios::test_scenarios!(Workers);

pub(super) fn remaining(policy: &Policy, request: Request<'_>) -> Vec<u64> {
    policy.peek(&request).unwrap().rules().iter().map(|rule| rule.remaining().unwrap()).collect()
}

pub(super) fn by_user(name: &str, limit: &str, more: &str) -> String {
    rule(name, "'user'", limit, more)
}

#[test]
fn a_crowd_of_processes_gets_exactly_the_limit_on_the_real_clock() {
    let directory = Machine::new().directory;
    let path = directory.path().join("missing/state");
    let text = by_user("user", "30/300days", "") + &rule("all", "", "500/300days", "algorithm = 'sliding-window'");
    let work = || {
        let policy = Policy::open(text.parse().unwrap(), &path).unwrap();
        (0..400).filter(|turn| policy.check(&user(&(turn % 10).to_string())).is_allowed()).count()
    };
    let admitted: usize =
        std::thread::scope(|scope| [0; 4].map(|_| scope.spawn(work)).map(|it| it.join().unwrap())).iter().sum();
    assert_eq!((admitted, fs::metadata(&path).unwrap().mode() & 0o777), (300, 0o700));
    assert_eq!(remaining(&Policy::open(text.parse().unwrap(), &path).unwrap(), user("new")), [30, 200]);
}

#[test]
fn a_permit_and_a_lockout_outlast_a_restart() {
    let machine = Machine::new();
    let text =
        by_user("login", "1/h", "lockout = '5h'") + "[[rule]]\nname = 'jobs'\nby = []\nconcurrent = 1\nmax_keys = 1";
    let permit = machine.open(&text).try_check(&user("al")).unwrap().into_permit().unwrap();
    assert_eq!(run(&machine.open(&text), [user("al"), user("bo")]), "DD");
    machine.open(&text).settle(&user("al"), &Settlement::new().permit(&permit)).unwrap();
    assert_eq!(run(&machine.open(&text), [user("bo")]), "A");
    machine.clock.advance(Duration::from_secs(2 * 3_600));
    assert_eq!(machine.open(&text).check(&user("al")).denied().unwrap().reason(), weirgate::Reason::LockedOut);
}

#[test]
fn in_a_rolling_deploy_both_versions_keep_the_usage_and_the_limits_of_the_survivor_prevail() {
    let machine = Machine::new();
    let versions = [
        by_user("api", "10/day", "") + &by_user("old", "9/day", ""),
        by_user("api", "20/day", "") + &by_user("new", "8/day", ""),
    ];
    let old = machine.open(&versions[0]);
    assert_eq!(run(&old, [user("al"); 4]), "AAAA");
    let new = machine.open(&versions[1]);
    assert_eq!([&old, &new].map(|policy| remaining(policy, user("al"))), [[16, 5], [16, 8]]);
    assert_eq!(machine.tables(), ["api.1", "new.1", "old.1"]);

    // An old worker is started once more, and then all of them end.
    let straggler = machine.open(&versions[0]);
    assert_eq!(remaining(&new, user("al")), [6, 8]);
    drop((old, straggler));
    eventually(|| {
        machine.clock.advance(Duration::from_millis(1));
        remaining(&new, user("al")) == [16, 8]
    });
    machine.clock.advance(Duration::from_secs(86_400));
    eventually(|| new.reload(versions[1].parse().unwrap()).is_ok() && machine.tables() == ["api.1", "new.1"]);
}

#[test]
fn a_rule_whose_states_change_their_meaning_gets_a_file_of_its_own() {
    let machine = Machine::new();
    let old = machine.open(&by_user("r", "10/day", ""));
    assert_eq!(run(&old, [user("al"); 4]), "AAAA");
    for (text, left) in [
        (by_user("r", "10/day", "algorithm = 'fixed-window'"), 10),
        (rule("r", "'user', 'endpoint'", "10/day", ""), 10),
        (by_user("r", "1000000000/s", ""), 1_000_000_000),
    ] {
        let (new, request) = (machine.open(&text), user("al").method("GET").path("/"));
        assert!(new.check(&request).is_allowed());
        assert_eq!([&machine.open(&text), &old].map(|policy| remaining(policy, request)), [[left - 1], [6]], "{text}");
    }
}

/// A version whose file cannot hold the limit of `canary()`, while the canary's can hold this one.
fn stable() -> String {
    by_user("r", "10/day", "algorithm = 'sliding-window'")
}

fn canary() -> String {
    by_user("r", "1000000/day", "algorithm = 'sliding-window'")
}

fn reloaded(policy: &Policy, text: &str) -> Change {
    policy.reload(text.parse().unwrap()).unwrap().rules[0].1.clone()
}

#[test]
fn workers_with_one_limit_count_in_one_file_whatever_a_canary_does() {
    let machine = Machine::new();
    let worker = machine.open(&stable());
    assert_eq!(run(&worker, [user("al"); 4]), "AAAA");
    let tried = machine.open(&canary());
    assert_eq!(machine.tables(), ["r.1", "r.2"]);
    assert_eq!(remaining(&machine.open(&stable()), user("al")), [6]);
    assert_eq!((reloaded(&worker, &stable()), remaining(&worker, user("al"))), (Change::Kept, vec![6]));

    // A limit that nobody has yet stays in the worker's own file, and the canary follows it there.
    let next = stable().replace("10/day", "12/day");
    assert_eq!((reloaded(&worker, &next), remaining(&worker, user("al"))), (Change::Kept, vec![8]));
    assert_eq!(reloaded(&tried, &next), Change::Kept);
    assert_eq!(remaining(&tried, user("al")), [8]);
}

#[test]
fn the_file_of_a_canary_that_was_rolled_back_does_not_take_over() {
    for restarts in [false, true] {
        let machine = Machine::new();
        let worker = machine.open(&stable());
        assert_eq!(run(&worker, [user("al"); 4]), "AAAA");
        drop(machine.open(&canary()));
        machine.clock.advance(Duration::from_secs(1));
        assert_eq!(remaining(&worker, user("al")), [6]);
        // A copy has no locks, not even those that a child of another test has inherited.
        for path in fs::read_dir(&machine.directory).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>() {
            if restarts || path.to_str().unwrap().ends_with(".2.table") {
                let bytes = fs::read(&path).unwrap();
                fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
            }
        }
        assert_eq!(remaining(&machine.open(&stable().replace("10/day", "12/day")), user("al")), [8], "{restarts}");
    }
}

#[test]
fn a_failed_reload_leaves_no_file_and_one_that_finds_its_file_gone_keeps_the_usage() {
    let machine = Machine::new();
    let policy = machine.open(&stable());
    let failing = canary() + &by_user("exact", "1/h", "algorithm = 'sliding-log'");
    eventually(|| policy.reload(failing.parse().unwrap()).is_err() && machine.tables() == ["r.1"]);
    assert_eq!(run(&policy, [user("al"); 4]), "AAAA");
    fs::remove_file(file_of_r(&machine)).unwrap();
    assert_eq!((reloaded(&policy, &stable()), remaining(&policy, user("al"))), (Change::Kept, vec![6]));
    assert_eq!(remaining(&machine.open(&stable()), user("al")), [6]);
}

fn file_of_r(machine: &Machine) -> std::path::PathBuf {
    let mut paths = fs::read_dir(&machine.directory).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| !path.ends_with("policy.table")).unwrap()
}

#[test]
fn adjustable_windows_with_another_period_get_a_file_of_their_own() {
    for algorithm in ["fixed-window", "sliding-window"] {
        let machine = Machine::new();
        let text = |limit| by_user("r", limit, &format!("adjustable = true\nalgorithm = '{algorithm}'"));
        let [old, new] = [0; 2].map(|_| machine.open(&text("3/h")));
        assert_eq!(run(&old, [user("al"); 4]), "AAAD");
        assert!(matches!(reloaded(&new, &text("2/min")), Change::Fresh(why) if why.contains("shorter period")));
        assert_eq!(run(&new, [user("al"); 3]), "AAD");
        machine.clock.advance(Duration::from_secs(180));
        assert_eq!([&old, &new].map(|policy| run(policy, [user("al")])), ["D", "A"]);
    }
}

#[test]
fn usage_that_is_forgotten_with_half_written_settings_is_reported() {
    let machine = Machine::new();
    assert!(machine.open(&stable()).check(&user("al")).is_allowed());
    let path = file_of_r(&machine);
    let mut bytes = fs::read(&path).unwrap();
    // The words `boot` and `changing`, and the rate.
    (bytes[256], bytes[288], bytes[536]) = (!bytes[256], 1, !bytes[536]);
    fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
    let policy = machine.open(&stable());
    assert!(matches!(&policy.state_warnings()[..], [warning] if warning.contains("has forgotten all usage")));
    assert_eq!(remaining(&policy, user("al")), [10]);
}

#[test]
fn the_files_of_removed_rules_do_not_pile_up_and_no_other_file_is_touched() {
    let machine = Machine::new();
    let strangers = ["notes.txt", "x.0123456789abcdef.1.table"];
    strangers.iter().for_each(|name| fs::write(machine.directory.path().join(name), "mine").unwrap());
    let policy = machine.open(&by_user("r", "1/h", "plans = { pro = '2/h' }\nlockout = '1h'"));
    assert_eq!(machine.tables(), ["notes.txt", "r.1", "r.lockouts.1", "r.pro.1", "x.1"]);
    for version in 0..10 {
        let text = by_user(&format!("v{version}"), "1/h", "");
        policy.reload(text.parse().unwrap()).unwrap();
    }
    let text = by_user("last", "1/h", "");
    eventually(|| policy.reload(text.parse().unwrap()).is_ok() && machine.tables() == ["last.1", "notes.txt", "x.1"]);
}

#[test]
fn a_raised_max_keys_grows_the_file_and_a_lowered_one_says_that_it_keeps_its_size() {
    let machine = Machine::new();
    let sized = |max_keys| by_user("r", "10/day", &format!("max_keys = {max_keys}"));
    let policy = machine.open(&sized(50));
    assert!(policy.check(&user("al")).is_allowed() && policy.state_warnings().is_empty());
    assert_eq!(policy.reload(sized(70).parse().unwrap()).unwrap().rules[0].1, Change::Kept);
    assert!(machine.open(&sized(90)).state_warnings().is_empty());
    assert_eq!(policy.reload(sized(50).parse().unwrap()).unwrap().rules[0].1, Change::KeptOldSize);
    for policy in [policy, machine.open(&sized(50))] {
        assert!(policy.state_warnings()[0].contains("\"r\" keeps max_keys = 90"));
        assert_eq!((remaining(&policy, user("al")), policy.stats().rules[0].max_keys), (vec![9], 90));
    }
}

#[test]
fn names_stay_text_in_file_names() {
    let machine = Machine::new();
    let long = "é".repeat(300);
    let plans = format!("plans = {{ '../up' = '2/h', '{long}a' = '3/h', '{long}b' = '4/h' }}");
    let policy =
        machine.open(&(by_user("../../x", "1/h", &plans) + &by_user("A", "5/h", "") + &by_user("a", "6/h", "")));
    let tables = machine.tables();
    assert_eq!((tables.len(), &*tables[0]), (6, "%2E%2E%2F%2E%2E%2Fx.%2E%2E%2Fup.1"));
    assert_eq!(remaining(&policy, user("al").plan(&format!("{long}b"))), [4, 5, 6]);
}

#[test]
fn what_cannot_be_kept_is_refused_by_name_and_a_failed_reload_changes_nothing() {
    let machine = Machine::new();
    let policy = machine.open(&by_user("r", "10/day", ""));
    let with_log = by_user("r", "99/day", "") + &by_user("exact", "1/h", "algorithm = 'sliding-log'");
    let error = policy.reload(with_log.parse().unwrap()).unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("rule \"exact\""), "{error}");
    assert!(error.to_string().contains("use sliding-window"), "{error}");
    assert_eq!(remaining(&policy, user("al")), [10]);

    drop(policy);
    for entry in fs::read_dir(&machine.directory).unwrap().map(Result::unwrap) {
        let sound = fs::read(entry.path()).unwrap();
        fs::write(entry.path(), &sound[..600]).unwrap();
        let error = machine.try_open(&by_user("r", "10/day", "")).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Io && error.to_string().contains(entry.file_name().to_str().unwrap()),
            "{error}"
        );
        fs::write(entry.path(), sound).unwrap();
    }
    let not_a_directory = machine.directory.path().join("policy.table");
    assert_eq!(Policy::open(with_log.parse().unwrap(), not_a_directory).unwrap_err().kind(), ErrorKind::Io);
}

/// The sample is never made again. It pins the files' names and how each part of a request is hashed.
#[test]
fn the_sample_of_format_1_has_its_usage() {
    let (machine, sample) =
        (Machine::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/policy"));
    let text = [("ip", "'ip'"), ("all parts", "'ip', 'user', 'endpoint', 'header:X-Key'"), ("everyone", "")]
        .map(|(name, by)| rule(name, by, "10/day", "max_keys = 4"))
        .concat()
        + &by_user("login", "2/day", "max_keys = 4\nlockout = '1h'\nplans = { pro = '3/day' }");
    let request = |ip| from(ip).user("al").plan("pro").method("GET").path("/a").headers(&[("x-key", "k")]);
    let (v4, v6) = (request("192.0.2.1"), request("2001:db8::1"));
    for entry in fs::read_dir(sample).unwrap().map(Result::unwrap) {
        fs::write(machine.directory.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let policy = machine.open(&text);
    assert_eq!([v4, v6].map(|request| remaining(&policy, request)), [[8, 8, 7, 0], [9, 9, 7, 0]]);
    assert_eq!(policy.check(&v4).denied().unwrap().reason(), weirgate::Reason::LockedOut);
}

#[tokio::test]
async fn the_directory_of_the_last_release_has_its_usage_also_under_an_edited_policy() {
    use scenarios::released::{SAMPLES, STORED_AT, assert_usage_is_whole, policy_text};
    let text = Vec::from_iter(policy_text().lines().filter(|line| !line.contains("sliding-log")).map(str::to_owned))
        .join("\n");
    for text in [text.replace(", adjustable = true", ""), text.replace("max_keys = 4", "max_keys = 99"), text] {
        let machine = Machine { clock: ManualClock::at(STORED_AT), ..Machine::new() };
        for entry in fs::read_dir(format!("{SAMPLES}/state")).unwrap().map(Result::unwrap) {
            fs::write(machine.directory.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        let policies = [0; 2].map(|_| machine.open(&text));
        assert_usage_is_whole(&Workers { policies, has_second: true.into(), _machine: machine }, 12).await;
    }
}
