//! The answers that weirgate gives in a service's place.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use super::grpc;
use super::headers::retry_seconds;
use crate::policy::Verdict;
use crate::{Algorithm, Reason};

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
const REDUCED_CAPACITY: &str = "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity";

const REASON: HeaderName = HeaderName::from_static("weirgate-reason");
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
    Limited { rule: &'a str, table_full: bool, wait: Option<Duration> },
    Unavailable,
    Blocked,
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

    /// The problem of a denied request, and `None` for an allowed one. Add the
    /// [`LimitHeaders`](crate::http::LimitHeaders) to its response.
    ///
    /// It is 429, or 403 with `Weirgate-Reason: blocked` under `[deny]`. It is 503 with the reason `shed` under a
    /// rule that has this `status`, and with `unavailable` when the limit could not be checked.
    pub fn denied(verdict: &'a Verdict) -> Option<Self> {
        let denied = verdict.denied()?;
        let wait = denied.retry_after();
        let other = |status, detail: &'static str, cause| Some(Self { status, detail: detail.into(), cause });
        let is_in_flight = verdict.quota().is_some_and(|quota| quota.algorithm() == Algorithm::Concurrent);
        let sentence = match denied.reason() {
            Reason::Unavailable => {
                return other(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "The rate limit could not be checked.",
                    Cause::Unavailable,
                );
            }
            Reason::Blocked => return other(StatusCode::FORBIDDEN, "This client is blocked.", Cause::Blocked),
            Reason::Invalid => {
                return other(StatusCode::BAD_REQUEST, "The check does not fit the policy.", Cause::Other);
            }
            Reason::NeverFits if denied.capacity() == 0 => "The limit allows no such requests.",
            Reason::NeverFits => "This request costs more than the limit allows at one time.",
            Reason::TableFull => "Too many clients are being tracked.",
            Reason::LockedOut => "Locked out after too many requests.",
            Reason::OverShare => "The service is busy, and this client has had its share.",
            Reason::TooFast if is_in_flight => "Too many requests at one time.",
            Reason::TooFast => "Too many requests.",
        };
        let detail =
            wait.map_or(sentence.into(), |wait| format!("{sentence} Retry in {} s.", retry_seconds(wait)).into());
        let (rule, table_full) = (verdict.rule().unwrap_or_default(), denied.reason() == Reason::TableFull);
        let status = if verdict.is_shed() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::TOO_MANY_REQUESTS };
        Some(Self { status, detail, cause: Cause::Limited { rule, table_full, wait } })
    }

    /// The status of the response.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// What went wrong, in a sentence or two for the client.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The rule that denied the request, if one did.
    pub fn rule(&self) -> Option<&'a str> {
        if let Cause::Limited { rule, .. } = self.cause { Some(rule) } else { None }
    }

    /// For a rule's denial, the seconds in `Retry-After`; `None` if waiting will not help.
    pub fn retry_after(&self) -> Option<u64> {
        if let Cause::Limited { wait, .. } = self.cause { wait.map(retry_seconds) } else { None }
    }

    /// The status, the content type and the body.
    pub fn into_response(self) -> Response<Bytes> {
        let (r#type, violated) = match self.cause {
            Cause::Limited { rule, .. } if self.is_shed() => (REDUCED_CAPACITY, Some([rule])),
            // The client has exceeded no quota, and the draft's type for a lack of capacity goes with 503.
            Cause::Limited { rule, table_full: true, .. } => ("about:blank", Some([rule])),
            Cause::Limited { rule, .. } => (QUOTA_EXCEEDED, Some([rule])),
            Cause::Unavailable | Cause::Blocked | Cause::Other => ("about:blank", None),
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

    /// The application's own response, with this problem's status and reason.
    pub(crate) fn with_body_of(&self, mut response: Response<Bytes>) -> Response<Bytes> {
        *response.status_mut() = self.status;
        self.state_reason(response.headers_mut());
        response
    }

    /// The refusal in the protocol that the caller speaks.
    pub(crate) fn answer(self, request: &Parts) -> Response<Bytes> {
        match grpc::call_content_type(request) {
            Some(content_type) => self.into_grpc(content_type.clone()),
            None => self.into_response(),
        }
    }

    /// A "trailers-only" gRPC response: status 200, no body, and the outcome in the headers.
    fn into_grpc(self, content_type: HeaderValue) -> Response<Bytes> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        let message = utf8_percent_encode(&self.detail, ESCAPED).to_string();

        let mut response = self.response(content_type, Bytes::new());
        let headers = response.headers_mut();
        headers.insert(grpc::STATUS, grpc::code(self.status));
        headers.insert(GRPC_MESSAGE, message.try_into().expect("escaped to printable ASCII"));
        if let Cause::Limited { wait, .. } = self.cause {
            // Clients read this as a 32-bit integer, and a negative one as "do not retry".
            let millis = wait.map(|wait| wait.as_nanos().div_ceil(1_000_000));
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
        self.state_reason(headers);
        response
    }

    fn is_shed(&self) -> bool {
        matches!(self.cause, Cause::Limited { .. }) && self.status == StatusCode::SERVICE_UNAVAILABLE
    }

    fn state_reason(&self, headers: &mut HeaderMap) {
        let reason = match self.cause {
            Cause::Unavailable => "unavailable",
            Cause::Blocked => "blocked",
            _ if self.is_shed() => "shed",
            Cause::Limited { .. } | Cause::Other => return,
        };
        headers.insert(REASON, HeaderValue::from_static(reason));
    }
}
