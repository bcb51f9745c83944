//! A connection's reads and writes: the answers that are ready together leave in one write, since a write for each
//! costs several times the decision, and calls are read no faster than they are dealt with.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::peer::{Peer, Unsent};

/// h2 decodes all that it can read before it hands over one call. After this many bytes it has to hand them over.
const READ_AT_ONCE: usize = 32 << 10;

/// Runs `connection`, each time after the tasks that were ready when it was woken.
///
/// An answer wakes its connection, and tokio would run that next, ahead of the other calls. A task
/// that wakes itself goes to the back of the queue instead. On an idle server the queue is empty.
pub async fn after_ready_calls<F: Future>(connection: F) -> F::Output {
    let (mut connection, mut has_yielded) = (pin!(connection), false);
    poll_fn(|cx| {
        if std::mem::take(&mut has_yielded) {
            return connection.as_mut().poll(cx);
        }
        has_yielded = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// It offers no vectored writes. Given those, h2 flushes after each message of 256 bytes, which a denial
/// exceeds. Without them it buffers messages of up to 1 KiB.
pub struct Socket {
    stream: TcpStream,
    peer: Arc<Peer>,
    /// The bytes read since the last wait.
    read: usize,
    /// Set while a write waits for the peer. Nothing is read meanwhile, or refusals would pile up.
    blocked: Option<Unsent>,
}

impl Socket {
    pub fn new(stream: TcpStream, peer: &Arc<Peer>) -> Self {
        Self { stream, peer: peer.clone(), read: 0, blocked: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.blocked.is_some() {
            // The write wakes the task when it goes through.
            return Poll::Pending;
        }
        let (read, room) = (std::mem::take(&mut self.read), buffer.remaining());
        if read >= READ_AT_ONCE {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_read(cx, buffer).map_ok(|()| self.read = read + room - buffer.remaining())
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        if written.is_pending() && self.blocked.is_none() {
            self.blocked = Some(Unsent::new(&self.peer));
        } else if written.is_ready() && self.blocked.take().is_some() {
            cx.waker().wake_by_ref();
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
