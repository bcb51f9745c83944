//! Follows a response to its end, to settle its request and to keep it in the stale cache.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;

use crate::http::settle::{SettleGuard, Settling};
use crate::http::stale::{Access, Exchange, Recording};

/// Dropping it early drops the recording, and settles the request.
pub(super) struct Watcher {
    guard: Option<SettleGuard>,
    /// Until the head of the response comes.
    exchange: Option<Exchange>,
    /// From then on.
    recording: Option<Recording>,
    /// The end of the body waits for Redis, so that the client's next request finds this one
    /// settled on every server.
    held: Option<(Settling, Option<Frame<Bytes>>)>,
}

impl Watcher {
    pub(super) fn new(guard: Option<SettleGuard>, access: Option<Box<Access>>) -> Box<Self> {
        Box::new(Self { guard, exchange: access.map(|access| access.admitted()), recording: None, held: None })
    }

    /// Sees the head of the response, whose body is `length` bytes.
    pub(super) fn see_head(&mut self, status: StatusCode, headers: &HeaderMap, length: Option<u64>) {
        if let Some(guard) = &self.guard {
            guard.see_head(status, headers);
        }
        self.recording = self.exchange.take().and_then(|exchange| exchange.respond(status, headers, length));
    }

    /// Settles the request now that its response is complete.
    pub(super) fn settle(&mut self) -> Option<Settling> {
        self.guard.take()?.settle()
    }

    /// Sees a frame of the body, or its end. It gives that back, or holds it for
    /// [`poll_held`](Self::poll_held).
    pub(super) fn see_frame(
        &mut self,
        frame: Option<Frame<Bytes>>,
        is_last: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Frame<Bytes>>> {
        let data = frame.as_ref().and_then(Frame::data_ref);
        // Trailers or an early end leave the recording dropped.
        self.recording = self.recording.take().and_then(|recording| recording.append(data?));
        if let (Some(guard), Some(trailers)) = (&self.guard, frame.as_ref().and_then(Frame::trailers_ref)) {
            guard.see_trailers(trailers);
        }
        if (is_last || data.is_none())
            && let Some(settling) = self.settle()
        {
            self.held = Some((settling, frame));
            return self.poll_held(cx);
        }
        Poll::Ready(frame)
    }

    /// The bytes that are held back, or `None` if the body is not waiting.
    pub(super) fn held_length(&self) -> Option<u64> {
        let (_, frame) = self.held.as_ref()?;
        Some(frame.as_ref().and_then(Frame::data_ref).map_or(0, |data| data.len() as u64))
    }

    pub(super) fn poll_held(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        if let Some((settling, _)) = &mut self.held {
            ready!(settling.as_mut().poll(cx));
        }
        Poll::Ready(self.held.take().and_then(|(_, frame)| frame))
    }
}
