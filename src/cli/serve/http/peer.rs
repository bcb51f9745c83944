//! The other end of a connection: how long it may take, and whether it is still there.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;
use tokio::time::{Instant, sleep};

use crate::serve::listener::{IDLE_LIMIT, STALL_LIMIT};

/// How often to look for the end of the stream behind bytes that have not been read yet.
const DEPARTURE_POLL: Duration = Duration::from_millis(100);

/// Only the connection's own task uses this. The fields are atomic because that task may change
/// threads, which orders them already, so Relaxed is enough.
pub struct Peer<'a> {
    pub ip: IpAddr,
    stream: &'a TcpStream,
    opened: Instant,
    /// When to close, in milliseconds after `opened`. Moving it is a store, not a timer operation.
    deadline: AtomicU64,
    /// Whether no byte of the next request has come yet.
    idle: AtomicBool,
    /// Whether a request has begun to arrive and is not whole.
    receiving: AtomicBool,
    /// Whether part of a response is still to be written.
    sending: AtomicBool,
    /// Whether [`departure`](Self::departure) has sent the first byte of the next response.
    probed: AtomicBool,
}

impl<'a> Peer<'a> {
    pub fn new(ip: IpAddr, stream: &'a TcpStream) -> Self {
        Self {
            ip,
            stream,
            opened: Instant::now(),
            deadline: AtomicU64::new(STALL_LIMIT.as_millis() as u64),
            idle: AtomicBool::new(true),
            receiving: AtomicBool::new(false),
            sending: AtomicBool::new(false),
            probed: AtomicBool::new(false),
        }
    }

    /// Starts the stall limit if these are a request's first bytes. Later ones do not extend it.
    pub fn begin_request(&self) {
        if self.idle.load(Relaxed) {
            self.set_deadline(STALL_LIMIT);
            self.idle.store(false, Relaxed);
            self.receiving.store(true, Relaxed);
        }
    }

    /// Notes that the request has arrived: from here on the peer waits for us, without a deadline.
    pub fn end_request(&self) {
        self.deadline.store(u64::MAX, Relaxed);
        self.idle.store(false, Relaxed);
        self.receiving.store(false, Relaxed);
    }

    pub fn await_request(&self) {
        self.set_deadline(IDLE_LIMIT);
        self.idle.store(true, Relaxed);
        self.receiving.store(false, Relaxed);
    }

    pub fn is_mid_request(&self) -> bool {
        self.receiving.load(Relaxed)
    }

    fn set_deadline(&self, from_now: Duration) {
        self.deadline.store((self.opened.elapsed() + from_now).as_millis() as u64, Relaxed);
    }

    /// Ends when the deadline has passed.
    pub async fn timeout(&self) {
        let deadline = || Duration::from_millis(self.deadline.load(Relaxed));
        while let Some(left) = deadline().checked_sub(self.opened.elapsed()) {
            // No deadline is ever set nearer than the stall limit, so this misses none.
            sleep(left.min(STALL_LIMIT)).await;
        }
    }

    /// Ends when the peer has hung up. Call it at most once for a response, before that is written.
    ///
    /// A peer that has only finished sending looks the same until something is written to it. So
    /// this writes the `H` with which every response begins. One that has left answers with a reset.
    pub async fn departure(&self) {
        while self.stream.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
            sleep(DEPARTURE_POLL).await;
        }
        // A peer that does not take its earlier responses cannot be probed, and counts as gone.
        if !self.sending.load(Relaxed)
            && self.stream.writable().await.is_ok()
            && self.stream.try_write(b"H").is_ok_and(|written| written == 1)
        {
            self.probed.store(true, Relaxed);
            let _ = self.stream.ready(Interest::ERROR).await;
        }
    }
}

/// The socket as hyper uses it, which keeps the peer's state up to date.
pub struct Socket<'a> {
    /// Reading through this saves the system call that would only find nothing more to read.
    pub reader: ReadHalf<'a>,
    pub peer: &'a Peer<'a>,
}

impl AsyncRead for Socket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.reader).poll_read(cx, buffer))?;
        self.peer.begin_request();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Peer { stream, sending, probed, .. } = self.peer;
        sending.store(true, Relaxed);
        if probed.load(Relaxed) && !bytes.is_empty() {
            probed.store(false, Relaxed);
            return Poll::Ready(Ok(1));
        }
        loop {
            ready!(stream.poll_write_ready(cx))?;
            match stream.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }

    /// hyper calls this once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peer.sending.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }

    /// The stream's owner closes it.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
