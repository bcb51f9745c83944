//! Accepting connections, for any protocol: the backlog, the bounds on their number and time, and draining.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tracing::warn;

use super::server::{Cause, Server, ServerRefusal};

/// From a request's first byte to its last, and from connecting to the first byte.
pub const STALL_LIMIT: Duration = Duration::from_secs(5);
/// Between requests. Above the proxies' own (nginx 60 s, Traefik 90 s), so that they close first
/// and never send a request into a closing connection.
pub const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// The kernel cuts this to its own limit, which is `net.core.somaxconn` on Linux. With the usual
/// 128, a crowd's connections are dropped, and a proxy takes that for a server that is down.
const BACKLOG: u32 = i32::MAX as u32;

/// Listens on `address`, which the user gave with `flag`.
pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listen = || -> io::Result<TcpListener> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows the option would let another process take the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}; choose with {flag}"))
}

/// Changes when a connection should finish its request and close. The connection counts as open
/// until this is dropped.
pub type Draining = watch::Receiver<()>;

/// The open connections of one or more listeners.
pub struct Connections {
    /// Each connection holds a receiver, so the sender both counts them and tells them to finish.
    draining: watch::Sender<()>,
    max: usize,
    gauge: Gauge,
}

impl Connections {
    /// Room for `max` connections, whose number is kept in `gauge`.
    pub fn new(max: usize, gauge: Gauge) -> Self {
        Self { draining: watch::Sender::new(()), max, gauge }
    }

    pub fn count(&self) -> usize {
        self.draining.receiver_count()
    }

    /// Accepts connections for as long as it is polled, and runs `serve` for each in a task of its
    /// own. One for which there is no room is counted, and given to `turn_away`.
    pub async fn accept<Served: Future<Output = ()> + Send + 'static>(
        &self,
        listener: TcpListener,
        server: &Server,
        serve: impl Fn(TcpStream, IpAddr, Draining) -> Served,
        turn_away: impl Fn(TcpStream),
    ) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) if self.count() >= self.max => {
                    let detail = format!("{} connections are open; see --max-connections", self.max);
                    server.telemetry.report(peer.ip(), &ServerRefusal::new(Cause::Overloaded, detail));
                    turn_away(stream);
                }
                Ok((stream, peer)) => {
                    // It fails only on a connection that is gone, which the first read reports.
                    let _ = stream.set_nodelay(true);
                    // Boxed, or the task would hold two copies of it.
                    let served = Box::pin(serve(stream, peer.ip().to_canonical(), self.draining.subscribe()));
                    let gauge = self.gauge.clone();
                    gauge.inc();
                    tokio::spawn(async move {
                        served.await;
                        gauge.dec();
                    });
                }
                Err(error) => {
                    // Mostly a lack of file descriptors, which only time mends.
                    if server.telemetry.may_log("accept") {
                        warn!(%error, "cannot accept a connection");
                    }
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            }
        }
    }

    /// Tells every connection to finish, and waits until all have.
    pub async fn drain(&self) {
        self.draining.send_replace(());
        self.draining.closed().await;
    }
}
