//! Lesser answers for a request that is over its limit.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;

use crate::http::caller::sent_uri;
use crate::http::response::problem::Problem;
use crate::policy::Verdict;

/// A denied request, as the handler of [`RateLimitLayer::degrade`](super::RateLimitLayer::degrade)
/// gets it.
#[derive(Debug)]
pub struct Limited {
    pub(super) request: Arc<Parts>,
    pub(super) verdict: Verdict,
}

impl Limited {
    /// The request, without its body.
    pub fn request(&self) -> &Parts {
        &self.request
    }

    /// The path that the client sent, including any prefix that a nested router has taken off.
    pub fn path(&self) -> &str {
        sent_uri(&self.request).path()
    }

    /// The status that it gets if nothing answers it: 429 if the client is over its limit, and 503
    /// if the rule says so or the limit could not be checked.
    pub fn status(&self) -> StatusCode {
        Problem::denied(&self.verdict).map_or(StatusCode::TOO_MANY_REQUESTS, |problem| problem.status())
    }

    /// Which rule denied it, why, and for how long.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }
}

/// What a handler of [`RateLimitLayer::degrade`](super::RateLimitLayer::degrade) may return: an
/// `Option` of a response whose body is text or bytes, or with the feature `axum` one of axum's.
///
/// `B` is the type of the body, and is inferred.
pub trait DegradedAnswer<B> {
    #[doc(hidden)]
    fn read(self) -> Pin<Box<dyn Future<Output = Option<Response<Bytes>>> + Send>>;
}

impl<B: Into<Bytes>> DegradedAnswer<B> for Option<Response<B>> {
    fn read(self) -> Pin<Box<dyn Future<Output = Option<Response<Bytes>>> + Send>> {
        Box::pin(std::future::ready(self.map(|response| response.map(Into::into))))
    }
}

/// A tuple tells this apart from the implementation above, should axum's body ever convert to bytes.
#[cfg(feature = "axum")]
impl DegradedAnswer<(axum::body::Body,)> for Option<axum::response::Response> {
    fn read(self) -> Pin<Box<dyn Future<Output = Option<Response<Bytes>>> + Send>> {
        Box::pin(async { read_whole(self?).await })
    }
}

/// A hook's response with its whole body, or `None` if that fails.
pub(super) async fn read_whole<B: Body<Data = Bytes>>(response: Response<B>) -> Option<Response<Bytes>> {
    let (head, body) = response.into_parts();
    Some(Response::from_parts(head, body.collect().await.ok()?.to_bytes()))
}
