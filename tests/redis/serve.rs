//! `weirgate serve --redis`, as several processes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::servers::{Cluster, REDIS, Server};
use crate::support::curl::Reply;
use crate::support::process::Process;
use crate::support::serve::Serve;
use crate::support::{eventually, free_port};

const CLIENT: &str = "192.0.2.1";

fn rule(limit: &str) -> String {
    format!("[[rule]]\nname = 'r'\nby = ['ip']\nlimit = '{limit}'\nmax_keys = 100\n")
}

/// With a deadline that a loaded machine cannot miss.
fn serve(policy: &str, url: &str, flags: &[&str]) -> Serve {
    Serve::start_with(policy, &[&["--redis", url, "--redis-deadline", "30s"], flags].concat())
}

/// The answers of `/check`, `/check/nginx` and `/v1/check`.
fn ask_each_route(serve: &Serve) -> [Reply; 3] {
    let nginx = serve.curl("/check/nginx").header(&format!("X-Forwarded-For: {CLIENT}"));
    [serve.check(CLIENT), nginx.send(), serve.curl("/v1/check").post(&json!({"ip": CLIENT}).to_string()).send()]
}

#[test]
fn two_servers_hold_one_limit_through_a_reload() {
    let (server, cluster) = (Server::redis(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let [mut one, other] = [(); 2].map(|()| serve(&rule("4/day"), &url, &["--redis-prefix", "fleet"]));
        let replies = ask_each_route(&one);
        assert_eq!(replies.each_ref().map(|reply| reply.status), [200, 204, 200]);
        assert_eq!(replies.each_ref().map(|reply| reply.header("x-ratelimit-remaining").unwrap()), ["3", "2", "1"]);
        assert_eq!((replies[0].header("weirgate-outage"), replies[2].json().get("outage")), (None, None));

        let replies = ask_each_route(&other);
        assert_eq!(replies.each_ref().map(|reply| reply.status), [200, 403, 200]);
        assert_eq!((replies[1].header("weirgate-reason"), &replies[2].json()["reason"]), (None, &json!("too_fast")));
        assert_eq!(other.curl("/v1/denied").send().json()["addresses"][0]["denied"], 2);

        one.reload(&rule("5/day"));
        assert_eq!([one.check(CLIENT).status, one.check(CLIENT).status], [200, 429]);
        let series = ["redis_up", "redis_checks_total", "outage_answers_total"];
        assert_eq!(series.map(|name| one.metric(&format!("weirgate_{name}"))), [1, 5, 0]);
        assert_eq!(one.metric(r#"weirgate_requests_total{rule="r",outcome="denied"}"#), 1);
    }
    assert!(server.keys()[0].starts_with("fleet:v1:r:tb:"));
}

#[test]
fn it_starts_while_redis_is_down_answers_by_each_setting_and_recovers() {
    let mut server = Server::redis();
    server.process.kill();
    let settings = [["--outage-share", "0.5"], ["--on-outage", "allow"], ["--on-outage", "deny"]];
    let fleet = settings.map(|flags| serve(&rule("2/day"), &server.url(), &flags));

    let [local, allow, deny] = fleet.each_ref().map(ask_each_route);
    for (replies, statuses) in [(&local, [200, 403, 200]), (&allow, [200, 204, 200]), (&deny, [503, 403, 503])] {
        assert_eq!(replies.each_ref().map(|reply| reply.status), statuses);
        assert!(replies.iter().all(|reply| reply.header("weirgate-outage") == Some("true")), "{replies:?}");
        assert_eq!(replies[2].json()["outage"], true);
    }
    assert_eq!((local[1].header("weirgate-reason"), &local[2].json()["reason"]), (None, &json!("too_fast")));
    assert_eq!((&deny[2].json()["allowed"], &deny[2].json()["reason"]), (&json!(false), &json!("unavailable")));
    for reply in &deny {
        let headers = ["weirgate-reason", "retry-after", "x-ratelimit-remaining"].map(|name| reply.header(name));
        assert_eq!(headers, [Some("unavailable"), Some("1"), None]);
    }
    assert_eq!(fleet[2].curl("/v1/denied").send().json()["addresses"], json!([]), "the client is not to blame");
    for serve in &fleet {
        assert_eq!([serve.metric("weirgate_redis_up"), serve.metric("weirgate_outage_answers_total")], [0, 3]);
        assert_eq!(serve.curl("/healthz").send().status, 200);
    }

    server.restart();
    eventually("every server finds Redis", || fleet.iter().all(|serve| serve.metric("weirgate_redis_up") == 1));
    let replies = fleet.each_ref().map(|serve| serve.check(CLIENT));
    assert_eq!(replies.each_ref().map(|reply| reply.status), [200, 200, 429]);
    assert!(replies.iter().all(|reply| reply.header("weirgate-outage").is_none()));
    assert!(fleet[0].process.output().contains("Redis is answering again"));
}

#[test]
fn a_server_that_stops_returns_its_leases() {
    let server = Server::redis();
    let policy = rule("100000/year") + "lease = true";
    let mut leaving = serve(&policy, &server.url(), &[]);
    let mut stream = TcpStream::connect(("127.0.0.1", leaving.port)).unwrap();
    let request = format!("GET /check/nginx HTTP/1.1\r\nX-Forwarded-For: {CLIENT}\r\n");
    let requests = format!("{request}\r\n").repeat(69) + &request + "Connection: close\r\n\r\n";
    stream.write_all(requests.as_bytes()).unwrap();
    stream.read_to_end(&mut Vec::new()).unwrap();
    leaving.process.signal("TERM");
    assert!(leaving.process.wait_for_exit().success());
    assert!(server.calls("evalsha") < 35, "most checks were paid from leases");

    let reply = serve(&policy, &server.url(), &[]).check(CLIENT);
    assert_eq!(reply.header("x-ratelimit-remaining"), Some("99929"));
}

/// `weirgate serve` with its URL in the environment, and a policy that outlives it.
fn with_variable(url: &str, flags: &[&str]) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirgate"));
    command.args(["serve", "--listen", "127.0.0.1:0", "--log", "debug", "--policy"]);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/policy.toml"));
    Process::spawn(command.args(flags).env("WEIRGATE_REDIS", url))
}

#[test]
fn no_output_shows_the_password() {
    let right = Server::start(REDIS, "requirepass hunter2");
    let wrong = Server::start(REDIS, "requirepass other");
    let url = |server: &Server| server.url().replace("://", "://:hunter2@");
    for (url, flags, expected) in [
        (url(&right), &[][..], "counting in Redis"),
        (url(&wrong), &[], "WRONGPASS"),
        (url(&right), &["--help"], "WEIRGATE_REDIS"),
        (url(&right), &[&*url(&right)], "unexpected argument 'redis://...'"),
        (url(&right), &["--on-outage", &url(&right)], "invalid value 'redis://...'"),
        (url(&right) + "/db", &[], "the database must be a number"),
    ] {
        let mut process = with_variable(&url, flags);
        process.wait_for_output(expected);
        assert!(!process.output().contains("hunter2"), "{}", process.output());
    }
}

#[test]
fn wrong_flags_are_wrong_usage() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    for (url, flags, expected) in [
        ("", &[][..], "must start with redis://"),
        (&url, &["--redis-deadline", "50"], "such as 50ms"),
        (&url, &["--redis-deadline=-1s"], "such as 50ms"),
        (&url, &["--redis-deadline", "0ms"], "from 1 ms"),
        (&url, &["--redis-prefix", "{app}"], "one shard"),
        (&url, &["--on-outage", "open"], "local, allow or deny"),
        (&url, &["--outage-share", "10"], "at most 1"),
    ] {
        let mut process = with_variable(url, flags);
        assert_eq!(process.wait_for_exit().code(), Some(2));
        assert!(process.output().contains(expected), "{}", process.output());
    }

    // Without a URL, each server would quietly enforce the whole limit by itself.
    let flags = ["serve", "--policy", "unread.toml", "--on-outage", "deny"];
    let mut process = Process::spawn(Command::new(env!("CARGO_BIN_EXE_weirgate")).args(flags));
    assert_eq!(process.wait_for_exit().code(), Some(2));
    assert!(process.output().contains("--redis <URL>"));
}

#[test]
fn a_redis_that_may_evict_is_logged() {
    for (limit, policy, warns) in
        [("9gb", "volatile-lru", true), ("9gb", "noeviction", false), ("0", "allkeys-lru", false)]
    {
        let server = Server::redis();
        server.run(&format!("CONFIG SET maxmemory {limit} maxmemory-policy {policy}"));
        let mut serve = serve(&rule("4/day"), &server.url(), &[]);
        assert_eq!(serve.check(CLIENT).header("weirgate-outage"), None);
        serve.process.signal("TERM");
        serve.process.wait_for_exit();
        assert_eq!(serve.process.output().contains("set it to noeviction"), warns, "{limit} {policy}");
    }
}
