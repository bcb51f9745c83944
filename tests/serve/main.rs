//! `weirgate serve` over real sockets, alone and behind the shipped proxy configs.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod caddy;
mod deploy;
mod flood;
mod lifecycle;
mod limits;
mod metrics;
mod nginx;
mod openapi;
mod proxy;
mod routes;
#[cfg(target_os = "linux")]
mod state;
mod traefik;
mod unattended;
mod verbs;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use support::process::Process;

/// A running Redis, killed on drop.
struct Redis {
    url: String,
    _process: Process,
}

impl Redis {
    fn start() -> Self {
        let port = support::free_port();
        let flags = ["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""];
        let mut process = Process::spawn(std::process::Command::new("redis-server").args(flags));
        process.wait_for_port(port);
        Self { url: format!("redis://127.0.0.1:{port}"), _process: process }
    }
}

/// A policy of one rule, named `r`. `rest` is further lines of the rule, or further tables.
fn rule(by: &str, limit: &str, rest: &str) -> String {
    format!("[[rule]]\nname = 'r'\nby = ['{by}']\nlimit = '{limit}'\n{rest}\n")
}

/// The series that counts an outcome of the rule `r`.
fn outcome(name: &str) -> String {
    format!(r#"weirgate_requests_total{{rule="r",outcome="{name}"}}"#)
}

/// The series that counts the refusals of one cause.
fn refused(cause: &str) -> String {
    format!(r#"weirgate_refused_total{{cause="{cause}"}}"#)
}

/// A connection on which `bytes` have been sent.
fn send(port: u16, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(support::PATIENCE)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

/// The next request or response up to its blank line, or what came before the connection closed.
fn read_head(stream: &mut TcpStream) -> String {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        match stream.read(&mut byte) {
            Ok(1) => head.extend(byte),
            Err(error) if error.kind() != std::io::ErrorKind::ConnectionReset => panic!("{error}"),
            _ => break,
        }
    }
    String::from_utf8(head).unwrap()
}

/// The next `count` responses, which have no bodies and after which nothing comes.
fn read_heads(stream: &mut TcpStream, count: usize) -> String {
    let (mut heads, mut buffer) = (String::new(), [0; 65536]);
    while heads.matches("\r\n\r\n").count() < count {
        let length = stream.read(&mut buffer).unwrap();
        assert!(length > 0, "the connection closed after {heads}");
        heads += str::from_utf8(&buffer[..length]).unwrap();
    }
    heads
}

/// The connections of a crowd, once this process may open that many.
fn crowd_size() -> usize {
    assert!(rlimit::increase_nofile_limit(8192).unwrap() >= 4096, "raise the hard limit on open files to 4096");
    1000
}

const CHECK: &str = "GET /check HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n";
