//! Requests that are too large, too slow or too many.

use std::io::Write;
use std::time::Duration;

use crate::support::serve::Serve;
use crate::support::{PATIENCE, eventually};
use crate::{CHECK, outcome, read_head, refused, rule, send};

const POST: &str = "POST /v1/check HTTP/1.1\r\nHost: a\r\n";

#[test]
fn oversized_requests_are_refused_without_being_read_to_the_end() {
    let serve = Serve::start(&rule("ip", "9/min", ""));
    let status = |request: String| read_head(&mut send(serve.port, &request))[9..12].to_owned();
    let open = CHECK.trim_end();
    let filler = |kib: usize| "x".repeat(kib * 1024);

    assert_eq!(status(format!("{open}\r\nCookie: {}\r\n\r\n", filler(63))), "200");
    assert_eq!(status(format!("{open}\r\nCookie: {}", filler(65))), "431");
    assert_eq!(status(format!("{open}\r\n{}\r\n", "A: b\r\n".repeat(100))), "431");
    assert_eq!(status(format!("{POST}Content-Length: 1000000000\r\n\r\n")), "413");
    assert_eq!(status(format!("{POST}Transfer-Encoding: chunked\r\n\r\nfffff\r\n{}", filler(65))), "413");
    assert_eq!(status("\x16\x03\x01 not HTTP\r\n\r\n".into()), "400");

    eventually("they are counted", || {
        [serve.metric(&refused("too_large")), serve.metric(&refused("malformed"))] == [4, 1]
    });
    assert_eq!(serve.metric(&outcome("allowed")), 1);
}

#[test]
fn stalled_requests_are_closed_but_idle_and_held_ones_are_not() {
    let serve = Serve::start(&rule("ip", "1/6s queue 1", "algorithm = 'leaky-bucket'"));
    let mut idle = send(serve.port, CHECK);
    assert!(read_head(&mut idle).starts_with("HTTP/1.1 200"));
    let mut held = send(serve.port, CHECK);
    let mut silent = send(serve.port, "");
    let mut half_a_head = send(serve.port, "GET /check HT");
    let mut half_a_body = send(serve.port, &format!("{POST}Content-Length: 20\r\n\r\n{{"));

    // Dripping bytes does not buy time.
    let mut dripping = send(serve.port, "GET /check HTTP/1.1\r\nA: ");
    let closed = (0..PATIENCE.as_millis() / 100).any(|_| {
        std::thread::sleep(Duration::from_millis(100));
        dripping.write_all(b"b").is_err()
    });
    assert!(closed);

    assert_eq!(read_head(&mut silent), "");
    assert!(read_head(&mut half_a_head).starts_with("HTTP/1.1 408"));
    assert!(read_head(&mut half_a_body).starts_with("HTTP/1.1 408"));
    assert_eq!(serve.metric(&refused("stalled")), 3);

    assert!(read_head(&mut held).starts_with("HTTP/1.1 200"));
    idle.write_all(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    assert!(read_head(&mut idle).starts_with("HTTP/1.1 200"));
}

#[test]
fn a_connection_past_the_limit_gets_503_until_one_closes() {
    let serve = Serve::start_with(&rule("ip", "1000/s", ""), &["--max-connections", "1"]);
    let mut first = send(serve.port, CHECK);
    assert!(read_head(&mut first).starts_with("HTTP/1.1 200"));
    assert!(read_head(&mut send(serve.port, "")).starts_with("HTTP/1.1 503"));
    drop(first);
    eventually("there is room", || read_head(&mut send(serve.port, CHECK)).starts_with("HTTP/1.1 200"));
}
