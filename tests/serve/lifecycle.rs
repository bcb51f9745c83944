//! Starting, reloading and stopping.

use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};
use crate::{CHECK, outcome, read_head, rule, send};

const SHIPPED_POLICY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/policy.toml");

fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    command.arg("serve");
    command
}

#[test]
fn flags_can_be_environment_variables() {
    let port = free_port();
    let listen = format!("127.0.0.1:{port}");
    let variables = [("WEIRGATE_POLICY", SHIPPED_POLICY), ("WEIRGATE_LISTEN", &listen), ("WEIRGATE_WORKERS", "1")];
    let mut process = Process::spawn(command().envs(variables));
    process.wait_for_port(port);
    assert!(read_head(&mut send(port, CHECK)).contains("x-ratelimit-limit: 40"));
}

#[test]
fn a_start_that_fails_says_why() {
    let other = Serve::start(&rule("ip", "1/min", ""));
    let taken = format!("127.0.0.1:{}", other.port);
    for (flags, status, cause) in [
        (&["--policy", SHIPPED_POLICY, "--listen", &taken][..], 1, "cannot listen on"),
        (&["--policy", "no-such.toml"], 1, "no-such.toml"),
        (&["--policy", SHIPPED_POLICY, "--listen", "8080"], 2, "HOST:PORT"),
        (&["--policy", SHIPPED_POLICY, "--workers", "0"], 2, "--workers"),
        (&[], 2, "--policy"),
    ] {
        let mut process = Process::spawn(command().args(flags));
        assert_eq!(process.wait_for_exit().code(), Some(status), "{flags:?}");
        assert!(process.output().contains(cause), "{flags:?}");
    }
}

#[test]
fn a_reload_keeps_what_clients_have_used_and_a_bad_file_changes_nothing() {
    let mut serve = Serve::start(&rule("ip", "2/day", ""));
    let statuses = |serve: &Serve| [(); 2].map(|()| serve.check("192.0.2.1").status);
    assert_eq!(statuses(&serve), [200, 200]);

    serve.reload(&rule("ip", "3/day", ""));
    assert_eq!(statuses(&serve), [200, 429]);
    assert_eq!(serve.metric(&outcome("allowed")), 3);

    serve.reload(&rule("ip", "many/day", ""));
    assert_eq!(statuses(&serve), [429, 429]);
    assert_eq!(serve.metric("weirgate_last_reload_successful"), 0);
    serve.process.wait_for_output("the old policy stays in force");

    serve.reload(&rule("ip", "3/day", "algorithm = 'sliding-log'"));
    assert_eq!(statuses(&serve), [200, 200]);
    assert_eq!(serve.metric("weirgate_last_reload_successful"), 1);
    serve.process.wait_for_output("fresh");
}

#[test]
#[cfg(target_os = "linux")]
fn the_tables_that_reloads_drop_go_back_to_the_system() {
    let one = rule("ip", "1/s", "");
    let two = rule("ip", "1/s", "[[rule]]\nname = 'extra'\nby = ['ip']\nlimit = '1/s'");
    let mut serve = Serve::start(&two);
    let heap_kib = |serve: &Serve| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", serve.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let with_both = heap_kib(&serve);
    for policy in [&one, &two].repeat(8) {
        serve.reload(policy);
    }
    serve.reload(&one);
    assert!(heap_kib(&serve) < with_both, "{} KiB with one table, {with_both} with two", heap_kib(&serve));
}

#[test]
fn a_reload_withdraws_trust_from_open_connections() {
    let mut serve = Serve::start(&rule("ip", "9/day", ""));
    let mut open = send(serve.port, CHECK);
    assert!(read_head(&mut open).starts_with("HTTP/1.1 200"));
    serve.reload(&rule("ip", "9/day", "[client]\ntrusted_proxies = ['127.0.0.2']"));
    std::io::Write::write_all(&mut open, CHECK.as_bytes()).unwrap();
    assert!(read_head(&mut open).starts_with("HTTP/1.1 400"));
}

/// A server with one idle connection, and one request that is held for `interval`.
fn holding(interval: &str) -> (Serve, TcpStream, TcpStream) {
    let serve = Serve::start(&rule("ip", &format!("1/{interval} queue 1"), "algorithm = 'leaky-bucket'"));
    let mut idle = send(serve.port, CHECK);
    assert!(read_head(&mut idle).starts_with("HTTP/1.1 200"));
    let held = send(serve.port, CHECK);
    eventually("the request is held", || serve.metric(&outcome("allowed")) == 2);
    (serve, idle, held)
}

#[test]
fn sigterm_closes_the_door_and_finishes_held_requests() {
    let (mut serve, mut idle, mut held) = holding("3s");
    serve.process.signal("TERM");
    assert_eq!(read_head(&mut idle), "");
    assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, serve.port)).is_err());
    assert!(read_head(&mut held).starts_with("HTTP/1.1 200"));
    assert!(serve.process.wait_for_exit().success());
}

#[test]
fn a_second_signal_does_not_wait() {
    let (mut serve, _idle, _held) = holding("hour");
    serve.process.signal("TERM");
    serve.process.wait_for_output("draining");
    serve.process.signal("INT");
    serve.process.wait_for_output("second signal");
    assert!(serve.process.wait_for_exit().success());
}
