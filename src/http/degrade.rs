//! Lesser answers for a request that is over its limit.

use std::pin::Pin;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, HeaderName, HeaderValue};
use http::request::Parts;
use http::{HeaderMap, Response};

use super::caller::sent_uri;
use crate::policy::Verdict;

pub(super) const DEGRADED: HeaderName = HeaderName::from_static("weirgate-degraded");

pub(super) type Handler =
    dyn Fn(Limited) -> Pin<Box<dyn Future<Output = Option<Response<Bytes>>> + Send>> + Send + Sync;

/// A denied request, as the handler of [`RateLimitLayer::degrade`](super::RateLimitLayer::degrade)
/// gets it.
#[derive(Debug)]
pub struct Limited {
    pub(super) request: Parts,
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

    /// Which rule denied it, why, and for how long.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }
}

/// Says where a degraded response came from, and keeps it out of caches that would give it to
/// clients within their limit.
pub(super) fn mark(headers: &mut HeaderMap, source: &'static str) {
    headers.insert(DEGRADED, HeaderValue::from_static(source));
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
}
