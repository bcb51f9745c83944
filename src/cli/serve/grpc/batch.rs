//! Sends the answers that are ready together in one write. A write for each costs several times the decision.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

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

/// A socket that offers no vectored writes. Given those, h2 flushes after each message of 256 bytes,
/// which a denial exceeds. Without them it buffers messages of up to 1 KiB.
pub struct Unvectored(pub TcpStream);

impl AsyncRead for Unvectored {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Unvectored {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
