//! The body of a response that has passed through the layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::watcher::Watcher;

pin_project! {
    /// The inner service's body, frame for frame, or one that the layer wrote in its place.
    pub struct ResponseBody<B> {
        #[pin]
        content: Content<B>,
    }
}

pin_project! {
    #[project = ContentProjection]
    enum Content<B> {
        Inner { #[pin] body: B, watcher: Option<Box<Watcher>> },
        Own { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B, watcher: Option<Box<Watcher>>) -> Self {
        Self { content: Content::Inner { body, watcher } }
    }

    pub(super) fn own(bytes: Bytes) -> Self {
        Self { content: Content::Own { bytes } }
    }
}

/// An empty body. Layers such as CORS need one for the responses that they make.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let (mut body, slot) = match self.project().content.project() {
            ContentProjection::Inner { body, watcher } => (body, watcher),
            ContentProjection::Own { bytes } => {
                return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))));
            }
        };
        let Some(watcher) = slot else { return body.poll_frame(cx) };
        if watcher.held_length().is_some() {
            return watcher.poll_held(cx).map(|frame| frame.map(Ok));
        }
        match ready!(body.as_mut().poll_frame(cx)).transpose() {
            Ok(frame) => watcher.see_frame(frame, body.is_end_stream(), cx).map(|frame| frame.map(Ok)),
            Err(error) => {
                *slot = None;
                Poll::Ready(Some(Err(error)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Inner { body, watcher } => held_length(watcher).is_none() && body.is_end_stream(),
            Content::Own { bytes } => bytes.is_empty(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Inner { body, watcher } => {
                held_length(watcher).map_or_else(|| body.size_hint(), SizeHint::with_exact)
            }
            Content::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

#[inline]
fn held_length(watcher: &Option<Box<Watcher>>) -> Option<u64> {
    watcher.as_ref()?.held_length()
}
