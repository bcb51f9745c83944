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

/// The most datagrams that are checked together.
pub const BATCH: usize = 32;

/// Waits for a datagram, takes those that are queued behind it, and echoes each whose source is within the limit.
/// Tells how many were echoed.
pub fn serve_batch(socket: &UdpSocket, limiter: &Limiter<IpAddr>, buffers: &mut [[u8; 65_536]]) -> io::Result<usize> {
    let mut datagrams = [None; BATCH];
    socket.set_nonblocking(false)?;
    datagrams[0] = Some(socket.recv_from(&mut buffers[0])?);
    socket.set_nonblocking(true)?;
    for (datagram, buffer) in datagrams.iter_mut().zip(buffers.iter_mut()).skip(1) {
        let Ok(received) = socket.recv_from(buffer) else { break };
        *datagram = Some(received);
    }

    let costs = datagrams.map(|datagram| datagram.map(|(length, source)| (source.ip(), HEADERS + length as u64)));
    let mut echoed = 0;
    limiter.check_batch_n(costs.iter().flatten().map(|(address, cost)| (address, *cost)), |at, answer| {
        if let Some((length, source)) = datagrams[at].filter(|_| answer.is_ok()) {
            // One source that cannot be answered must not stop the others.
            echoed += usize::from(socket.send_to(&buffers[at][..length], source).is_ok());
        }
    });
    Ok(echoed)
}

fn main() -> Result<(), Box<dyn Error>> {
    let socket = UdpSocket::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:9000"))?;
    // Sources can be forged. A flood of them fills these 38 MB and no more.
    let limiter = Limiter::builder(BYTES).max_keys(1_000_000).build()?;
    println!("echoing on {}", socket.local_addr()?);
    let mut buffers = vec![[0; 65_536]; BATCH];
    loop {
        if let Err(error) = serve_batch(&socket, &limiter, &mut buffers) {
            eprintln!("{error}");
        }
    }
}
