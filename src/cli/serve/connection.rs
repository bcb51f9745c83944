//! One HTTP/1.1 connection, held to the limits of size and time.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::refusal::{Cause, Refusal};
use super::routes;
use super::server::Server;

/// The request line and headers together: twice what nginx accepts from a client.
const HEAD_LIMIT: usize = 64 * 1024;
/// From a request's first byte to its last, and from connecting to the first byte.
const STALL_LIMIT: Duration = Duration::from_secs(5);
/// Between requests. Above the proxies' own (nginx 60 s, Traefik 90 s), so that they close first
/// and never send a request into a closing connection.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

/// Answers requests until the peer leaves, a limit is passed, or `draining` changes.
pub async fn serve(mut stream: TcpStream, peer: IpAddr, server: Arc<Server>, mut draining: watch::Receiver<()>) {
    // It fails only on a connection that is gone, which the first read reports.
    let _ = stream.set_nodelay(true);
    let deadline = Deadline::new();

    let ended = {
        let service = service_fn(|request| async {
            let response = routes::answer(&server, peer, request, &deadline).await;
            deadline.await_request();
            Ok::<_, Infallible>(response)
        });
        let io = TokioIo::new(Watched { stream: &mut stream, deadline: &deadline });
        let mut connection = pin!(
            http1::Builder::new()
                .max_header_size(HEAD_LIMIT)
                // hyper's own limit cannot tell an idle connection from a stalled request.
                .header_read_timeout(None)
                .writev(false)
                .serve_connection(io, service)
        );
        let mut passed = pin!(deadline.passed());
        loop {
            tokio::select! {
                biased;
                result = &mut connection => break Some(result),
                () = &mut passed => break None,
                Ok(()) = draining.changed() => connection.as_mut().graceful_shutdown(),
            }
        }
    };

    match ended {
        None if deadline.receiving.load(Relaxed) => {
            let detail = format!("the request did not arrive within {STALL_LIMIT:?}");
            turn_away(stream, &server, peer, &Refusal::new(Cause::Stalled, detail));
        }
        // hyper has answered these itself.
        Some(Err(error)) if error.is_parse() => {
            let cause = if error.is_parse_too_large() { Cause::TooLarge } else { Cause::Malformed };
            server.telemetry.report(peer, &Refusal::new(cause, error));
        }
        Some(Err(error)) => debug!(%peer, %error, "a connection broke"),
        None | Some(Ok(())) => {}
    }
}

/// Sends the refusal's status if that takes no waiting, and closes.
pub fn turn_away(stream: TcpStream, server: &Server, peer: IpAddr, refusal: &Refusal) {
    server.telemetry.report(peer, refusal);
    let (status, reason) = (refusal.cause.status(), refusal.cause.label());
    let head = format!(
        "HTTP/1.1 {status}\r\nweirgate-reason: {reason}\r\nconnection: close\r\n\
         content-length: 0\r\n\r\n"
    );
    // Through std, because tokio does not yet know that a new socket is writable.
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(head.as_bytes()));
}

/// When the connection is to be closed. Moving it is a store, not a timer operation.
///
/// Only the connection's own task uses it. The fields are atomic because that task may change
/// threads, which orders them already, so Relaxed is enough.
pub struct Deadline {
    opened: Instant,
    /// Milliseconds after `opened`.
    at: AtomicU64,
    /// Whether no byte of the next request has come yet.
    idle: AtomicBool,
    /// Whether a request has begun to arrive and is not whole.
    receiving: AtomicBool,
}

impl Deadline {
    fn new() -> Self {
        Self {
            opened: Instant::now(),
            at: AtomicU64::new(STALL_LIMIT.as_millis() as u64),
            idle: AtomicBool::new(true),
            receiving: AtomicBool::new(false),
        }
    }

    /// Notes that the request has arrived: from here on the peer waits for us, without a limit.
    pub fn lift(&self) {
        self.at.store(u64::MAX, Relaxed);
        self.idle.store(false, Relaxed);
        self.receiving.store(false, Relaxed);
    }

    fn await_request(&self) {
        self.set(IDLE_LIMIT);
        self.idle.store(true, Relaxed);
        self.receiving.store(false, Relaxed);
    }

    /// Starts the stall limit if these are a request's first bytes. Later ones do not extend it.
    pub fn begin_request(&self) {
        if self.idle.load(Relaxed) {
            self.set(STALL_LIMIT);
            self.idle.store(false, Relaxed);
            self.receiving.store(true, Relaxed);
        }
    }

    fn set(&self, from_now: Duration) {
        self.at.store((self.opened.elapsed() + from_now).as_millis() as u64, Relaxed);
    }

    async fn passed(&self) {
        let at = || Duration::from_millis(self.at.load(Relaxed));
        while let Some(left) = at().checked_sub(self.opened.elapsed()) {
            // No deadline is ever set nearer than the stall limit, so this misses none.
            sleep(left.min(STALL_LIMIT)).await;
        }
    }
}

/// A socket that tells the deadline when bytes come.
struct Watched<'a> {
    stream: &'a mut TcpStream,
    deadline: &'a Deadline,
}

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.stream).poll_read(cx, buffer))?;
        self.deadline.begin_request();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
