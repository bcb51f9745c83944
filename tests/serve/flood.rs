//! A crowd, a slow neighbour or a stalled log must not stop checks or let a denied client through.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::eventually;
use crate::support::serve::Serve;
use crate::{CHECK, crowd_size, outcome, read_head, refused, rule, send};

const LEAKY: &str = "algorithm = 'leaky-bucket'";

fn check_of(client: &str) -> String {
    CHECK.replace("192.0.2.1", client)
}

fn status(stream: &mut TcpStream) -> String {
    read_head(stream).get(9..12).unwrap_or("nothing").to_owned()
}

#[test]
fn a_log_that_nobody_reads_stops_neither_checks_nor_signals() {
    let (_unread, pipe) = std::io::pipe().unwrap();
    let flags = ["--workers", "2", "--log-denials", "1000000/s"];
    let mut serve = Serve::start_by(&rule("ip", "1/hour", ""), &flags, Command::new(Serve::PROGRAM), Some(pipe.into()));

    let mut stream = send(serve.port, "");
    let denials = "GET /check/nginx HTTP/1.1\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n".repeat(100);
    eventually("the pipe and the queue are full", || {
        for _ in 0..10 {
            stream.write_all(denials.as_bytes()).unwrap();
            crate::read_heads(&mut stream, 100);
        }
        serve.metric("weirgate_log_lines_dropped_total") > 0
    });

    assert_eq!([(); 4].map(|()| serve.curl("/check").send().status), [400; 4]);
    assert_eq!([serve.check("192.0.2.1").status, serve.check("192.0.2.2").status], [429, 200]);
    serve.reload(&rule("ip", "2/hour", ""));
    assert_eq!(serve.check("192.0.2.1").status, 200);
    serve.process.signal("TERM");
    assert!(serve.process.wait_for_exit().success());
}

#[test]
fn a_log_that_is_closed_is_counted() {
    let (_, pipe) = std::io::pipe().unwrap();
    let serve = Serve::start_by(&rule("ip", "1/hour", ""), &[], Command::new(Serve::PROGRAM), Some(Stdio::from(pipe)));
    eventually("a line is dropped", || {
        serve.curl("/check").send().status == 400 && serve.metric("weirgate_log_lines_dropped_total") > 0
    });
}

#[test]
fn a_crowd_that_arrives_during_a_pause_is_queued_by_the_kernel() {
    let mut serve = Serve::start(&rule("ip", "1/hour", ""));
    serve.process.signal("STOP");
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, serve.port));
    let mut crowd = Vec::from_iter((0..crowd_size()).map(|_| {
        // With the backlog full, a connection would wait for as long as the server does.
        let mut stream = TcpStream::connect_timeout(&address, Duration::from_secs(10)).unwrap();
        stream.write_all(CHECK.as_bytes()).unwrap();
        stream
    }));
    serve.process.signal("CONT");
    let statuses = crowd.iter_mut().map(status);
    assert_eq!(statuses.filter(|status| status == "429").count(), crowd_size() - 1);
}

#[test]
fn held_requests_cannot_take_the_last_connections_or_all_the_room_to_wait() {
    let policy = rule("ip", "1/min queue 500", LEAKY);
    let serve = Serve::start_with(&policy, &["--max-connections", "40"]);
    assert_eq!(serve.check("192.0.2.1").status, 200);
    let _held = Vec::from_iter((0..10).map(|_| send(serve.port, CHECK)));
    eventually("they are held", || serve.metric(&outcome("allowed")) == 11);

    for _ in 0..50 {
        let head = read_head(&mut send(serve.port, CHECK));
        assert!(head.starts_with("HTTP/1.1 429") && head.contains("retry-after: "), "{head}");
    }
    assert_eq!(serve.check("192.0.2.2").status, 200);
    let before = serve.metric(&outcome("allowed"));
    let mut other = send(serve.port, &check_of("192.0.2.2"));
    eventually("another client is held", || serve.metric(&outcome("allowed")) == before + 1);
    other.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert!(other.read(&mut [0]).is_err(), "it was answered");
}

