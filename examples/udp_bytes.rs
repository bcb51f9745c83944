//! A UDP echo server that gives each source address 10 kB a second, and allocates nothing to do so.
//!
//! `cargo run --example udp_bytes`, then `nc -u 127.0.0.1 9000` and type.

use std::{
    error::Error,
    io,
    net::{IpAddr, UdpSocket},
};

use weirgate::{Limiter, Quota};

/// The burst holds the largest datagram, so that none is too large ever to pass.
pub const BYTES: Quota = Quota::per_second(10_000).burst(65_536);

/// The IPv4 and UDP headers. They count, or empty datagrams would be free.
pub const HEADERS: u64 = 28;

/// Echoes the next datagram, or drops it if its source is over the limit. Tells whether it was echoed.
pub fn serve_one(socket: &UdpSocket, limiter: &Limiter<IpAddr>, buffer: &mut [u8]) -> io::Result<bool> {
    let (length, source) = socket.recv_from(buffer)?;
    let admitted = limiter.check_n(&source.ip(), HEADERS + length as u64).is_ok();
    if admitted {
        socket.send_to(&buffer[..length], source)?;
    }
    Ok(admitted)
}

fn main() -> Result<(), Box<dyn Error>> {
    let socket = UdpSocket::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:9000"))?;
    // Sources can be forged. A flood of them fills these 38 MB and no more.
    let limiter = Limiter::builder(BYTES).max_keys(1_000_000).build()?;
    println!("echoing on {}", socket.local_addr()?);
    let mut buffer = [0; 65_536];
    loop {
        // One source that cannot be answered must not stop the server.
        if let Err(error) = serve_one(&socket, &limiter, &mut buffer) {
            eprintln!("{error}");
        }
    }
}
