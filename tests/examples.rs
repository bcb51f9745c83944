//! The programs in `examples/` that need no feature do what their comments say.

#[path = "support/counting.rs"]
mod counting;
#[allow(dead_code, reason = "its `main` only prints")]
#[path = "../examples/draw_algorithms.rs"]
mod draw_algorithms;
#[path = "../examples/paced_client.rs"]
mod paced_client;
#[allow(dead_code, reason = "its `main` only binds a port")]
#[path = "../examples/udp_bytes.rs"]
mod udp_bytes;

use std::{net::UdpSocket, time::Duration};

use paced_client::Pacer;
use weirgate::{Limiter, ManualClock, Quota, Reason};

#[test]
fn the_udp_server_limits_bytes_by_source_and_allocates_nothing() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder(udp_bytes::BYTES).clock(clock.clone()).build().unwrap();
    let [server, client, same_address] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    for socket in [&server, &client, &same_address] {
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    }
    let (mut buffer, mut buffers) = ([0; 65_536], vec![[0; 65_536]; udp_bytes::BATCH]);
    let mut is_echoed = |from: &UdpSocket, cost: u64| {
        let payload = vec![7; (cost - udp_bytes::HEADERS) as usize];
        from.send_to(&payload, server.local_addr().unwrap()).unwrap();
        let (echoed, used) =
            counting::measure(|| udp_bytes::serve_batch(&server, &limiter, &mut buffers).unwrap() == 1);
        assert_eq!(used.allocations, 0);
        if echoed {
            let length = from.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..length], payload);
        }
        echoed
    };
    assert_eq!((0..100).filter(|_| is_echoed(&client, 1_024)).count(), 64);
    assert!(!is_echoed(&same_address, udp_bytes::HEADERS), "another port is the same source");
    clock.advance(Duration::from_secs(1));
    assert_eq!((0..100).filter(|_| is_echoed(&client, 1_000)).count(), 10);
    assert_eq!(limiter.peek(&[192, 0, 2, 1].into(), 0).unwrap().remaining(), 65_536);

    // Datagrams that have queued up are one batch, in which each pays its own size.
    clock.advance(Duration::from_millis(1_010));
    for length in [6_000, 5_000, 4_000] {
        client.send_to(&vec![7; length], server.local_addr().unwrap()).unwrap();
    }
    assert_eq!(udp_bytes::serve_batch(&server, &limiter, &mut buffers).unwrap(), 2);
    assert_eq!([(); 2].map(|()| client.recv(&mut buffer).unwrap()), [6_000, 4_000]);
}

#[test]
fn the_client_is_paced_by_the_tighter_limit_and_by_true_costs() {
    let clock = ManualClock::new();
    let pacer = Pacer::new(Quota::per_minute(60).burst(1), Quota::per_minute(6_000).burst(1_000), clock.clone().into());
    let pacer = pacer.unwrap();
    let call = |used| {
        let delay = pacer.turn(1_000).unwrap().delay();
        clock.advance(delay);
        pacer.settle(1_000, used);
        delay.as_secs_f64().round()
    };
    // Cheap calls wait for the request limit, and a call after a dear one for the tokens that it used.
    assert_eq!([10, 10, 500, 3_000, 10, 9_000].map(call), [0.0, 1.0, 1.0, 5.0, 30.0, 1.0]);
    assert_eq!(pacer.turn(1_000).unwrap_err().index(), 1);
    assert_eq!(pacer.turn(1_001).unwrap_err().denied().reason(), Reason::NeverFits);
    paced_client::main().unwrap();
}

#[test]
fn the_picture_in_the_manual_is_current() {
    assert!(draw_algorithms::picture().unwrap().lines().eq(include_str!("../docs/algorithms.svg").lines()));
}
