//! The answers that weirgate gives in a service's place.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::headers::retry_seconds;
use crate::policy::Verdict;
use crate::{Denied, Reason};

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

const REASON: HeaderName = HeaderName::from_static("weirgate-reason");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// A refusal, with its body in the `application/problem+json` format of RFC 9457.
#[derive(Clone, Debug)]
pub struct Problem<'a> {
    status: StatusCode,
    detail: Cow<'a, str>,
    cause: Cause<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Cause<'a> {
    Limited { rule: &'a str, denied: Denied },
    Unavailable,
    Other,
}

#[derive(Serialize)]
struct Document<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(rename = "violated-policies", skip_serializing_if = "Option::is_none")]
    violated: Option<[&'a str; 1]>,
}

impl<'a> Problem<'a> {
    /// Any status, with a sentence that says what went wrong.
    pub fn new(status: StatusCode, detail: impl Into<Cow<'a, str>>) -> Self {
        Self { status, detail: detail.into(), cause: Cause::Other }
    }

    /// The problem of a denied request, and `None` for an allowed one. It is 429, or 503 with
    /// `Weirgate-Reason: unavailable` when the limit could not be checked. Add the
    /// [`LimitHeaders`](super::LimitHeaders) to its response.
    pub fn denied(verdict: &'a Verdict) -> Option<Self> {
        Some(Self::limited(verdict.rule().unwrap_or_default(), verdict.denied()?))
    }

    pub(super) fn limited(rule: &'a str, denied: Denied) -> Self {
        let detail = match (denied.reason(), denied.retry_after().map(retry_seconds)) {
            (Reason::Unavailable, _) => return Self::unavailable(),
            (_, None) => "This request costs more than the limit allows at one time.".into(),
            (Reason::TableFull, Some(wait)) => format!("Too many clients are being tracked. Retry in {wait} s.").into(),
            (_, Some(wait)) => format!("Too many requests. Retry in {wait} s.").into(),
        };
        let cause = Cause::Limited { rule, denied };
        Self { status: StatusCode::TOO_MANY_REQUESTS, detail, cause }
    }

    fn unavailable() -> Self {
        Self {
            status: StatusCode::SERVICE_UNAVAILABLE,
            detail: "The rate limit could not be checked.".into(),
            cause: Cause::Unavailable,
        }
    }

    /// The status, the content type and the body.
    pub fn into_response(self) -> Response<Bytes> {
        let (r#type, violated) = match self.cause {
            // The client has exceeded no quota, and the draft's type for a lack of capacity goes with 503.
            Cause::Limited { rule, denied } if denied.reason() == Reason::TableFull => ("about:blank", Some([rule])),
            Cause::Limited { rule, .. } => (QUOTA_EXCEEDED, Some([rule])),
            Cause::Unavailable | Cause::Other => ("about:blank", None),
        };
        let document = Document {
            r#type,
            title: self.status.canonical_reason().unwrap_or_default(),
            status: self.status.as_u16(),
            detail: &self.detail,
            violated,
        };
        let mut body = Vec::with_capacity(256);
        serde_json::to_writer(&mut body, &document).expect("strings and a number serialise");
        body.push(b'\n');

        let json = const { HeaderValue::from_static("application/problem+json") };
        let mut response = self.response(json, body.into());
        *response.status_mut() = self.status;
        response
    }

    /// The refusal in the protocol that the caller speaks.
    pub(super) fn answer(self, request: &Parts) -> Response<Bytes> {
        match grpc_content_type(request) {
            Some(content_type) => self.into_grpc(content_type.clone()),
            None => self.into_response(),
        }
    }

    /// A "trailers-only" gRPC response: status 200, no body, and the outcome in the headers.
    fn into_grpc(self, content_type: HeaderValue) -> Response<Bytes> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        let code = match self.status {
            StatusCode::BAD_REQUEST => "3",          // INVALID_ARGUMENT
            StatusCode::TOO_MANY_REQUESTS => "8",    // RESOURCE_EXHAUSTED
            StatusCode::SERVICE_UNAVAILABLE => "14", // UNAVAILABLE
            _ => "13",                               // INTERNAL
        };
        let message = utf8_percent_encode(&self.detail, ESCAPED).to_string();

        let mut response = self.response(content_type, Bytes::new());
        let headers = response.headers_mut();
        headers.insert(GRPC_STATUS, HeaderValue::from_static(code));
        headers.insert(GRPC_MESSAGE, message.try_into().expect("escaped to printable ASCII"));
        if let Cause::Limited { denied, .. } = self.cause {
            // Clients read this as a 32-bit integer, and a negative one as "do not retry".
            let millis = denied.retry_after().map(|wait| wait.as_nanos().div_ceil(1_000_000));
            let millis = millis.and_then(|millis| i32::try_from(millis).ok());
            headers.insert(GRPC_PUSHBACK, millis.unwrap_or(-1).into());
        }
        response
    }

    fn response(&self, content_type: HeaderValue, body: Bytes) -> Response<Bytes> {
        let mut response = Response::new(body);
        // Room for the limit headers too, which saves growing the map.
        let headers = response.headers_mut();
        headers.reserve(12);
        headers.insert(CONTENT_TYPE, content_type);
        if let Cause::Unavailable = self.cause {
            headers.insert(REASON, HeaderValue::from_static("unavailable"));
        }
        response
    }
}

/// The request's content type, if it is one of gRPC's or gRPC-Web's.
pub(super) fn grpc_content_type(request: &Parts) -> Option<&HeaderValue> {
    if request.method != Method::POST {
        return None;
    }
    let content_type = request.headers.get(CONTENT_TYPE)?;
    content_type.as_bytes().starts_with(b"application/grpc").then_some(content_type)
}
