//! What tests need to run real servers: ports, child processes and an HTTP client.
//!
//! A test binary takes it in with `#[path = "../support/mod.rs"] mod support;`.

// Each test binary uses its own part.
#![allow(dead_code)]

pub mod curl;
pub mod process;
#[cfg(feature = "cli")]
pub mod serve;

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

/// How long to wait for what must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A loopback TCP port that nothing listens on and that no other test will be given.
pub fn free_port() -> u16 {
    // Below the ephemeral range, so that no outgoing connection takes it in the meantime.
    loop {
        let address = (Ipv4Addr::LOCALHOST, fastrand::u16(20_000..32_000));
        // The UDP port of the same number is the lock, held until this process ends.
        if let Ok(lock) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            std::mem::forget(lock);
            return address.1;
        }
    }
}

/// Waits until `done` holds, and fails the test, naming `what`, if it never does.
#[track_caller]
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
