//! The body of a response that has passed through the layer.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::stale::Recording;

pin_project! {
    /// The inner service's body, frame for frame, or one that the layer wrote in its place.
    pub struct ResponseBody<B> {
        #[pin]
        source: Source<B>,
    }
}

pin_project! {
    #[project = SourceProjection]
    enum Source<B> {
        Inner { #[pin] body: B, recording: Option<Box<Recording>> },
        Own { bytes: Bytes },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn inner(body: B, recording: Option<Box<Recording>>) -> Self {
        Self { source: Source::Inner { body, recording } }
    }

    pub(super) fn own(bytes: Bytes) -> Self {
        Self { source: Source::Own { bytes } }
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
        Poll::Ready(match self.project().source.project() {
            SourceProjection::Inner { body, recording } => {
                let frame = ready!(body.poll_frame(cx));
                if let Some(unfinished) = recording.take() {
                    // An error, trailers or an early end leave the recording dropped.
                    let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
                    *recording = data.and_then(|data| unfinished.append(data)).map(Box::new);
                }
                frame
            }
            SourceProjection::Own { bytes } => (!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))),
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Inner { body, .. } => body.is_end_stream(),
            Source::Own { bytes } => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Inner { body, .. } => body.size_hint(),
            Source::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}
