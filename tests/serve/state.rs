//! `--state`: counts that outlast the server, and that other processes share.

use weirgate::policy::{Policy, Request};

use super::rule;
use super::support::serve::Serve;

const CLIENT: &str = "203.0.113.7";

#[test]
fn servers_and_an_application_share_one_limit_that_survives_sigkill() {
    let directory = tempfile::tempdir().unwrap();
    let state = directory.path().join("missing/state");
    let policy = rule("ip", "4/day", "max_keys = 100");
    let start = |policy: &str| Serve::start_with(policy, &["--state", state.to_str().unwrap()]);

    let servers = [start(&policy), start(&policy)];
    assert_eq!(servers.each_ref().map(|server| server.check(CLIENT).status), [200, 200]);
    let application = Policy::open(policy.parse().unwrap(), &state).unwrap();
    assert!(application.check(&Request::new().ip([203, 0, 113, 7])).is_allowed());
    drop((servers, application));

    let mut server = start(&rule("ip", "4/day", "max_keys = 50"));
    server.process.wait_for_output("keeps max_keys = 100");
    assert_eq!([0; 2].map(|_| server.check(CLIENT).status), [200, 429]);
    server.reload(&rule("ip", "5/day", "max_keys = 100"));
    assert_eq!([0; 2].map(|_| server.check(CLIENT).status), [200, 429]);

    std::fs::remove_dir_all(&state).unwrap();
    server.process.wait_for_output("removed or replaced");
    server.reload(&policy);
    assert_eq!(["weirgate_lost_files", "weirgate_last_reload_successful"].map(|series| server.metric(series)), [2, 0]);
    assert_eq!(server.check(CLIENT).status, 429);
}

#[test]
fn a_start_whose_port_is_busy_changes_nothing_and_other_starts_say_what_they_leave() {
    let state = tempfile::tempdir().unwrap();
    let flags = ["--state", state.path().to_str().unwrap()];
    let good = rule("ip", "1/month", "max_keys = 100");
    assert_eq!(Serve::start_with(&good, &flags).check(CLIENT).status, 200);
    let stored = || {
        let paths = std::fs::read_dir(&state).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeMap::from_iter(paths.map(|path| (path.clone(), std::fs::read(path).unwrap())))
    };
    let (before, busy) = (stored(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, rule("ip", "1/s", "algorithm = 'fixed-window'")).unwrap();
    for (taken, free) in [("--listen", "--admin-listen"), ("--admin-listen", "--listen")] {
        let mut serve = std::process::Command::new(Serve::PROGRAM);
        serve.args(["serve", taken, &busy.local_addr().unwrap().to_string(), free, "127.0.0.1:0"]).args(flags);
        let output = serve.arg("--policy").arg(file.path()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot listen") && stored() == before);
    }

    Serve::start_with(&rule("ip", "1/M", ""), &flags).process.wait_for_output("rule \"r\" starts fresh");
    Serve::start_with(&good.replace("'r'", "'typo'"), &flags).process.wait_for_output("rule \"r\" is removed");
    assert_eq!(Serve::start_with(&good, &flags).check(CLIENT).status, 429);
}

#[test]
fn it_is_refused_beside_redis() {
    let flags = ["serve", "--policy", "policy.toml", "--state", "state", "--redis", "redis://127.0.0.1:1"];
    let output = std::process::Command::new(Serve::PROGRAM).args(flags).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("'--state <DIR>' cannot be used with '--redis <URL>'"));
}

#[test]
fn a_url_is_refused_and_makes_no_directory() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("policy.toml"), rule("ip", "4/day", "")).unwrap();
    let flags =
        ["serve", "--policy", "policy.toml", "--listen", "127.0.0.1:0", "--state", "redis://:hunter2@127.0.0.1:1"];
    let output = std::process::Command::new(Serve::PROGRAM).args(flags).current_dir(&directory).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!output.status.success() && said.contains("is a URL") && !said.contains("hunter2"), "{said}");
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 1);
}