#[test]
fn a_peer_that_hangs_up_on_a_held_request_frees_its_connection() {
    let serve = Serve::start(&rule("ip", "1/hour queue 500", LEAKY));
    assert_eq!(serve.check("192.0.2.1").status, 200);
    let mut peers = [CHECK, CHECK, &format!("{CHECK}GET /che"), CHECK].map(|bytes| send(serve.port, bytes));
    eventually("they are held", || serve.metric(&outcome("allowed")) == 5);
    peers[1].write_all(b"more bytes").unwrap();
    peers[3].shutdown(Shutdown::Write).unwrap();
    let [first, second, third, _half_closed] = peers;
    drop((first, second, third));

    eventually("those that left are closed", || {
        // The half-closed one, and this scrape.
        [serve.metric(&refused("abandoned")), serve.metric("weirgate_connections")] == [3, 2]
    });
}

#[test]
fn a_whole_request_and_a_half_close_get_an_answer() {
    let serve = Serve::start(&rule("user", "1/300ms queue 9", &format!("{LEAKY}\n[client]\nuser_header = 'u'")));
    let answer = |request: &str| {
        let (mut stream, mut answer) = (send(serve.port, request), String::new());
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    };
    for request in [CHECK, "POST /v1/check HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}", "GET /metrics HTTP/1.1\r\n\r\n"] {
        (0..20).for_each(|_| assert!(answer(request).starts_with("HTTP/1.1 200 OK\r\n"), "{request}"));
    }

    // The second and the third are held.
    let answers = answer(&CHECK.replace("Host", "U").repeat(3));
    let heads = Vec::from_iter(answers.split_terminator("\r\n\r\n"));
    assert!(heads.len() == 3 && heads.iter().all(|head| head.starts_with("HTTP/1.1 200 OK\r\n")), "{answers}");
}

#[test]
fn a_turn_that_the_proxy_would_not_wait_for_is_denied() {
    let serve = Serve::start(&rule("ip", "1/hour queue 9", LEAKY));
    let ask = |route, seconds| {
        let curl = serve.curl(route).header("X-Forwarded-For: 192.0.2.1");
        curl.header(&format!("Weirgate-Max-Delay: {seconds}")).send()
    };
    assert_eq!(ask("/check", "0").status, 200);
    let (forward, nginx) = (ask("/check", "4.5"), ask("/check/nginx", "4"));
    assert_eq!((forward.status, nginx.status, &*nginx.body), (429, 403, ""));
    assert!((3400..=3600).contains(&forward.header("retry-after").unwrap().parse().unwrap()));
    assert_eq!(serve.metric(&outcome("allowed")), 1, "a denied request takes no turn");
    assert_eq!(["4s", "-1", "NaN"].map(|seconds| ask("/check", seconds).status), [400; 3]);
}

/// The server under these limits of open files.
fn with_open_files(soft: u32, hard: u32) -> Serve {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit -Sn {soft} && ulimit -Hn {hard} && exec \"$0\" \"$@\""), Serve::PROGRAM]);
    Serve::start_by(&rule("ip", "1000/s", ""), &["--max-connections", "200", "--workers", "2"], shell, None)
}

#[test]
fn the_open_file_limit_is_raised() {
    let mut serve = with_open_files(64, 1024);
    let mut crowd = Vec::from_iter((0..100).map(|_| send(serve.port, CHECK)));
    crowd.iter_mut().for_each(|stream| assert_eq!(status(stream), "200"));
    serve.reload(&rule("ip", "2000/s", ""));
    assert_eq!(serve.metric("weirgate_last_reload_successful"), 1);
    assert!(!serve.process.output().contains("open-file"));
}

#[test]
fn under_a_limit_that_cannot_be_raised_nobody_hangs_and_a_reload_works() {
    let mut serve = with_open_files(64, 64);
    serve.process.wait_for_output("the open-file limit of 64 leaves room for 32 connections");
    let mut crowd = Vec::from_iter((0..100).map(|_| send(serve.port, CHECK)));
    let statuses = Vec::from_iter(crowd.iter_mut().map(status));
    let count = |wanted: &str| statuses.iter().filter(|status| *status == wanted).count();
    assert_eq!([count("200"), count("503")], [32, 68]);
    serve.process.signal("HUP");
    serve.process.wait_for_output("reloaded");
}

#[test]
fn a_crowd_of_scrapers_gets_fresh_figures() {
    let serve = Serve::start(&rule("ip", "9/hour", ""));
    for checks in 1..=2 {
        serve.check("192.0.2.1");
        let crowd = Vec::from_iter((0..50).map(|_| send(serve.port, "GET /metrics HTTP/1.0\r\n\r\n")));
        let line = format!("{} {checks}\n", outcome("allowed"));
        assert!(crowd.into_iter().all(|scraper| std::io::read_to_string(scraper).unwrap().contains(&line)));
    }
}
