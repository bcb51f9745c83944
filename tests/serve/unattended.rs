//! What a supervisor needs: `--watch`, `/readyz`, and a log that programs can read.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::curl::Curl;
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};
use crate::{CHECK, outcome, read_head, rule, send};

/// The capacity of the rule in force.
fn capacity(port: u16) -> u64 {
    let reply = Curl::new(port, "/check").header("X-Forwarded-For: 192.0.2.1").send();
    reply.header("x-ratelimit-limit").unwrap().parse().unwrap()
}

#[test]
fn watch_follows_a_swapped_symlink_and_a_rename() {
    // As Kubernetes mounts a ConfigMap: policy.toml -> ..data/policy.toml, and ..data -> a version.
    let directory = TempDir::new().unwrap();
    let path = |name: &str| directory.path().join(name);
    let publish = |version: &str| {
        fs::create_dir(path(version)).unwrap();
        let file = path(version).join("policy.toml");
        fs::write(&file, rule("ip", &format!("{version}/day"), "")).unwrap();
        // Every version has the same length and time.
        fs::File::open(file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        symlink(version, path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish("1");
    symlink("..data/policy.toml", path("policy.toml")).unwrap();
    let port = free_port();
    let flags = ["serve", "--watch", "--listen", &format!("127.0.0.1:{port}"), "--policy"];
    let mut process = Process::spawn(Command::new(Serve::PROGRAM).args(flags).arg(path("policy.toml")));
    process.wait_for_port(port);

    let changed = Instant::now();
    publish("2");
    eventually("the swap is followed", || capacity(port) == 2);
    assert!(changed.elapsed() >= Duration::from_secs(1));

    fs::write(path("next"), rule("ip", "3/day", "")).unwrap();
    fs::rename(path("next"), path("policy.toml")).unwrap();
    eventually("the rename is followed", || capacity(port) == 3);
}

#[test]
fn watch_changes_nothing_for_a_file_that_is_broken_or_missing() {
    let serve = Serve::start_with(&rule("ip", "1/day", ""), &["--watch"]);
    let reloads =
        || ["ok", "failed"].map(|result| serve.metric(&format!("weirgate_reloads_total{{result=\"{result}\"}}")));
    fs::write(serve.policy(), rule("ip", "many/day", "")).unwrap();
    eventually("the broken file is refused", || reloads() == [0, 1]);
    fs::remove_file(serve.policy()).unwrap();
    eventually("the missing file is reported", || reloads() == [0, 2]);
    assert_eq!(capacity(serve.port), 1);

    fs::write(serve.policy(), rule("ip", "2/day", "")).unwrap();
    eventually("the mended file is read", || capacity(serve.port) == 2);
    eventually("each version was read once", || reloads() == [1, 2]);
}

#[test]
fn watch_waits_for_a_slow_writer() {
    let serve = Serve::start_with(&rule("ip", "1/day", ""), &["--watch"]);
    // Each step leaves a valid policy. Only a step that a busy machine delays may be read.
    let (mut last, mut long_pauses) = (Instant::now(), 0);
    for step in 2..=20 {
        let before = Instant::now();
        fs::write(serve.policy(), rule("ip", &format!("{step}/day"), "")).unwrap();
        long_pauses += u64::from(last.elapsed() >= Duration::from_secs(1));
        last = before;
        std::thread::sleep(Duration::from_millis(100));
    }
    eventually("the last step is read", || capacity(serve.port) == 20);
    assert!(serve.metric(r#"weirgate_reloads_total{result="ok"}"#) <= 1 + long_pauses);
}

#[test]
fn half_a_file_loses_no_usage_and_a_pipe_holds_up_no_reload() {
    let (first, second) = ("[[rule]]\nname = 'first'\nby = []\nlimit = '9/s'\n", rule("ip", "1/month", ""));
    let mut serve = Serve::start_with(&format!("{first}{second}"), &["--watch"]);
    assert_eq!(serve.check("192.0.2.1").status, 200);
    fs::write(serve.policy(), first).unwrap();
    serve.process.wait_for_output("rule \"r\" is removed");

    fs::remove_file(serve.policy()).unwrap();
    assert!(Command::new("mkfifo").arg(serve.policy()).status().unwrap().success());
    serve.process.wait_for_output("is not a regular file");

    fs::remove_file(serve.policy()).and_then(|()| fs::write(serve.policy(), format!("{first}{second}"))).unwrap();
    serve.process.wait_for_output("goes on from the usage that was kept");
    assert_eq!(serve.check("192.0.2.1").status, 429);
}

#[test]
fn readyz_is_503_only_while_starting_or_stopping() {
    // The start waits a second for this Redis, which never answers.
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let redis = format!("redis://{}", silent.local_addr().unwrap());
    let policy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&policy, rule("ip", "1/hour queue 1", "algorithm = 'leaky-bucket'")).unwrap();
    let (port, admin) = (free_port(), free_port());
    let mut process = Process::spawn(
        Command::new(Serve::PROGRAM)
            .args(["serve", "--listen", &format!("127.0.0.1:{port}"), "--redis", &redis])
            .args(["--admin-listen", &format!("127.0.0.1:{admin}"), "--policy"])
            .arg(policy.path()),
    );
    let ready = |port| read_head(&mut send(port, "GET /readyz HTTP/1.1\r\n\r\n"))[9..12].to_owned();
    process.wait_for_port(admin);
    let first = ready(admin);
    // A busy machine may have let the second go by.
    assert!(first == "503" || std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());

    process.wait_for_output("listening");
    assert_eq!([ready(port), ready(admin)], ["200", "200"], "Redis is still down");

    assert!(read_head(&mut send(port, CHECK)).starts_with("HTTP/1.1 200"));
    let held = send(port, CHECK);
    let metrics = || Curl::new(admin, "/metrics").send().body;
    eventually("the request is held", || metrics().contains(&format!("{} 2", outcome("allowed"))));
    process.signal("TERM");
    process.wait_for_output("draining");
    assert_eq!(ready(admin), "503");
    assert_eq!(Curl::new(admin, "/healthz").send().status, 200);
    drop(held);
    assert!(process.wait_for_exit().success());
}

/// Stops the server, and returns its whole log.
fn log_of(mut serve: Serve) -> String {
    serve.process.signal("TERM");
    assert!(serve.process.wait_for_exit().success());
    serve.process.output()
}

const HOSTILE: &str = "a\"\n\u{1b}[2J\u{9b}\\";

fn deny(serve: &Serve, times: usize) {
    let body = json!({"ip": "192.0.2.1", "user": HOSTILE, "method": "GET", "path": "/a?token=secret"}).to_string();
    (0..times).for_each(|_| assert_eq!(serve.curl("/v1/check").post(&body).send().json()["allowed"], false));
}

#[test]
fn each_line_of_the_json_log_is_an_object_and_denials_are_logged_at_a_bounded_rate() {
    let mut serve = Serve::start_with(&rule("ip", "0/day", ""), &["--log-format", "json", "--log-denials", "2/day"]);
    deny(&serve, 5);
    serve.curl("/v1/check").post(&json!({HOSTILE: 1}).to_string()).send();
    serve.reload("not\nTOML");

    let listed = serve.curl("/v1/denied").send().body;
    let log = log_of(serve);
    assert!(!log.contains('\u{9b}') && listed.contains("\\u009b"), "{log}{listed}");
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    assert!(lines.iter().all(|line| ["timestamp", "level", "message"].iter().all(|name| line[name].is_string())));
    let with = |message: &str| Vec::from_iter(lines.iter().filter(|line| line["message"] == message));
    let denials = with("denied");
    assert_eq!(denials.len(), 2);
    let fields = ["rule", "ip", "user", "method", "path"].map(|name| denials[0][name].as_str().unwrap());
    assert_eq!(fields, ["r", "192.0.2.1", HOSTILE, "GET", "/a"]);
    assert_eq!(with("refused a request")[0]["cause"], "malformed");
    assert_eq!(with("stopped").len(), 1);
}

#[test]
fn denials_are_logged_only_on_request_and_stay_text() {
    for (flags, lines) in [(&[][..], 0), (&["--log-denials"], 1)] {
        let serve = Serve::start_with(&rule("ip", "0/day", ""), flags);
        deny(&serve, 1);
        let log = log_of(serve);
        assert_eq!(
            log.matches(r#"denied rule="r" ip=192.0.2.1 user="a\"\n\u{1b}[2J\u{9b}\\""#).count(),
            lines,
            "{log}"
        );
        assert!(!log.contains(['\u{1b}', '\u{9b}']) && !log.contains("secret"), "{log}");
    }
}

#[test]
fn a_start_that_fails_is_json_too() {
    let variables = [("WEIRGATE_POLICY", "no-such.toml"), ("WEIRGATE_LOG_FORMAT", "json"), ("WEIRGATE_WATCH", "1")];
    let mut process = Process::spawn(Command::new(Serve::PROGRAM).arg("serve").envs(variables));
    assert_eq!(process.wait_for_exit().code(), Some(1));
    let last: Value = serde_json::from_str(process.output().lines().last().unwrap()).unwrap();
    assert!(last["level"] == "ERROR" && last["message"].as_str().unwrap().contains("no-such.toml"), "{last}");
}

#[test]
fn a_doubtful_policy_is_logged_at_each_load() {
    let doubtful = rule("ip", "0/day", "");
    let mut serve = Serve::start(&doubtful);
    serve.reload(&doubtful);
    let warning = doubtful.parse::<weirgate::policy::Config>().unwrap().warnings().remove(0);
    assert_eq!(log_of(serve).matches(&warning).count(), 2);
}
